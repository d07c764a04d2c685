"""Operators that write at indices, at live sizes."""

from __future__ import annotations

import numpy as np

from atoll.graph import Node
from atoll.graph.sizes import Size
from atoll.operators import operator_of, require
from atoll.operators.checks import axis_of
from atoll.operators.scatters import ReverseSequence, ScatterInto, Segments
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in, vector_of
from atoll.passes.bounding.assemblies import spread
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, results_of, teaches
from atoll.passes.bounding.scope import LARGEST, Scope
from atoll.passes.bounding.searches import limited_indices, safe_indices


@teaches("SCATTER_ND")
def scatter_nd(scope: Scope, node: Node, indices: Padded, updates: Padded, given: Padded) -> list[Padded]:
    """It adds, so the padding adds zeros to the first element."""
    sizes, lead = shape_in(scope, given), indices.rank - 1
    require(0 <= lead <= updates.rank, "the indices do not fit")
    [depth] = fixed(indices.shape[-1])
    fixed(*sizes[depth:], *updates.shape[lead:])
    for axis in range(lead):
        indices, updates = layout.alike(scope, [(indices, axis), (updates, axis)])
    inputs = [
        safe_indices(scope, indices, sizes[:depth]),
        scope.masked(updates),
        [size.full for size in sizes],
    ]
    return scope.emit(node, inputs, axes_of(sizes))


@teaches("SCATTER_INTO", knows="axis combine")
def scatter_into(scope: Scope, node: Node, x: Padded, indices: Padded, updates: Padded) -> Padded:
    """The padding writes to one more place, which is then cut off."""
    given, x = operator_of(node, ScatterInto).axis, layout.compact(scope, x, *range(x.rank))
    require(x.rank and indices.rank, "the indices do not fit")
    indices = layout.compact(scope, indices, *range(indices.rank))
    axis, lead = axis_of(given or 0, x.rank), indices.rank - (given is None)
    [depth] = fixed(indices.shape[-1]) if given is None else [1]
    rest = x.rank - depth if given is None else 0
    require(depth > 0 and rest >= 0 and updates.rank == lead + rest, "the updates do not fit")
    for each in range(lead):
        indices, updates = layout.alike(scope, [(indices, each), (updates, each)])
        if given is not None and each != axis and each < x.rank:
            scope.at_least(x.shape[each], indices.shape[each])
    for each in range(rest):
        x, updates = layout.alike(scope, [(x, depth + each), (updates, lead + each)])
    spare, size = x.tensor.shape[axis], x.shape[axis]
    places = limited_indices(scope, indices, x.shape[axis : axis + depth])
    away = np.array([spare, *[0] * (depth - 1)], places.tensor.dtype)
    places = scope.masked(places, fill=scope.constant(away if depth > 1 else away[0]))
    wider = layout.refitted(scope, x, axis, Size(spare + 1))
    [result] = scope.emit(node, [wider, places, updates], wider.axes)
    return layout.refitted(scope, result, axis, size)


@teaches("SPARSE_TO_DENSE")
def sparse_to_dense(scope: Scope, node: Node, indices: Padded, shape: Padded, *values: Padded) -> Padded:
    require(indices.rank <= 2, "the indices must have rank 2 or less")
    count, depth = (*indices.shape, Size(1), Size(1))[:2]
    given, default = (layout.as_output(scope, x, node.output) for x in values)
    sizes = shape_in(scope, shape)
    require(fixed(depth) == [len(sizes)] and given.rank <= 1, "the indices or the values do not fit")
    filled = spread(scope, layout.reshaped(scope, default, []), sizes)
    inputs = [
        filled,
        layout.reshaped(scope, indices, [count, depth]),
        given if given.rank else spread(scope, given, [count]),
    ]
    scatter = Node("SCATTER_INTO", [x.tensor for x in inputs], node.outputs, dict(ScatterInto.defaults))
    return results_of(scope, scatter, inputs)[0]


@teaches(Segments)
def segments(scope: Scope, node: Node, x: Padded, ids: Padded, given: Padded | None = None) -> list[Padded]:
    """The padding's ids are negative, which drops its rows."""
    require(ids.rank <= x.rank and ids.tensor.dtype.kind == "i", "the ids do not fit")
    for axis in range(ids.rank):
        x, ids = layout.alike(scope, [(x, axis), (ids, axis)])
    if given is None:
        count = _sorted_count(scope, ids := layout.compact(scope, ids, *range(ids.rank)))
        node = Node("UNSORTED_SEGMENT_SUM", [], node.outputs)
    else:
        require(given.tensor.size == 1, "the count must be one value")
        [count] = shape_in(scope, given)
    kept = scope.cast(scope.masked(ids, fill=-1).tensor, np.int64)
    # An id past the live count stays an error, though there is room for it.
    inside = scope.op("LESS", kept, scope.cast(scope.scalar(count), np.int64), dtype=np.bool_)
    inputs = [x, scope.select(inside, kept, count.full), count.full]
    return scope.emit(node, inputs, [(count,), *x.axes[ids.rank :]])


def _sorted_count(scope: Scope, ids: Padded) -> Size:
    """One more than the last id. A run whose ids fall, or are negative, is left to be refused."""
    require(ids.rank == 1 and ids.tensor.size, "the ids must be a vector")
    before = scope.op("SLICE", scope.op("PAD", ids, [[1, 0]]), [0], [ids.tensor.size])
    rising = ids._replace(tensor=scope.op("GREATER_EQUAL", ids, before, dtype=np.bool_))
    scope.checks.append(scope.op("REDUCE_ALL", scope.masked(rising, fill=1), [0]))
    last = scope.cast(scope.op("REDUCE_MAX", scope.masked(ids, fill=-1), [0]), np.int64)
    return scope.bind(
        scope.new_symbol(ids.tensor.size), scope.op("ADD", scope.op("MINIMUM", last, LARGEST), 1)
    )


@teaches("DYNAMIC_UPDATE_SLICE")
def update_slice(scope: Scope, node: Node, x: Padded, update: Padded, starts: Padded) -> list[Padded]:
    """Where the update's size varies it must cover the whole axis, or its padding would be written too."""
    require(x.rank == update.rank == starts.tensor.size and not starts.live, "the update does not fit")
    x = layout.compact(scope, x, *range(x.rank))
    for axis in update.live:
        x, update = layout.alike(scope, [(x, axis), (update, axis)])
    spare = [size - part for size, part in zip(x.shape, update.shape, strict=True)]
    for size in spare:
        scope.at_least(size)
    wide = scope.cast(scope.op("RESHAPE", starts, [-1]), np.int64)
    return scope.emit(node, [x, update, scope.op("MINIMUM", wide, vector_of(scope, spare, np.int64))], x.axes)


@teaches("REVERSE_SEQUENCE", knows="seq_dim batch_dim")
def reverse_sequence(scope: Scope, node: Node, x: Padded, lengths: Padded) -> list[Padded]:
    found = operator_of(node, ReverseSequence)
    require(lengths.rank == 1, "the lengths must be a vector")
    time, batch = (axis_of(axis, x.rank) for axis in (found.seq_dim, found.batch_dim))
    x, lengths = layout.alike(scope, [(layout.compact(scope, x, time), batch), (lengths, 0)])
    return scope.emit(node, [x, safe_indices(scope, lengths, [x.shape[time] + 1])], x.axes)
