"""Resizing the height and width of an image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.graph import Node, Shape
from atoll.operators import arithmetic, checks
from atoll.operators.definition import require
from atoll.operators.moves import Move
from atoll.operators.registry import register


class Resize(Move):
    align_corners: bool = False
    half_pixel_centers: bool = False
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = checks.ranked(node.input(0), 4)
        if (size := checks.integers(node.input(1), 2)) is None:
            return [None]
        require(min(*size, *x.shape[1:3]) > 0, f"cannot resize {x} to {size}")
        return [(x.shape[0], *size, x.shape[3])]

    def positions(self, node: Node, axis: int) -> np.ndarray:
        """Where each output lies in the input, in float32; from the input's edge with half-pixel centres."""
        size, outputs = node.input(0).shape[axis], node.output.shape[axis]
        inset = self.align_corners and outputs > 1
        ratio = np.float32(size - inset) / np.float32(outputs - inset)
        centre = np.float32(0.5 if self.half_pixel_centers else 0)
        return (np.arange(outputs).astype(np.float32) + centre) * ratio


@register
class ResizeNearest(Resize):
    name = "RESIZE_NEAREST_NEIGHBOR"

    def taps(self, node: Node, axis: int) -> np.ndarray:
        """The input index of each output along axis 1 (height) or 2 (width)."""
        rounding = arithmetic.away if self.align_corners else np.floor
        return np.minimum(
            rounding(self.positions(node, axis)).astype(np.int64), node.input(0).shape[axis] - 1
        )

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [inputs[0][:, self.taps(node, 1)[:, None], self.taps(node, 2)]]


@register
class ResizeBilinear(Resize):
    name = "RESIZE_BILINEAR"
    kinds = (checks.FLOAT, checks.QUANTIZED, checks.INTEGER)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = checks.typed(checks.expect(node.input(0), self.kinds), "float32", "uint8", "int8", "int16")
        checks.same_kind(x, node.output)
        both = self.align_corners and self.half_pixel_centers
        require(not both, "align_corners and half_pixel_centers exclude each other")
        return super().shapes(node)

    def taps(self, node: Node, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Along axis 1 (height) or 2 (width), each output's lower and upper input, and the upper's share."""
        at = self.positions(node, axis) - np.float32(0.5 if self.half_pixel_centers else 0)
        last = node.input(0).shape[axis] - 1
        lower, upper = (np.clip(rounding(at).astype(np.int64), 0, last) for rounding in (np.floor, np.ceil))
        return lower, upper, np.where(lower == upper, np.float32(0), at - np.floor(at))

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, y = arithmetic.centered(inputs[0], node.input(0)), node.output
        if x.shape[1:3] in ((1, 1), y.shape[1:3]):  # There is nothing to blend, so an infinity stays one.
            return [np.broadcast_to(inputs[0], y.shape).copy()]
        (top, bottom, down), (left, right, across) = self.taps(node, 1), self.taps(node, 2)

        def blend(a: np.ndarray, b: np.ndarray, fraction: np.ndarray) -> np.ndarray:
            return a + (b - a) * fraction

        above, below = (
            blend(x[:, rows[:, None], left], x[:, rows[:, None], right], across[:, None])
            for rows in (top, bottom)
        )
        result = blend(above, below, down[:, None, None])
        return [result if y.dtype.kind == "f" else arithmetic.store(result, y)]
