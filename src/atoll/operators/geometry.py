"""Where a sliding window lies on its input."""

from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    """Along one spatial axis, tap `t` of output `i` reads input `i * stride + t * dilation - before`."""

    size: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """How many positions, padding included, lie from the first tap to the last."""
        return (self.outputs - 1) * self.stride + self.span

    @property
    def after(self) -> int:
        return max(self.reach - self.before - self.size, 0)

    def taps_inside(self) -> np.ndarray:
        """For each output, the first of its taps that is not on padding, and their end."""
        first = np.arange(self.outputs) * self.stride - self.before
        return (
            (-(np.stack([first, first - self.size], 1) // self.dilation)).clip(0, self.taps).astype(np.int32)
        )
