"""Float Winograd's transforms, guarded so that no value spoils an output whose window does not hold it.

Every output of a tile takes rounding errors as large as the tile's largest input makes them. So the first
transform gives each tile a verdict, from that tile's inputs alone, and the second takes the direct sum where
some window is far smaller than the rest. A window of nothing but zeros is common, and is simply cleared.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE
from atoll.devices.cpu.generating.kernels.patch import Patch, VectorSite, cover
from atoll.devices.cpu.generating.kernels.transform import Evaluating, Side, Stages, Transform, applied
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Operand, ceiling
from atoll.devices.fusion.language import F32, I32, Index, Pointer, Value
from atoll.devices.fusion.views import View

# A verdict is one of these, then for each output a word of ones, or of zeros if its window is empty.
SOUND, HAS_EMPTY, DIRECT = range(3)
_CALM = 64.0  # A tile's mean square over that of a central pixel, below which it needs no closer look.
_SPREAD = 6 << 23  # In a float's bits: a window's largest value may be 2^6 times below the tile's.
_CENTRAL_SPREAD = 10 << 23  # Likewise for a central pixel's length. A zero tap may hide the largest value.
_HUGE = 127 + 50 << 23  # The bits of 2^50. With larger inputs a product might overflow.
_GENTLE_POINTS = 8
_LEAST_TAP = 2.0**-20  # Of a filter's largest. A tap that comes back smaller was zero.


def verdict_words(down: Side, across: Side) -> int:
    """In whole cache lines. It includes room to work the verdict out."""
    return ceiling(1 + down.span * across.outputs, 16) * 16


def is_rough(side: Side) -> bool:
    """The longest scheme rounds twice as much as the others, even where one value stands alone."""
    return side.points > _GENTLE_POINTS


def _centres(side: Side) -> range:
    """Places along an axis of a tile such that every window holds one."""
    return range(side.span // 2 - (side.outputs > 1), side.span // 2 + 1)


def _watched(stages: Stages) -> dict[int, float]:
    """Points along an axis, of which any large input makes some large, and how much each amplifies a square.

    Of six points or more, one of each opposite pair will do. Large inputs that leave the centre small
    cancel in all of those only in ratios that data does not have.
    """
    if not stages:
        return {0: 1.0}
    matrix = functools.reduce(np.matmul, map(np.array, reversed(stages)))
    points = (0, *range(1, len(matrix), 2)) if len(matrix) >= 6 else range(len(matrix))
    return {point: float(matrix[point] @ matrix[point]) for point in points}


@dataclass(frozen=True)
class Surveying(Evaluating):
    """The first transform. Operands: the tiles, how much each channel counts, the verdicts, the output."""

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        *tiles, height, width, channels = views[-1].shape
        looking = math.prod(tiles) * (ceiling(channels, target.lanes) + 1) * height * width
        return super().cycles(target, views) + looking / PER_CYCLE

    def multiplies_floats(self, operands: Sequence[Operand]) -> bool:
        return True

    def tile(self, v: Vectors, operands: Sequence[Operand]) -> None:
        source, gains, verdict, out = operands
        super().tile(v, operands)
        (height, width), channels = out.shape[self.free : -1], source.shape[-1]
        centres = list(itertools.product(_centres(self.sides[0]), _centres(self.sides[1])))
        down, across = _watched(self.down), _watched(self.across)
        # A corner enters only the one output whose window holds it.
        corners = set(itertools.product((0, height - 1), (0, width - 1)))
        points = [point for point in itertools.product(down, across) if point not in corners]
        count, pieces = min(channels, v.lanes), range(0, out.shape[-1], channels)
        with v.loop(channels, [v.constant(0, F32, v.lanes)] * (1 + len(centres)), step=count) as loop:
            start = v.within(loop.index, channels, count)
            [gain] = self.patch(v, [(0, 0)], count).load(self.channel(gains, start))
            watched = self.patch(v, points, count)
            first, *others = (x for piece in pieces for x in watched.load(self.channel(out, start + piece)))
            squares = functools.reduce(lambda total, x: v.multiply_add(x, x, total), others, first * first)
            values = [x * gain for x in self.patch(v, centres, count).load(self.channel(source, start))]
            factors = [(squares * gain, gain), *zip(values, values, strict=True)]
            loop.values = [
                v.multiply_add(*pair, total) for pair, total in zip(factors, loop.values, strict=True)
            ]
        total, *central = loop.values
        total = v.across([total], Value.__add__).part(0, 1) * (
            1 / _CALM / len(pieces) / sum(down[y] * across[x] for y, x in points)
        )
        squares, words = v.across(central, Value.__add__).part(0, len(central)), verdict.pointer.view(I32)
        words[0] = SOUND
        with v.when(v.any(~(total < squares))):  # As it does for an infinity, a NaN and a tile of zeros.
            self._judge(v, source, gains, v.sqrt(squares).view(I32), words)

    def _judge(self, v: Vectors, source: Operand, gains: Operand, central: Value, words: Pointer) -> None:
        """By the size of each window's largest value. As integers, sizes keep their order, with NaN last."""
        height, width, channels = source.shape[self.free :]
        (rows, columns), count = (side.outputs for side in self.sides), min(channels, v.lanes)
        with v.loop(height) as row:
            with v.loop(channels, [v.constant(0, I32, v.lanes)] * width, step=count) as loop:
                start = v.within(loop.index, channels, count)
                [gain] = self.patch(v, [(0, 0)], count).load(self.channel(gains, start))
                here = self.channel(source, start).at([0] * self.free + [row.index])
                values = self.patch(v, [(0, x) for x in range(width)], count).load(here)
                sizes = [v.abs(value * gain).view(I32) for value in values]
                loop.values = list(map(v.maximum, loop.values, sizes))
            runs = [
                functools.reduce(v.maximum, loop.values[x : x + self.sides[1].window]) for x in range(columns)
            ]
            for x, used in cover(columns, v.lanes, overlap=False):
                largest = v.across(runs[x : x + used], v.maximum).part(0, used)
                (words + 1 + x + row.index * columns).store(largest)
        shifted = [(words + 1 + tap * columns).load(rows * columns) for tap in range(height - rows + 1)]
        windows = functools.reduce(v.maximum, shifted)
        halving = windows.padded(1 << (windows.lanes - 1).bit_length())
        largest, empty = v.across([halving], v.maximum).part(0, 1), windows == 0
        rough = any(map(is_rough, self.sides))
        felt = largest + (rough << 23)
        spoiled = v.any(~empty & (windows < felt - _SPREAD)) | (largest > _HUGE)
        spoiled |= v.any(((central != 0) | rough) & (central < felt - _CENTRAL_SPREAD))
        (words + 1).store(v.where(empty, v.constant(0, I32), -1))
        words[0] = v.where(spoiled, DIRECT, v.where(v.any(empty), v.constant(HAS_EMPTY, I32), SOUND))


@dataclass(frozen=True)
class Mending(Transform):
    """The second transform. Operands: the products, the verdicts, each tile's first input, the sets of
    transformed filters, and those of `last`.

    With a `recovery`, the direct sum works each filter back out of its transformed form, and so needs no
    weights of its own. Without one, the filters are the model's own.
    """

    # From a filter's first three points and its last to its taps: down, across.
    recovery: tuple[Stages, Stages] | None
    depth: int
    strides: tuple[int, ...]  # Of the input's rows, columns and channels.
    # The `Blocks` of each set of filters: [point, block, depth, channel], or [block, tap, depth, channel].
    sets: tuple[tuple[int, int, int], ...]

    def tile(self, v: Vectors, operands: Sequence[Operand]) -> None:
        products, verdict, image, *rest = operands
        filters, last, words = rest[: len(self.sets)], rest[len(self.sets) :], verdict.pointer.view(I32)
        found, columns = words[0], self.sides[1].outputs

        def clear(y: int, row: Sequence[Value]) -> Sequence[Value]:
            def cleared() -> list[Value]:
                return [
                    (value.view(I32) & words[1 + y * columns + x]).view(F32) for x, value in enumerate(row)
                ]

            return v.amended(found != SOUND, row, cleared)

        with v.when(found != DIRECT):
            for start, count in v.tiles(last[-1].shape[-1], v.lanes, overlap=True):
                self.vector(v, [products, *last], start, count, amend=clear)
        with v.when(found == DIRECT), v.flushing(True):
            for start, count in v.tiles(last[-1].shape[-1], v.lanes):
                self._directly(v, image.pointer, filters, last, start, count)

    def _directly(
        self,
        v: Vectors,
        image: Pointer,
        filters: Sequence[Operand],
        last: Sequence[Operand],
        start: Index,
        count: int,
    ) -> None:
        """One vector of channels of a whole tile."""
        rows, columns = last[-1].shape[self.free : -1]
        sums, lanes = v.reserve(F32, rows * columns * v.lanes), v.lanes
        strides = columns * lanes, lanes
        with v.loop(rows * columns) as loop:
            (sums + loop.index * lanes).store(v.constant(0, F32, lanes))
        weights, step, point = self._find(v, filters, v.value(start))
        with v.loop(self.depth) as level:
            taps = self._taps(v, weights + level.index * step, point)
            with v.loop(rows) as row:
                corner, held = (
                    image.at((row.index, 0, level.index), self.strides),
                    sums + row.index * strides[0],
                )
                totals = [(held + x * lanes).load(lanes) for x in range(columns)]
                read = functools.cache(lambda *place: corner.at(place, self.strides).load().splat(lanes))
                for (down, across), tap in taps.items():
                    totals = [
                        v.multiply_add(read(down, x + across), tap, total) for x, total in enumerate(totals)
                    ]
                for x, total in enumerate(totals):
                    (held + x * lanes).store(total)
        with v.loops((rows, columns)) as output:
            here = [each.at([0] * self.free + [*output.index, start]) for each in last]
            total = sums.at(output.index, strides).load(lanes)
            Patch(v, self.free + 2, [VectorSite((), count)]).finish(self.last, here, [total])

    def _find(self, v: Vectors, filters: Sequence[Operand], channel: Value) -> tuple[Pointer, Value, Value]:
        """Where a channel's transformed filter starts, and its strides along the depth and the points."""
        found: list[Value] = []
        for (first, number, width), operand in zip(self.sets, filters, strict=True):
            step, place = ceiling(width, v.lanes) * v.lanes, channel - first
            blocks, points = (1, number) if self.recovery else (math.prod(s.window for s in self.sides), 1)
            pointer = operand.pointer + place / width * (blocks * self.depth * step) + place % width
            own = [v.value(each) for each in (pointer, step, points * self.depth * step)]
            found = [v.where(place >= 0, *pair) for pair in zip(own, found, strict=True)] if found else own
        return found[0].pointer(filters[0].pointer.dtype), found[1], found[2]

    def _taps(self, v: Vectors, weights: Pointer, point: Value) -> dict[tuple[int, int], Value]:
        height, width = (side.points if self.recovery else side.window for side in self.sides)

        def load(y: int, x: int) -> Value:
            return (weights + point * (y * width + x)).load(v.lanes).to(F32)

        if not self.recovery:
            return {(y, x): load(y, x) for y in range(height) for x in range(width)}
        down, across = self.recovery
        ys, xs = ((0, 1, 2, size - 1) if size > 1 else (0,) for size in (height, width))
        columns = [applied(v, down, [load(y, x) for y in ys]) for x in xs]
        rows = [applied(v, across, row) for row in zip(*columns, strict=True)]
        taps = {(y, x): tap for y, row in enumerate(rows) for x, tap in enumerate(row)}
        least = functools.reduce(v.at_least, map(v.abs, taps.values())) * _LEAST_TAP
        # Those at the corners come back exactly.
        return {at: v.where(v.abs(tap) < least, 0, tap) if 1 in at else tap for at, tap in taps.items()}
