"""The kernels and the rules that lowering has on the cpu."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.devices.cpu.generating.kernels.elementwise import ElementwiseKernel
from atoll.devices.cpu.generating.kernels.reduction import Reduction
from atoll.devices.cpu.generating.lowering.placement import CpuPlacement
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.rules import COMMON, Rules
from atoll.devices.fusion.needs import Stop
from atoll.devices.fusion.views import View

RULES = Rules(COMMON)
lowers = RULES.lowers
_LONGEST_PERIOD = 64


class CpuLowering(Lowering):
    placement: CpuPlacement

    def compute(self, recipe: Recipe, views: list[View]) -> None:
        views = self._lengthened(views)
        self.launch(ElementwiseKernel(len(views[0].shape), recipe), views)

    def reduce(
        self, body: Recipe, fold: str, dtype: np.dtype, last: Recipe, views: list[View], stops: Sequence[Stop]
    ) -> None:
        kernel = Reduction(len(views[-1].shape), body, fold, dtype, last)
        self.launch(kernel.ordered(self.target, views), views, stops=stops)

    def _lengthened(self, views: list[View]) -> list[View]:
        """Where only constants keep the last axis short, as with a mean for each colour, repeat them."""
        shape, lanes = views[-1].shape, self.target.lanes
        if len(shape) < 2 or shape[-1] >= 2 * lanes or shape[-1] % lanes == 0:
            return views
        periods = [period for period in range(2, _LONGEST_PERIOD + 1) if shape[-2] % period == 0]
        if not periods:
            return views
        period = max(periods, key=lambda period: (period * shape[-1] % lanes == 0, period))
        longer = (*shape[:-2], shape[-2] // period, period * shape[-1])
        if all(
            view.reshape(longer) or (view.buffer.data is not None and not view.reach and not view.strides[-2])
            for view in views
        ):
            return [self.fit(view, longer) for view in views]
        return views
