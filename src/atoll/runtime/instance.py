"""A plan that is loaded: its programs, and a pool of workspaces in which to run them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from atoll.compiler.plan import Plan
from atoll.compiler.ports import Port, Role, Shape
from atoll.devices.protocol import Buffer, Control, Program, Runner
from atoll.devices.registry import HOST
from atoll.runtime.arrays import Array, Inputs, Out, allocate, fit_out, overlap, preferred_layout, usable
from atoll.runtime.request import Request
from atoll.runtime.scheduler import SCHEDULER
from atoll.runtime.stages import HostStage, UnitStage

if TYPE_CHECKING:
    from atoll.compiler.fallback import Fallback

Shapes = tuple[Shape, ...]


class Relay:
    """A runner made of the steps' runners. The arrays that pass between them are its workspace."""

    def __init__(self, plan: Plan, runners: Sequence[Runner], layout: tuple[int, int], checks: bool) -> None:
        """With `checks` it refuses arguments as `Program.checks_arguments` says."""
        self._ports = (plan.inputs, plan.outputs) if checks else None
        self._count = len(plan.input_slots)
        self._results = slice(self._count, plan.output_slots.stop)
        self._steps = [
            (runner, step.inputs, step.outputs) for runner, step in zip(runners, plan, strict=True)
        ]
        slots = max(self._results.stop, *(slot + 1 for step in plan for slot in step.outputs), 0)
        self._blank: list = [None] * slots
        self._layout = layout
        # The first run shows the shapes of these, and later runs fill the same arrays.
        self._to_keep = [
            slot for step in plan for slot in step.outputs if slot >= self._results.stop and not step.dynamic
        ]

    def __call__(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray] | None:
        if self._ports and not self._fit(inputs, outputs, *self._ports):
            return None
        slots = self._blank.copy()
        slots[: self._count] = inputs
        if outputs is not None:
            slots[self._results] = outputs
        for runner, reads, fills in self._steps:
            results = runner([slots[slot] for slot in reads], [slots[slot] for slot in fills], control)
            for slot, result in zip(fills, results, strict=True):
                slots[slot] = result
        while self._to_keep:
            slot = self._to_keep.pop()
            self._blank[slot] = allocate(slots[slot].shape, slots[slot].dtype, *self._layout)
        return slots[self._results]

    def _fit(
        self, inputs: Sequence, outputs: Sequence | None, takes: Sequence[Port], gives: Sequence[Port]
    ) -> bool:
        if len(inputs) != self._count or not all(map(usable, inputs, takes)):
            return False
        return outputs is None or (
            len(outputs) == self._results.stop - self._count
            and all(
                array is None or (not port.dynamic and usable(array, port) and array.flags.writeable)
                for array, port in zip(outputs, gives, strict=False)
            )
        )


class Instance:
    """A model compiled for one set of input shapes. A workspace is a `Runner` of the whole plan."""

    fallback: Fallback | None = None  # What can answer while this one's devices cannot,
    spare: Instance | None = None  # and its instance, once that has been needed.
    grown: Instance | None = None  # What took its place when a size from the data needed more room.
    used = 0  # When a request last came for it.

    def __init__(self, plan: Plan, programs: Sequence[Program], threads: int, max_idle: int) -> None:
        self.plan, self.programs = plan, programs
        self.inputs = tuple(map(self._placed, plan.inputs, plan.input_slots))
        self.outputs = tuple(map(self._placed, plan.outputs, plan.output_slots))
        self.shapes = tuple(port.shape for port in self.inputs)
        self.elastic = any(port.signature is not None for port in self.inputs)
        self.idle: deque[Runner] = deque(maxlen=max_idle)  # Most recently used last.
        self.closed = False
        widths = [(program.threads or threads) * program.uses_cores for program in programs]
        self.stages = [
            HostStage(program.estimate, width, bounded=program.bounded)
            if program.units() is None
            else UnitStage(program)
            for program, width in zip(programs, widths, strict=True)
        ]
        self.accelerated = [stage for stage in self.stages if isinstance(stage, UnitStage)]
        # A plan that stays on the host visits the scheduler once.
        estimate, bounded = sum(each.estimate for each in programs), all(each.bounded for each in programs)
        self.whole = HostStage(estimate, max(widths, default=1), True, bounded)
        self.on_host = all(step.device in HOST for step in plan)

    def latest(self) -> Instance:
        return self.grown.latest() if self.grown else self

    def replace(self, old: Instance) -> None:
        old.grown = self
        old.idle.clear()

    def holds(self, shapes: Shapes) -> bool:
        """Whether it has the room for inputs of these shapes."""
        return shapes == self.shapes

    def serves(self, shapes: Shapes) -> bool:
        return shapes == self.shapes

    def ports(self, shapes: Shapes) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """Its inputs and outputs, as they are for shapes that it serves."""
        return self.inputs, self.outputs

    def adapted(self, runner: Runner) -> Runner:
        """A runner of the plan's slots, as one of the model's own inputs, outputs and states."""
        return runner

    def _placed(self, port: Port, slot: int) -> Port:
        roles = tuple(
            Role(number, step.device, kind, position)
            for number, step in enumerate(self.plan)
            for kind, slots in (("input", step.inputs), ("output", step.outputs))
            for position, used in enumerate(slots)
            if used == slot
        )
        alignment, padding = preferred_layout([self.programs[role.step] for role in roles])
        return port._replace(roles=roles, alignment=alignment, padding=padding)

    @property
    def workspace_bytes(self) -> int:
        return sum(program.workspace_bytes for program in self.programs)

    def workspace(self) -> Runner:
        try:
            return self.idle.pop()
        except IndexError:
            pass
        runners: list[Runner] = [
            stage.run if isinstance(stage, UnitStage) else program.runner()
            for stage, program in zip(self.stages, self.programs, strict=True)
        ]
        if self.accelerated:
            pairs = zip(self.stages, runners, strict=True)
            runners = [
                partial(stage.run, run) if isinstance(stage, HostStage) else run for stage, run in pairs
            ]
        if len(runners) == 1 and (self.programs[0].checks_arguments or not self.on_host):
            return self.adapted(runners[0])
        checks = self.on_host and not self.plan.bounds
        return self.adapted(Relay(self.plan, runners, preferred_layout(self.programs), checks))

    def give_back(self, workspace: Runner) -> None:
        if not (self.closed or self.grown):
            self.idle.append(workspace)

    def run_pooled(self, inputs: Inputs, out: Out, request: Request) -> list[np.ndarray]:
        """Run a model without state, in a workspace from the pool."""
        workspace = self.workspace()
        try:
            return self.run(workspace, inputs, out, request)
        finally:
            self.give_back(workspace)

    def run(
        self,
        workspace: Runner,
        inputs: Inputs,
        out: Out,
        request: Request,
        before: Sequence[np.ndarray] = (),
        after: Sequence[np.ndarray] = (),
    ) -> list[np.ndarray]:
        """Run on checked arguments. The state is read from `before` and written to `after`."""
        count = len(self.outputs)
        reads: list = [*map(self._readable, inputs, self.inputs), *before]
        direct: list | None = None
        if out is not None:
            out, direct = self._places(inputs, out)
        if before:
            direct = [*(direct or [None] * count), *after]
        if self.accelerated:
            results = workspace(reads, direct, request)
        else:
            results = self.whole.run(workspace, reads, direct, request)
        del results[count:]
        if out is not None:
            wanted = [
                array if array is None or array is result else fit_out(port, array, result.shape, True)
                for port, array, result in zip(self.outputs, out, results, strict=True)
            ]
            for position, array in enumerate(wanted):
                if array is not None and array is not (result := results[position]):
                    array.write(result) if isinstance(array, Buffer) else np.copyto(array, result)
                    results[position] = array
        return results

    def _accepts(self, buffer: Buffer, port: Port) -> bool:
        return all(self.programs[step].accepts(buffer) for step in port.steps)

    def _readable(self, array: Array, port: Port) -> Array:
        return array.numpy() if isinstance(array, Buffer) and not self._accepts(array, port) else array

    def _places(self, inputs: Inputs, out: Sequence[Array | None]) -> tuple[Out, Out]:
        """Where each output goes, and those of the places that a runner may write to by itself."""
        places, direct = [], []
        for port, array in zip(self.outputs, out, strict=True):
            safe = False
            if array is not None and not port.dynamic:
                array = fit_out(port, array, port.shape, self.elastic)
                safe = self._accepts(array, port) if isinstance(array, Buffer) else usable(array, port)
                safe = safe and not any(overlap(array, source) for source in inputs)
            places.append(array)
            direct.append(array if safe else None)
        return places, direct

    def slots(self, narrow: bool) -> int:
        """How many submitted requests of one priority run at once."""
        if self.plan.states:
            return 1
        on_host = max(1, SCHEDULER.cores // (1 if narrow else self.whole.width or 1))
        units = sum(len(stage.ready()) for stage in self.accelerated)
        # One more than the accelerators, so that the next request is prepared while they work.
        return max(on_host, units + 1)

    def book(self, request: Request) -> None:
        """Give a request its place on its first device, before it has a thread."""
        first = self.stages[0] if self.accelerated else self.whole
        if isinstance(first, HostStage):
            request.thread = id(request)
            first.enter(request)
        elif units := first.ready():
            first.enter(request, units)

    def close(self) -> None:
        self.closed = True
        self.idle.clear()
        for program in self.programs:
            program.close()
        for other in filter(None, (self.spare, self.grown)):
            other.close()
