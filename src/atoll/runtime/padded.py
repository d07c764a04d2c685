"""Running a plan whose tensors have room for varying sizes, on arrays of the live ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.compiler.plan import Plan
from atoll.compiler.ports import Port, Shape
from atoll.devices.protocol import Control, Program, Runner
from atoll.errors import InputError
from atoll.runtime.arrays import Array, Inputs, Out, allocate
from atoll.runtime.instance import Instance, Misfit, Shapes
from atoll.runtime.stages import BRIEF
from atoll.sizing import Bounds, evaluated

_REMEMBERED = 1024  # Sets of shapes. Working one out again takes microseconds.
_AT_ONCE = 1 << 19  # Bytes to copy.
Part = tuple[slice, ...]


class LiveParts(NamedTuple):
    """Where the live values lie, for one value of each symbol."""

    symbols: list[int]
    given: np.ndarray  # The same, as the plan takes them.
    inputs: list[Part]
    outputs: list[tuple[Part, Shape]]


class PaddedInstance(Instance):
    """Its ports have the capacities for shapes."""

    def __init__(self, plan: Plan, programs: Sequence[Program], threads: int, max_idle: int) -> None:
        super().__init__(plan, programs, threads, max_idle)
        self._padder = Padder(plan)
        self.whole.bounded &= self.whole.estimate < BRIEF  # One short run says nothing of the next.

    def holds(self, shapes: Shapes) -> bool:
        return self._padder.symbols(shapes) is not None

    def serves(self, shapes: Shapes) -> bool:
        return self._padder.fit(shapes) is not None if self.plan.open else shapes == self.shapes

    def ports(self, shapes: Shapes) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        if not self.plan.open or (fit := self._padder.fit(shapes)) is None:
            return self.inputs, self.outputs
        outputs = [shape for _, shape in fit.outputs]
        return tuple(map(_resized, self.inputs, shapes)), tuple(map(_resized, self.outputs, outputs))

    @property
    def workspace_bytes(self) -> int:
        ports = [*(self.inputs[position] for position in self._padder.open), *self.outputs]
        return super().workspace_bytes + sum(math.prod(port.shape) * port.dtype.itemsize for port in ports)

    def replace(self, old: Instance) -> None:
        self._padder.charge = self.workspace_bytes
        super().replace(old)

    def adapted(self, runner: Runner) -> Runner:
        checks = len(self.programs) == 1 and self.programs[0].checks_arguments
        return _Workspace(self._padder, runner, checks).run

    def _places(self, inputs: Inputs, out: Sequence[Array | None]) -> tuple[Out, Out]:
        return list(out), [None] * len(out)


class Padder:
    """Workspaces refer to this, and not to their instance, which would make a cycle."""

    charge = 0  # The bytes that each run must first reserve, since the data has made the room grow.

    def __init__(self, plan: Plan) -> None:
        assert plan.bounds is not None
        self.bounds: Bounds = plan.bounds
        self.inputs, self.outputs, self.states = plan.inputs, plan.outputs, len(plan.states)
        self.shapes = tuple(port.shape for port in plan.inputs)
        self.open = {position for position, _, _ in self.bounds.free}
        self.count = len({number for _, _, number in self.bounds.free})
        self.room = self.bounds.capacities[self.count :]  # Of the sizes from the data.
        self.rooms = [tuple(room for axis in axes for _, room in axis) for axes in self.bounds.outputs]
        self.gapless = [self._is_gapless(axes) for axes in self.bounds.outputs]
        self.fits: dict[Shapes, LiveParts | None] = {}
        self._settled: dict[tuple[int, ...], list[tuple[Part, Shape]]] = {}

    def _is_gapless(self, axes: Sequence[Sequence[tuple[int, int]]]) -> bool:
        """Whether only an output's outermost size varies."""
        sizes = [step for axis in axes for step, room in axis if room > 1]
        return all(self.bounds.steps[step][0] == "=" for step in sizes[1:])

    def settled(self, fit: LiveParts, report: np.ndarray) -> list[tuple[Part, Shape]]:
        """Where the outputs lie, with the sizes that the data gave."""
        well, *needed = report[: 1 + len(self.room)].tolist()
        if well and not needed:
            return fit.outputs
        if not well or (found := self._settled.get(key := (*fit.symbols, *needed))) is None:
            short = {number: size for number, size in enumerate(needed) if size > self.room[number]}
            if short or not well or min(needed) < 0:
                raise Misfit(short)
            values = evaluated(self.bounds.steps, key)
            if any(values[guard] < 0 for guard in self.bounds.late_guards):
                raise Misfit({})
            self._settled = {} if len(self._settled) >= _REMEMBERED else self._settled
            found = self._settled[key] = self._parts(values)
        return found

    def symbols(self, shapes: Shapes) -> list[int] | None:
        """The values that these shapes give to the symbols, if they are within the capacities."""
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return None
        wanted, symbols = list(map(list, self.shapes)), [0] * self.count
        for position, axis, number in self.bounds.free:
            size = wanted[position][axis] = symbols[number] = symbols[number] or shapes[position][axis]
            if size > self.bounds.capacities[number]:
                return None
        return symbols if wanted == list(map(list, shapes)) else None

    def fit(self, shapes: Shapes) -> LiveParts | None:
        try:
            return self.fits[shapes]
        except KeyError:
            fit = None
        if (symbols := self.symbols(shapes)) is not None and all(symbols):
            values = evaluated(self.bounds.steps, [*symbols, *self.room])
            if all(values[guard] >= 0 for guard in self.bounds.guards):
                parts = [tuple(map(slice, shape)) for shape in shapes]
                fit = LiveParts(symbols, np.array(symbols or [0], np.int32), parts, self._parts(values))
        if len(self.fits) >= _REMEMBERED:
            self.fits = {}
        self.fits[shapes] = fit
        return fit

    def _parts(self, values: Sequence[int]) -> list[tuple[Part, Shape]]:
        return [
            (
                tuple([slice(values[step]) for axis in axes for step, _ in axis]),
                tuple([math.prod([values[step] for step, _ in axis]) for axis in axes]),
            )
            for axes in self.bounds.outputs
        ]


class _Workspace:
    """A runner of the model's own inputs and outputs, which the states follow. Those are never padded.

    With no `control` it is on the fast path. There it checks its arguments, and gives None unless they fit.
    """

    def __init__(self, padder: Padder, runner: Runner, checks: bool) -> None:
        self._padder, self._runner, self._checks = padder, runner, checks
        ports = padder.inputs
        self._holders = [(at, allocate(ports[at].shape, ports[at].dtype)) for at in sorted(padder.open)]
        self._report = np.zeros(padder.bounds.reported, np.int32)
        # A large output with no gaps is new for each run, and the caller may get its start without a copy.
        self._places = [
            None
            if gapless and math.prod(port.shape) * port.dtype.itemsize > _AT_ONCE
            else allocate(port.shape, port.dtype)
            for port, gapless in zip(padder.outputs, padder.gapless, strict=True)
        ]

    def run(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray] | None:
        padder = self._padder
        count, given = len(padder.inputs), len(padder.outputs)
        if control is not None:
            fit = padder.fit(tuple([array.shape for array in inputs[:count]]))
        elif (fit := self._known(inputs, outputs)) is None:
            return None
        if fit is None:
            raise Misfit({})
        reads = list(inputs)
        reads.insert(count, fit.given)
        for at, holder in self._holders:
            reads[at] = holder
            _copy(holder[fit.inputs[at]], inputs[at], control)
        if control is not None and control.reserve and padder.charge:
            control.reserve(padder.charge)
        try:
            results, parts = self._padded(fit, reads, outputs, control)
        except Misfit:
            if control is None:
                return None
            raise
        for at, (part, shape) in enumerate(parts):
            live = results[at].reshape(padder.rooms[at])[part or ...]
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
        padder, given = self._padder, len(self._padder.outputs)
        after = [None] * padder.states if outputs is None else outputs[given:]
        self._report.fill(0)
        self._report[0] = 1
        try:
            results = self._runner(reads, [*self._places, self._report, *after], control)
        except InputError:
            padder.settled(
                fit, self._report
            )  # A size that did not fit may have led to an index that does not.
            raise
        if results is None:  # It has refused an input that is not padded.
            raise Misfit({})
        return results, padder.settled(fit, results[given])

    def _known(self, inputs: Sequence[object], outputs: Sequence[object] | None) -> LiveParts | None:
        """Only for shapes that the net has brought here before, since it may have better code for others."""
        padder, shapes = self._padder, []
        if not self._checks or len(inputs) != len(padder.inputs) + padder.states:
            return None
        for array, port in zip(inputs, padder.inputs, strict=False):
            if type(array) is not np.ndarray or array.dtype != port.dtype:
                return None
            shapes.append(array.shape)
        fit = padder.fits.get(tuple(shapes))
        if fit is None or outputs is None:
            return fit
        if len(outputs) != len(padder.outputs) + padder.states:
            return None
        for out, port, (_, shape) in zip(outputs, padder.outputs, fit.outputs, strict=False):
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
