"""Depthwise convolution, through a ring of rows that stays in the nearest cache.

One block of channels goes down the image at a time. Each input row is made once, by an expression that may
start with a whole convolution, and enters the ring in the form that the multiplier wants. The ring's margins
hold zero, so the windows need no edge cases. The expanded tensor of an inverted residual block, the largest
in such networks, is thus never stored.

With a byte dot product, each 32-bit lane of the ring holds its channel's last four rows, a dilation apart.
A 3x3 window is then three instructions, and the ring is one row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE
from atoll.devices.cpu.generating.kernels.fetching import Pass
from atoll.devices.cpu.generating.kernels.patch import GROUP, Patch, VectorSite, cover
from atoll.devices.cpu.generating.kernels.tile import Contraction
from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion import levels
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling
from atoll.devices.fusion.language import F32, I32, I64, U64, Index, Pointer, Value
from atoll.devices.fusion.needs import Stop
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View
from atoll.operators.geometry import Axis

_COLUMN, _CHANNEL = 3, 4  # Of the outputs. What feeds the ring has the window's rows before these.
_MOST_COLUMNS = 8
_UNROLLED = 96  # Products in a tile, past which the window's rows stay a loop.
_ROW_CYCLES = 40
_MOST_PASSES = 16  # With more rows than this, waiting once for a block of weights does not matter.


@dataclass(frozen=True)
class Depthwise(Kernel):
    """The free axes are image, block of channels and output row.

    Operands: the contraction's if there is one, those of `feed`, the number of each window's first row, the
    ring, the weights by row group, column and channel, the sums' initial values, and those of `last`.
    """

    contraction: Contraction | None
    feed: Recipe
    product: Multiplier
    zero: int | None  # What real zero is in the ring's bytes or integers. None if the model's type is float.
    rows: Axis
    columns: Axis
    width: int
    last: Recipe
    terms: int = 1  # Weights of nine bits are each the sum of two bytes, which follow as groups of their own.
    stops_early = True

    @property
    def stopping_axes(self) -> int:
        return _COLUMN + 1

    @property
    def _fed(self) -> int:
        """How many of the first operands feed the ring."""
        return (self.contraction.operands if self.contraction else 0) + self.feed.operands

    def stop_in(self, place: int, stop: Stop) -> Stop | None:
        if place < self._fed:
            return stop.spread(_COLUMN + 1, self.columns.stride, self.columns.span - self.columns.before)
        return stop if place > self._fed + 1 else None

    @property
    def groups(self) -> int:
        return ceiling(self.rows.taps, self.product.group)

    def ring_shape(self, lanes: int) -> tuple[int, int, int]:
        group, dilation, columns = self.product.group, self.rows.dilation, self.columns
        slots = max((self.groups - 1) * group * dilation + 1, dilation if group > 1 else 1)
        return slots, columns.before + columns.size + columns.after, ceiling(self.width, lanes) * lanes

    def _tile(self) -> int:
        """Output columns at a time."""
        count = self.columns.outputs
        sizes = range(min(count, _MOST_COLUMNS), 0, -1)
        return min(sizes, key=lambda size: ceiling(count, size) * (max(size, 6) + 1))

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        images, blocks, outputs = views[-1].shape[:3]
        vectors, tile = ceiling(self.width, target.lanes), self._tile()
        feeding = _ROW_CYCLES + self.columns.size * vectors * (instructions(self.feed) + 3) / PER_CYCLE
        if self.contraction:
            feeding += self.contraction.rows(target, self.columns.size).cycles
        products = self.terms * self.groups * self.columns.taps
        window = products * max(tile * self.product.cycles, self.product.latency)
        window += tile * instructions(self.last) / PER_CYCLE
        reading = ceiling(self.columns.outputs, tile) * vectors * window
        fed = min(self.rows._replace(outputs=outputs).reach, self.rows.size)
        return images * blocks * (fed * feeding + outputs * reading)

    def multiplies_floats(self, operands: Sequence[Operand]) -> bool:
        return self.zero is None

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        (images, blocks, live), outputs = map(operands[-1].end, range(3)), operands[-1].shape[2]
        split = self._fed
        slots, columns, channels = self.ring_shape(v.lanes)
        ring, rows, before = operands[split + 1].pointer, self.rows, self.columns.before
        for start, stop in ((0, before), (before + self.columns.size, columns)):
            if start < stop:
                with (
                    v.loop(slots) as slot,
                    v.loop(stop * channels, start=start * channels, step=v.lanes) as loop,
                ):
                    (ring + slot.index * (columns * channels) + loop.index).store(self._blank(v))

        end = operands[-1].stops.get(_COLUMN)
        reach = None if end is None else (end - 1) * self.columns.stride + self.columns.span
        whole = outputs == rows.outputs and rows.size <= _MOST_PASSES

        def row_at(index: Index) -> Pointer:
            return ring + (_remainder(v, index, slots) * (columns * channels) if slots > 1 else 0)

        with v.loops((images, blocks)) as block:
            here = [operand.at(block.index) for operand in operands]
            top = here[split].pointer[0].to(I64)
            with v.loop((live - 1) * rows.stride + rows.span) as loop:
                row = v.value(v.hidden(loop.index))
                into = row_at(row) + before * channels
                earlier = (
                    row_at(row + (slots - rows.dilation % slots)) + before * channels
                    if self.product.group > 1
                    else into
                )
                inside = (top + row >= 0) & (top + row < rows.size)
                with v.when(inside):
                    # A window of one row has no stride of its own to say how far apart rows are.
                    moves = [
                        row * (each.strides[3] or each.strides[2] // rows.stride) for each in here[:split]
                    ]
                    fed = [
                        each._replace(pointer=each.pointer + move)
                        for each, move in zip(here, moves, strict=False)
                    ]
                    self._feed(v, fed, into, earlier, Pass(top + row, 1, rows.size) if whole else None, reach)
                if rows.before or rows.after:
                    with v.when(~inside), v.loop(self.columns.size * channels, step=v.lanes) as blank:
                        self._enter(v, self._blank(v), into + blank.index, earlier + blank.index)
                past = row - (rows.span - 1)
                with v.when((past >= 0) & (_remainder(v, past, rows.stride) == 0)):
                    output = (past.to(U64) / rows.stride).to(I64)
                    self._read(
                        v, [operand.at((0, 0, output)) for operand in here[split + 2 :]], row, row_at, end
                    )

    def _blank(self, v: Vectors) -> Value:
        if self.product.group == 1:
            return v.constant(0, self.product.sums, v.lanes)
        return v.constant(self.zero, self.product.inputs, 4 * v.lanes).view(I32)

    def _enter(self, v: Vectors, value: Value, into: Pointer, earlier: Pointer) -> None:
        into.store(value if self.product.group == 1 else v.shift_in(earlier.load(v.lanes), value))

    def _enter_bytes(self, v: Vectors, packed: Value, count: int, into: Pointer, earlier: Pointer) -> None:
        """As `_enter`, for so many vectors that one register holds."""
        for start in range(0, count * v.lanes, v.lanes):
            old = (earlier + start).load(v.lanes).view(packed.dtype)
            order = [at + 1 if at % 4 < 3 else old.lanes + start + at // 4 for at in range(old.lanes)]
            (into + start).store(old.shuffle(order, packed).view(I32))

    def _feed(
        self,
        v: Vectors,
        operands: Sequence[Operand],
        into: Pointer,
        earlier: Pointer,
        ahead: Pass | None,
        end: Index | None,
    ) -> None:
        """Put one row of the input into the ring."""
        column, channel, count = _COLUMN + 1, _CHANNEL + 1, self.columns.size
        vectors = cover(self.width, v.lanes, overlap=False)
        size, overlap = max(GROUP // len(vectors), 1), False
        if self.contraction:
            _, size, overlap = self.contraction.rows(type(v), count)
        # Shifting a row into its own place must happen once.
        in_place = self.product.group > 1 and self.ring_shape(v.lanes)[0] == self.rows.dilation
        for start, columns in v.tiles(count, size, overlap and not in_place, end):
            here = [operand.at([0] * column + [start]) for operand in operands]
            if self.contraction:
                patch, sums = self.contraction.accumulate(v, here, column, channel, columns, ahead)
                here = here[self.contraction.operands :]
            else:
                sites = [
                    VectorSite(((column, x), (channel, first)), n)
                    for x in range(columns)
                    for first, n in vectors
                ]
                patch, sums = Patch(v, channel, sites), []
            offset = start * (len(vectors) * v.lanes)
            new, old, place = into + offset, earlier + offset, 0
            for part, some in patch.groups(sums):
                results = part.evaluate(self.feed, here, some)
                if self.product.group > 1 and (v.shuffles_bytes or (v.wide_shuffles and _are_bytes(results))):
                    assert self.zero is not None
                    held = levels.stored(v, results, self.product.inputs, self.zero)
                    packed = v.join(held + held[-1:] * (GROUP - len(held)))
                    self._enter_bytes(v, packed, len(held), new + place, old + place)
                    place += len(held) * v.lanes
                    continue
                for result in results:
                    self._enter(v, self._in_ring_form(v, result), new + place, old + place)
                    place += v.lanes

    def _in_ring_form(self, v: Vectors, result: Any) -> Value:
        if self.zero is None:
            return result
        if self.product.sums == F32:
            return levels.real(v, result)
        return levels.stored(v, [result], I32, self.zero)[0]

    def _read(
        self, v: Vectors, operands: Sequence[Operand], row: Value, row_at: Any, end: Index | None
    ) -> None:
        """Make the output row whose windows end at `row`."""
        product, columns, tile = self.product, self.columns, self._tile()
        slots, _, channels = self.ring_shape(v.lanes)
        gap = product.group * self.rows.dilation
        abreast = 2 if product.group > 1 and v.lanes == 4 else 1  # Or each store would be of four bytes.
        groups = self.groups * self.terms
        unrolled = groups * columns.taps * tile <= _UNROLLED

        def group_row(group: Index) -> Pointer:
            group = group // self.terms if isinstance(group, int) else group / self.terms
            return row_at(row + (math.lcm(slots, gap) * self.groups - (self.groups - 1) * gap) + group * gap)

        known = [group_row(group) for group in range(groups if unrolled else 0)]
        for start, size in v.tiles(columns.outputs, tile, True, end):
            for first, count in v.tiles(self.width, abreast * v.lanes):
                weights, initial, *last = (operand.at((0, 0, 0, start, first)) for operand in operands)
                vectors = cover(count, v.lanes, overlap=False)
                sites = [
                    VectorSite(((_COLUMN, x), (_CHANNEL, at)), n) for x in range(size) for at, n in vectors
                ]
                patch = Patch(v, _CHANNEL, sites)
                shift = start * (columns.stride * channels) + first

                def add(
                    sums: list[Value],
                    line: Pointer,
                    group: Index,
                    weights: Operand = weights,
                    size: int = size,
                ) -> list[Value]:
                    source = weights.pointer + group * weights.strides[_CHANNEL + 1]
                    return self._add_row(v, sums, line, source, weights.strides[_CHANNEL + 2], channels, size)

                sums = patch.load(initial)
                for group, line in enumerate(known):
                    sums = add(sums, line + shift, group)
                if not unrolled:
                    with v.loop(groups, sums) as loop:
                        loop.values = add(loop.values, group_row(loop.index) + shift, loop.index)
                    sums = loop.values
                patch.finish(self.last, last, sums)

    def _add_row(
        self,
        v: Vectors,
        sums: list[Value],
        line: Pointer,
        weights: Pointer,
        stride: int,
        channels: int,
        size: int,
    ) -> list[Value]:
        """One row of the window, or one group of rows, for a tile of columns."""
        columns, product, sums = self.columns, self.product, list(sums)
        uses, vectors = [(x, tap) for tap in range(columns.taps) for x in range(size)], len(sums) // size
        # While the row's weights fit in registers, go by input so that each is loaded once.
        by_input = len(sums) + (columns.taps + 1) * vectors + product.temporaries <= v.registers
        if by_input:
            uses.sort(key=lambda use: use[0] * columns.stride + use[1] * columns.dilation)

        def load(pointer: Pointer, dtype: np.dtype) -> list[Value]:
            return [(pointer + vector * v.lanes).load(v.lanes).view(dtype) for vector in range(vectors)]

        held = functools.cache(lambda tap: load(weights + tap * stride, product.weights))
        loaded = functools.cache(lambda place: load(line + place * channels, product.inputs))
        for x, tap in uses:
            pairs = zip(held(tap), loaded(x * columns.stride + tap * columns.dilation), strict=True)
            for at, (weight, inputs) in enumerate(pairs, x * vectors):
                sums[at] = v.dot(sums[at], inputs, weight)
        if vectors > 1:
            v.pin(sums)
        return sums


def _are_bytes(results: Sequence[levels.Level]) -> bool:
    """As they come from memory or from a table, so that nothing need pack them."""
    return results[0].value.dtype.itemsize == 1


def _remainder(v: Vectors, index: Index, divisor: int) -> Value:
    """Of an index that is not negative, which is cheaper unsigned."""
    return (v.value(index).to(U64) % divisor).to(I64)
