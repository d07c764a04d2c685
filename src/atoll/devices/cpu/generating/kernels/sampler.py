"""The kernel that reads an image out of a frame of any size. It touches only the pixels that it samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Kernel, Operand
from atoll.devices.fusion.language import I32, I64, U8, U32, U64, Index, Pointer, Value
from atoll.devices.fusion.views import View
from atoll.graph.sampling import MATRIX_BITS, MAX_TAPS, WINDOW, Column, Row, Setting

U16 = np.dtype("u2")
_CYCLES = 40  # For one tap of one vector of pixels.


@dataclass(frozen=True)
class Sampler(Kernel):
    """Its operands are three planes, their lengths, the three tables, the fault word, and the image as
    [rows, channels, columns]. Rows are its one free axis.
    """

    fault: int  # What to leave in the fault word if the tables lead outside a plane.

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        rows, _, columns = views[-1].shape
        return rows * columns * _CYCLES / target.lanes

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        has_chroma = operands[8].pointer[Setting.CHROMA] != 0
        for chroma in (False, True):
            with v.when(has_chroma if chroma else ~has_chroma):
                _Writer(v, operands, chroma, self.fault).rows()


class _Writer:
    def __init__(self, v: Vectors, operands: Sequence[Operand], chroma: bool, fault: int) -> None:
        self.v, self.chroma, self.number = v, chroma, fault
        self.planes = [operand.pointer for operand in operands[:3]]
        self.lengths = [operand.pointer.load() for operand in operands[3:6]]
        self.table, columns, settings, self.fault, self.image = operands[6:]
        self.columns, self.settings = columns.pointer.view(U32), settings.pointer
        self.height, self.channels, self.width = self.image.shape
        self.lanes = min(v.lanes, 1 << self.width.bit_length() - 1)
        self.down, self.across = (
            v.minimum(v.maximum(self.settings[axis], 1), MAX_TAPS).to(I64)
            for axis in (Setting.TAPS_DOWN, Setting.TAPS_ACROSS)
        )

    def rows(self) -> None:
        v = self.v
        reach = self._furthest(Column.START) + WINDOW, self._furthest(Column.CHROMA) + 1
        fill = (self.settings[Setting.FILL] & 255).splat(self.lanes)
        with v.loop(self.height) as loop:
            taps, line = self.table.at([loop.index]).pointer.view(U32), self.image.at([loop.index])
            padding = taps.view(I32)[Row.FRACTION] < 0
            with v.when(padding):
                for x, _ in v.tiles(self.width, self.lanes, overlap=True):
                    self._store(line, x, [fill] * 3)
            with v.when(~padding):
                self._check(taps, *reach)
                below = self.table.at([v.minimum(v.value(loop.index) + 1, self.height - 1)]).pointer.view(U32)
                for x, _ in v.tiles(self.width, self.lanes, overlap=True):
                    inside = self._column(0, x, Column.FRACTION).view(I32).load(self.lanes) >= 0
                    colours = self._colours(self._sums(taps, below, x))
                    self._store(line, x, [v.where(inside, colour, fill) for colour in colours])

    def _column(self, tap: Index, x: Index, field: int) -> Pointer:
        return self.columns + tap * (Column.COUNT * self.width) + x + field * self.width

    def _furthest(self, field: int) -> Value:
        v = self.v
        with (
            v.loop(self.across, [v.constant(0, U32, self.lanes)]) as outer,
            v.loop(self.width, outer.values, step=self.lanes) as inner,
        ):
            x = v.within(v.value(inner.index), self.width, self.lanes)
            offsets = self._column(outer.index, x, field).load(self.lanes)
            outer.values = inner.values = [v.maximum(inner.values[0], offsets)]
        return v.across(outer.values, v.maximum).part(0, 1).to(I64)

    def _check(self, taps: Pointer, window: Value, chroma: Value) -> None:
        reads = [(Row.TOP, 0, window), (Row.BOTTOM, 0, window)]
        reads += [(Row.SECOND, 1, chroma), (Row.THIRD, 2, chroma)] * self.chroma
        with self.v.loop(self.down) as loop:
            for field, plane, reach in reads:
                with self.v.when(taps[loop.index * Row.COUNT + field].to(I64) + reach > self.lengths[plane]):
                    self.fault.pointer[0] = self.number
                    self.v.finish()

    def _sums(self, taps: Pointer, below: Pointer, x: Index) -> list[Value]:
        v = self.v
        with v.loop(self.down, [v.constant(0, I32, self.lanes)] * 3) as outer:
            row = taps + outer.index * Row.COUNT
            with v.loop(self.across, outer.values) as inner:
                column = self._column(inner.index, x, 0)
                self._fetch(below + outer.index * Row.COUNT, column)
                values = self._tap(row, column)
                outer.values = inner.values = [a + b for a, b in zip(inner.values, values, strict=True)]
        return outer.values

    def _fetch(self, row: Pointer, column: Pointer) -> None:
        """Ask for what the next row will read. A frame is seldom in a near cache, and its rows lie apart."""
        reads = [(Row.TOP, 0, Column.START), (Row.BOTTOM, 0, Column.START)]
        reads += [(Row.SECOND, 1, Column.CHROMA), (Row.THIRD, 2, Column.CHROMA)] * self.chroma
        for field, plane, offsets in reads:
            for lane in range(0, self.lanes, 8 if self.chroma else 3):
                self.v.prefetch(self.planes[plane] + row[field] + column[offsets * self.width + lane])

    def _tap(self, row: Pointer, column: Pointer) -> list[Value]:
        v, lanes = self.v, self.lanes

        def field(number: int) -> Value:
            return (column + number * self.width).load(lanes)

        def read(lines: Sequence[Pointer], number: int, dtype: np.dtype) -> list[Value]:
            """Lane by lane for all lines, so that no more than one offset is held at a time."""
            loaded = [
                [(line + offset).view(dtype).load() for line in lines]
                for offset in (column[number * self.width + lane] for lane in range(lanes))
            ]
            return [v.gathered(scalars, lanes) for scalars in zip(*loaded, strict=True)]

        top, bottom = read([self.planes[0] + row[side] for side in (Row.TOP, Row.BOTTOM)], Column.START, U64)
        window = _blend(top, bottom, (row[Row.FRACTION] & 255).to(U16)).view(U64)
        left, right = ((window >> (field(side) & 56).to(U64)).to(U32) for side in (Column.LEFT, Column.RIGHT))
        fraction = field(Column.FRACTION) & 255
        pixel = _blend(left, right, (fraction | fraction << 16).view(U16)).view(I32)
        if not self.chroma:
            return [pixel >> 8 * channel & 255 for channel in range(3)]
        lines = self.planes[1] + row[Row.SECOND], self.planes[2] + row[Row.THIRD]
        return [pixel & 255, *(each.to(I32) for each in read(lines, Column.CHROMA, U8))]

    def _colours(self, sums: Sequence[Value]) -> list[Value]:
        colours = []
        for channel in range(min(self.channels, 3)):
            factors = self.settings + Setting.MATRIX + 4 * channel
            total = sum((value * factors[n] for n, value in enumerate(sums)), factors[3])
            colours.append(self.v.minimum(self.v.maximum(total >> MATRIX_BITS, 0), 255))
        return colours

    def _store(self, line: Operand, x: Index, colours: Sequence[Value]) -> None:
        values = [*colours, self.v.constant(255, I32, self.lanes)][: self.channels]
        if line.strides[2] == 1:
            for channel, value in enumerate(values):
                line.at([0, channel, x]).pointer.store(value.to(U8))
            return
        word = values[0]
        for channel in range(1, self.channels):
            word |= values[channel] << 8 * channel
        kept = [4 * lane + channel for lane in range(self.lanes) for channel in range(self.channels)]
        line.at([0, 0, x]).pointer.store(word.view(U8).shuffle(kept))


def _blend(a: Value, b: Value, weight: Value) -> Value:
    """Every byte of `a` towards that of `b`. The even and the odd bytes each have 16 bits to grow into."""
    a, b, rest = a.view(U16), b.view(U16), 256 - weight
    even = (a & 255) * rest + (b & 255) * weight + 128
    odd = (a >> 8) * rest + (b >> 8) * weight + 128
    return even >> 8 | odd & 0xFF00
