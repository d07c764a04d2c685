"""Which multiplier and which kernel a sum of products gets on the cpu."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from atoll.devices.cpu.generating.lowering.context import CpuLowering
from atoll.devices.cpu.generating.lowering.margins import inside
from atoll.devices.cpu.generating.lowering.mirrors import mirrored
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.cpu.generating.lowering.widening import Widened
from atoll.devices.cpu.generating.targets import Multiplier
from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I16, I32, I64
from atoll.devices.fusion.language.mathematics import ROUNDER
from atoll.devices.fusion.lowering.layers import Layer
from atoll.devices.fusion.lowering.tensors import zero_as
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.vectors import ROUNDER_BITS
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.graph.tensor import Extent
from atoll.operators.geometry import Axis
from atoll.operators.products import BatchMatmul

# Cycles of the reduction kernel.
_WIDENING_BOTH = 2.5  # For a vector of integer products.
_ADDING_LANES = 4
_TURNING = 3  # For a vector of run-time weights to be packed.

_LIFTED = 2**22


class CpuLayer(Layer):
    low: CpuLowering

    def __init__(self, low: CpuLowering, node: Node) -> None:
        super().__init__(low, node)
        self.product = self._product()
        # If the sums are lifted, what comes off each channel's float.
        self._offsets: np.ndarray | None = None

    def lift(self) -> None:
        """Start the sums at the bits of `ROUNDER`, where that saves converting them.

        While they stay within 2^22 of there, they are also the bits of a float, from which one subtraction
        takes `ROUNDER` again. It adds back most of a large bias too, and rounds as a conversion would.
        """
        y = self.node.output
        requantized = y.quantized and self.x.quantized and self.x.dtype.itemsize == y.dtype.itemsize == 1
        if not (self.low.target.slow_conversions and requantized and self.most() < 2**31):
            return
        sizes = self.sizes()
        bias = np.zeros(sizes.shape, I64) if self.bias is None else np.asarray(self.bias.data, I64).ravel()
        large = np.where(sizes < _LIFTED, 0, bias >> 8 << 8)  # Float32 holds any int32 that ends so.
        if (sizes - np.abs(bias) + np.abs(bias - large)).max() < _LIFTED:
            first = (bias - large + ROUNDER_BITS).astype(I32)
            self.bias = self.low.once(first.tobytes(), lambda: Tensor("", first.shape, I32, data=first))
            self._offsets = (ROUNDER - large).astype(F32)

    def real(self, sums: Term) -> Term:
        if self._offsets is None:
            return super().real(sums)
        if (self._offsets == ROUNDER).all():
            return apply(steps.lifted, sums)
        return apply(steps.subtract, apply(steps.from_bits, sums), self._by_channel(self._offsets))

    def _product(self) -> Multiplier | None:
        target, w = self.low.target, self.w
        if self.sums != I32:
            return target.floats if self.sums == F32 else None
        # Less a zero point, int16 takes 17 bits.
        if self.x.dtype == I32 or any(each.dtype == I16 and each.zero_point for each in (self.x, w)):
            return target.words
        return self.low.placement.byte_product(self.node) or target.shorts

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
        self, inputs: View, rank: int, arrange: Callable[[View], View], axes: Sequence[Axis] = ()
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
        varies = any(stride for size, stride in everywhere.axes[:rank] if size > 1)
        if weights.buffer.data is None or varies:
            sums = Sums(low, product, inputs, rank, everywhere)
            if weights.buffer.data is None and product.group == 1:
                sums.live_depth = self._live_depth()
                # One token's query meets each key only once, which is too little to pay for turning them.
                turned = everywhere.strides[-1] == 1 != everywhere.strides[rank + 1] and not sums.live_depth
                packing = weights.size * _TURNING / low.target.lanes
                if turned and self._folding_cycles(sums) < sums.plan().cycles + packing:
                    return self.biased(self.folded(inputs, rank, everywhere))
            return self.biased(sums)

        constant = self.constant_weights(weights.with_axes(everywhere.axes[rank:]))
        tiled = Sums(low, product, inputs, rank, constant)
        if halved := mirrored(tiled, constant):
            return halved if self.bias_included else self.biased(halved)
        if axes and not self.dynamic_range:  # There the padding is a zero point that the run finds.
            tiled.inside = inside(axes, inputs, tiled.inputs, constant.values)
        choices: list[tuple[float, Term | None]] = [(tiled.plan().cycles, tiled)]
        if axes and (columns := axes[-1]).dilation == 1 and shape[rank] == 1:
            for count in _pixels_in_a_vector(tiled.channels, low.target.lanes, columns.outputs):
                widened = Widened(tiled, inputs, constant, columns.stride, count)
                choices.append((widened.cycles(), widened))
        choices.append((self._folding_cycles(tiled), None))
        _, fastest = min(choices, key=lambda choice: choice[0])
        if fastest is None:
            return self.biased(self.folded(inputs, rank, everywhere))
        return fastest if self.bias_included else self.biased(fastest)

    def _live_depth(self) -> View | None:
        """The size past which both matrices of a product hold zeros, along the axis that they share."""
        if not isinstance(self.operator, BatchMatmul):
            return None

        def ends(x: Tensor, last: bool) -> list[Extent]:
            shared = (x.shape[-1], 1) if last else x.shape[-2:]
            return [f.extent for f in x.filled_with(0) if f.extent[:2] == shared and not f.margin]

        sizes = {each.size for each in ends(self.w, self.operator.adj_y)}
        found = (self.low.count(each) for each in ends(self.x, not self.operator.adj_x) if each.size in sizes)
        return next(found, None)

    def _folding_cycles(self, sums: Sums) -> float:
        """What the reduction kernel would take. It wins where there are too few channels to fill the tile.

        Its vectors run along the depth, and then their lanes are added up at the end. Or they run across the
        groups, where each product needs two loads.
        """
        lanes, taps = self.low.target.lanes, math.prod(sums.taps)
        each_vector = 1 if self.sums == F32 else _WIDENING_BOTH
        along_depth = taps * ceiling(sums.depth, lanes) * each_vector + _ADDING_LANES
        across_groups = taps * sums.depth * 2 / min(lanes, sums.shape[sums.rank])
        return math.prod(sums.shape) * min(along_depth, across_groups)


def _pixels_in_a_vector(channels: int, lanes: int, columns: int) -> list[int]:
    """How many neighbouring pixels, if more than one, fill one, two or three vectors with their channels."""
    counts = {min(vectors * lanes // channels, columns) for vectors in (1, 2, 3)}
    return sorted(count for count in counts if count > 1 and channels < 2 * lanes)
