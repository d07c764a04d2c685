"""Sums of products on a GPU: on tiles where the weights are a constant matrix, and otherwise as folds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from atoll.devices.cuda.cards import WARP
from atoll.devices.cuda.generating.context import RULES, CudaLowering
from atoll.devices.cuda.generating.threads import TARGETS
from atoll.devices.cuda.generating.tile import TEAM, TEAMS, WarpTile
from atoll.devices.cuda.generating.tilings import Problem, best_tiling
from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Producer, Term, flatten
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I8, I64, U8
from atoll.devices.fusion.lowering import products, transposed
from atoll.devices.fusion.lowering.layers import Layer, Weights
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View, merged
from atoll.graph import Node
from atoll.operators.geometry import Axis


class Tiled(Producer):
    """Sums [*pixels, group, channel] of the stored inputs [*pixels, group, *taps, depth], with no bias."""

    def __init__(self, low: CudaLowering, inputs: View, rank: int, weights: Weights) -> None:
        self.low, self.rank, self.weights = low, rank, weights
        [inputs] = merged([inputs], rank + 1, len(inputs.shape))
        if inputs.strides[-1] != 1:
            inputs = inputs.inserted(len(inputs.shape), 1)
        groups, channels = weights.values.shape[:2]
        self.shape, size = (*inputs.shape[: rank + 1], channels), inputs.dtype.itemsize
        cores = inputs.dtype != F32 and TARGETS[low.card.generation].tensor_cores
        depth, piece = ceiling(weights.values[0, 0].size * size, 4), math.gcd(inputs.shape[-1] * size, 16)
        self.problem = Problem(math.prod(inputs.shape[:rank]), groups, channels, depth, piece, cores)
        self.tiling = best_tiling(low.card, self.problem)
        piece = min(piece, 4 * self.tiling.words) // size
        self.inputs = inputs.blocks(len(inputs.shape) - 1, 0, inputs.shape[-1] // piece, piece)

    def _packed(self) -> tuple[View, int]:
        """Less their zero point, bytes may take nine bits. A shift that the kernel undoes leaves eight."""
        values = self.weights.values.reshape(*self.weights.values.shape[:2], -1)
        fits = values.dtype == F32 or (values.min() >= -128 and values.max() <= 127)
        shift = 0 if fits else int(values.min()) + 128
        words = self.tiling.packed(values if values.dtype == F32 else (values - shift).astype(I8))
        return View.constant(words, name=self.weights.name, layout="fragments"), shift

    def emit(self, expression: Term, out: View) -> None:
        low, tiling, rank = self.low, self.tiling, self.rank
        last, views = flatten(low.fitted(expression, self.shape))
        weights, shift = low.once((id(self.weights), tiling), self._packed)
        blocks = ceiling(self.problem.tiles(tiling), tiling.tiles)
        kernel = WarpTile(rank, blocks, WARP * tiling.splits * tiling.tiles, tiling, shift, last)

        def write(out: View) -> None:
            lanes = math.gcd(self.shape[-1], tiling.columns) if out.strides[-1] == 1 else 1
            ending = [view.blocks(rank + 1, 0, self.shape[-1] // lanes, lanes) for view in (*views, out)]
            low.launch(kernel, [self.inputs, weights, *ending])

        low.writable(out, self.shape, write)


class CudaLayer(Layer):
    low: CudaLowering

    def inputs(self, view: View, rows: int) -> View:
        return self.quantized(view, rows, I8) if self.dynamic_range else view

    def sums_of(
        self, inputs: View, rank: int, arrange: Callable[[View], View], axes: Sequence[Axis] = ()
    ) -> Term:
        low, weights = self.low, arrange(self.weights())
        channels = weights.shape[rank - len(inputs.shape)]
        shape = (*inputs.shape[: rank + 1], channels, *inputs.shape[rank + 1 :])
        everywhere = weights.broadcast(shape)
        varies = any(stride for size, stride in everywhere.axes[:rank] if size > 1)
        narrow = inputs.dtype in (I8, U8) and weights.dtype.itemsize == 1
        if weights.buffer.data is None or varies or not (narrow or inputs.dtype == F32):
            return self.biased(self.folded(inputs, rank, everywhere))

        constant = self.constant_weights(weights.with_axes(everywhere.axes[rank:]))
        # A tile would be mostly empty, and only on tensor cores does that cost nothing.
        few = math.prod(shape[:rank]) < TEAMS and not (narrow and TARGETS[low.card.generation].tensor_cores)
        if channels < TEAM or few:
            sums = self._folded(inputs, rank, constant)
        else:
            sums = Tiled(low, inputs, rank, constant)
        bias = constant.bias
        if inputs.zero:  # The sums are of stored values, so the zero point's share comes off them.
            bias = bias - inputs.zero * constant.values.reshape(*bias.shape, -1).sum(2, I64)
        if bias.any():
            sums = apply(steps.add, sums, low.constant(bias.astype(self.sums), shape=shape[: rank + 2]))
        return sums if self.bias_included else self.biased(sums)

    def _folded(self, inputs: View, rank: int, weights: Weights) -> Term:
        """As `Tiled`. With several groups a vector runs across them, so their weights lie side by side."""
        values, last = weights.values, weights.values.ndim - 1
        if len(values) > 1:
            stored = np.moveaxis(values, (0, 1), (-2, -1)).astype(self.sums)
            view = self.low.constant(stored, name=weights.name).transpose([last - 1, last, *range(last - 1)])
        else:
            view = self.low.constant(values, name=weights.name)
        shape = (*inputs.shape[:rank], *values.shape)
        return self.folded(inputs._replace(zero=None), rank, view.broadcast(shape))


def _rule(lower: Callable[[Layer], None]) -> Callable[[CudaLowering, Node], None]:
    return lambda low, node: lower(CudaLayer(low, products.with_float_weights(low, node)))


RULES.lowers("CONV_2D", "CONV_3D")(_rule(products.convolution))
RULES.lowers("DEPTHWISE_CONV_2D")(_rule(products.depthwise_convolution))
RULES.lowers("FULLY_CONNECTED")(_rule(products.fully_connected))
RULES.lowers("BATCH_MATMUL")(_rule(products.batch_matmul))
RULES.lowers("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")(_rule(transposed.transposed_convolution))
