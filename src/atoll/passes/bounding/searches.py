"""Operators that read at indices, and those that count what they find, at live sizes."""

from __future__ import annotations

import math

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.limits import MAX_CAPACITY
from atoll.graph.sizes import Size
from atoll.operators import operator_of, require
from atoll.operators.checks import axis_of
from atoll.operators.gathers import Gather, GatherElements, OneHot
from atoll.operators.suppression import Suppress
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, teaches
from atoll.passes.bounding.scope import Scope, Untaught

_USUAL_FINDS = 256


def safe_indices(scope: Scope, indices: Padded, sizes: list[Size]) -> Padded:
    """Indices whose padding gives no error."""
    return scope.masked(
        limited_indices(scope, indices, sizes) if any(size.symbols for size in sizes) else indices
    )


def limited_indices(scope: Scope, indices: Padded, sizes: list[Size]) -> Padded:
    """An index past its axis's live size stays an error, though there is room for it."""
    require(indices.tensor.dtype.kind in "iu", "the indices must be integers")
    tensor = scope.cast(indices.tensor, np.int32 if indices.tensor.dtype == np.int32 else np.int64)
    limits = scope.op("PACK", *map(scope.scalar, sizes)) if len(sizes) > 1 else scope.scalar(sizes[0])
    inside = scope.op("LESS", tensor, scope.cast(limits, tensor.dtype), dtype=np.bool_)
    limited = scope.select(inside, tensor, -1)
    if scope.inner and (doubts := [*scope.checks, *scope.fits(scope.needed)]):
        # A turn that has gone wrong must reach the loop's end, which reports why.
        limited = scope.select(scope.all_of(doubts), limited, 0)
    return indices._replace(tensor=limited)


@teaches("GATHER", knows="axis batch_dims")
def gather(scope: Scope, node: Node, x: Padded, indices: Padded) -> list[Padded]:
    found = operator_of(node, Gather)
    axis, batch = axis_of(found.axis, x.rank), found.batch_dims + indices.rank * (found.batch_dims < 0)
    require(0 <= batch <= min(axis, indices.rank), "batch_dims does not fit")
    for each in range(batch):
        x, indices = layout.alike(scope, [(x, each), (indices, each)])
    x = layout.compact(scope, x, axis)
    axes = [*x.axes[:axis], *indices.axes[batch:], *x.axes[axis + 1 :]]
    return scope.emit(node, [x, safe_indices(scope, indices, [x.shape[axis]])], axes)


@teaches("GATHER_ND")
def gather_nd(scope: Scope, node: Node, x: Padded, indices: Padded) -> list[Padded]:
    require(indices.rank, "the indices do not fit")
    [depth] = fixed(indices.shape[-1])
    require(depth <= x.rank, "the indices do not fit")
    x = layout.compact(scope, x, *range(depth))
    axes = [*indices.axes[:-1], *x.axes[depth:]]
    return scope.emit(node, [x, safe_indices(scope, indices, x.shape[:depth])], axes)


@teaches("GATHER_ELEMENTS", knows="axis")
def gather_elements(scope: Scope, node: Node, x: Padded, indices: Padded) -> list[Padded]:
    require(x.rank == indices.rank, "the indices do not fit")
    axis = axis_of(operator_of(node, GatherElements).axis, x.rank)
    x, indices = (layout.compact(scope, each, *range(x.rank)) for each in (x, indices))
    for other in set(range(x.rank)) - {axis}:
        scope.at_least(x.shape[other], indices.shape[other])
    return scope.emit(node, [x, safe_indices(scope, indices, [x.shape[axis]])], indices.axes)


@teaches("EMBEDDING_LOOKUP")
def embedding_lookup(scope: Scope, node: Node, ids: Padded, table: Padded) -> list[Padded]:
    fixed(*table.shape)
    return scope.emit(node, [scope.masked(ids), table], [*ids.axes, *table.axes[1:]])


@teaches("ONE_HOT", knows="axis")
def one_hot(
    scope: Scope, node: Node, indices: Padded, given: Padded, on: Padded, off: Padded
) -> list[Padded]:
    require(given.tensor.size == 1, "the depth must be one value")
    fixed(*on.shape, *off.shape)
    axis, [depth] = axis_of(operator_of(node, OneHot).axis, indices.rank + 1), shape_in(scope, given)
    axes = [*indices.axes[:axis], (depth,), *indices.axes[axis:]]
    return scope.emit(node, [indices, depth.full, on, off], axes)


@teaches("SUPPRESS", knows="limit")
def suppression_by_sets(
    scope: Scope, node: Node, corners: Padded, scores: Padded, settings: Padded
) -> list[Padded]:
    fixed(scores.shape[-2], *settings.shape)
    pairs = [(x, x.rank - 1) for x in (corners, scores)]
    corners, scores = (layout.compact(scope, x, x.rank - 1) for x in layout.alike(scope, pairs))
    (corners, scores), sets = layout.broadcast(scope, [corners, scores], skip=2)
    limit = min(operator_of(node, Suppress).limit, scores.tensor.shape[-1])
    inputs = [scope.masked(corners), scope.masked(scores, fill=-math.inf), settings]
    return scope.emit(node, inputs, *[[*sets, (Size(limit),)]] * 2, limit=limit)


@teaches("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(scope: Scope, node: Node, boxes: Padded, scores: Padded, *others: Padded) -> list[Padded]:
    """No threshold lets a score of minus infinity through."""
    require(boxes.rank == 2 and scores.rank == 1 and others[0].tensor.size == 1, "the boxes do not fit")
    fixed(boxes.shape[1], *(size for x in others for size in x.shape))
    if scores.tensor.quantized:
        fixed(*scores.shape)
    boxes, scores = (layout.compact(scope, x, 0) for x in layout.alike(scope, [(boxes, 0), (scores, 0)]))
    [limit] = shape_in(scope, others[0])
    inputs = [scope.masked(boxes), scope.masked(scores, fill=-math.inf), limit.full, *others[1:]]
    *kept, count = scope.emit(node, inputs, *[axes_of([limit])] * (len(node.outputs) - 1), ())
    # The choice is greedy, so a higher limit only adds boxes at the end.
    return [*kept, Padded.whole(scope.op("MINIMUM", count, scope.scalar(limit))) if limit.symbols else count]


def _listed(scope: Scope, operator: str, *inputs: Tensor, results: int = 2) -> tuple[Padded, list[Tensor]]:
    """The places that a listing finds, and its further results."""
    size = scope.new_symbol(_USUAL_FINDS, min(inputs[0].size, MAX_CAPACITY))
    outputs = [Tensor("sizes/found", (), np.dtype(np.int32)) for _ in range(results)]
    count, places, *rest = scope.add(
        Node(operator, [*inputs], outputs, {"room": size.full}, scope.origins, derived=True)
    )
    return scope.held(places, axes_of([scope.bind(size, count)])), rest


@teaches("WHERE")
def where(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    x = layout.compact(scope, x, *range(x.rank))
    if not x.rank or not x.tensor.size:
        raise Untaught
    truths = scope.masked(x).tensor
    if truths.quantized:
        truths = scope.op("DEQUANTIZE", truths, dtype=np.float32)
    if truths.dtype != np.bool_:
        truths = scope.op("NOT_EQUAL", truths, 0, dtype=np.bool_)
    rest, _ = _listed(scope, "LIST_TRUTHS", scope.op("RESHAPE", truths, [-1]))
    along, coordinates = rest.axes, list[Padded]()
    for size in map(np.int32, x.tensor.shape[:0:-1]):
        outer = scope.move("FLOOR_DIV", rest, size, axes=along)
        coordinates.insert(0, scope.move("SUB", rest, scope.move("MUL", outer, size, axes=along), axes=along))
        rest = outer
    cast = Node("CAST", [], node.outputs)
    columns = [scope.emit(cast, [each], along)[0] for each in (rest, *coordinates)]
    return scope.emit(Node("PACK", [], node.outputs), columns, [*along, (Size(x.rank),)], axis=1)


@teaches("UNIQUE", knows="idx_out_type")
def unique(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank == 1, "the input must be a vector")
    x = layout.compact(scope, x, 0)
    if not x.tensor.size or node.outputs[0].quantization != x.tensor.quantization:
        raise Untaught
    keys = scope.op("RESHAPE", x, [-1], dtype=x.tensor.dtype)
    if keys.dtype.kind == "f":  # Every NaN is one value, and so are the two zeros.
        bits = scope.op("BITCAST", keys, dtype=f"i{keys.dtype.itemsize}")
        bits = scope.select(scope.op("NOT_EQUAL", keys, 0, dtype=np.bool_), bits, 0)
        keys = scope.select(scope.op("EQUAL", keys, keys, dtype=np.bool_), bits, -1)
    firsts, [numbers] = _listed(scope, "LIST_FIRSTS", keys, scope.scalar(x.shape[0]), results=3)
    values = layout.taken(scope, x, 0, firsts.tensor, firsts.shape[0])
    return [values, scope.held(scope.cast(numbers, node.outputs[1].dtype), x.axes)]
