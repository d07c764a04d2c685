"""Convolutions, plain and transposed, in two and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.checks import FLOAT
from atoll.operators.compose import Composer
from atoll.operators.definition import require
from atoll.operators.geometry import Axis
from atoll.operators.products import Product
from atoll.operators.registry import register
from atoll.operators.windows import Dilated, Volumetric, Windowed, place, result_shape, windows

_PATCH_ELEMENTS = 2**20  # The most that a convolution gathers for one matrix product.


@register
class Conv2D(Product, Dilated):
    """Grouped if the filter is shallower than the input."""

    name = "CONV_2D"
    hints: ClassVar[tuple[str, ...]] = ("quantized_bias_type",)

    def axes(self, node: Node) -> tuple[Axis, ...]:
        return place(self, node.input(0).shape, node.input(1).shape[1:3])

    def shape(self, node: Node) -> Shape | None:
        x, w = checks.ranked(node.input(0), 4), checks.ranked(node.input(1), 4)
        require(
            w.size and x.shape[3] and x.shape[3] % w.shape[3] == 0,
            f"the filter {w} does not fit the depth of {x}",
        )
        groups = x.shape[3] // w.shape[3]
        require(w.shape[0] % groups == 0, f"the filter {w} does not divide into {groups} groups")
        return result_shape(x, self.axes(node), w.shape[0])

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return _convolve(x, self.axes(node), w)


def _convolve(x: np.ndarray, axes: Sequence[Axis], w: np.ndarray) -> np.ndarray:
    """The filter is [output channel, *taps, input channel of the group]."""
    groups, lead = x.shape[-1] // w.shape[-1], len(axes) + 1
    matrices = w.reshape(groups, len(w) // groups, -1).swapaxes(1, 2)
    view = windows(x, axes)
    view = view.reshape(*view.shape[:lead], groups, w.shape[-1], *w.shape[1:-1])
    view = np.moveaxis(view, (lead, lead + 1), (0, -1))  # [group, batch, *outputs, *taps, channel]

    def multiply(patches: np.ndarray) -> np.ndarray:
        places = patches.shape[1 : lead + 1]
        if patches.size > _PATCH_ELEMENTS and max(places) > 1:
            axis = places.index(max(places))
            return np.concatenate([multiply(half) for half in np.array_split(patches, 2, axis + 1)], axis)
        rows = np.ascontiguousarray(patches).reshape(groups, math.prod(places), -1)
        return (rows @ matrices).swapaxes(0, 1).reshape(*places, len(w))

    return multiply(view)


@register
class DepthwiseConv2D(Conv2D):
    """Dynamic-range weights are widened to float32."""

    name = "DEPTHWISE_CONV_2D"
    depth_multiplier: int = 1
    hints = ()

    def channel_axis(self, node: Node) -> int:
        return 3

    def multiplies_integers(self, w: Tensor) -> bool:
        return False

    def shape(self, node: Node) -> Shape | None:
        x, w = checks.ranked(node.input(0), 4), checks.ranked(node.input(1), 4)
        fits = w.size and w.shape[0] == 1 and x.shape[3] and w.shape[3] % x.shape[3] == 0
        require(fits, f"the filter {w} does not fit the depth of {x}")
        node.attributes["depth_multiplier"] = w.shape[3] // x.shape[3]  # Converters often leave it wrong.
        return result_shape(x, self.axes(node), w.shape[3])

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        taps = w.reshape(*w.shape[1:3], x.shape[3], -1)
        result = np.einsum("nyxcij,ijcm->nyxcm", windows(x, self.axes(node)), taps)
        return result.reshape(node.output.shape)


@register
class Conv3D(Product, Volumetric):
    name = "CONV_3D"
    kinds = (FLOAT,)

    def channel_axis(self, node: Node) -> int:
        return 4

    def axes(self, node: Node) -> tuple[Axis, ...]:
        return place(self, node.input(0).shape, node.input(1).shape[:3])

    def shape(self, node: Node) -> Shape | None:
        x, w = checks.ranked(node.input(0), 5), checks.ranked(node.input(1), 5)
        require(w.size and x.shape[4] == w.shape[3], f"the filter {w} does not fit the depth of {x}")
        return result_shape(x, self.axes(node), w.shape[4])

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return _convolve(x, self.axes(node), np.moveaxis(w, 4, 0))


@register
class TransposeConv(Product, Windowed):
    name = "TRANSPOSE_CONV"
    hints: ClassVar[tuple[str, ...]] = ("quantized_bias_type",)
    typed_like = 2
    arity = (3, 4)
    positions = (2, 1, 3)
    parameters = (0,)
    rank = 4

    def axes(self, node: Node) -> tuple[Axis, ...]:
        """Those of the convolution that it transposes: `size` is the output's and `outputs` the input's."""
        taps = list(node.input(1).shape[:-1])
        del taps[self.channel_axis(node)]
        return place(self, tuple(checks.values(node.input(0))), taps)

    def shape(self, node: Node) -> Shape | None:
        x, w = checks.ranked(node.input(2), self.rank), checks.ranked(node.input(1), self.rank)
        require(w.size and x.shape[-1] == w.shape[-1], f"the filter {w} does not fit the depth of {x}")
        if (shape := checks.integers(node.input(0), self.rank)) is None:
            return None
        fits = min(shape) >= 0 and shape[0] == x.shape[0] and shape[-1] == w.shape[self.channel_axis(node)]
        fits = fits and tuple(axis.outputs for axis in self.axes(node)) == x.shape[1:-1]
        require(fits, f"the output shape {shape} does not fit {x} and the filter {w}")
        return tuple(shape)

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        axes, w = self.axes(node), np.moveaxis(w, self.channel_axis(node), -1)
        lengths = [axis.before + axis.size + axis.after for axis in axes]
        padded = np.zeros((len(x), *lengths, w.shape[-1]), x.dtype)
        rows = x.reshape(-1, x.shape[-1])
        for tap in np.ndindex(*w.shape[:-2]):
            hit = (
                slice(t * a.dilation, t * a.dilation + a.outputs * a.stride, a.stride)
                for t, a in zip(tap, axes, strict=True)
            )
            padded[(slice(None), *hit)] += (rows @ w[tap]).reshape(*x.shape[:-1], -1)
        return padded[(slice(None), *(slice(axis.before, axis.before + axis.size) for axis in axes))]

    def expand(self, node: Node) -> list[Node] | None:
        """Devices frame the input with zeros, which an infinite weight would turn into NaN at the edges.

        So with a float filter that may hold one, or that is dilated, each product is added to its place.
        """
        (x, w, bias), y, axes = self.operands(node), node.output, self.axes(node)
        if (parts := super().expand(node)) or w.quantized or not (x.size and y.size):
            return parts
        if w.data is not None and np.isfinite(w.data).all() and all(axis.dilation == 1 for axis in axes):
            return None
        add, channel, channels = Composer(node), self.channel_axis(node), y.shape[-1]
        order = [*(axis for axis in range(w.rank - 1) if axis != channel), channel, w.rank - 1]
        terms = add("FULLY_CONNECTED", x, add("RESHAPE", add("TRANSPOSE", w, order), [-1, x.shape[-1]]))
        first = add("RESHAPE", bias, [channels]) if bias else 0.0
        first = add("BROADCAST_TO", first, [y.size // channels, channels])
        terms, places = add("RESHAPE", terms, [-1, channels]), _places(x.shape[0], axes)
        sums = add("SCATTER_INTO", first, places, terms, combine="ADD", skips_negative=True)
        add(
            "RESHAPE", sums if self.activation == "NONE" else add(self.activation, sums), list(y.shape), out=y
        )
        return add.nodes

    def work(self, node: Node) -> int:
        x, w, _ = self.operands(node)
        return max(math.prod(x.shape[:-1]) * w.size, node.output.size)


def _places(images: int, axes: Sequence[Axis]) -> np.ndarray:
    """For each [image, *inputs, *taps] of a transposed convolution, the pixel that it adds to, or else -1."""
    lengths = images, *(axis.outputs for axis in axes), *(axis.taps for axis in axes)
    places, *indices = np.ix_(*map(np.arange, lengths))
    for axis, source, tap in zip(axes, indices, indices[len(axes) :], strict=False):
        along = source * axis.stride + tap * axis.dilation - axis.before
        places = np.where((places >= 0) & (along >= 0) & (along < axis.size), places * axis.size + along, -1)
    return places.astype(np.int32).reshape(-1, 1)


@register
class Conv3DTranspose(TransposeConv, Volumetric):
    name = "CONV_3D_TRANSPOSE"
    kinds = (FLOAT,)
    hints = ()
    rank = 5

    def channel_axis(self, node: Node) -> int:
        return 3
