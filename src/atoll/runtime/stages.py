"""Running steps through the scheduler, on the processor or on whichever accelerator is free."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic_ns

import numpy as np

from atoll.devices.protocol import HOST, PRIORITIES, Control, Program, Runner, Unit
from atoll.errors import DeviceError
from atoll.runtime.request import Request
from atoll.runtime.scheduler import SCHEDULER

# Work this short (in nanoseconds) ends about as soon as it could be paused, so it skips the scheduler.
# Low priority never does: a loop of brief runs takes a core as surely as a long run.
BRIEF = 150_000
LOW = PRIORITIES.index("low")

Arrays = Sequence[np.ndarray]
Outputs = Sequence[np.ndarray | None] | None


class Stage:
    """Work whose time is measured."""

    def __init__(self, estimate: float, bounded: bool = True) -> None:
        self.estimate, self.bounded = max(1, int(estimate * 1e9)), bounded
        self.measured = self.brief = False

    def _measure(
        self, runner: Runner, inputs: Arrays, outputs: Outputs, request: Request
    ) -> list[np.ndarray]:
        request.started = True
        start = monotonic_ns() - request.waited
        try:
            results = runner(inputs, outputs, request)
        finally:
            spent = monotonic_ns() - request.waited - start
            request.worked += spent
        # Disturbances only add time, so a faster run is believed at once and a slower one by degrees.
        if not self.measured or spent < self.estimate:
            self.estimate = spent or 1
        else:
            self.estimate += (spent - self.estimate) >> 2
        self.measured, self.brief = True, self.estimate < BRIEF and self.bounded
        return results


class HostStage(Stage):
    """Work for up to `width` of the processor's cores. With none, it only waits."""

    def __init__(self, estimate: float, width: int, whole: bool = False, bounded: bool = True) -> None:
        super().__init__(estimate, bounded)
        self.width = width
        self.whole = whole  # Otherwise the net's declared timing is that of its accelerator.

    def enter(self, request: Request) -> None:
        request.width = request.cores = min(self.width, 1) if request.narrow else self.width
        rhythm = request.rhythm if self.whole else None
        if self.width and (rhythm or request.level >= LOW or not self.brief):
            SCHEDULER.enter(request, HOST, self.estimate, rhythm)

    def run(self, runner: Runner, inputs: Arrays, outputs: Outputs, request: Request) -> list[np.ndarray]:
        booked = request.unit is not None  # A submitted request has its place already.
        stays = False
        try:
            if not booked:
                self.enter(request)
            request.attend()
            results = self._measure(runner, inputs, outputs, request)
            stays = booked and self.whole  # Until its future is resolved.
            return results
        finally:
            if request.unit and not stays:
                SCHEDULER.leave(request)


class UnitStage(Stage):
    """A step that any of several accelerators can run."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.estimate)
        self.program = program

    def ready(self, failed: Sequence[Unit] = ()) -> list[Unit]:
        return [unit for unit in self.program.units() or () if unit.ready and unit not in failed]

    def enter(self, request: Request, units: Sequence[Unit]) -> None:
        if len(units) == 1:
            SCHEDULER.enter(request, units[0], self._work(units[0]), request.rhythm)
        else:
            SCHEDULER.enter_best(request, [(unit, self._work(unit)) for unit in units])

    def _work(self, unit: Unit) -> int:
        declared = self.program.declared(unit)
        usual = self.estimate if declared is None else round(declared * 1e9)
        return max(1, usual + round(self.program.setup(unit) * 1e9))

    def run(self, inputs: Arrays, outputs: Outputs, request: Control | None) -> list[np.ndarray]:
        assert isinstance(request, Request)
        failed: list[Unit] = []
        while True:
            try:
                if request.unit is None:  # A submitted request may have its place already.
                    units = self.ready(failed)
                    if not units:
                        self.program.check()
                        raise DeviceError("no device that can run this model is ready; try again shortly")
                    self.enter(request, units)
                unit = request.unit
                assert unit is not None
                request.attend()
                if unit.ready:
                    return self._measure(self.program.runner_on(unit), inputs, outputs, request)
                failed.append(unit)
            except DeviceError:
                if request.unit is None or not self.ready(failed := [*failed, request.unit]):
                    raise
            finally:
                SCHEDULER.leave(request)
