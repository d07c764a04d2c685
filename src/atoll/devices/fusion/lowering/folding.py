"""Launching the reduction kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.devices.fusion.expressions import Producer, Term, flatten
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.views import View, merged


class Folded(Producer):
    """A term of `shape`, folded over `axes`. The totals are plain numbers of `dtype`."""

    def __init__(
        self, low: Lowering, term: Term, shape: Sequence[int], axes: Sequence[int], fold: str, dtype: np.dtype
    ) -> None:
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self.low, self.fold, self.dtype, self.shape = low, fold, dtype, [shape[axis] for axis in kept]
        self.body, views = flatten(low.fitted(term, shape))
        self.views = merged([view.transpose([*kept, *axes]) for view in views], len(kept), len(shape))

    def emit(self, expression: Term, out: View) -> None:
        last, views = flatten(self.low.fitted(expression, self.shape))

        def write(out: View) -> None:
            operands = merged([*self.views, *views, out], 0, len(self.shape))
            self.low.reduce(self.body, self.fold, self.dtype, last, operands)

        self.low.writable(out, self.shape, write)
