"""Counting the live pixels of two axes as one, so that a tile runs on from the end of a row into the next."""

from __future__ import annotations

from collections.abc import Sequence

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Operand, placed
from atoll.devices.fusion.language import Index

Places = Sequence[Sequence[Index]]  # For each row of a tile, its position along the free axes.
_BITS = 32  # Of a reciprocal. Its quotients are exact while a pixel's number times the width fits in so many.


def row_offsets(operand: Operand, axis: int, rows: int, places: Places) -> list[Index]:
    """Where a tile's rows lie in an operand. With no places, they follow each other along the axis."""
    if not places:
        return [row * operand.strides[axis] for row in range(rows)]
    return [sum(at * step for at, step in zip(place, operand.strides, strict=False)) for place in places]


def can_wrap(one: int, other: int) -> bool:
    return one * other * max(one, other) < 1 << _BITS


class Wrap:
    def __init__(self, v: Vectors, out: Operand, outer: int, inner: int) -> None:
        self._v, self._axes, self._width = v, (outer, inner), v.value(out.end(inner))
        self.count = self._width * out.end(outer)
        self._reciprocal = v.value(1 << _BITS) / self._width + 1

    def places(self, start: Index, count: int, rank: int) -> Places:
        """Rows past the last pixel repeat it."""
        found = []
        for row in range(count):
            pixel = self._v.minimum(self._v.value(start) + row, self.count - 1)
            line = pixel * self._reciprocal >> _BITS
            found.append(placed(rank, dict(zip(self._axes, (line, pixel - line * self._width), strict=True))))
        return found
