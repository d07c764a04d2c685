"""Which multiplier and which kernel a sum of products gets on the cpu."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from atoll.devices.cpu.generating.lowering.context import CpuLowering
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.cpu.generating.lowering.widening import Widened
from atoll.devices.cpu.generating.targets import Multiplier
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I16, I32
from atoll.devices.fusion.lowering.layers import Layer
from atoll.devices.fusion.lowering.tensors import zero_as
from atoll.devices.fusion.views import View, reshaped
from atoll.graph import Node
from atoll.operators.geometry import Axis


class CpuLayer(Layer):
    low: CpuLowering

    def __init__(self, low: CpuLowering, node: Node) -> None:
        super().__init__(low, node)
        self.product = self._product()

    def _product(self) -> Multiplier | None:
        target, w = self.low.target, self.w
        if self.sums != I32:
            return target.floats if self.sums == F32 else None
        if self.x.dtype == I32 or (w.dtype == I16 and w.zero_point):
            return target.words
        varies = self.node.operator == "BATCH_MATMUL" and w.rank > 2  # From row to row, so it is not packed.
        return (None if varies else self.low.placement.byte_product(self.node)) or target.shorts

    def inputs(self, view: View, rows: int) -> View:
        product, low = self.product, self.low
        if product is None:
            return view
        if self.dynamic_range:
            return self.quantized(view, rows, product.inputs)
        # A run is read on to a whole group, which only our own memory has room for.
        run = self.w.shape[3] if self.node.operator == "CONV_2D" else view.shape[-1]  # Less, if grouped.
        overruns = run % product.group and view.buffer.base is not None
        # Constant weights fold the input's zero point into the bias.
        centred = not view.zero or product.inputs.itemsize == 1
        if (
            view.dtype == product.inputs
            and centred
            and (view.strides[-1] == 1 or view.shape[-1] == 1)
            and not overruns
        ):
            return view
        zero: int | None = view.zero and 0
        if product.inputs.itemsize == 1:
            zero = zero_as(self.x, product.inputs)
        return low.once((view, product), lambda: low.temporary(view, view.shape, product.inputs, zero))

    def sums_of(
        self, inputs: View, rank: int, arrange: Callable[[View], View], columns: Axis | None = None
    ) -> Term:
        low, product = self.low, self.product
        weights = arrange(self.weights())
        shape = (
            *inputs.shape[: rank + 1],
            weights.shape[rank - len(inputs.shape)],
            *inputs.shape[rank + 1 :],
        )
        everywhere = weights.broadcast(shape)
        if product is None:
            return self.biased(self.folded(inputs, rank, everywhere))
        if weights.buffer.data is None or any(everywhere.strides[:rank]):
            return self.biased(Sums(low, product, inputs, rank, everywhere))

        constant = self.constant_weights(reshaped(weights, shape[rank:]))
        best: Any = Sums(low, product, inputs, rank, constant)
        plain, cycles, channels, lanes = best, best.plan()[0], best.channels, low.target.lanes
        if columns and columns.dilation == 1 and shape[rank] == 1 and channels < 2 * lanes:
            for count in {min(vectors * lanes // channels, columns.outputs) for vectors in (1, 2, 3)} - {
                0,
                1,
            }:
                widened = Widened(plain, inputs, constant, columns.stride, count)
                best, cycles = min((best, cycles), (widened, widened.cycles()), key=lambda choice: choice[1])
        along = math.prod(plain.taps) * ceiling(plain.depth, lanes) * (1 if self.sums == F32 else 2.5) + 4
        if (
            math.prod(plain.shape) * min(along, math.prod(shape[rank + 2 :]) * 2 / min(lanes, shape[rank]))
            < cycles
        ):
            return self.biased(self.folded(inputs, rank, everywhere))
        return best if self.bias_included else self.biased(best)
