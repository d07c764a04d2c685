"""Convolutions, fully connected layers and matrix products, in every arithmetic, as one kind of sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Expression, Term
from atoll.devices.fusion.language import F32, I8, I32, U8
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.folding import Folded
from atoll.devices.fusion.lowering.layers import Layer
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.lowering.windows import WindowNode, windows
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.operators import arithmetic, operator_of
from atoll.operators.geometry import Axis
from atoll.operators.products import BatchMatmul, FullyConnected


def convolve(
    layer: Layer, image: View, axes: Sequence[Axis], groups: int, arrange: Callable[[View], View]
) -> Term:
    """`image` is padded, and `arrange` gives the weights as [channel, *taps, depth]."""
    rank = len(axes) + 1
    patches = windows(image, axes).blocks(rank, 0, groups, image.shape[-1] // groups)
    inputs = patches.transpose([*range(rank + 1), *range(rank + 2, 2 * rank + 1), rank + 1])

    def grouped(weights: View) -> View:
        weights = arrange(weights)
        return weights.blocks(0, 0, groups, weights.shape[0] // groups)

    return layer.summed(inputs, rank, grouped, axes)


def convolution(layer: Layer) -> None:
    low, node = layer.low, layer.node
    x, w, flat = layer.x, layer.w, node.operator == "CONV_2D"
    image = layer.inputs(low.view(x), rows=1)
    groups = x.shape[-1] // w.shape[3]
    layer.finish(
        convolve(
            layer,
            image,
            WindowNode.of(node).axes,
            groups,
            lambda w: w if flat else w.transpose([4, 0, 1, 2, 3]),
        )
    )


def quantized_blocks(low: Lowering, rows: View, length: int, dtype: np.dtype) -> tuple[View, View]:
    """As `arithmetic.quantize_blocks`: levels [row, block, place] of `dtype`, and scales [row, block, 1]."""

    def quantize() -> tuple[View, View]:
        blocks = rows.blocks(1, 0, rows.shape[1] // length, length)
        shape, kept = blocks.shape, (*blocks.shape[:2], 1)
        largest = Folded(low, apply(steps.size_bits, blocks), shape, [2], "maximum", I32)
        per_unit = low.temporary(apply(steps.symmetric_steps, apply(steps.from_bits, largest)), kept)
        scales = low.temporary(apply(steps.divide, low.constant(1.0, shape=kept), per_unit), kept)
        levels = apply(steps.multiply, blocks, per_unit.broadcast(shape))
        levels = apply(steps.quantize, levels, low=-128, high=127, tame=True, short=False)
        return low.temporary(levels, shape, dtype, 128 if dtype == U8 else 0), scales

    return low.once((rows, length, dtype), quantize)


def with_float_weights(low: Lowering, node: Node) -> Node:
    """A fully connected layer that a device can take as any other, though its weights lie in blocks."""
    x, w = node.input(0), node.input(1)
    if not w.blocks:
        return node
    if not (operator := operator_of(node, FullyConnected)).weights_only:
        layer, rows = Layer(low, node), low.fit(low.view(x), (x.size // w.shape[1], w.shape[1]))
        if operator.blockwise_input:
            rows, scales = quantized_blocks(low, rows, w.blocks.shape[1], I8)
            centred = apply(steps.real, rows)
        else:
            levels = apply(steps.centred, layer.quantized(rows, -1, I8))
            scales, zeros = layer.rows
            centred = apply(
                steps.convert, apply(steps.subtract, levels, zeros.broadcast(rows.shape)), dtype=F32
            )
        x = replace(x)
        low.values[x] = low.temporary(apply(steps.multiply, centred, scales.broadcast(rows.shape)), x.shape)
    real = low.once(
        (w, F32), lambda: Tensor(w.name, w.shape, F32, data=arithmetic.dequantize(np.asarray(w.data), w))
    )
    return replace(node, inputs=[x, real, *node.inputs[2:]])


def fully_connected(layer: Layer) -> None:
    low, depth = layer.low, layer.w.shape[1]
    view = low.view(layer.x)
    rows = layer.inputs(
        low.fit(view, view.shape if view.shape[-1:] == (depth,) else (view.size // depth, depth)), rows=-1
    )
    rank = len(rows.shape) - 1
    layer.finish(layer.summed(rows.inserted(rank, 1), rank, lambda w: w.inserted(0, 1)))


def _before_shares(layer: Layer) -> tuple[View, View] | None:
    """Attention has fewer sums than weights, so it is the sums that a softmax should scale."""
    x, term = layer.x, layer.low.values.get(layer.x)
    if not isinstance(term, Expression) or term.function is not steps.shared_out or layer.w.quantized:
        return None
    powers, shares = (each.reshape(x.shape) if isinstance(each, View) else None for each in term.arguments)
    fewer = layer.shape[-1] < x.shape[-1] and not operator_of(layer.node, BatchMatmul).adj_x
    if not (fewer and powers and shares) or shares.strides[-1]:
        return None
    layer.low.term(x)
    return powers, shares.slice(x.rank - 1, 0, 1)


def batch_matmul(layer: Layer) -> None:
    product = operator_of(layer.node, BatchMatmul)
    low, node = layer.low, layer.node

    def turned(view: View, turn: bool) -> View:
        rank = len(view.shape)
        return view.transpose([*range(rank - 2), rank - 1, rank - 2]) if turn else view

    def arrange(weights: View) -> View:
        return turned(weights, not product.adj_y).inserted(len(weights.shape) - 2, 1, 1)

    view, shares = _before_shares(layer) or (low.view(layer.x), None)
    rows = layer.inputs(turned(view, product.adj_x), rows=-1)
    pixels = node.output.shape[:-1]
    inputs = rows.broadcast((*pixels, rows.shape[-1])).inserted(len(pixels), 1)
    sums = layer.summed(inputs, len(pixels), arrange)
    layer.finish(apply(steps.multiply, sums, shares.broadcast(layer.shape)) if shares else sums)


def depthwise_convolution(layer: Layer) -> None:
    """As a convolution with a group for each channel."""
    image, axes = layer.inputs(layer.low.view(layer.x), rows=1), WindowNode.of(layer.node).axes
    layer.finish(
        convolve(layer, image, axes, layer.x.shape[3], lambda weights: weights.transpose([3, 1, 2, 0]))
    )
