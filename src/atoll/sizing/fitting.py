"""Whether a plan with room for varying sizes serves some shapes, and where their live values then lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.errors import Misfit
from atoll.sizing import Bounds, Shape, Shapes, evaluated

_REMEMBERED = 1024  # Sets of shapes. Working one out again takes microseconds.
Part = tuple[slice, ...]


class LiveParts(NamedTuple):
    """Where the live values lie, for one value of each symbol."""

    symbols: list[int]
    given: np.ndarray  # The same, as the plan takes them.
    inputs: list[Part]
    outputs: list[tuple[Part, Shape]]


class Fitter:
    """Workspaces refer to this, and not to their instance, which would make a cycle."""

    charge = 0  # The bytes that each run must first reserve, since the data has made the room grow.

    def __init__(self, bounds: Bounds, shapes: Shapes) -> None:
        self.bounds, self.shapes = bounds, shapes
        self.open = {position for position, _, _ in self.bounds.free}
        self.room = list(bounds.room.values())
        self.count = len(bounds.capacities) - len(self.room)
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

    def doubt_a_fault(self, fit: LiveParts, report: np.ndarray) -> None:
        """A size from the data that did not fit may have led to it, even before that size was reported.

        Only a program for the exact shapes can tell whether the inputs are to blame.
        """
        self.settled(fit, report)
        if self.room:
            raise Misfit({})

    def symbols(self, shapes: Shapes) -> list[int] | None:
        """The values that these shapes give to the symbols, if they are from 1 to the capacities."""
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return None
        wanted, symbols = list(map(list, self.shapes)), [0] * self.count
        for position, axis, number in self.bounds.free:
            size = wanted[position][axis] = symbols[number] = symbols[number] or shapes[position][axis]
            if not 0 < size <= self.bounds.capacities[number]:
                return None
        return symbols if wanted == list(map(list, shapes)) else None

    def fit(self, shapes: Shapes) -> LiveParts | None:
        try:
            return self.fits[shapes]
        except KeyError:
            fit = None
        if (symbols := self.symbols(shapes)) is not None:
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
