"""Fully connected layers whose weights have a scale for each block. They stay as small as the file's."""

from __future__ import annotations

import numpy as np

from atoll.devices.cpu.generating.kernels.scaled import ScaledContraction
from atoll.devices.cpu.generating.lowering.packing import fits, in_tile_order, paired, whole_vectors
from atoll.devices.cpu.generating.lowering.sums import Blocks, Sums
from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F16, I8, I16, I32
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.layers import Layer, Weights
from atoll.devices.fusion.views import View, reshaped
from atoll.graph import Node, Tensor
from atoll.operators import operator_of
from atoll.operators.blocks import RowBlocks, row_blocks
from atoll.operators.products import FullyConnected

_SHORTEST_RUN = 8  # Two steps of the widest product, which share their bytes.


def suits_tile(w: Tensor) -> bool:
    """A scale for every few weights takes more room than the weights would as floats."""
    return w.blocks is not None and (
        w.blocks.shape[1] >= w.shape[1] or w.blocks.shape[1] % _SHORTEST_RUN == 0
    )


def _integer_product(target: type[Vectors], matrix: RowBlocks) -> Multiplier:
    if matrix.nibbles:  # Less their zero point they lie within 15 of 0, which is within any budget.
        return target.bytes or (target.shorts, *target.small_bytes)[-1]
    return target.bytes if target.bytes and fits(_centred(matrix), I8) else target.shorts


def _centred(matrix: RowBlocks) -> np.ndarray:
    return matrix.values.astype(I16) - matrix.zero_points[..., None]


def fully_connected(low: Lowering, node: Node) -> None:
    layer = Layer(low, node)
    w, depth = layer.w, layer.w.shape[1]
    matrix = low.once((w, "blocks"), lambda: row_blocks(w, _SHORTEST_RUN))
    _, runs, length = matrix.values.shape
    rows = low.fit(low.view(layer.x), (layer.x.size // depth, depth))
    if operator_of(node, FullyConnected).weights_only:
        product = low.target.floats
    else:
        product = _integer_product(low.target, matrix)
        rows = layer.quantized(rows, -1, product.inputs)
    if runs * length > depth or rows.strides[1] != 1:
        whole = View.new((rows.shape[0], runs * length), rows.dtype, rows.zero)
        low.store(rows, whole.slice(1, 0, depth))
        low.clear(whole.slice(1, depth, runs * length - depth))
        rows = whole
    inputs = rows.blocks(1, 0, runs, length).inserted(1, 1)
    layer.finish(ScaledSums(layer, product, inputs, matrix))


class ScaledSums(Sums):
    """Float32 sums [*pixels, 1, channel] of inputs [*pixels, 1, run, depth], still to be scaled by row."""

    def __init__(self, layer: Layer, product: Multiplier, inputs: View, matrix: RowBlocks) -> None:
        super().__init__(layer.low, product, inputs, 1, Weights(matrix.values[None], np.zeros(())))
        self.inputs, self.taps, self.depth = inputs, inputs.shape[2:3], inputs.shape[3]  # Runs stay apart.
        self.layer, self.matrix = layer, matrix
        zeros = matrix.zero_points
        self.zero = int(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else None

    def contraction(self, width: int) -> ScaledContraction:
        steps, nibbles = self.depth // self.product.group, self.matrix.nibbles
        return ScaledContraction(self.product, self.taps, steps, width, nibbles=nibbles, zero=self.zero)

    def operands(self, blocks: Blocks) -> tuple[ScaledContraction, list[View]]:
        pixels, block = self.shape[: self.rank], (blocks.number, blocks.width)
        packed, *by_run = (
            view.inserted(1, blocks.width).inserted(0, *pixels, 1)
            for view in self.low.once((self.layer.w, blocks, self.product), lambda: self._constants(blocks))
        )
        nothing = self.low.constant(0.0, shape=(*pixels, 1, *block))
        operands = [self.inputs.inserted(self.rank + 1, *block), packed, nothing, *by_run]
        if self.product.sums == I32:
            operands.append(reshaped(self.layer.rows[1], pixels).inserted(self.rank, 1, *block))
        return self.contraction(blocks.width), operands

    def _constants(self, blocks: Blocks) -> list[View]:
        """The weights, and what `ScaledContraction` wants for each run, all from the block's axis on."""
        target, (values, scales, zeros, nibbles) = self.low.target, self.matrix

        def cut(by_channel: np.ndarray) -> np.ndarray:
            return whole_vectors(by_channel[None], blocks, target.lanes)

        packed = in_tile_order(cut(values), self.product.group)
        packed = (paired(packed) if nibbles else packed)[0]
        by_run = [scales.astype(F16) if target.half_floats and fits(scales, F16) else scales]
        if self.zero is None:
            by_run.append(zeros)
        if self.product.sums == I32:
            totals = zeros.astype(I32) * self.depth - values.sum(2, I32)
            by_run.append(totals.astype(I16) if fits(totals, I16) else totals)
        steps = ceiling(self.depth, self.product.group)
        packed = packed.reshape(blocks.number, *self.taps, steps, -1)
        return [
            View.constant(packed, name=self.layer.w.name, layout="blocked"),
            *(View.constant(cut(each)[0].swapaxes(1, 2)) for each in by_run),
        ]
