"""Sliding windows: from a node's attributes to its geometry, and from that to a view of the input."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from atoll.graph import Node, Shape, Tensor
from atoll.graph.limits import MAX_PADDED
from atoll.operators import checks
from atoll.operators.attributes import Padding
from atoll.operators.definition import Activated, require
from atoll.operators.geometry import Axis


class Windowed(Activated):
    """An operator that slides a window over the spatial axes of a channels-last tensor."""

    padding: Padding = "SAME"
    stride_h: int = 1
    stride_w: int = 1

    def axes(self, node: Node) -> tuple[Axis, ...]:
        raise NotImplementedError

    def strides(self) -> list[int]:
        return checks.positive(stride_h=self.stride_h, stride_w=self.stride_w)

    def dilations(self) -> list[int]:
        return [1, 1]


class Dilated(Windowed):
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def dilations(self) -> list[int]:
        return [self.dilation_h_factor, self.dilation_w_factor]


class Volumetric(Dilated):
    stride_d: int = 1
    dilation_d_factor: int = 1

    def strides(self) -> list[int]:
        return checks.positive(stride_d=self.stride_d) + super().strides()

    def dilations(self) -> list[int]:
        return [self.dilation_d_factor, *super().dilations()]


def place(
    window: Windowed, shape: Shape, taps: Sequence[int], explicit: Sequence[Sequence[int]] | None = None
) -> tuple[Axis, ...]:
    """A window of `taps` on the spatial axes of `shape`. Explicit margins take the place of its padding."""
    strides, dilations, same = window.strides(), window.dilations(), window.padding == "SAME"
    require(
        min(*taps, *dilations) > 0, f"the window {list(taps)} and its dilation {dilations} must be positive"
    )
    margins = [(0, 0)] * len(taps) if explicit is None else explicit
    fits = len(margins) == len(taps) and all(len(pair) == 2 and min(pair) >= 0 for pair in margins)
    require(fits, "explicit_padding must be a pair of counts for each spatial axis")

    axes = []
    for size, count, stride, dilation, (before, after) in zip(
        shape[1:-1], taps, strides, dilations, margins, strict=True
    ):
        axis = Axis(size, -(-size // stride), count, stride, dilation)
        if same and explicit is None:
            axis = axis._replace(before=max(axis.reach - size, 0) // 2)
        elif size:
            room = before + size + after - axis.span
            require(room >= 0, f"an input of {list(shape)} is too small for a window that spans {axis.span}")
            axis = axis._replace(outputs=room // stride + 1, before=before)
        axes.append(axis)
    padded = shape[0] * math.prod(max(axis.reach, axis.size) for axis in axes) * shape[-1]
    require(
        padded <= max(16 * math.prod(shape), MAX_PADDED), f"the window reaches too far beyond {list(shape)}"
    )
    return tuple(axes)


def result_shape(x: Tensor, axes: Sequence[Axis], channels: int) -> Shape:
    return (x.shape[0], *(axis.outputs for axis in axes), channels)


def windows(x: np.ndarray, axes: Sequence[Axis], fill: float = 0) -> np.ndarray:
    """A view [batch, *outputs, channel, *taps] of a padded copy of `x`."""
    margins = [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)]
    if any(map(any, margins)):
        x = np.pad(x, margins, constant_values=fill)
    view = sliding_window_view(x, [axis.span for axis in axes], tuple(range(1, len(axes) + 1)))  # type: ignore[call-overload]
    starts = (slice(0, axis.outputs * axis.stride, axis.stride) for axis in axes)
    return view[(slice(None), *starts, slice(None), *(slice(None, None, axis.dilation) for axis in axes))]
