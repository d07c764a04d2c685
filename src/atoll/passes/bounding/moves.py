"""Operators that reshape values or take some of them, at live sizes."""

from __future__ import annotations

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, as_size, larger, smaller
from atoll.operators import operator_of, require
from atoll.operators.checks import axis_of
from atoll.operators.selections import Reshape, Squeeze, StridedSlice, Unpack
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in, sizes_in, vector_of
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, in_rows, integers, teaches
from atoll.passes.bounding.scope import Scope

_ONE = (Size(1),)


def _relabelled(scope: Scope, x: Padded, output: Tensor) -> Padded:
    """The same stored values, in the output's quantization."""
    if output.quantization == x.tensor.quantization:
        return x
    return scope.emit(Node("RESHAPE", [], [output]), [x, list(x.tensor.shape)], x.axes)[0]


@teaches("SHAPE", knows="out_type")
def shape_of(scope: Scope, node: Node, x: Padded) -> Padded:
    return Padded.whole(vector_of(scope, x.shape, node.output.dtype))


@teaches("RANK")
def rank_of(scope: Scope, node: Node, x: Padded) -> Padded:
    return Padded.whole(scope.constant(np.array(x.rank, node.output.dtype)))


@teaches("RESHAPE", knows="new_shape")
def reshape(scope: Scope, node: Node, x: Padded, given: Padded | None = None) -> Padded:
    listed = operator_of(node, Reshape).new_shape
    if given and given.tensor.dtype.kind == "i" and (given.rank == 1 or (given.rank and listed is None)):
        shape = shape_in(scope, given)
    else:
        shape = list(map(as_size, listed or ()))
    require(shape.count(Size(-1)) <= 1, f"cannot reshape to {shape}")
    return _relabelled(scope, layout.reshaped(scope, x, shape), node.output)


@teaches("SQUEEZE", knows="squeeze_dims")
def squeeze(scope: Scope, node: Node, x: Padded) -> Padded:
    chosen = {axis_of(axis, x.rank) for axis in operator_of(node, Squeeze).squeeze_dims}
    for axis in () if chosen else x.live:
        scope.at_least(x.shape[axis], 2)
    chosen = chosen or {axis for axis in range(x.rank) if x.axes[axis] == _ONE}
    for axis in [axis for axis in chosen if x.shape[axis].full == 1]:  # Such as the first of any rows.
        scope.at_least(x.shape[axis], 1)
        x = x._replace(axes=x.resized(axis, Size(1)))
    for axis in chosen.intersection(x.live):
        x = layout.pinned(scope, x, axis, Size(1))
    require(all(x.shape[axis] == 1 for axis in chosen), "only axes of one can be squeezed")
    axes = [factors for axis, factors in enumerate(x.axes) if axis not in chosen]
    return _relabelled(scope, layout.relabelled(scope, x, axes), node.output)


def _narrowed(scope: Scope, x: Padded, axis: int) -> Padded:
    return layout.relabelled(scope, x, [*x.axes[:axis], *x.axes[axis + 1 :]])


@teaches("EXPAND_DIMS")
def expand_dims(scope: Scope, node: Node, x: Padded, axis: Padded) -> Padded:
    require(axis.tensor.size == 1, "the axis must be one value")
    return _relabelled(scope, layout.widened(scope, x, axis_of(integers(axis)[0], x.rank + 1)), node.output)


@teaches("TRANSPOSE")
def transpose(scope: Scope, node: Node, x: Padded, order: Padded) -> list[Padded]:
    return scope.emit(node, [x, order], [x.axes[axis_of(axis, x.rank)] for axis in integers(order)])


@teaches("REVERSE_V2")
def reverse(scope: Scope, node: Node, x: Padded, axes: Padded) -> Padded:
    chosen = [axis_of(axis, x.rank) for axis in integers(axes)]
    require(len(set(chosen)) == len(chosen), "an axis is given twice")
    for axis in chosen:
        x = layout.cut(scope, x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return layout.as_output(scope, x, node.output)


@teaches("SLICE")
def slice_(scope: Scope, node: Node, x: Padded, begins: Padded, counts: Padded) -> Padded:
    room = _usual(x, begins)
    pairs = in_rows(x.rank, sizes_in(scope, begins, room), sizes_in(scope, counts, room))
    for axis, (begin, count) in enumerate(pairs):
        count = x.shape[axis] - begin if count == -1 else count
        for size in (begin, count, x.shape[axis] - begin - count):
            scope.at_least(size)
        x = layout.cut(scope, x, axis, begin, count)
    return layout.as_output(scope, x, node.output)


def _usual(x: Padded, begins: Padded) -> int:
    """A capacity for a place in a tensor that comes from the data."""
    return max(x.tensor.shape[: begins.tensor.size], default=1)


@teaches("STRIDED_SLICE", knows="begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask")
def strided_slice(scope: Scope, node: Node, x: Padded, begins: Padded, ends: Padded, steps: Padded) -> Padded:
    found, room = operator_of(node, StridedSlice), _usual(x, begins)
    strides = list(map(as_size, integers(steps)))
    entries = in_rows(len(strides), sizes_in(scope, begins, room), sizes_in(scope, ends, room), strides)
    masks = found.ellipsis_mask, found.new_axis_mask, found.shrink_axis_mask, found.begin_mask, found.end_mask
    flags = [[bool(mask >> place & 1) for mask in masks] for place in range(len(entries))]
    spare, axis = x.rank - sum(not (each[0] or each[1]) for each in flags), 0
    require(spare >= 0 and sum(each[0] for each in flags) <= 1, "the slices do not fit the input")
    for (begin, end, stride), (ellipsis, new, shrunk, from_start, to_end) in zip(entries, flags, strict=True):
        if ellipsis or new:
            x, axis = (x, axis + spare) if ellipsis else (layout.widened(scope, x, axis), axis + 1)
            continue
        size, step = x.shape[axis], stride.full
        require(step != 0, "a stride is zero")
        first, last = (Size(0), size) if step > 0 else (size - 1, Size(-1))
        begin = first if from_start else _from_start(scope, begin, size)
        if shrunk:
            scope.at_least(begin)
            scope.at_least(size - begin, 1)
            x = _narrowed(scope, layout.cut(scope, x, axis, begin, Size(1)), axis)
            continue
        end = last if to_end else _from_start(scope, end, size)
        low, high = (first, last) if step > 0 else (last, first)
        window = begin.symbols and not (end - begin).symbols  # It moves, and mostly keeps its size.
        if not (window and scope.presumes(begin - low, high - begin, end - low, high - end)):
            begin, end = (smaller(larger(place, low), high) for place in (begin, end))
        count = larger(((end - begin) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)
        x, axis = layout.cut(scope, x, axis, begin, count, step), axis + 1
    return layout.as_output(scope, x, node.output)


def _from_start(scope: Scope, place: Size, size: Size) -> Size:
    """A negative place counts from the end."""
    negative = scope.shared.usual(place) < 0
    if scope.presumes(-place - 1 if negative else place):
        return place + size * negative
    return place + size * smaller(larger(-place, 0), 1)


def _parts(scope: Scope, node: Node, x: Padded, axis: int, counts: list[Size]) -> list[Padded]:
    parts, start = [], Size(0)
    for output, (count,) in zip(node.outputs, in_rows(len(node.outputs), counts), strict=True):
        scope.at_least(count)
        parts.append(layout.as_output(scope, layout.cut(scope, x, axis, start, count), output))
        start += count
    scope.equal(start, x.shape[axis])
    return parts


def _axis(x: Padded, given: Padded) -> int:
    require(given.tensor.size == 1, "the axis must be one value")
    return axis_of(integers(given)[0], x.rank)


@teaches("SPLIT", knows="num_splits")
def split(scope: Scope, node: Node, given: Padded, x: Padded) -> list[Padded]:
    axis, count = _axis(x, given), max(len(node.outputs), 1)
    return _parts(scope, node, x, axis, [x.shape[axis] // count] * count)


@teaches("SPLIT_V", knows="num_splits")
def split_v(scope: Scope, node: Node, x: Padded, listed: Padded, given: Padded) -> list[Padded]:
    axis, counts = _axis(x, given), sizes_in(scope, listed)
    if -1 in counts:
        counts[counts.index(Size(-1))] = x.shape[axis] - sum(counts, Size(1))
    return _parts(scope, node, x, axis, counts)


@teaches("UNPACK", knows="axis num")
def unpack(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    axis = axis_of(operator_of(node, Unpack).axis, x.rank)
    fixed(x.shape[axis])
    return scope.emit(node, [x], *[(*x.axes[:axis], *x.axes[axis + 1 :])] * len(node.outputs))


@teaches("BITCAST")
def bitcast(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    old, new = x.tensor.dtype.itemsize, node.output.dtype.itemsize
    if old < new:
        fixed(*x.shape[-1:])
    return scope.emit(
        node, [x], x.axes[:-1] if old < new else [*x.axes, *axes_of([old // new] * (old > new))]
    )


@teaches("BROADCAST_ARGS")
def broadcast_args(scope: Scope, node: Node, *given: Padded) -> Padded:
    shapes = [sizes_in(scope, each) for each in given]
    rank, sizes = max(map(len, shapes)), []
    for a, b in zip(*([Size(1)] * (rank - len(each)) + each for each in shapes), strict=True):
        if a != 1 and b != 1:
            scope.equal(a, b)
        sizes.append(b if a == 1 else a)
    return Padded.whole(vector_of(scope, sizes, node.output.dtype))
