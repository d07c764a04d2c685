"""Depthwise convolution, fused with the convolution before it where that pays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atoll.devices.cpu.generating.kernels.depthwise import Depthwise
from atoll.devices.cpu.generating.kernels.stencil import Stencil
from atoll.devices.cpu.generating.lowering.blocks import Blocking, Blocks, best_blocks
from atoll.devices.cpu.generating.lowering.context import CpuLowering, lowers
from atoll.devices.cpu.generating.lowering.layers import CpuLayer
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Producer, Recipe, Term, flatten, producer
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I32
from atoll.devices.fusion.lowering.layers import Weights
from atoll.devices.fusion.lowering.products import depthwise_convolution
from atoll.devices.fusion.lowering.tensors import zero_as
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.lowering.windows import WindowNode
from atoll.devices.fusion.views import Storage, View, reshaped
from atoll.graph import Node
from atoll.operators.geometry import Axis

_EXACT = 2**24  # Sums of integers below this are exact in float32.
_NEAR_BYTES = 24 << 10  # Of ring and weights, which should stay in the nearest cache.
_STORING = 2.5  # Cycles to store a vector of the input and read it back, where it is not fused.
_LINE_FLOATS = 16
_SHORT_ROW = 12
_NO_STEPS = Recipe((), 0)
_WIDEST_RING = 128  # Taps across, each of which is unrolled.
_FEWEST_OUTPUTS = 4


def uses_ring(node: Node, axes: Sequence[Axis]) -> bool:
    """Whether the depthwise kernel takes the node. What it does not is a reduction or a dense convolution."""
    if node.operator != "DEPTHWISE_CONV_2D" or any(tensor.data is None for tensor in node.operands[1:]):
        return False
    x, taps = node.input(0), node.input(1).size // node.output.shape[3]
    bias = node.optional(2)
    small = bias is None or bias.dtype.kind == "f" or np.abs(bias.data.astype(float)).max() < 2**30  # type: ignore[union-attr]
    narrow = x.dtype != np.int16 or (
        node.input(1).dtype == np.int8 and not x.zero_point and taps <= 128 and small
    )  # Sums fit int32.
    enough = axes[0].outputs * axes[1].outputs >= _FEWEST_OUTPUTS
    return x.shape[3] > 1 and max(axis.taps for axis in axes) <= _WIDEST_RING and narrow and enough


class Ring(Producer):
    def __init__(self, layer: CpuLayer, axes: Sequence[Axis]) -> None:
        self.low = low = layer.low
        x, target = layer.x, low.target
        self.channels = layer.w.shape[3]
        self.shape = (*x.shape[:3], self.channels)
        weights = reshaped(layer.weights().transpose([0, 3, 1, 2]), (1, self.channels, *layer.w.shape[1:3]))
        self.weights = layer.constant_weights(weights)
        before, sums = low.pending(x), None
        if isinstance(before, Sums) and isinstance(before.weights, Weights):
            sums = before if before.shape == (*x.shape[:3], 1, self.channels) else None
        apart = sums.plan().cycles + _STORING * x.size / target.lanes if sums else 0.0
        choices: list[tuple[float, bool, Depthwise, Sums | None, list[Blocks], Stencil | None]] = []
        # The kernel wants long rows, and a signal or a spectrogram often has its length in its columns.
        for turned in (False, True)[: 1 + (x.shape[2] < min(x.shape[1], _SHORT_ROW))]:
            kernel = self._kernel(layer, *(axes[::-1] if turned else axes))
            for fused in dict.fromkeys((None, sums)):
                cycles, blocks = self._plan(kernel, fused)
                choices.append((cycles + (0 if fused else apart), turned, kernel, fused, blocks, None))
            if direct := self._direct_plan(layer, kernel, turned):
                stencil, (cycles, blocks) = direct
                choices.append((cycles + apart, turned, kernel, None, blocks, stencil))
        _, self.turned, self.kernel, fused, self.blocks, self.direct = min(
            choices, key=lambda choice: choice[0]
        )
        if self.kernel.product.sums == I32:
            layer.lift()
            self.weights = layer.constant_weights(weights)
        feed = low.term(x) if fused else low.plain(x)
        if self.channels != x.shape[3]:
            feed = low.dense(low.view(x).inserted(4, self.channels // x.shape[3]))
        self.sums = producer(feed)
        self.feed = flatten(low.fitted(feed, self.shape))
        if self.direct and self.feed[1][0].strides[3] != 1:
            self.direct = None

    def _kernel(self, layer: CpuLayer, rows: Axis, columns: Axis) -> Depthwise:
        """All but its block's width and its recipes."""
        x, target, values = layer.x, self.low.target, self.weights.values
        product, zero, terms = target.floats, None, 1
        if x.quantized:
            product, zero = target.floats if layer.most() < _EXACT else target.words, 0
            needed = max(ceiling(int(values.max()), 127), ceiling(-int(values.min()), 128), 1)
            # Two bytes for each weight still beat floats, for three rows that each enter in one instruction.
            most = 2 if target.shuffles_bytes or target.wide_shuffles else 1
            if target.bytes and x.dtype.itemsize == 1 and needed <= min(rows.taps - 1, most):
                product, zero, terms = target.bytes, zero_as(x, target.bytes.inputs), needed
        return Depthwise(3, None, _NO_STEPS, product, zero, rows, columns, 0, _NO_STEPS, terms)

    def _plan(self, outline: Depthwise, sums: Sums | None) -> Blocking:
        target, images = self.low.target, self.shape[0]

        def cycles(blocks: Blocks) -> float:
            contraction = sums.contraction(blocks.width) if sums else None
            kernel = replace(outline, contraction=contraction, width=blocks.width)
            out = View(Storage(0), F32, (images, blocks.number, kernel.rows.outputs), ())
            near = 4 * math.prod(kernel.ring_shape(target.lanes))
            if contraction:
                near += 4 * math.prod(contraction.taps) * contraction.steps * blocks.width
            # Blocks that share their lines of floats each go through all of that memory.
            shared = kernel.zero is None and blocks.width < min(self.channels, _LINE_FLOATS)
            return kernel.cycles(target, [out]) * (
                1 + 0.1 * (min(max(near / _NEAR_BYTES - 1, 0), 2) + shared)
            )

        return best_blocks(self.channels, target.lanes, cycles)

    def _direct_plan(self, layer: CpuLayer, ring: Depthwise, turned: bool) -> tuple[Stencil, Blocking] | None:
        """For `Stencil`, if the input is floats in memory. It skips the padding."""
        x, target, (images, _, columns, channels) = layer.x, self.low.target, self.shape
        stored = self.low.pending(x) or isinstance(self.low.values.get(x), View)
        if x.dtype != F32 or not stored or not np.isfinite(self.weights.values).all():
            return None
        outline, pixel = Stencil(3, ring.rows, ring.columns, channels, _NO_STEPS), channels * F32.itemsize
        if not (kernel := outline.arranged(target, *(columns * pixel, pixel)[:: -1 if turned else 1])):
            return None
        # The widest equal blocks whose tile of inputs the nearest cache keeps for the next row.
        most = _NEAR_BYTES // (len(kernel.tile_offsets(columns, 1)) * F32.itemsize)
        widths = [width for width in range(2 * target.lanes, most + 1, target.lanes) if channels % width == 0]
        width = max(widths) if widths and channels > most and kernel.goes_down else channels
        out = View(Storage(0), F32, (images, 1, ring.rows.outputs), ())
        return kernel, Blocking(kernel.cycles(target, [out]), [Blocks(0, channels // width, width)])

    def emit(self, expression: Term, out: View) -> None:
        rows, columns = self.kernel.rows, self.kernel.columns
        sizes = (columns.outputs, rows.outputs) if self.turned else (rows.outputs, columns.outputs)
        shape = (self.shape[0], *sizes, self.channels)
        last, views = flatten(self.low.fitted(expression, shape))

        def write(out: View) -> None:
            for blocks in self.blocks:
                self._launch(blocks, last, [*views, out])

        self.low.writable(out, shape, write)

    def _ordered(self, view: View) -> View:
        """[image, y, x, block, ...] as [image, block, row, column, ...]."""
        return view.transpose([0, 3, 2, 1] if self.turned else [0, 3, 1, 2])

    def _launch(self, blocks: Blocks, last: Recipe, views: Sequence[View]) -> None:
        low, rows, (feed, fed) = self.low, self.kernel.rows, self.feed
        contraction, sources = None, [view.blocks(3, *blocks) for view in fed]
        if isinstance(self.sums, Sums):
            contraction, operands = self.sums.operands(blocks)
            sources = [view.spliced(3) for view in operands] + sources
        kernel = replace(self.kernel, contraction=contraction, feed=feed, width=blocks.width, last=last)

        def windows(view: View) -> View:
            step = view.strides[2]
            return view.spliced(
                2, (rows.outputs, rows.stride * step), (rows.span, step), shift=-rows.before * step
            )

        free = (self.shape[0], blocks.number, rows.outputs)
        constants = [
            view.inserted(0, free[0]).inserted(2, rows.outputs, kernel.columns.outputs)
            for view in self._packed(kernel, blocks)
        ]
        outputs = [self._ordered(view.blocks(3, *blocks)) for view in views]
        inputs = [windows(self._ordered(view)) for view in sources]
        if self.direct:
            stencil = replace(self.direct, width=blocks.width, last=last)
            taps = low.constant(rows.taps_inside(), shape=(*free, 2))
            return low.launch(stencil, [*inputs, taps, *constants, *outputs])
        tops = low.constant(np.arange(rows.outputs, dtype=I32) * rows.stride - rows.before, shape=free)
        ring = View.new(kernel.ring_shape(low.target.lanes), kernel.product.sums)
        ring.buffer.local = True
        low.launch(kernel, [*inputs, tops, ring.inserted(0, *free), *constants, *outputs])

    def _packed(self, kernel: Depthwise, blocks: Blocks) -> tuple[View, View]:
        """Weights [block, channel, group of rows, column], whose lanes are words, and the first sums."""
        (start, number, width), product = blocks, kernel.product
        lanes, chosen = (
            ceiling(width, self.low.target.lanes) * self.low.target.lanes,
            slice(start, start + number * width),
        )
        values, bias = self.weights.values[0, chosen], self.weights.bias[0, chosen]
        if kernel.zero:
            bias = bias - kernel.zero * values.sum((1, 2), np.int64)
        values = (values.swapaxes(1, 2) if self.turned else values).reshape(
            number, width, kernel.rows.taps, -1
        )
        # The ring's newest row is in a lane's last byte, so any unused bytes come first.
        values = np.pad(values, [(0, 0), (0, lanes - width), (-kernel.rows.taps % product.group, 0), (0, 0)])
        values = values.reshape(number, lanes, kernel.groups, product.group, -1).transpose(0, 2, 4, 1, 3)
        if kernel.terms > 1:
            values = np.stack([values >> 1, values - (values >> 1)], 2).reshape(number, -1, *values.shape[2:])
        words = np.ascontiguousarray(values, product.weights).view(product.sums)[..., 0]
        packed = View.constant(words, name=self.weights.name, layout="blocked").transpose([0, 3, 1, 2])
        return packed.slice(1, 0, width), self.low.constant(bias.astype(product.sums).reshape(number, width))


def _only_scales(layer: CpuLayer, axes: Sequence[Axis]) -> bool:
    """Whether it multiplies each float by one weight, as a batch normalisation does in some exports."""
    alone = all((axis.taps, axis.stride, axis.before) == (1, 1, 0) for axis in axes)
    return alone and layer.x.shape == layer.shape and layer.x.dtype == layer.w.dtype == F32


@lowers("DEPTHWISE_CONV_2D", takes_expressions=True)
def depthwise(low: CpuLowering, node: Node) -> None:
    layer, axes = CpuLayer(low, node), WindowNode.of(node).axes
    if _only_scales(layer, axes):
        weights = low.view(layer.w).broadcast(layer.shape)
        return layer.finish(layer.biased(apply(steps.multiply, low.term(layer.x), weights)))
    if uses_ring(node, axes):
        return layer.finish(Ring(layer, axes))
    if layer.x.shape[3] > 1:
        layer.product = None
    depthwise_convolution(layer)
