"""Pixels side by side in a vector, for convolutions with few output channels."""

from __future__ import annotations

from typing import Any

import numpy as np

from atoll.devices.cpu.generating.kernels.tile import HOLE
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.fusion.expressions import Producer, Term, substituted
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.lowering.layers import Weights
from atoll.devices.fusion.views import View


class Widened(Producer):
    """Several neighbouring pixels as the channels of one, for a convolution with too few to fill a vector.

    The filter is widened to cover them all, with holes where it lies outside a pixel's own window.
    """

    def __init__(self, sums: Sums, inputs: View, weights: Weights, stride: int, count: int) -> None:
        self.sums, self.inputs, self.source, self.stride, self.count = sums, inputs, weights, stride, count
        self.taps, self.depth = weights.values.shape[-2] + (count - 1) * stride, weights.values.shape[-1]

    def part(self, start: int, tiles: int, weights: Weights) -> Sums:
        rank = self.sums.rank
        inputs = self.inputs.spliced(len(self.inputs.shape) - 2, (self.taps, self.inputs.strides[-2]))
        step = inputs.strides[rank - 1]
        inputs = inputs.spliced(rank - 1, (tiles, step * self.count), shift=start * step)
        return Sums(self.sums.low, self.sums.product, inputs, rank, weights, weights.values.dtype.kind == "f")

    def cycles(self) -> float:
        values, columns = self.source.values, self.sums.shape[-3]
        shape = (1, self.count * values.shape[1], *values.shape[2:-2], self.taps, self.depth)
        blank = Weights(np.broadcast_to(np.int8(127), shape), self.source.bias)
        return self.part(0, ceiling(columns, self.count), blank).plan().cycles * (
            1.1 if columns % self.count else 1.03
        )

    def emit(self, expression: Term, out: View) -> None:
        low, shape, count, (values, bias, name) = self.sums.low, self.sums.shape, self.count, self.source
        margins = [(pixel * self.stride, (count - 1 - pixel) * self.stride) for pixel in range(count)]
        values, others = values + 0, [(0, 0)] * (values.ndim - 2)  # The filter's own zeros become +0.
        shifted = [np.pad(values, [*others, margin, (0, 0)], constant_values=HOLE) for margin in margins]
        weights = Weights(np.concatenate(shifted, axis=1), np.tile(bias, count), name)
        expression, axis = low.fitted(expression, shape), len(shape) - 3

        def write(out: View) -> None:
            tiles, rest = divmod(shape[axis], count)
            for start, number in [(0, tiles), *[(shape[axis] - count, 1)] * (rest > 0)]:

                def cut(leaf: Any, start: int = start, number: int = number) -> Any:
                    return leaf.slice(axis, start, number * count) if isinstance(leaf, View) else leaf

                self.part(start, number, weights).emit(substituted(expression, cut), cut(out))

        low.writable(out, shape, write)
