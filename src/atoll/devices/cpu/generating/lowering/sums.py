"""Launching the dot product's tile: choosing its blocks of channels, and finding its operands."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from atoll.devices.cpu.generating.kernels.dot import Dot
from atoll.devices.cpu.generating.kernels.tile import NIBBLE_ZERO, USUAL_ROWS, Bounds, Contraction, best_fold
from atoll.devices.cpu.generating.lowering import overflow
from atoll.devices.cpu.generating.lowering.blocks import Blocking, Blocks, best_blocks
from atoll.devices.cpu.generating.lowering.margins import Inside, tap_biases
from atoll.devices.cpu.generating.lowering.packing import fits, in_tile_order, paired, whole_vectors
from atoll.devices.cpu.generating.targets import Multiplier
from atoll.devices.fusion.expressions import Producer, Term, flatten
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F16, F32, I8, U8
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.folding import Folded
from atoll.devices.fusion.lowering.layers import Weights, centred_values
from atoll.devices.fusion.needs import Stop
from atoll.devices.fusion.views import View, common_shape, merged, reshaped
from atoll.graph import Shape
from atoll.system.once import once

_UNPACKED_ROWS = 32  # Up to here run-time weights are not worth copying into better order.
_COMPACT_STRIDE = 32  # Nor are they if their steps lie so close that they share the cache evenly.
_SHALLOW = 48
# In an image of any width each row of a tile has its own address, and more of a tall one is left empty.
_TALL, _WRAPPED_TALL = 8, 1.05
_FEW_ROWS = 256  # Up to here reading the weights takes longer than widening them, so they are kept narrow.
_MANY_WEIGHTS = 1 << 19  # From here on, four-bit weights stay so however many rows there are, to save memory.


class Sums(Producer):
    """Dot products, in the shape [*pixels, group, channel], of inputs [*pixels, group, *taps, depth].

    The inputs are already of the product's type, and may be read up to a whole group past their depth.
    Weights that are not constant, or not the same for all pixels, are a view
    [*pixels, group, channel, *taps, depth].
    """

    live_depth: View | None = None  # A size past which both factors are zero.
    inside: Inside | None = None

    def __init__(
        self,
        low: Lowering,
        product: Multiplier,
        inputs: View,
        rank: int,
        weights: Weights | View,
        holes: bool = False,
    ) -> None:
        self.holes = holes
        self.low, self.product, self.rank, self.weights = low, product, rank, weights
        self.channels = weights.values.shape[1] if isinstance(weights, Weights) else weights.shape[rank + 1]
        self.shape = (*inputs.shape[: rank + 1], self.channels)
        if isinstance(weights, Weights):
            [inputs] = merged([inputs], rank + 1, len(inputs.shape))
            if inputs.strides[-1] != 1 and inputs.shape[-1] > 1:
                inputs = inputs.inserted(len(inputs.shape), 1)
        self.inputs = inputs
        self.taps, self.depth = inputs.shape[rank + 1 : -1], inputs.shape[-1]
        self.pixels = math.prod(self.shape[:rank])

    @property
    def slight(self) -> bool:
        return math.prod(self.taps) * self.depth <= _SHALLOW

    def contraction(self, width: int) -> Contraction:
        plain = self._unfolded(width)
        rows = USUAL_ROWS if self.low.any_shape else self._rows()
        if self.live_depth or self._read_in_place:
            return plain
        return best_fold(self.low.target, plain, min(rows, USUAL_ROWS))

    @once
    def _read_in_place(self) -> bool:
        """Whether the weights come at run time, in an order that is not worth a copy."""
        weights = self.weights
        if not isinstance(weights, View) or weights.buffer.data is not None or weights.zero:
            return False
        readable = self.product.group == weights.strides[self.rank + 1] == 1
        compact = weights.strides[-1] % self.low.target.lanes == 0 and weights.strides[-1] <= _COMPACT_STRIDE
        rows = self._rows() * (
            1 if weights.strides[self.rank] else self.shape[self.rank]
        )  # Groups may share.
        return readable and weights.dtype == self.product.weights and (compact or rows <= _UNPACKED_ROWS)

    def _rows(self) -> int:
        """How many share their weights."""
        if isinstance(self.weights, Weights):
            return self.pixels
        return self.pixels // math.prod(_distinct(self.weights, self.rank).shape[: self.rank])

    def _unfolded(self, width: int) -> Contraction:
        steps = ceiling(self.depth, self.product.group)
        constant = isinstance(self.weights, Weights) or self.weights.buffer.data is not None
        plain = Contraction(
            self.product, self.taps, steps, width, constant, holes=self.holes, nibbles=self._nibbles
        )
        if self.inside is None:
            return plain
        bounds = self.inside.bounds  # What they save must not change a packing that other shapes share.
        return replace(plain, bounds=Bounds(bounds.axes) if self.low.any_shape else bounds)

    def plan(self, *others: View) -> Blocking:
        """Its cycles and its blocks, with rows along the best axis that it and other operands allow."""
        shared = [] if isinstance(self.weights, Weights) else [self.weights]
        first = (*shared, self.inputs)[0]
        joined = merged([*shared, self.inputs, *others], 0, self.rank)[0]
        axes = joined.axes[: len(joined.shape) - len(first.shape) + self.rank]  # What the pixels merge into.
        # The rows of a tile share their weights, so along an axis where those differ it has one row.
        counts = {1 if shared and stride else size for size, stride in axes}
        if self.low.any_shape and not shared:
            counts = {USUAL_ROWS}
        open_image = self.low.any_shape and self.rank > 2 and min(self.shape[1:3]) > 1

        def cycles(blocks: Blocks) -> float:
            contraction = self.contraction(blocks.width)
            each = min(contraction.rows(self.low.target, count).cycles / count for count in counts)
            if open_image and contraction.rows(self.low.target, USUAL_ROWS).size > _TALL:
                each *= _WRAPPED_TALL
            return each * self.pixels * self.shape[-2] * blocks.number

        return best_blocks(self.channels, self.low.target.lanes, cycles)

    def emit(self, expression: Term, out: View) -> None:
        fine = common_shape([*flatten(expression)[1], out], self.shape) or ()
        rank = len(fine) - sum(size > 1 for size in self.shape[-2:])
        if math.prod(fine[rank:]) * self.pixels == out.size > 1 and rank > sum(
            size > 1 for size in self.shape[:-2]
        ):
            # An operand such as an attention mask divides the pixels more finely. Following it saves a copy.
            return self._divided(fine[:rank]).emit(expression, out)
        last, views = flatten(self.low.fitted(expression, self.shape))

        def write(out: View) -> None:
            for blocks in self.plan(*views, out).parts:
                contraction, operands = self.operands(blocks)
                operands += [view.blocks(self.rank + 1, *blocks) for view in (*views, out)]
                operands = merged(operands, 0, self.rank + 2)
                size, depth = self.live_depth, len(operands[0].shape) - 1
                stops = [Stop(depth, size, Fraction(1), Fraction(0))] if size else []
                kernel = Dot(len(operands[-1].shape) - 1, contraction, last, self.low.distant_weights)
                self.low.launch(kernel, operands, stops=stops)

        self.low.writable(out, self.shape, write)

    def _divided(self, pixels: Shape) -> Sums:
        twin = copy.copy(self)
        twin.rank, twin.shape = len(pixels), (*pixels, *self.shape[self.rank :])
        twin.inside = None
        twin.inputs = reshaped(self.inputs, (*pixels, *self.inputs.shape[self.rank :]))
        if isinstance(self.weights, View):
            twin.weights = reshaped(self.weights, (*pixels, *self.weights.shape[self.rank :]))
        return twin

    def operands(self, blocks: Blocks) -> tuple[Contraction, list[View]]:
        """Those of a `Contraction`, whose leading axes are [*pixels, group, block, channel]."""
        inputs, weights = self.inputs.inserted(self.rank + 1, blocks.number, blocks.width), self.weights
        leading, groups = self.shape[: self.rank + 1], self.shape[self.rank]
        if not isinstance(weights, View):
            counts = (*[1] * self.rank, groups)
        elif weights.buffer.data is not None:
            counts, weights = self._matrices(weights)
        else:
            nothing = self.low.constant(self.product.sums.type(0), shape=inputs.shape[: self.rank + 3])
            return self.contraction(blocks.width), [inputs, self._arranged(weights, blocks), nothing]
        reading = tuple(self.inputs.axes[self.rank + 1 :]), self.inputs.zero, self.contraction(blocks.width)
        key = id(weights.values), id(weights.bias), blocks, reading
        # The weights are kept too, so that nothing else can come to have their ids.
        _, contraction, packed = self.low.once(key, lambda: (weights, *self._packed(weights, blocks)))
        operands = [inputs]
        for view in packed:
            operands.append(reshaped(view, (*counts, *view.shape[1:])).broadcast((*leading, *view.shape[1:])))
        if contraction.probes:
            totals = self.low.once((self.inputs, "totals"), self._totals)
            operands.append(totals.inserted(self.rank + 1, blocks.number, blocks.width))
        if self.inside:
            bounds = self.inside.table.broadcast((*self.shape[: self.rank], contraction.bounds.axes, 2))
            operands.append(bounds.inserted(self.rank, groups, blocks.number, blocks.width))
        return contraction, operands

    def _totals(self) -> View:
        shape, kept = self.inputs.shape, self.rank + 1
        return self.low.temporary(
            Folded(self.low, self.inputs, shape, range(kept, len(shape)), "sum", F32), shape[:kept]
        )

    def tables(self, *out: View) -> dict[Blocks, View]:
        """Constant float weights as [group, block, depth, channel], where they lie once `out` is stored.

        If the tile does not read them all in that form and in one type, they are a copy.
        """
        found = {blocks: self.operands(blocks) for blocks in self.plan(*out).parts}
        views = {blocks: operands[1] for blocks, (_, operands) in found.items()}
        if len({view.dtype for view in views.values()}) == 1 and not any(
            each.sparse or each.product.fold > 1 for each, _ in found.values()
        ):
            return views
        assert isinstance(self.weights, Weights)
        values, margin = self.weights.values, (0, -self.channels % self.low.target.lanes)
        flat = values.reshape(*values.shape[:2], -1).swapaxes(1, 2)
        table = self.low.once(
            ("tables", id(values)), lambda: View.constant(np.pad(flat, [(0, 0), (0, 0), margin]))
        )
        return {Blocks(0, 1, self.channels): table}

    def _arranged(self, weights: View, blocks: Blocks) -> View:
        """Run-time weights, with each channel's group of the depth together and the channels side by side."""
        low, product, axis = self.low, self.contraction(blocks.width).product, self.rank + 1
        group, lanes = product.group, low.target.lanes // product.fold
        distinct = _distinct(weights, axis).blocks(axis, *blocks)
        steps, rest = divmod(self.depth, group)

        def grouped(start: int, steps: int, size: int) -> View:
            """[*leading, block, *taps, step, channel, place in the group]"""
            view = distinct.blocks(len(distinct.shape) - 1, start, steps, size)
            return view.transpose([*range(axis + 1), *range(axis + 2, len(view.shape) - 1), axis + 1])

        def arrange() -> View:
            # A block is one run through memory, whose steps are whole vectors and so within cache lines.
            *lead, _, _, _ = grouped(0, 1, 1).shape
            shape = (*lead, steps + (rest > 0), ceiling(blocks.width, lanes) * lanes, group)
            last, launches, first = len(shape) - 1, low.shared.launches, len(low.shared.launches)
            packed = View.new(shape, self.product.weights, weights.zero and 0).slice(
                last - 1, 0, blocks.width
            )
            if steps:
                low.store(grouped(0, steps, group), packed.slice(last - 2, 0, steps))
            if rest:
                end = packed.slice(last - 2, steps, 1)
                low.store(grouped(steps * group, 1, rest), end.slice(last, 0, rest))
                low.clear(end.slice(last, rest, group - rest))
            launches[first:] = [launch._replace(packs=True) for launch in launches[first:]]
            return packed

        view = grouped(0, steps, 1) if self._read_in_place else low.once((weights, product, blocks), arrange)
        view = view.with_axes([*view.axes[:-2], (blocks.width * group, 1)]).inserted(axis + 1, blocks.width)
        return view.broadcast((*weights.shape[:axis], *view.shape[axis:]))

    def _matrices(self, weights: View) -> tuple[Shape, Weights]:
        """Constant weights that differ from pixel to pixel: how many there are along each axis, and all."""
        distinct = _distinct(weights, self.rank + 1)

        def listed() -> Weights:
            values = centred_values(distinct).reshape(-1, *weights.shape[self.rank + 1 :])
            return Weights(values, np.zeros(values.shape[:2], self.product.sums), weights.buffer.name)

        return distinct.shape[: self.rank + 1], self.low.once((distinct, "matrices"), listed)

    def _packed(self, weights: Weights, blocks: Blocks) -> tuple[Contraction, list[View]]:
        """The constant operands, from the group axis on, with the weights in the order that they are read."""
        low, product, groups = self.low, self.product, len(weights.values)
        values = whole_vectors(weights.values, blocks, low.target.lanes)
        bias = whole_vectors(weights.bias, blocks, 1)
        if self.inputs.zero:
            # sum((x - zero) * w) = sum(x * w) - zero * sum(w), so the tile reads x as it is.
            totals = values[:, :, : blocks.width].sum(tuple(range(3, values.ndim)), np.int64)
            bias = bias - self.inputs.zero * totals
        values = values.reshape(*values.shape[:3], -1, self.depth)
        packed = in_tile_order(values, product.group)
        contraction, dtype = self._unfolded(blocks.width), self._storage(packed)
        usual: np.ndarray | None = packed  # What the ordinary steps read, if there are any.
        extras = []
        if parts := None if self.holes else overflow.split(packed, product):
            usual, more, listed = parts
            axes = [*self.inputs.axes[self.rank + 1 : -1], (contraction.steps, product.group)]
            offsets = np.ravel(sum(np.ix_(*(np.arange(size) * stride for size, stride in axes))))
            listed[..., 1:] = offsets[listed[..., 1:]]  # From the steps' numbers to their inputs' places.
            extras = [low.constant(each).inserted(2, blocks.width) for each in (more.astype(dtype), listed)]
            sparse = int(listed[..., 0].mean()) + 1 if usual is None else 0
            contraction = replace(contraction, extras=True, sparse=sparse)
        elif contraction.nibbles:
            usual, dtype = paired((packed + NIBBLE_ZERO).astype(U8)), U8
        elif (fold := (contraction := self.contraction(blocks.width)).product.fold) > 1:
            channels = contraction.vectors(low.target.lanes) * low.target.lanes // fold
            usual = in_tile_order(values[:, :, :channels], contraction.product.group)
        contraction = replace(contraction, nibbles=contraction.nibbles and not extras)
        if usual is None:
            first = extras[0]
        else:
            shape = (groups, blocks.number, *self.taps, contraction.steps, -1)
            stored = np.ascontiguousarray(usual, dtype).reshape(shape)
            first = View.constant(stored, name=weights.name, layout="blocked").inserted(2, blocks.width)
        if self.inputs.zero and (count := contraction.bounds.axes) and usual is not None:
            by_tap = tap_biases(usual if parts else packed, self.inputs.zero, self.taps[:count], blocks.width)
            taps = range(2, 2 + count)
            bias, contraction = bias - by_tap.sum(tuple(taps)), replace(contraction, corrected=True)
            extras.append(low.constant(by_tap.astype(product.sums)).transpose([0, 1, 2 + count, *taps]))
        return contraction, [first, low.constant(bias.astype(product.sums)), *extras]

    @once
    def _nibbles(self) -> bool:
        """Whether the weights are kept in four bits. Small ones that many rows share are not worth it."""
        if not isinstance(self.weights, Weights) or self.product.sums == F32:
            return False
        values, steps = self.weights.values, ceiling(self.depth, self.product.group)
        if steps % 2 or (self.pixels > _FEW_ROWS and values.size < _MANY_WEIGHTS):
            return False
        return all(each.min() >= -NIBBLE_ZERO and each.max() < NIBBLE_ZERO for each in (values[0, 0], values))

    def _storage(self, packed: np.ndarray) -> np.dtype:
        own = self.product.weights
        narrow = F16 if own == F32 else I8
        rows = USUAL_ROWS if self.low.any_shape else self.pixels
        if own == narrow or rows > _FEW_ROWS or (narrow == F16 and not self.low.target.half_floats):
            return own
        return narrow if fits(packed, narrow) else own


def _distinct(view: View, leading: int) -> View:
    """With one element along each of the leading axes where it only repeats."""
    once = [(size if stride else 1, stride) for size, stride in view.axes[:leading]]
    return view.with_axes([*once, *view.axes[leading:]])
