"""Operators that combine the values along an axis, at live sizes. The padding must count for nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, product, smaller
from atoll.operators import operator_of, require
from atoll.operators.checks import axis_of
from atoll.operators.normalizations import Softmax
from atoll.operators.reductions import Reducer
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in
from atoll.passes.bounding.padded import Factors, Padded
from atoll.passes.bounding.rules import fixed, integers, teaches
from atoll.passes.bounding.scope import Scope, Untaught

_IDENTITIES = {
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_ANY"), 0),
    **dict.fromkeys(("REDUCE_PROD", "REDUCE_ALL"), 1),
    **dict.fromkeys(("REDUCE_MAX", "ARG_MAX"), -math.inf),
    **dict.fromkeys(("REDUCE_MIN", "ARG_MIN"), math.inf),
}
_WORTH_A_STEP = 16


def _may_take_steps(node: Node, x: Padded) -> bool:
    return not x.tensor.quantized and not node.operator.startswith("ARG") and x.tensor.dtype.itemsize != 2


@teaches(*_IDENTITIES, knows="keep_dims output_type")
def reduction(scope: Scope, node: Node, x: Padded, given: Padded) -> Sequence[Padded]:
    chosen, keep = {axis_of(axis, x.rank) for axis in integers(given)}, operator_of(node, Reducer).keep_dims
    axes = [
        (Size(1),) if axis in chosen else x.axes[axis] for axis in range(x.rank) if keep or axis not in chosen
    ]
    count, identity = product(x.shape[axis] for axis in chosen), _IDENTITIES[node.operator]
    if not count.symbols:
        return scope.emit(node, [x, given], axes)
    if node.operator.startswith("ARG"):
        x = layout.compact(scope, x, *chosen)
    if math.isinf(identity):
        scope.at_least(count, 1)
    if node.operator == "REDUCE_PROD" and x.tensor.quantized:
        raise Untaught(count)
    whole, inner = x, [axis for axis in chosen if axis > max(chosen.intersection(x.live))]
    if product(x.shape[axis] for axis in inner).full >= _WORTH_A_STEP and _may_take_steps(node, x):
        # Rows can be folded up to the live size alone, which leaves little to mask.
        scope.refuse_pairs(x)
        rows = [(Size(1),) if axis in inner else factors for axis, factors in enumerate(x.axes)]
        name = "SUM" if node.operator == "MEAN" else node.operator
        x = scope.move(name, x, inner, axes=rows, keep_dims=True)
    if node.operator == "MEAN" and x.tensor.quantized:
        return [_quantized_mean(scope, node, x, chosen, count, axes)]
    x = scope.masked(x, chosen, identity)
    if node.operator != "MEAN":
        return scope.emit(node, [x, given], axes)
    if x.tensor.dtype != np.float32:
        raise Untaught(count)
    scope.refuse_pairs(whole)
    [total] = scope.emit(Node("SUM", [], node.outputs), [x, given], axes, keep_dims=keep)
    return [scope.move("DIV", total, scope.cast(scope.scalar(count), np.float32), axes=axes)]


def levels_of(scope: Scope, x: Padded) -> Padded:
    """Stored values less their zero point, as int32."""
    op = partial(scope.op, axes=x.axes)
    stored = op("RESHAPE", x, list(x.tensor.shape), dtype=x.tensor.dtype)
    return x._replace(tensor=op("SUB", op("CAST", stored, dtype=np.int32), x.tensor.zero_point))


def requantized(
    scope: Scope, sums: Tensor, factors: Tensor, output: Tensor, axes: Sequence[Factors]
) -> Padded:
    """As `arithmetic.requantize`."""
    limits, op = np.iinfo(output.dtype), partial(scope.op, axes=axes)
    steps = op("ADD", op("ROUND", op("MUL", op("CAST", sums, dtype=np.float32), factors)), output.zero_point)
    stored = op("CAST", op("MINIMUM", op("MAXIMUM", steps, limits.min), limits.max), dtype=output.dtype)
    return scope.emit(Node("RESHAPE", [], [output]), [stored, list(stored.shape)], axes)[0]


def _total(scope: Scope, x: Padded, chosen: Sequence[int], most: int, axes: Sequence[Factors]) -> Tensor:
    """An exact sum of int32 along some axes, which is no more than `most` in size."""
    if most >= 2**31:
        x = x._replace(tensor=scope.op("CAST", x, dtype=np.int64, axes=x.axes))
    keep = len(axes) == x.rank
    return scope.op("SUM", scope.masked(x, chosen, fused=True), list(chosen), axes=axes, keep_dims=keep)


def _quantized_mean(
    scope: Scope, node: Node, x: Padded, chosen: set[int], count: Size, axes: Sequence[Factors]
) -> Padded:
    if x.tensor.dtype.itemsize > 2 or not node.output.quantized:
        raise Untaught(count)
    sums = _total(scope, levels_of(scope, x), sorted(chosen), count.full * 256**x.tensor.dtype.itemsize, axes)
    counts = np.maximum(np.asarray(scope.counting(count.full + 1).data), 1)
    factors = (x.tensor.scale / (node.output.scale * counts)).astype(np.float32)
    require(np.isfinite(factors[0]), "the ratio of the scales is too large for float32")
    factor = scope.op("GATHER", factors, scope.clamped(scope.scalar(count), 0, count.full))
    return requantized(scope, sums, factor, node.output, axes)


@teaches("SOFTMAX", "LOG_SOFTMAX", knows="beta")
def softmax(scope: Scope, node: Node, x: Padded) -> Sequence[Padded]:
    require(x.rank, "the input is a scalar")
    last = [x.rank - 1]
    if x.rank - 1 not in x.live or not x.tensor.quantized:
        if node.attributes.get("beta") == 0:
            fixed(x.shape[-1])
        return scope.emit(node, [scope.masked(x, last, -math.inf, fused=True)], x.axes)
    if node.operator != "SOFTMAX" or not node.output.quantized or x.tensor.dtype.itemsize > 2:
        raise Untaught(x.shape[-1])
    # No stored value is so low that its power is zero, so this follows the operator's definition.
    table = operator_of(node, Softmax).table(Node(node.operator, [x.tensor], node.outputs))
    levels, rows, op = levels_of(scope, x), x.resized(x.rank - 1, Size(1)), partial(scope.op, axes=x.axes)
    live = scope.masked(levels, last, -math.inf, fused=True)
    below = op("SUB", op("REDUCE_MAX", live, last, keep_dims=True, axes=rows), levels)
    powers = op("GATHER", table, op("MINIMUM", op("MAXIMUM", below, 0), table.size - 1), within_range=True)
    total = _total(scope, x._replace(tensor=powers), last, x.tensor.shape[-1] * int(table[0]), rows)
    whole = np.float32(1) / np.float32(node.output.scale)
    factors = op("DIV", whole, op("CAST", total, dtype=np.float32, axes=rows), axes=rows)
    return [requantized(scope, powers, factors, node.output, x.axes)]


@teaches("L2_NORMALIZATION", "LOCAL_RESPONSE_NORMALIZATION", knows="radius bias alpha beta")
def normalization(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank, "the input is a scalar")
    x = layout.compact(scope, x, x.rank - 1)
    return scope.emit(node, [scope.masked(x, [x.rank - 1])], x.axes)


@teaches("CUMSUM", knows="exclusive reverse")
def cumulative_sum(scope: Scope, node: Node, x: Padded, axis: Padded) -> list[Padded]:
    along = [axis_of(each, x.rank) for each in integers(axis)]
    meets_padding = [each for each in along if node.attributes["reverse"] or len(x.axes[each]) > 1]
    return scope.emit(node, [scope.masked(x, meets_padding), axis], x.axes)


@teaches("TOPK_V2")
def top_k(scope: Scope, node: Node, x: Padded, given: Padded) -> list[Padded]:
    """Equal values keep their order, so the padding comes after even the lowest live one."""
    require(x.rank and given.tensor.size == 1, "the count does not fit")
    x, [count] = layout.compact(scope, x, x.rank - 1), shape_in(scope, given, x.tensor.shape[-1])
    scope.at_least(x.shape[-1], count)
    count = smaller(count, x.tensor.shape[-1])
    axes = x.resized(x.rank - 1, count)
    return scope.emit(node, [scope.masked(x, [x.rank - 1], -math.inf), count.full], axes, axes)


@teaches("RFFT2D")
def spectrum(scope: Scope, node: Node, x: Padded, lengths: Padded) -> list[Padded]:
    require(x.rank >= 2 and lengths.tensor.size == 2, "the lengths do not fit")
    fixed(*x.shape[-2:])
    height, width = integers(lengths)
    return scope.emit(node, [x, lengths], [*x.axes[:-2], (Size(height),), (Size(width // 2 + 1),)])
