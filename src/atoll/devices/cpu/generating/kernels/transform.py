"""Small constant matrices applied down and then across each tile of an image: Winograd's two transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE
from atoll.devices.cpu.generating.kernels.patch import Patch, VectorSite
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion import levels
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling
from atoll.devices.fusion.language import I16, Index, Value
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View

# A matrix as a product of sparse ones, first to last, which is how it shares its sums.
Stages = tuple[tuple[tuple[float, ...], ...], ...]


class Side(NamedTuple):
    """One axis of a tile. A long filter is cut into pieces, whose products add up like those of channels."""

    outputs: int
    taps: int  # Of one piece.
    window: int  # The taps of the whole filter. The last piece moves back to end with it.

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def pieces(self) -> int:
        return ceiling(self.window, self.taps)

    @property
    def span(self) -> int:
        """The inputs of the whole tile."""
        return self.outputs + self.window - 1


def operations(stages: Stages) -> int:
    return sum(int(np.count_nonzero(stage)) - len(stage) for stage in stages)


def applied(v: Vectors, stages: Stages, values: Sequence[Value]) -> Sequence[Value]:
    for stage in stages:
        results = []
        for row in stage:
            terms = sorted(
                ((factor, value) for factor, value in zip(row, values, strict=True) if factor),
                key=lambda term: term[0] != 1,
            )
            total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
            for factor, value in terms[1:]:
                total = (
                    total + value
                    if factor == 1
                    else total - value
                    if factor == -1
                    else v.multiply_add(value, factor, total)
                )
            results.append(total)
        values = results
    return values


@dataclass(frozen=True)
class Transform(Kernel):
    """After the free axes come a tile's rows, its columns and the channels.

    Operands: the tiles, then those of `last`. The output may be fewer rows or columns than the matrices give.
    """

    down: Stages
    across: Stages
    last: Recipe
    sides: tuple[Side, Side]
    stops_early = True

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        *tiles, rows, columns, channels = views[-1].shape
        height, width = (side.points for side in self.sides)
        lanes = target.lanes * (2 if views[0].zero is not None else 1)
        each = width * (operations(self.down) + height) + rows * (operations(self.across) + width)
        each += rows * columns * (instructions(self.last) + 1)
        return math.prod(tiles) * ceiling(channels, lanes) * each / PER_CYCLE

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        with v.loops(list(map(operands[-1].end, range(self.free)))) as loop:
            self.tile(v, [operand.at(loop.index) for operand in operands])

    def tile(self, v: Vectors, operands: Sequence[Operand]) -> None:
        lanes = v.lanes * (1 if operands[0].zero is None else 2)  # Levels are transformed as int16.
        for start, count in v.tiles(operands[-1].shape[-1], lanes, overlap=True):
            self.vector(v, operands, start, count, lanes)

    def patch(self, v: Vectors, places: Sequence[tuple[int, int]], count: int, lanes: int = 0) -> Patch:
        sites = [VectorSite(((self.free, y), (self.free + 1, x)), count) for y, x in places]
        return Patch(v, self.free + 2, sites, lanes)

    def channel(self, operand: Operand, start: Index) -> Operand:
        return operand.at([0] * (self.free + 2) + [start])

    def vector(
        self,
        v: Vectors,
        operands: Sequence[Operand],
        start: Index,
        count: int,
        lanes: int = 0,
        amend: Callable[[int, Sequence[Value]], Sequence[Value]] = lambda y, row: row,
    ) -> None:
        """`count` channels of one tile. `amend` may change each row before the last step."""
        source, *here = (self.channel(operand, start) for operand in operands)
        (height, width), (rows, columns) = (side.points for side in self.sides), here[-1].shape[-3:-1]
        quantized, down = source.zero is not None, []
        for x in range(width):
            values: Any = self.patch(v, [(y, x) for y in range(height)], count, lanes).load(source)
            down.append(applied(v, self.down, levels.stored(v, values, I16, 0) if quantized else values))
            v.pin(down[-1][:rows])
        for y in range(rows):
            values = amend(y, applied(v, self.across, [column[y] for column in down])[:columns])
            values = [levels.Stored(value, 0) for value in values] if quantized else values
            self.patch(v, [(y, x) for x in range(columns)], count, lanes).finish(self.last, here, values)


@dataclass(frozen=True)
class Evaluating(Transform):
    """The first transform. Each piece of the filter has a run of the output's channels."""

    def pieces(self, v: Vectors, source: Operand, out: Operand) -> Iterator[tuple[Operand, Operand]]:
        """In a loop, the inputs and the outputs of one piece."""
        (down, across), channels = self.sides, source.shape[-1]
        with v.loops((down.pieces, across.pieces)) as loop:
            y, x = loop.index
            part = self.channel(out, (y * across.pieces + x) * channels)
            starts = (
                v.within(y * down.taps, down.window, down.taps),
                v.within(x * across.taps, across.window, across.taps),
            )
            inputs = source.at([*[0] * self.free, *starts])
            yield inputs, part._replace(shape=(*out.shape[:-1], channels))

    def tile(self, v: Vectors, operands: Sequence[Operand]) -> None:
        for piece in self.pieces(v, operands[0], operands[-1]):
            super().tile(v, piece)
