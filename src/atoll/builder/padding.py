"""Hexagon's padding types and explicit amounts, in terms of TFLite's SAME and VALID."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from atoll.builder.core import Core, Size, integers, is_flexible
from atoll.errors import ModelError
from atoll.graph import Tensor
from atoll.operators.geometry import Axis

Pair = tuple[int, int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

WINDOW_TYPES = ("SAME", "VALID", "SAME_CAFFE", "NA")
MIRROR_TYPES = {"MIRROR_REFLECT": "REFLECT", "MIRROR_SYMMETRIC": "SYMMETRIC"}


def pair(what: str, value: Size) -> Pair:
    """Height and width, from one number or two."""
    sizes = integers(what, [value, value] if np.ndim(value) == 0 else value, 1)
    if len(sizes) != 2:
        raise ModelError(f"{what} must be one number, or a height and a width, not {value!r}")
    return sizes[0], sizes[1]


class Window(NamedTuple):
    """Along one axis of an image: the positions that a window spans, its stride, and its padding."""

    axis: int
    span: int
    stride: int
    padding: str | Pair

    def place(self, size: int) -> Axis:
        span, stride, padding = self.span, self.stride, self.padding
        if not isinstance(padding, str) or padding == "VALID":
            before, after = (0, 0) if isinstance(padding, str) else padding
            return Axis(size, (size + before + after - span) // stride + 1, span, stride, before=before)
        outputs = size // stride if padding == "NA" else -(-size // stride)
        total = max((outputs - 1) * stride + span - size, 0)
        return Axis(size, outputs, span, stride, before=(total + (padding == "SAME_CAFFE")) // 2)

    def sizes(self, x: Tensor) -> Sequence[int]:
        """The size of `x`, or if dynamic one for each remainder by the stride, which settles padding."""
        if not is_flexible(x, self.axis):
            return [x.shape[self.axis]]
        return range(self.stride * self.span, self.stride * (self.span + 1))

    def amounts(self, size: int) -> Pair:
        placed = self.place(size)
        return (placed.before, placed.after) if isinstance(self.padding, str) else self.padding


def windows(x: Tensor, padding: Padding, spans: Sequence[int], strides: Pair) -> list[Window]:
    if x.rank != 4 or x.dynamic:
        raise ModelError(f"a window slides over [batch, height, width, channels], not over {x!r}")
    each: list[Any]
    if isinstance(padding, str):
        each = [padding.upper()] * 2
        if each[0] in MIRROR_TYPES:
            raise ModelError(f"{each[0]} takes its amounts from `pad`; call that first, then use VALID")
        if each[0] not in WINDOW_TYPES:
            raise ModelError(f"padding must be amounts or one of {', '.join(WINDOW_TYPES)}, not {padding!r}")
    else:
        axes: Any = [padding] * 2 if np.isscalar(padding) else padding
        each = [integers("padding", [side] * 2 if np.isscalar(side) else side) for side in axes]
        if [len(sides) for sides in each] != [2, 2]:
            raise ModelError(f"padding amounts are ((top, bottom), (left, right)), not {padding!r}")
    return [Window(axis + 1, spans[axis], strides[axis], each[axis]) for axis in (0, 1)]


def native(x: Tensor, axes: list[Window]) -> str | None:
    """TFLite's padding type that puts the windows in the same places, if there is one."""
    for window in axes:
        if window.place(x.shape[window.axis]).outputs < 1:
            raise ModelError(
                f"no window of {window.span} with stride {window.stride} and padding {window.padding} fits "
                f"axis {window.axis} of {x!r}" + ("; give that input a maximum" if x.signature else "")
            )
    for padding in sorted(("SAME", "VALID"), key=lambda name: name != axes[0].padding):
        if all(w.place(n) == w._replace(padding=padding).place(n) for w in axes for n in w.sizes(x)):
            return padding
    return None


def frame(builder: Core, x: Tensor, axes: list[Window], fill: Tensor | None = None) -> Tensor:
    """`x`, padded with zero or `fill` so that VALID windows on it lie where these do."""
    # NA gives a window to whole strides only, where VALID would give one to a remainder that holds it.
    spare = [w.stride - w.span if w.padding == "NA" and w.stride > w.span else 0 for w in axes]
    height, width = ([window.amounts(size) for size in window.sizes(x)] for window in axes)
    amounts: Any = [(0, 0), height[0], width[0], (0, 0)]
    if len(set(height)) > 1 or len(set(width)) > 1:
        # Each run looks up its sizes' remainders in a table. Compiling for a shape folds this away.
        remainders = builder.node("FLOOR_MOD", builder.node("SHAPE", x), [1, len(height), len(width), 1])
        rows = builder.node("ADD", remainders, [0, 1, 1 + len(height), 0])
        amounts = builder.node("GATHER", [(0, 0), *height, *width], rows)
    if np.any(height) or np.any(width):
        x = builder.node("PADV2", x, amounts, fill) if fill else builder.node("PAD", x, amounts)
    return crop(builder, x, (0, spare[0]), (0, spare[1])) if any(spare) else x


def crop(builder: Core, x: Tensor, height: Pair, width: Pair, **result: Any) -> Tensor:
    """`x` without these rows and columns at its start and end."""
    begin, end = [0, height[0], width[0], 0], [0, -height[1], -width[1], 0]
    whole = sum(1 << axis for axis, stop in enumerate(end) if not stop)
    return builder.node("STRIDED_SLICE", x, begin, end, [1] * 4, end_mask=whole, **result)
