"""How much of some memory matters, and so how far a kernel must go, in terms of a size known at run time."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from atoll.devices.fusion.views import View


class Need(NamedTuple):
    """Of each `period` bytes of a buffer, or with 0 of the whole, at most `slope * size + base` matter."""

    size: View  # One int32.
    slope: Fraction
    base: Fraction
    period: int
    least: int = 0  # With a slope of 0: nothing matters while the size is below this.
    # If it grows by whole steps: their bytes, and the base of the `Stop` that counts them.
    grain: tuple[int, Fraction] | None = None


class Stop(NamedTuple):
    """Only the first `floor(slope * size + base)` indices along an axis matter."""

    axis: int
    size: View
    slope: Fraction
    base: Fraction

    def spread(self, axis: int, stride: int, span: int) -> Stop:
        """Along another axis, where each index reads a window that reaches so far."""
        return Stop(axis, self.size, self.slope * stride, (self.base - 1) * stride + span)

    def words(self) -> tuple[int, int, int]:
        """The slope and the base as whole numbers, and what to divide by."""
        denominator = math.lcm(self.slope.denominator, self.base.denominator)
        return int(self.slope * denominator), int(self.base * denominator), denominator


def need_of(view: View, stop: Stop) -> Need | None:
    """What a view touches before a stop, if that can be said."""
    itemsize = view.dtype.itemsize
    step, start = view.strides[stop.axis] * itemsize, view.offset * itemsize
    others = sorted(
        (stride * itemsize, size)
        for axis, (size, stride) in enumerate(view.axes)
        if axis != stop.axis and size > 1 and stride
    )
    if step <= 0 or (others and others[0][0] < 0):
        return None
    # The axes with the longest strides repeat the pattern, and the rest lie within one index of the stop's.
    for count in range(len(others) + 1):
        period = math.gcd(*(stride for stride, _ in others[count:]))
        inner = sum((size - 1) * stride for stride, size in others[:count]) + max(view.reach, 1) * itemsize
        first = start % period if period else start
        if not period or first + (view.shape[stop.axis] - 1) * step + inner <= period:
            base = (stop.base - 1) * step + first + inner
            return Need(stop.size, stop.slope * step, base, period, grain=(step, stop.base % 1))
    return None


def live_part(view: View, capacity: int, inner: int, count: View) -> Need | None:
    """For a view in its tensor's own shape, and one of that tensor's `extents`."""
    for axis, size in enumerate(view.shape):
        after = math.prod(view.shape[axis + 1 :])
        if inner % after == 0 and size * after % (inner * capacity) == 0:
            width = inner // after
            split = view.blocks(axis, 0, size // width, width).blocks(
                axis, 0, size // width // capacity, capacity
            )
            return need_of(split, Stop(axis + 1, count, Fraction(1), Fraction(0)))
    return None
