"""Running a plan whose tensors have room for varying sizes, on arrays of the live ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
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
        return self._padder.adapted(runner)

    def _places(self, inputs: Inputs, out: Sequence[Array | None]) -> tuple[Out, Out]:
        return list(out), [None] * len(out)


class Padder:
    """Workspaces refer to this, and not to their instance, which would make a cycle."""

    charge = 0  # The bytes that each run must first reserve, since the data has made the room grow.

    def __init__(self, plan: Plan) -> None:
        assert plan.bounds is not None
        self.bounds: Bounds = plan.bounds
        self.inputs, self.outputs, self._states = plan.inputs, plan.outputs, len(plan.states)
        self.shapes = tuple(port.shape for port in plan.inputs)
        self.open = {position for position, _, _ in self.bounds.free}
        self._count = len({number for _, _, number in self.bounds.free})
        self._room = self.bounds.capacities[self._count :]  # Of the sizes from the data.
        self._rooms = [tuple(room for axis in axes for _, room in axis) for axes in self.bounds.outputs]
        self._fits: dict[Shapes, LiveParts | None] = {}

    def adapted(self, runner: Runner) -> Runner:
        inputs = [
            allocate(port.shape, port.dtype) if position in self.open else None
            for position, port in enumerate(self.inputs)
        ]
        outputs = [allocate(port.shape, port.dtype) for port in self.outputs]
        sizes, report = (np.zeros(count, np.int32) for count in (max(self._count, 1), self.bounds.reported))
        return partial(self._run, runner, [*inputs, sizes], [*outputs, report])

    def _run(
        self,
        runner: Runner,
        holders: list[np.ndarray | None],
        places: list[np.ndarray],
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray]:
        """The states follow the model's own inputs and outputs, and are never padded."""
        count, given = len(self.inputs), len(self.outputs)
        fit = self.fit(tuple([array.shape for array in inputs[:count]]))
        if fit is None:
            raise Misfit({})
        reads, report = [], places[-1]
        for holder, part, array in zip(holders, fit.inputs, (*inputs[:count], fit.given), strict=True):
            if holder is not None:
                holder[part] = array
            reads.append(array if holder is None else holder)
        after = [None] * self._states if outputs is None else outputs[given:]
        if self._room:
            report[:] = 0
            report[0] = 1
            if control is not None and control.reserve and self.charge:
                control.reserve(self.charge)
        try:
            results = runner([*reads, *inputs[count:]], [*places, *after], control)
        except InputError:
            self._settled(fit, report)  # A size that did not fit may have led to an index that does not.
            raise
        lives = zip(places, self._rooms, self._settled(fit, report).outputs, strict=False)
        cut = [place.reshape(room)[part or ...].copy().reshape(shape) for place, room, (part, shape) in lives]
        return cut + results[given + 1 :]

    def _settled(self, fit: LiveParts, report: np.ndarray) -> LiveParts:
        """With the sizes that the data gave."""
        if not self._room:
            if not report[0]:
                raise Misfit({})
            return fit
        well, *needed = report[: 1 + len(self._room)].tolist()
        short = {number: size for number, size in enumerate(needed) if size > self._room[number]}
        if short or not well or min(needed) < 0:
            raise Misfit(short)
        values = evaluated(self.bounds.steps, [*fit.symbols, *needed])
        if any(values[guard] < 0 for guard in self.bounds.late_guards):
            raise Misfit({})
        return fit._replace(outputs=self._parts(values))

    def symbols(self, shapes: Shapes) -> list[int] | None:
        """The values that these shapes give to the symbols, if they are within the capacities."""
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return None
        wanted, symbols = list(map(list, self.shapes)), [0] * self._count
        for position, axis, number in self.bounds.free:
            size = wanted[position][axis] = symbols[number] = symbols[number] or shapes[position][axis]
            if size > self.bounds.capacities[number]:
                return None
        return symbols if wanted == list(map(list, shapes)) else None

    def fit(self, shapes: Shapes) -> LiveParts | None:
        try:
            return self._fits[shapes]
        except KeyError:
            fit = None
        if (symbols := self.symbols(shapes)) is not None and all(symbols):
            values = evaluated(self.bounds.steps, [*symbols, *self._room])
            if all(values[guard] >= 0 for guard in self.bounds.guards):
                parts = [tuple(map(slice, shape)) for shape in shapes]
                fit = LiveParts(
                    symbols, np.array(symbols or [0], np.int32), [*parts, (slice(None),)], self._parts(values)
                )
        if len(self._fits) >= _REMEMBERED:
            self._fits = {}
        self._fits[shapes] = fit
        return fit

    def _parts(self, values: Sequence[int]) -> list[tuple[Part, Shape]]:
        return [
            (
                tuple([slice(values[step]) for axis in axes for step, _ in axis]),
                tuple([math.prod([values[step] for step, _ in axis]) for axis in axes]),
            )
            for axes in self.bounds.outputs
        ]


def _resized(port: Port, shape: Shape) -> Port:
    return port if port.shape == shape else port._replace(shape=shape)
