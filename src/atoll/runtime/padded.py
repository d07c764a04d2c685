"""Running a plan whose tensors have room for varying sizes, on arrays of the live ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from atoll.compiler.plan import Plan
from atoll.compiler.ports import Port, Shape
from atoll.devices.protocol import Control, Program, Runner
from atoll.errors import InputError, Misfit
from atoll.runtime.arrays import Array, Inputs, Out, allocate
from atoll.runtime.instance import Instance, Shapes
from atoll.runtime.stages import BRIEF
from atoll.sizing.fitting import Fitter, LiveParts, Part

_AT_ONCE = 1 << 19  # Bytes to copy.


class PaddedInstance(Instance):
    """Its ports have the capacities for shapes."""

    def __init__(self, plan: Plan, programs: Sequence[Program], threads: int, max_idle: int) -> None:
        super().__init__(plan, programs, threads, max_idle)
        assert plan.bounds is not None
        self._fitter = Fitter(plan.bounds, self.shapes)
        self.whole.bounded &= self.whole.estimate < BRIEF  # One short run says nothing of the next.

    def holds(self, shapes: Shapes) -> bool:
        return self._fitter.symbols(shapes) is not None

    def serves(self, shapes: Shapes) -> bool:
        return self._fitter.fit(shapes) is not None if self.plan.open else shapes == self.shapes

    def ports(self, shapes: Shapes) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        if not self.plan.open or (fit := self._fitter.fit(shapes)) is None:
            return self.inputs, self.outputs
        outputs = [shape for _, shape in fit.outputs]
        return tuple(map(_resized, self.inputs, shapes)), tuple(map(_resized, self.outputs, outputs))

    @property
    def workspace_bytes(self) -> int:
        ports = [*(self.inputs[position] for position in self._fitter.open), *self.outputs]
        return super().workspace_bytes + sum(math.prod(port.shape) * port.dtype.itemsize for port in ports)

    def replace(self, old: Instance) -> None:
        self._fitter.charge = self.workspace_bytes
        super().replace(old)

    def adapted(self, runner: Runner) -> Runner:
        if self.programs[0].pads_itself:
            return runner
        checks = len(self.programs) == 1 and self.programs[0].checks_arguments
        return _Workspace(self.plan, self._fitter, runner, checks).run

    def _places(self, inputs: Inputs, out: Sequence[Array | None]) -> tuple[Out, Out]:
        return list(out), [None] * len(out)


class _Workspace:
    """A runner of the model's own inputs and outputs, which the states follow. Those are never padded.

    With no `control` it is on the fast path. There it checks its arguments, and gives None unless they fit.
    """

    def __init__(self, plan: Plan, fitter: Fitter, runner: Runner, checks: bool) -> None:
        self._fitter, self._runner, self._checks = fitter, runner, checks
        ports = self._inputs = plan.inputs
        self._outputs, self._states = plan.outputs, len(plan.states)
        self._holders = [(at, allocate(ports[at].shape, ports[at].dtype)) for at in sorted(fitter.open)]
        self._report = np.zeros(fitter.bounds.reported, np.int32)
        # A large output with no gaps is new for each run, and the caller may get its start without a copy.
        self._places = [
            None
            if gapless and math.prod(port.shape) * port.dtype.itemsize > _AT_ONCE
            else allocate(port.shape, port.dtype)
            for port, gapless in zip(self._outputs, fitter.gapless, strict=True)
        ]

    def run(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray] | None:
        fitter = self._fitter
        count, given = len(self._inputs), len(self._outputs)
        if control is not None:
            fit = fitter.fit(tuple([array.shape for array in inputs[:count]]))
        elif (fit := self._known(inputs, outputs)) is None:
            return None
        if fit is None:
            raise Misfit({})
        reads = [*inputs[:count], fit.given, *inputs[count:]]
        for at, holder in self._holders:
            reads[at] = holder
            _copy(holder[fit.inputs[at]], inputs[at], control)
        if control is not None and control.reserve and fitter.charge:
            control.reserve(fitter.charge)
        try:
            results, parts = self._padded(fit, reads, outputs, control)
        except Misfit:
            if control is None:
                return None
            raise
        for at, (part, shape) in enumerate(parts):
            live = results[at].reshape(fitter.rooms[at])[part or ...]
            out = None if outputs is None else outputs[at]
            if out is None and self._places[at] is None and 2 * live.size >= results[at].size:
                results[at] = live.reshape(shape)
            else:
                results[at] = out = np.empty(shape, live.dtype) if out is None else out
                _copy(out.reshape(live.shape), live, control)
        del results[given]
        return results

    def _padded(
        self,
        fit: LiveParts,
        reads: list[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> tuple[list[np.ndarray], list[tuple[Part, Shape]]]:
        fitter, given = self._fitter, len(self._outputs)
        after = [None] * self._states if outputs is None else outputs[given:]
        self._report.fill(0)
        self._report[0] = 1
        try:
            results = self._runner(reads, [*self._places, self._report, *after], control)
        except InputError:
            fitter.doubt_a_fault(fit, self._report)
            raise
        if results is None:  # It has refused an input that is not padded.
            raise Misfit({})
        return results, fitter.settled(fit, results[given])

    def _known(self, inputs: Sequence[object], outputs: Sequence[object] | None) -> LiveParts | None:
        """Only for shapes that the net has brought here before, since it may have better code for others."""
        fitter, shapes = self._fitter, []
        if not self._checks or len(inputs) != len(self._inputs) + self._states:
            return None
        for array, port in zip(inputs, self._inputs, strict=False):
            if type(array) is not np.ndarray or array.dtype != port.dtype:
                return None
            shapes.append(array.shape)
        fit = fitter.fits.get(tuple(shapes))
        if fit is None or outputs is None:
            return fit
        if len(outputs) != len(self._outputs) + self._states:
            return None
        for out, port, (_, shape) in zip(outputs, self._outputs, fit.outputs, strict=False):
            plain = (
                type(out) is np.ndarray and (out.shape, out.dtype) == (shape, port.dtype) and out.flags.carray
            )
            if out is not None and (port.dynamic or not plain):
                return None
        return fit


def _copy(target: np.ndarray, source: np.ndarray, control: Control | None) -> None:
    """A large array goes in parts, between which the request is attended to."""
    if source.nbytes <= _AT_ONCE or control is None:
        target[...] = source
        return
    step = _AT_ONCE * len(source) // source.nbytes
    for start in range(0, len(source), step or 1):
        control.check()
        part = slice(start, start + step) if step else start
        _copy(target[part], source[part], control)


def _resized(port: Port, shape: Shape) -> Port:
    return port if port.shape == shape else port._replace(shape=shape)
