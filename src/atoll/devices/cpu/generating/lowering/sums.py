"""Launching the dot product's tile: choosing its blocks of channels and packing its weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.dot import Dot
from atoll.devices.cpu.generating.kernels.tile import Contraction
from atoll.devices.cpu.generating.lowering import overflow
from atoll.devices.cpu.generating.targets import Multiplier
from atoll.devices.fusion.expressions import Producer, Term, flatten
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F16, F32, I8
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.folding import Folded
from atoll.devices.fusion.lowering.layers import Weights
from atoll.devices.fusion.views import View, common_shape, merged, reshaped

_MOST_VECTORS = 8
_UNPACKED_ROWS = 64  # Up to here run-time weights are not worth copying into better order.
_SECOND_KERNEL = 1.03  # What a tail of channels must gain to be worth its own code.
_FEW_ROWS = 256  # Up to here reading the weights takes longer than widening them, so they are kept narrow.


class Blocks(NamedTuple):
    start: int
    number: int
    width: int


def best_blocks(channels: int, lanes: int, cycles: Callable[[Blocks], float]) -> tuple[float, list[Blocks]]:
    """Equal blocks of whole vectors, and one more of whatever is left."""
    choices = []
    for vectors in range(min(ceiling(channels, lanes), _MOST_VECTORS), 0, -1):
        width = min(vectors * lanes, channels)
        number, rest = divmod(channels, width)
        parts = [Blocks(0, number, width), *[Blocks(channels - rest, 1, rest)] * (rest > 0)]
        choices.append((sum(map(cycles, parts)) * (_SECOND_KERNEL if rest else 1), parts))
    return min(choices, key=lambda choice: choice[0])


class Sums(Producer):
    """Dot products, in the shape [*pixels, group, channel], of inputs [*pixels, group, *taps, depth].

    The inputs are already of the product's type, and may be read up to a whole group past their depth.
    Weights that are not constant are a view [*pixels, group, channel, *taps, depth].
    """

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

    def contraction(self, width: int, extras: bool = False) -> Contraction:
        steps = ceiling(self.depth, self.product.group)
        return Contraction(
            self.product, self.taps, steps, width, isinstance(self.weights, Weights), extras, holes=self.holes
        )

    def plan(self, *others: View) -> tuple[float, list[Blocks]]:
        """Its cycles and its blocks, with rows along the best axis that it and other operands allow."""
        shared = [] if isinstance(self.weights, Weights) else [self.weights]
        views = merged([*shared, self.inputs, *others], 0, self.rank)
        axes = views[0].axes[: len(views[-1].shape) - len((others or [self.inputs])[-1].shape) + self.rank]
        counts = {1 if shared and stride else size for size, stride in axes}

        def cycles(blocks: Blocks) -> float:
            contraction = self.contraction(blocks.width)
            each = min(contraction.rows(self.low.target, count).cycles / count for count in counts)
            return each * self.pixels * self.shape[-2] * blocks.number

        return best_blocks(self.channels, self.low.target.lanes, cycles)

    def emit(self, expression: Term, out: View) -> None:
        fine = common_shape([*flatten(expression)[1], out], self.shape) or ()
        rank = len(fine) - sum(size > 1 for size in self.shape[-2:])
        if math.prod(fine[rank:]) * self.pixels == out.size > 1 and rank > sum(
            size > 1 for size in self.shape[:-2]
        ):
            # An operand such as an attention mask divides the pixels more finely. Following it saves a copy.
            def divided(view: Any) -> Any:
                return (
                    view
                    if isinstance(view, Weights)
                    else reshaped(view, (*fine[:rank], *view.shape[self.rank :]))
                )

            return Sums(
                self.low, self.product, divided(self.inputs), rank, divided(self.weights), self.holes
            ).emit(expression, out)
        last, views = flatten(self.low.fitted(expression, self.shape))

        def write(out: View) -> None:
            for blocks in self.plan(*views, out)[1]:
                contraction, operands = self.operands(blocks)
                operands += [view.blocks(self.rank + 1, *blocks) for view in (*views, out)]
                operands = merged(operands, 0, self.rank + 2)
                self.low.launch(Dot(len(operands[-1].shape) - 1, contraction, last), operands)

        self.low.writable(out, self.shape, write)

    def operands(self, blocks: Blocks) -> tuple[Contraction, list[View]]:
        """Those of a `Contraction`, whose leading axes are [*pixels, group, block, channel]."""
        inputs, weights = self.inputs.inserted(self.rank + 1, blocks.number, blocks.width), self.weights
        if isinstance(weights, View):
            nothing = self.low.constant(self.product.sums.type(0), shape=inputs.shape[: self.rank + 3])
            return self.contraction(blocks.width), [inputs, self._arranged(weights, blocks), nothing]
        key = (
            id(weights.values),
            id(weights.bias),
            blocks,
            tuple(self.inputs.axes[self.rank + 1 :]),
            self.product,
            self.inputs.zero,
        )
        # The weights are kept too, so that nothing else can come to have their ids.
        _, contraction, packed = self.low.once(key, lambda: (weights, *self._packed(weights, blocks)))
        operands = [inputs, *(view.inserted(0, *self.shape[: self.rank]) for view in packed)]
        if contraction.probes:
            totals = self.low.once((self.inputs, "totals"), self._totals)
            operands.append(totals.inserted(self.rank + 1, blocks.number, blocks.width))
        return contraction, operands

    def _totals(self) -> View:
        shape, kept = self.inputs.shape, self.rank + 1
        return self.low.temporary(
            Folded(self.low, self.inputs, shape, range(kept, len(shape)), "sum", F32), shape[:kept]
        )

    def tables(self, out: View) -> dict[Blocks, View]:
        """Constant float weights as [group, block, depth, channel], where they lie once `out` is stored.

        If the tile does not read them all in that form and in one type, they are a copy.
        """
        found = {blocks: self.operands(blocks) for blocks in self.plan(out)[1]}
        views = {blocks: operands[1] for blocks, (_, operands) in found.items()}
        if len({view.dtype for view in views.values()}) == 1 and not any(
            each.sparse for each, _ in found.values()
        ):
            return views
        assert isinstance(self.weights, Weights)
        values, margin = self.weights.values, (0, -self.channels % self.low.target.lanes)
        copy = self.low.once(
            ("tables", id(values)),
            lambda: View.constant(np.pad(values.swapaxes(1, 2), [(0, 0), (0, 0), margin])),
        )
        return {Blocks(0, 1, self.channels): copy}

    def _arranged(self, weights: View, blocks: Blocks) -> View:
        """Run-time weights, with each channel's group of the depth together and the channels side by side."""
        low, group, axis = self.low, self.product.group, self.rank + 1

        def grouped(view: View, start: int, steps: int, size: int) -> View:
            view = view.blocks(len(view.shape) - 1, start, steps, size)
            rank = len(view.shape)
            return view.transpose([*range(axis), *range(axis + 1, rank - 1), axis])

        def arrange() -> View:
            (steps, rest), lanes = divmod(self.depth, group), low.target.lanes
            readable = (
                group == weights.strides[axis] == 1
                and weights.dtype == self.product.weights
                and not weights.zero
            )
            if readable and (weights.strides[-1] % lanes == 0 or self.pixels <= _UNPACKED_ROWS):
                return grouped(weights, 0, steps, 1)
            repeats = [(size if stride else 1, stride) for size, stride in weights.axes[:axis]]
            distinct, zero = weights.with_axes([*repeats, *weights.axes[axis:]]), weights.zero and 0
            # Rows of whole vectors keep every load within one cache line.
            shape = (
                *distinct.shape[:axis],
                *self.taps,
                steps + (rest > 0),
                ceiling(self.channels, lanes) * lanes,
                group,
            )
            last = len(shape) - 1
            copy = View.new(shape, self.product.weights, zero).slice(last - 1, 0, self.channels)
            if steps:
                low.store(grouped(distinct, 0, steps, group), copy.slice(last - 2, 0, steps))
            if rest:
                end = copy.slice(last - 2, steps, 1)
                low.store(grouped(distinct, steps * group, 1, rest), end.slice(last, 0, rest))
                low.clear(end.slice(last, rest, group - rest))
            return copy.broadcast((*weights.shape[:axis], *copy.shape[axis:]))

        view = low.once((weights, self.product), arrange)
        *lead, _, _ = view.axes
        return view.with_axes(
            [
                *lead[:axis],
                (blocks.number, blocks.width * group),
                (blocks.width, 0),
                *lead[axis:],
                (blocks.width * group, 1),
            ],
            blocks.start * group,
        )

    def _packed(self, weights: Weights, blocks: Blocks) -> tuple[Contraction, list[View]]:
        """The constant operands, from the group axis on, with the weights in the order that they are read."""
        low, product, (start, number, width) = self.low, self.product, blocks
        group, groups, steps = product.group, len(weights.values), ceiling(self.depth, product.group)
        lanes = ceiling(width, low.target.lanes) * low.target.lanes
        values = weights.values[:, start : start + number * width].reshape(
            groups, number, width, -1, self.depth
        )
        bias = weights.bias[:, start : start + number * width].reshape(groups, number, width)
        if self.inputs.zero:
            bias = bias - self.inputs.zero * values.sum((3, 4), np.int64)
        if (width, self.depth) != (lanes, steps * group):
            values = np.pad(
                values, [(0, 0), (0, 0), (0, lanes - width), (0, 0), (0, steps * group - self.depth)]
            )
        packed = values.reshape(groups, number, lanes, -1, steps, group).transpose(0, 1, 3, 4, 2, 5)
        base, *extras = (None if self.holes else overflow.split(packed, product)) or [packed]
        dtype = self._storage(packed)
        if extras:
            axes = [*self.inputs.axes[self.rank + 1 : -1], (steps, group)]
            offsets = np.ravel(sum(np.ix_(*(np.arange(size) * stride for size, stride in axes))))
            extras[1][..., 1:] = offsets[extras[1][..., 1:]]
        views = [
            low.constant(extra).inserted(2, width)
            for extra in (extras and [extras[0].astype(dtype), extras[1]])
        ]
        contraction = self.contraction(width, bool(extras))
        if base is None:
            contraction, first = replace(contraction, sparse=int(extras[1][..., 0].mean()) + 1), views[0]
        else:
            base = np.ascontiguousarray(base, dtype).reshape(groups, number, *self.taps, steps, -1)
            first = View.constant(base, name=weights.name, layout="blocked").inserted(2, width)
        return contraction, [first, low.constant(bias.astype(product.sums)), *views]

    def _storage(self, packed: np.ndarray) -> np.dtype:
        own = self.product.weights
        narrow = F16 if own == F32 else I8
        if own == narrow or self.pixels > _FEW_ROWS or (narrow == F16 and not self.low.target.half_floats):
            return own
        return narrow if _fits(packed, narrow) else own


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        sample = values[0, 0]  # Most weights that do not fit show it at once.
        return all(np.array_equal(each.astype(dtype), each) for each in (sample, values))
