"""Depthwise convolution of floats that are already in memory, read where they lie.

A strip of a few columns goes down the image, so its last rows are still in the nearest cache. Nothing is
padded: a table says which rows of each window are inside, and the strips at the sides have code of their own.
Where going down would find nothing in the cache, the strips of one row follow each other instead.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE
from atoll.devices.cpu.generating.kernels.patch import Patch, VectorSite
from atoll.devices.cpu.generating.targets import CACHE_LINE, Vectors
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling
from atoll.devices.fusion.language import I64, Index, Value
from atoll.devices.fusion.needs import Stop
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View
from atoll.operators.geometry import Axis

_COLUMN, _CHANNEL = 3, 4  # Of the outputs. The input has the window's rows before these.
_MOST_COLUMNS = 8
_MOST_COPIES = 5  # Of a strip's code.
_WAY, _WAYS = 4096, 8  # A usual nearest cache: the bytes of a way, and its ways.
_ARRIVING = 1.2  # Cycles that a new vector of the input takes to come from the second cache.
_CLOSE_ROWS = 6  # With a larger dilation, a row has left the nearest cache before it is read again.
_MOST_FETCHED = 48  # Channels.


@dataclass(frozen=True)
class Stencil(Kernel):
    """The free axes are image, block of channels and output row.

    Operands: the input, the first and the end of the taps that are inside it for each row, the weights by row
    and column, the sums' initial values, and those of `last`.
    """

    rows: Axis
    columns: Axis
    width: int
    last: Recipe
    goes_down: bool = True  # Or else along each row in turn.
    stops_early = True

    @property
    def stopping_axes(self) -> int:
        return _COLUMN + 1

    def stop_in(self, place: int, stop: Stop) -> Stop | None:
        if place == 0:
            return stop.spread(_COLUMN + 1, self.columns.stride, self.columns.span - self.columns.before)
        return stop if place > 1 else None

    def _strip(self) -> int:
        count = self.columns.outputs
        sizes = range(min(count, _MOST_COLUMNS), 0, -1)
        return min(sizes, key=lambda size: ceiling(count, size) * (max(size, 7) + 1))

    def _places(self) -> list[int]:
        """The input columns that a strip reads, counted from its first."""
        stride, dilation = self.columns.stride, self.columns.dilation
        return sorted(
            {x * stride + tap * dilation for x in range(self._strip()) for tap in range(self.columns.taps)}
        )

    def _runs(self) -> dict[tuple[int, int], list[int]]:
        """The starts of neighbouring strips, by the first of `_places` that the image has and their end."""
        columns, size, places = self.columns, self._strip(), self._places()
        runs: dict[tuple[int, int], list[int]] = {}
        for start in range(0, columns.outputs, size):
            first = min(start, columns.outputs - size) * columns.stride - columns.before
            inside = bisect_left(places, -first), bisect_left(places, columns.size - first)
            runs.setdefault(inside, []).append(start)
        return runs

    def tile_offsets(self, row: int, column: int) -> set[int]:
        """Where the inputs of one tile lie, if rows and columns are so far apart."""
        rows, places = self.rows, self._places()
        return {tap * rows.dilation * row + place * column for tap in range(rows.taps) for place in places}

    def arranged(self, target: type[Vectors], row_bytes: int, column_bytes: int) -> Stencil | None:
        """In the order that suits the image, if its weights fit the registers and its code is short."""
        if self.columns.taps + _MOST_COLUMNS >= target.registers or len(self._runs()) > _MOST_COPIES:
            return None
        if not np.diff(self.rows.taps_inside()).all():
            return None
        lines = {offset // CACHE_LINE for offset in self.tile_offsets(row_bytes, column_bytes)}
        evicts = max(Counter(line % (_WAY // CACHE_LINE) for line in lines).values()) > _WAYS
        if self.rows.taps > 1 and self.rows.dilation <= _CLOSE_ROWS and not evicts:
            return self
        return None if self.rows.taps > 1 and self.rows.dilation == 1 else replace(self, goes_down=False)

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        images, blocks, outputs = views[-1].shape[:3]
        size, product = self._strip(), target.floats
        window = self.rows.taps * self.columns.taps * max(size * product.cycles, product.latency)
        window += size * _ARRIVING * self.rows.stride * self.columns.stride
        tiles = ceiling(self.columns.outputs, size) * ceiling(self.width, target.lanes)
        return images * blocks * outputs * tiles * (window + size * instructions(self.last) / PER_CYCLE)

    def multiplies_floats(self, operands: Sequence[Operand]) -> bool:
        return True

    def _strips(self, v: Vectors, end: Index | None) -> Iterator[tuple[Index, list[int]]]:
        """Each one's start and the places that exist, once for each run of strips that are alike."""
        count, size = self.columns.outputs, self._strip()
        for (first, stop), starts in self._runs().items():
            with (
                v.loop(starts[-1] + 1, start=starts[0], step=size) as loop,
                nullcontext() if end is None else v.when(v.value(loop.index) < end),
            ):
                yield v.within(v.value(loop.index), count, size), self._places()[first:stop]

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        shape, size = list(map(operands[-1].end, range(3))), self._strip()
        outer = 2 if self.goes_down else 3
        with v.loops(shape[:outer]) as block:
            for start, inside in self._strips(v, operands[-1].stops.get(_COLUMN)):
                with v.loops(shape[outer:]) as row:
                    image, taps, *others = (operand.at((*block.index, *row.index)) for operand in operands)
                    top, bottom = taps.pointer[0].to(I64), taps.pointer[1].to(I64)
                    for first, count in v.tiles(self.width, v.lanes):
                        weights, initial, *last = (each.at((0, 0, 0, start, first)) for each in others)
                        patch = Patch(v, _CHANNEL, [VectorSite(((_COLUMN, x),), count) for x in range(size)])
                        column = start * self.columns.stride - self.columns.before
                        if image.strides[_COLUMN + 1] == self.width <= _MOST_FETCHED and self.goes_down:
                            self._fetch(v, image.at((0, 0, 0, self.rows.span, column, first)), size)
                        with v.loop(bottom, patch.load(initial), top) as loop:
                            tap = v.hidden(loop.index)
                            line = image.at((0, 0, 0, tap * self.rows.dilation, column, first))
                            filters = weights.at((*[0] * (_CHANNEL + 1), tap))
                            loop.values = self._add_row(v, loop.values, line, filters, inside, count)
                        patch.finish(self.last, last, loop.values)

    def _fetch(self, v: Vectors, below: Operand, size: int) -> None:
        """The next row's new inputs. A strip's pieces are too short for the processor to foresee them."""
        pixel = self.width * below.pointer.dtype.itemsize
        for row in range(self.rows.stride):
            for x in range(0, size * self.columns.stride, max(CACHE_LINE // pixel, 1)):
                v.prefetch(below.at((0, 0, 0, row, x)).pointer, nearest=True)

    def _add_row(
        self,
        v: Vectors,
        sums: list[Value],
        line: Operand,
        weights: Operand,
        inside: Sequence[int],
        used: int,
    ) -> list[Value]:
        columns, sums = self.columns, list(sums)
        held = [(weights.pointer + tap * weights.strides[-1]).load(v.lanes) for tap in range(columns.taps)]
        for place in inside:
            uses = [divmod(place - tap * columns.dilation, columns.stride) for tap in range(columns.taps)]
            value = (line.pointer + place * line.strides[_COLUMN + 1]).load(used).padded(v.lanes)
            for weight, (x, between) in zip(held, uses, strict=True):
                if not between and 0 <= x < len(sums):
                    sums[x] = v.dot(sums[x], value, weight)
        return sums
