"""Launching the reduction kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from atoll.devices.fusion.expressions import Producer, Term, flatten
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.needs import Stop
from atoll.devices.fusion.views import View, dense_strides, merged
from atoll.graph.tensor import Filling


class Folded(Producer):
    """A term of `shape`, folded over `axes`. The totals are plain numbers of `dtype`.

    The term has the `idle` fillings, whose value changes nothing in this fold.
    """

    def __init__(
        self,
        low: Lowering,
        term: Term,
        shape: Sequence[int],
        axes: Sequence[int],
        fold: str,
        dtype: np.dtype,
        idle: Sequence[Filling] = (),
    ) -> None:
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self.low, self.fold, self.dtype, self.shape = low, fold, dtype, [shape[axis] for axis in kept]
        self.body, views = flatten(low.fitted(term, shape))
        rulers = [found for filling in idle if (found := _ruler(low, shape, axes, filling))]
        operands = [*views, *(ruler.places for ruler in rulers)]
        operands = merged([view.transpose([*kept, *axes]) for view in operands], len(kept), len(shape))
        self.views = operands[: len(views)]
        self.rulers = [
            ruler._replace(places=view) for ruler, view in zip(rulers, operands[len(views) :], strict=True)
        ]

    def emit(self, expression: Term, out: View) -> None:
        last, views = flatten(self.low.fitted(expression, self.shape))

        def write(out: View) -> None:
            operands = merged([*self.views, *views, out], 0, len(self.shape))
            rank, lanes = len(operands[0].shape), self.low.target.lanes
            stops = [stop for ruler in self.rulers if (stop := ruler.stop(rank, lanes))]
            self.low.reduce(self.body, self.fold, self.dtype, last, operands, stops)

        self.low.writable(out, self.shape, write)


class _Ruler(NamedTuple):
    """Where a filling starts among a fold's terms."""

    # Each term's place in a count that starts again after the filling's axis. It is no memory, and merges as
    # the operands do, which keeps that axis apart from those before it.
    places: View
    size: View
    unit: int  # Places for each of the size.
    margin: int

    def stop(self, rank: int, lanes: int) -> Stop | None:
        step = max(self.places.strides)
        axis = self.places.strides.index(step) - len(self.places.shape)
        if self.places.shape[axis] < lanes:
            return None
        slope = Fraction(self.unit, step)
        return Stop(rank + axis, self.size, slope, slope * self.margin + 1 - Fraction(1, slope.denominator))


def _ruler(low: Lowering, shape: Sequence[int], axes: Sequence[int], filling: Filling) -> _Ruler | None:
    extent, size = filling.extent, low.count(filling.extent)
    for place, axis in enumerate(axes):
        after = math.prod(shape[axis + 1 :])
        if (
            size
            and extent.inner % after == 0
            and shape[axis] * after == extent.inner * extent.capacity > after
        ):
            counted = axes[place:]
            steps = dict(zip(counted, dense_strides([shape[each] for each in counted]), strict=True))
            places = size.with_axes(
                [(length, steps.get(each, 0) * (length > 1)) for each, length in enumerate(shape)]
            )
            return _Ruler(places, size, extent.inner // after * steps[axis], filling.margin)
    return None
