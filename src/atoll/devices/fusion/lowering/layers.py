"""The arithmetic around a sum of products: how its inputs enter, and how its sums become the output."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.language import F32, I8, I16, I32, I64, U8
from atoll.devices.fusion.levels import SHORT
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.folding import Folded
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.operators import arithmetic, checks, operator_of
from atoll.operators.geometry import Axis
from atoll.operators.products import Product


def centred_values(constant: View) -> np.ndarray:
    """Less their zero point, in a type with room for that."""
    values = constant.array()
    return values.astype(I16 if values.itemsize == 1 else I32) - constant.zero if constant.zero else values


def _channel_sums(values: np.ndarray, axis: int) -> np.ndarray:
    return values.sum(tuple(other for other in range(values.ndim) if other != axis), I64)


def largest_sum(x: Tensor, w: Tensor, axis: int) -> np.ndarray:
    """For each channel of constant weights, a bound on the size of its sum of products."""
    assert w.data is not None
    limits, centred = np.iinfo(x.dtype), w.data.astype(I16 if w.dtype.itemsize == 1 else I32) - w.zero_point
    return _channel_sums(np.abs(centred), axis) * float(
        max(limits.max - x.zero_point, x.zero_point - limits.min)
    )


class Weights(NamedTuple):
    """A constant [group, channel, *taps, depth] with its zero point taken off, and the sums' first values."""

    values: np.ndarray
    bias: np.ndarray
    name: str = ""


class Layer:
    """One node that multiplies and adds."""

    def __init__(self, low: Lowering, node: Node) -> None:
        self.low, self.node = low, node
        operator = operator_of(node, Product)
        x, w, bias = operator.operands(node)
        self.operator, self.x, self.w, self.bias = operator, x, w, bias
        self.shape = node.output.shape  # Of the sums. The last axis runs over the weights' channels.
        self.dynamic_range = x.dtype == F32 and w.quantized
        self.sums = F32 if w.dtype == F32 else I64 if x.dtype == I16 and self.most() >= 2**31 else I32
        self.bias_included = not self.dynamic_range and (bias is None or bias.data is not None)
        self.rows: tuple[View, ...] = ()  # For a dynamic-range input, each row's scale and zero point.

    def most(self) -> float:
        """A bound on the size of integer sums, with their bias."""
        return float(self.sizes().max())

    def sizes(self) -> np.ndarray:
        """That bound for each channel."""
        (x, w, bias), axis = self.operator.operands(self.node), self.operator.channel_axis(self.node)
        if w.data is None or (bias is not None and bias.data is None):
            return np.array(math.inf)
        sizes = self.low.once((x.dtype, x.zero_point, w, axis), lambda: largest_sum(x, w, axis))
        return sizes if bias is None else sizes + np.abs(np.asarray(bias.data, float).ravel())

    def weights(self) -> View:
        view = self.low.view(self.w)
        return (
            view._replace(zero=self.w.zero_point)
            if self.w.quantized and view.zero is None and view.dtype != I32
            else view
        )

    def constant_weights(self, weights: View) -> Weights:
        """From a view [group, channel, ...] of constants."""

        def prepare() -> Weights:
            values = centred_values(weights)
            bias = (
                np.asarray(self.bias.data).ravel()
                if self.bias_included and self.bias is not None
                else np.zeros(1, I32)
            )
            return Weights(values, np.resize(bias, values.shape[:2]), self.w.name)

        return self.low.once((weights, self.bias, self.bias_included), prepare)

    def inputs(self, view: View, rows: int) -> View:
        """The input as the device multiplies it. The axes from `rows` on share a dynamic-range scale."""
        raise NotImplementedError

    def sums_of(
        self, inputs: View, rank: int, arrange: Callable[[View], View], axes: Sequence[Axis] = ()
    ) -> Term:
        """The sums with their bias, from inputs [*pixels, group, *taps, depth].

        `arrange` turns a view of the model's weights into [..., group, channel, *taps, depth]. If the inputs
        are a convolution's windows, `axes` say where those lie.
        """
        raise NotImplementedError

    def summed(
        self, inputs: View, rank: int, arrange: Callable[[View], View], axes: Sequence[Axis] = ()
    ) -> Term:
        """As `sums_of`. A dynamic-range row's zero point comes off here, times the total of the weights."""
        sums = self.sums_of(inputs, rank, arrange, axes)
        if not self.dynamic_range:
            return sums
        weights = arrange(self.weights())
        kept = len(weights.shape) - len(inputs.shape[rank + 1 :])
        totals = self.low.once((weights, "totals"), lambda: self._totals(weights, kept))
        totals = totals.broadcast((*inputs.shape[: rank + 1], totals.shape[-1]))
        return apply(steps.subtract, sums, apply(steps.multiply, self._by_row(self.rows[1]), totals))

    def _totals(self, weights: View, kept: int) -> View:
        inner = tuple(range(kept, len(weights.shape)))
        if weights.buffer.data is not None:
            return self.low.constant(centred_values(weights).sum(inner, I32))
        total = Folded(self.low, apply(steps.centred, weights), weights.shape, inner, "sum", I32)
        return self.low.temporary(total, weights.shape[:kept], I32)

    def folded(self, inputs: View, rank: int, weights: View) -> Term:
        """Any sum of products, by the reduction kernel. `weights` is [*pixels, group, channel, ...]."""

        def factor(view: View) -> Term:
            return apply(
                steps.convert, view if view.zero is None else apply(steps.centred, view), dtype=self.sums
            )

        factors = factor(inputs.inserted(rank + 1, weights.shape[rank + 1])), factor(weights)
        axes = range(rank + 2, len(weights.shape))
        return Folded(self.low, apply(steps.factors, *factors), weights.shape, axes, "sum", self.sums)

    def quantized(self, view: View, rows: int, dtype: np.dtype) -> View:
        """A dynamic-range input as levels of `dtype`. `result` takes their scales off again."""
        levels, scales, zeros = self.low.once((view, rows, dtype), lambda: self._quantized(view, rows, dtype))
        self.rows = scales, zeros
        return levels

    def _quantized(self, view: View, rows: int, dtype: np.dtype) -> tuple[View, View, View]:
        """As `arithmetic.quantize_rows`: the int8 values, and each row's scale and zero point."""
        low, shape = self.low, view.shape
        rows %= len(shape)
        inner, kept = range(rows, len(shape)), (*shape[:rows], *[1] * (len(shape) - rows))
        idle = self.x.filled_with(0) if view == low.view(self.x) else ()  # The range has zero in any case.
        least = low.temporary(Folded(low, view, shape, inner, "minimum", F32, idle), kept)
        # `least` has any NaN.
        greatest = low.temporary(Folded(low, view, shape, inner, "at_least", F32, idle), kept)
        per_unit = low.temporary(apply(steps.steps_per_unit, least, greatest), kept)
        zeros = low.temporary(apply(steps.row_zero_point, least, greatest, per_unit), kept, I32)
        scales = low.temporary(apply(steps.divide, low.constant(1.0, shape=kept), per_unit), kept)
        levels = apply(steps.quantize_row, view, per_unit.broadcast(shape), zeros.broadcast(shape))
        return low.temporary(levels, shape, dtype, 128 if dtype == U8 else 0), scales, zeros

    def _by_channel(self, values: Any) -> View:
        return self.low.constant(values, shape=self.shape)

    def _bias(self) -> View:
        assert self.bias is not None
        return (
            self.low.fit(self.low.view(self.bias), self.shape[-1:])._replace(zero=None).broadcast(self.shape)
        )

    def biased(self, sums: Term) -> Term:
        """Sums that did not start from the bias."""
        if self.bias is None or self.dynamic_range:
            return sums
        return apply(steps.add, sums, apply(steps.convert, self._bias(), dtype=self.sums))

    def real(self, sums: Term) -> Term:
        """Integer sums that are to be requantized, as float32."""
        return apply(steps.convert, sums, dtype=F32)

    def short(self, multipliers: np.ndarray) -> bool:
        """As `terms.rounded` takes it, for the sums times these."""
        return self.low.target.slow_conversions and bool(
            (self.sizes() < SHORT / np.maximum(multipliers, 2.0**-40)).all()
        )

    def result(self, sums: Term) -> Term:
        node, y = self.node, self.node.output
        if y.dtype == I32:  # A kernel may hold small sums as floats.
            return apply(steps.convert, sums, dtype=I32)
        if self.x.dtype == I16:
            first, second = self.operator.wide_multipliers(node)
            factors = map(self._by_channel, [first] if (second == 1).all() else [first, second])
            low, high = terms.bounds(y, terms.activation(node))
            return apply(steps.rescale_wide, sums, *factors, low=low, high=high)
        if y.quantized and y.dtype in (I8, U8, I16):
            multipliers = arithmetic.multipliers(self.x, self.w, y)
            multipliers = np.where(multipliers < 2**-40, F32.type(0), multipliers)  # Subnormal ones are slow.
            scaled = apply(steps.multiply, self.real(sums), self._by_channel(multipliers))
            most = 2.0 ** (8 * self.sums.itemsize - 1) * float(multipliers.max())
            return terms.rounded(scaled, y, terms.activation(node), most, self.short(multipliers))
        if self.x.quantized and y.dtype == F32:
            scales = self._by_channel(arithmetic.multipliers(self.x, self.w, y))
            sums = apply(steps.multiply, apply(steps.convert, sums, dtype=F32), scales)
        if self.rows:
            sums = apply(steps.multiply, apply(steps.convert, sums, dtype=F32), self._by_row(self.rows[0]))
        if self.dynamic_range and not self.w.blocks:
            sums = apply(steps.multiply, sums, self._by_channel(np.array(checks.scales(self.w).scales, F32)))
        if self.dynamic_range and self.bias is not None:
            sums = apply(steps.add, sums, self._bias())
        return terms.activated(sums, terms.activation(node))

    def _by_row(self, view: View) -> View:
        """A value for each row or image, repeated for each of its sums."""
        if self.node.operator == "BATCH_MATMUL":  # The batches of the weights may share the rows.
            return view.broadcast(self.shape)
        return view.with_axes([(view.size, 1), (math.prod(self.shape) // view.size, 0)])

    def finish(self, sums: Term) -> None:
        self.low.define(self.node.output, self.result(sums))
