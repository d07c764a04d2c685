"""The taps of a convolution that lie on its padding. On a small image, or with a dilation, those are many."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.tile import Bounds
from atoll.devices.fusion.language import F32
from atoll.devices.fusion.views import View
from atoll.graph import Shape
from atoll.operators.geometry import Axis

_WORTH_SKIPPING = 0.04  # Of the taps along one axis.
_FEWEST_PRODUCTS = 16  # In a tap. A shorter one gains less than a loop of unknown length loses.
_CROSSING = 0.7  # The share of a tile's rows that then take a tap in vain.
_MOST_PIXELS = 1 << 16


class Inside(NamedTuple):
    """For each of the first few tap axes, the taps that a pixel needs."""

    table: View  # [*outputs, axis, first and end]
    bounds: Bounds


def share_inside(axis: Axis) -> float:
    return 1.0 if axis.outputs > _MOST_PIXELS else float(np.diff(axis.taps_inside()).mean()) / axis.taps


def inside(axes: Sequence[Axis], windows: View, runs: View, weights: np.ndarray) -> Inside | None:
    """`windows` ends in [*taps, depth], and `runs` is the same with what is contiguous merged.

    Nothing, unless the padding is worth avoiding, and would add exactly nothing to real sums.
    """
    first, outputs = len(windows.shape) - len(axes) - 1, [axis.outputs for axis in axes]
    if runs.shape[-1] < _FEWEST_PRODUCTS or math.prod(outputs) > _MOST_PIXELS:
        return None
    tables, gaps, share, slack = [], [0] * len(axes), 1.0, 0.0
    long = [(place, axis) for place, axis in enumerate(axes) if axis.taps > 1]
    for (place, axis), run in zip(long, runs.axes[first:-1], strict=False):
        if run != windows.axes[first + place] or (part := share_inside(axis)) > 1 - _WORTH_SKIPPING:
            break
        taps, later = axis.taps_inside(), len(axes) - 1 - place
        taps[:, 0] = np.minimum(taps[:, 0], axis.taps - 1)  # A loop has at least one turn.
        tables.append(np.broadcast_to(taps.reshape(-1, *[1] * later, 2), (*outputs, 2)))
        share, gaps[place] = share * part, int(place > 0)
        if not later:  # Tiles lie along this axis, and one that crosses a bound takes both sides' taps.
            slack = _CROSSING * (axis.taps - 1) / max(axis.taps * axis.outputs * part, 1)
    if not tables or (weights.dtype == F32 and not np.isfinite(weights).all()):
        return None
    # A tile goes by its first and last rows. A gap keeps their axis from merging with the one outside it.
    table = View.constant(np.pad(np.stack(tables, -2), [(0, gap) for gap in (*gaps, 0, 0)]))
    return Inside(table._replace(shape=(*outputs, len(tables), 2)), Bounds(len(tables), share, slack))


def tap_biases(packed: np.ndarray, zero: int, taps: Shape, width: int) -> np.ndarray:
    """What the inputs' zero point takes off the sums at each of the first few axes' taps.

    From weights in tile order, it gives [group, block, *taps, channel].
    """
    totals = packed.sum((3, 5), np.int64)[..., :width]
    return -zero * totals.reshape(*totals.shape[:2], *taps, -1, width).sum(-2)
