"""Fully connected layers whose weights have a scale for each block. They stay as small as the file's."""

from __future__ import annotations

import numpy as np

from atoll.devices.cpu.generating.kernels.scaled import ScaledContraction
from atoll.devices.cpu.generating.kernels.tile import Contraction
from atoll.devices.cpu.generating.lowering.blocks import Blocks
from atoll.devices.cpu.generating.lowering.packing import fits, in_tile_order, paired, whole_vectors
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion import steps
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F16, F32, I8, I16, I32, U8
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.layers import Layer, Weights
from atoll.devices.fusion.lowering.products import quantized_blocks
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View, reshaped
from atoll.graph import Node
from atoll.operators import operator_of
from atoll.operators.blocks import RowBlocks, row_blocks
from atoll.operators.products import FullyConnected

_SHORTEST_RUN = 8  # Two steps of the widest product, which share their bytes.
# From so many rows on it pays to widen float weights once, and not for each tile. That takes as long as
# storing them, which wider vectors do no faster.
_MANY_ROWS, _MANY_ROWS_A_LANE = 24, 3
_LIVE_SHARE = 3  # Where a run says how many rows there are, expect one in so many.


def suits_tile(node: Node) -> bool:
    """A scale for every few weights takes more room than the weights would as floats."""
    w, blockwise = node.input(1), operator_of(node, FullyConnected).blockwise_input
    return w.blocks is not None and (
        (w.blocks.shape[1] >= w.shape[1] and not blockwise) or w.blocks.shape[1] % _SHORTEST_RUN == 0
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
    operator = operator_of(node, FullyConnected)
    product = low.target.floats if operator.weights_only else _integer_product(low.target, matrix)
    if operator.blockwise_input:
        levels, scales = quantized_blocks(low, rows, length, product.inputs)
        return layer.finish(ScaledSums(layer, product, levels.inserted(1, 1), matrix, scales))
    if not operator.weights_only:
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

    def __init__(
        self, layer: Layer, product: Multiplier, inputs: View, matrix: RowBlocks, scales: View | None = None
    ) -> None:
        super().__init__(layer.low, product, inputs, 1, Weights(matrix.values[None], np.zeros(())))
        self.inputs, self.taps, self.depth = inputs, inputs.shape[2:3], inputs.shape[3]  # Runs stay apart.
        self.layer, self.matrix, self.scales = layer, matrix, scales
        zeros = matrix.zero_points
        self.zero = int(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else None

    def contraction(self, width: int) -> ScaledContraction:
        count, nibbles = self.depth // self.product.group, self.matrix.nibbles
        return ScaledContraction(
            self.product,
            self.taps,
            count,
            width,
            nibbles=nibbles,
            zero=self.zero,
            blockwise=bool(self.scales),
        )

    def operands(self, blocks: Blocks) -> tuple[Contraction, list[View]]:
        pixels, block = self.shape[: self.rank], (blocks.number, blocks.width)
        constants = self.low.once((self.layer.w, blocks, self.product), lambda: self._constants(blocks))
        rows = self.pixels // (_LIVE_SHARE if self.layer.node.output.extents else 1)
        many = rows >= max(_MANY_ROWS, _MANY_ROWS_A_LANE * self.low.target.lanes)
        widens = self.product.sums == F32 and many and self.low.placement.fuse
        packed, *by_run = (
            view.inserted(1, blocks.width).inserted(0, *pixels, 1)
            for view in ([self._widened(*constants)] if widens else constants)
        )
        nothing = self.low.constant(0.0, shape=(*pixels, 1, *block))
        operands = [self.inputs.inserted(self.rank + 1, *block), packed, nothing, *by_run]
        if widens:
            depth = self.taps[0] * self.depth
            operands[0] = reshaped(operands[0], (*pixels, 1, *block, depth))
            return Contraction(self.product, (), depth, blocks.width, padded=False), operands
        if self.scales:
            operands.append(reshaped(self.scales, (*pixels, self.taps[0])).inserted(self.rank, 1, *block))
        elif self.product.sums == I32:
            operands.append(reshaped(self.layer.rows[1], pixels).inserted(self.rank, 1, *block))
        return self.contraction(blocks.width), operands

    def _widened(self, packed: View, scales: View, zeros: View | None = None) -> View:
        """The weights as floats [block, depth, channel]. In a band, only one block at a time exists."""
        low, (number, runs, width) = self.low, scales.shape
        packed = reshaped(packed, (number, runs, count := self.depth >> self.matrix.nibbles, width))
        real = View.new((number, runs * self.depth, width), F32)
        parts = reshaped(real, (number, runs, count, self.depth // count, width))
        for part in range(parts.shape[3]):
            stored = apply(steps.field, packed, shift=4 * part, mask=15 if self.matrix.nibbles else 255)
            zero = (
                zeros.inserted(2, count)
                if zeros
                else low.constant(U8.type(self.zero or 0), shape=packed.shape)
            )
            centred = apply(steps.subtract, stored, apply(steps.convert, zero, dtype=I32))
            factors = (apply(steps.convert, each, dtype=F32) for each in (centred, scales.inserted(2, count)))
            low.store(apply(steps.multiply, *factors), parts.slice(3, part, 1))
        return real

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
        count = ceiling(self.depth, self.product.group)
        packed = packed.reshape(blocks.number, *self.taps, count, -1)
        return [
            View.constant(packed, name=self.layer.w.name, layout="blocked"),
            *(View.constant(cut(each)[0].swapaxes(1, 2)) for each in by_run),
        ]
