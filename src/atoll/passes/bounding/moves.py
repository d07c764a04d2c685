"""Operators that move values, or make them from sizes, at live sizes."""

from __future__ import annotations

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, as_size, larger, product, smaller
from atoll.operators import operator_of, require
from atoll.operators.assemblies import Concatenation, MirrorPad, Pack
from atoll.operators.checks import axis_of
from atoll.operators.selections import DepthToSpace, Reshape, SpaceToDepth, Squeeze, StridedSlice, Unpack
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import sizes_in, vector_of
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, integers, teaches
from atoll.passes.bounding.scope import Scope, Untaught

_ONE = (Size(1),)


def _as_output(scope: Scope, x: Padded, output: Tensor) -> Padded:
    """Rescaled, as a move does if its output is quantized in another way."""
    if not (output.quantized and x.tensor.quantized) or output.quantization == x.tensor.quantization:
        return x
    if any(each.quantization and each.quantization.per_channel for each in (output, x.tensor)):
        raise Untaught
    return scope.emit(Node("QUANTIZE", [], [output]), [x], x.axes)[0]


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
        shape = sizes_in(scope, given)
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
    require(set(fixed(*(x.shape[axis] for axis in chosen))) <= {1}, "only axes of one can be squeezed")
    axes = [factors for axis, factors in enumerate(x.axes) if axis not in chosen]
    return _relabelled(scope, layout.relabelled(scope, x, axes), node.output)


def _widened(scope: Scope, x: Padded, axis: int) -> Padded:
    return layout.relabelled(scope, x, [*x.axes[:axis], _ONE, *x.axes[axis:]])


def _narrowed(scope: Scope, x: Padded, axis: int) -> Padded:
    return layout.relabelled(scope, x, [*x.axes[:axis], *x.axes[axis + 1 :]])


@teaches("EXPAND_DIMS")
def expand_dims(scope: Scope, node: Node, x: Padded, axis: Padded) -> Padded:
    require(axis.tensor.size == 1, "the axis must be one value")
    return _relabelled(scope, _widened(scope, x, axis_of(integers(axis)[0], x.rank + 1)), node.output)


@teaches("TRANSPOSE")
def transpose(scope: Scope, node: Node, x: Padded, order: Padded) -> list[Padded]:
    return scope.emit(node, [x, order], [x.axes[axis_of(axis, x.rank)] for axis in integers(order)])


@teaches("REVERSE_V2")
def reverse(scope: Scope, node: Node, x: Padded, axes: Padded) -> Padded:
    chosen = [axis_of(axis, x.rank) for axis in integers(axes)]
    require(len(set(chosen)) == len(chosen), "an axis is given twice")
    for axis in chosen:
        x = layout.cut(scope, x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return _as_output(scope, x, node.output)


@teaches("SLICE")
def slice_(scope: Scope, node: Node, x: Padded, begins: Padded, counts: Padded) -> Padded:
    room = _usual(x, begins)
    pairs = _listed(x.rank, sizes_in(scope, begins, room), sizes_in(scope, counts, room))
    for axis, (begin, count) in enumerate(pairs):
        count = x.shape[axis] - begin if count == -1 else count
        for size in (begin, count, x.shape[axis] - begin - count):
            scope.at_least(size)
        x = layout.cut(scope, x, axis, begin, count)
    return _as_output(scope, x, node.output)


def _usual(x: Padded, begins: Padded) -> int:
    """A capacity for a place in a tensor that comes from the data."""
    return max(x.tensor.shape[: begins.tensor.size], default=1)


def _listed(count: int, *lists: list[Size]) -> list[tuple[Size, ...]]:
    require(all(len(each) == count for each in lists), f"each list must hold {count} values")
    return list(zip(*lists, strict=True))


@teaches("STRIDED_SLICE", knows="begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask")
def strided_slice(scope: Scope, node: Node, x: Padded, begins: Padded, ends: Padded, steps: Padded) -> Padded:
    found, room = operator_of(node, StridedSlice), _usual(x, begins)
    strides = list(map(as_size, integers(steps)))
    entries = _listed(len(strides), sizes_in(scope, begins, room), sizes_in(scope, ends, room), strides)
    masks = found.ellipsis_mask, found.new_axis_mask, found.shrink_axis_mask, found.begin_mask, found.end_mask
    flags = [[bool(mask >> place & 1) for mask in masks] for place in range(len(entries))]
    spare, axis = x.rank - sum(not (each[0] or each[1]) for each in flags), 0
    require(spare >= 0 and sum(each[0] for each in flags) <= 1, "the slices do not fit the input")
    for (begin, end, stride), (ellipsis, new, shrunk, from_start, to_end) in zip(entries, flags, strict=True):
        if ellipsis or new:
            x, axis = (x, axis + spare) if ellipsis else (_widened(scope, x, axis), axis + 1)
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
        if begin.symbols and not (end - begin).symbols:  # A window of one size that moves.
            for place in (begin, end):
                scope.at_least(place, low)
                scope.at_least(high, place)
        else:
            begin, end = (smaller(larger(place, low), high) for place in (begin, end))
        count = larger(((end - begin) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)
        x, axis = layout.cut(scope, x, axis, begin, count, step), axis + 1
    return _as_output(scope, x, node.output)


def _from_start(scope: Scope, place: Size, size: Size) -> Size:
    """A negative place counts from the end."""
    if place.full < 0:
        scope.at_least(-place, 1)
        return place + size
    scope.at_least(place)
    return place


def _parts(scope: Scope, node: Node, x: Padded, axis: int, counts: list[Size]) -> list[Padded]:
    parts, start = [], Size(0)
    for output, (count,) in zip(node.outputs, _listed(len(node.outputs), counts), strict=True):
        scope.at_least(count)
        parts.append(_as_output(scope, layout.cut(scope, x, axis, start, count), output))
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


def _matched(scope: Scope, values: list[Padded], but: int = -1) -> list[Padded]:
    require(len({x.rank for x in values}) == 1, "the inputs differ in rank")
    for axis in range(values[0].rank):
        values = values if axis == but else layout.alike(scope, [(x, axis) for x in values])
    return values


@teaches("PACK", knows="axis")
def pack(scope: Scope, node: Node, *given: Padded) -> list[Padded]:
    values = _matched(scope, list(given))
    axes, axis = values[0].axes, axis_of(operator_of(node, Pack).axis, values[0].rank + 1)
    return scope.emit(node, values, [*axes[:axis], (Size(len(values)),), *axes[axis:]])


@teaches("CONCATENATION", knows="axis")
def concatenation(scope: Scope, node: Node, *given: Padded) -> Padded:
    axis = axis_of(operator_of(node, Concatenation).axis, given[0].rank)
    values = [layout.compact(scope, x, axis) for x in _matched(scope, list(given), axis)]
    first, total = values[0], sum((x.shape[axis] for x in values), Size(0))
    if not any(axis in x.live for x in values[:-1]):
        return scope.emit(node, values, first.resized(axis, total))[0]
    if len(values) == 2 and values[1].axes[axis] == _ONE:  # As a decoder appends one step.
        scope.refuse_pairs(first)
        old, new = (_as_output(scope, x, node.output) for x in values)
        places = scope.op("RESHAPE", scope.counting(total.full), [-1, *[1] * (first.rank - axis - 1)])
        before = scope.op("LESS", places, scope.scalar(first.shape[axis]), dtype=np.bool_)
        inputs = [before, layout.refitted(scope, old, axis, total), new]
        return scope.emit(Node("SELECT_V2", [], [node.output]), inputs, first.resized(axis, total))[0]
    [whole] = scope.emit(node, values, first.resized(axis, Size(total.full)))
    places = counting = scope.counting(total.full)
    end = Size(0)
    for size in (x.shape[axis] for x in values[:-1]):  # Whatever follows a part steps over that part's gap.
        end += size
        follows = scope.op("GREATER_EQUAL", counting, scope.scalar(end), dtype=np.bool_)
        places = scope.op("ADD", places, scope.select(follows, scope.scalar(size.full - size), 0))
    return layout.taken(scope, whole, axis, places, total)


def _margins(scope: Scope, count: int, given: Padded) -> list[tuple[Size, ...]]:
    flat = sizes_in(scope, given)
    for size in flat:
        scope.at_least(size)
    return _listed(count, flat[::2], flat[1::2])


def _padded(scope: Scope, x: Padded, margins: list[tuple[Size, ...]], fill: float | Tensor = 0) -> Padded:
    frames = {
        axis: (before, before + x.shape[axis] + after)
        for axis, (before, after) in enumerate(margins)
        if before != 0 or after != 0
    }
    return layout.framed(scope, x, frames, fill)


@teaches("PAD", "PADV2")
def pad(scope: Scope, node: Node, x: Padded, margins: Padded, fill: Padded | None = None) -> Padded:
    x, listed = _as_output(scope, x, node.output), _margins(scope, x.rank, margins)
    if fill is None:
        return _padded(scope, x, listed)
    if fill.live or fill.tensor.quantization != x.tensor.quantization:
        raise Untaught
    return _padded(scope, x, listed, layout.reshaped(scope, fill, []).tensor)


@teaches("MIRROR_PAD", knows="mode")
def mirror_pad(scope: Scope, node: Node, x: Padded, margins: Padded) -> Padded:
    skip = int(operator_of(node, MirrorPad).mode == "REFLECT")
    for axis, (before, after) in enumerate(_margins(scope, x.rank, margins)):
        if before != 0 or after != 0:
            size, x = x.shape[axis], layout.compact(scope, x, axis)
            scope.at_least(size - skip, larger(before, after))
            total = before + size + after
            places = scope.op("SUB", scope.counting(total.full), scope.scalar(before))
            places = scope.op("MAXIMUM", places, scope.op("SUB", skip - 1, places))
            places = scope.op("MINIMUM", places, scope.op("SUB", scope.scalar(2 * size - 1 - skip), places))
            x = layout.taken(scope, x, axis, places, total)
    return _as_output(scope, x, node.output)


def _spread(scope: Scope, x: Padded, shape: list[Size]) -> Padded:
    require(x.rank <= len(shape), f"cannot broadcast to {shape}")
    axes = list(axes_of(shape))
    for axis in range(x.rank):
        size, place = shape[axis - x.rank], axis - x.rank
        if x.axes[axis] != _ONE:
            if bool(size.symbols) != (axis in x.live):
                raise Untaught(size, x.shape[axis])
            scope.equal(size, x.shape[axis])
            axes[place] = x.axes[axis]
    return scope.move("BROADCAST_TO", x, [product(factors).full for factors in axes], axes=axes)


@teaches("BROADCAST_TO")
def broadcast_to(scope: Scope, node: Node, x: Padded, shape: Padded) -> Padded:
    return _spread(scope, _as_output(scope, x, node.output), sizes_in(scope, shape))


@teaches("FILL")
def fill_(scope: Scope, node: Node, shape: Padded, value: Padded) -> Padded:
    return broadcast_to(scope, node, layout.reshaped(scope, value, []), shape)


@teaches("ZEROS_LIKE")
def zeros_like(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    return scope.emit(node, [x], x.axes)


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


@teaches("TILE")
def tile(scope: Scope, node: Node, x: Padded, given: Padded) -> Padded:
    counts = [count for (count,) in _listed(x.rank, sizes_in(scope, given))]
    for axis, count in enumerate(counts):
        if count != 1:
            wide = _widened(scope, x, axis)
            wide = _spread(scope, wide, [*x.shape[:axis], count, *x.shape[axis:]])
            x = layout.merged(scope, wide, axis)
    return _as_output(scope, x, node.output)


def _range_of_data(scope: Scope, *given: Tensor) -> Padded:
    """Where the start or the step is data and no size, the count is a symbol of its own."""
    start, limit, delta = (scope.op("RESHAPE", each, [1]) for each in given)
    kind = np.dtype(np.float32 if start.dtype.kind == "f" else np.int64)
    back, step = scope.op("SUB", scope.cast(start, kind), scope.cast(limit, kind)), scope.cast(delta, kind)
    moves = scope.op("NOT_EQUAL", step, 0, dtype=np.bool_)
    step = scope.select(moves, step, 1)
    fewer = (
        scope.op("FLOOR", scope.op("DIV", back, step))
        if kind.kind == "f"
        else scope.op("FLOOR_DIV", back, step)
    )
    leads = scope.op("LESS_EQUAL", scope.op("MUL", back, scope.op("SIGN", step)), 0, dtype=np.bool_)
    scope.checks.append(scope.op("RESHAPE", valid := scope.all_of([moves, leads]), np.zeros(0, np.int32)))
    count = scope.bind(scope.new_symbol(), scope.select(valid, scope.op("NEG", fewer), 0))
    offsets = scope.op("MUL", scope.cast(scope.counting(count.full), start.dtype), delta)
    return scope.held(scope.op("ADD", offsets, start), axes_of([count]))


@teaches("RANGE")
def range_(scope: Scope, node: Node, *given: Padded) -> Padded:
    first, last, stride = tensors = [x.tensor for x in given]
    sized = (first.data is not None or first in scope.known) and stride.data is not None
    whole = last.dtype.kind == "i" or last in scope.known or last.data is not None
    if not (sized and whole) and last.dtype not in (np.float16, np.float64):
        fits = all(x.tensor.size == 1 and not x.live and x.tensor.dtype == node.output.dtype for x in given)
        require(fits and not last.quantized, "start, limit and delta must be scalars of one type")
        return _range_of_data(scope, *tensors)
    [(start, limit, delta)] = _listed(1, *(sizes_in(scope, each) for each in given))
    [step] = fixed(delta)
    require(step != 0 and all(x.tensor.dtype == node.output.dtype for x in given), "the steps do not fit")
    distance = (limit - start) * (1 if step > 0 else -1)
    scope.at_least(distance)
    count = (distance + abs(step) - 1) // abs(step)
    values = scope.op("ADD", scope.op("MUL", scope.counting(count.full), step), scope.scalar(start))
    return scope.held(scope.cast(values, node.output.dtype), axes_of([count]))


@teaches("DEPTH_TO_SPACE", knows="block_size")
def depth_to_space(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank == 4, "the input must have four axes")
    x, block = layout.compact(scope, x, 1, 2), max(operator_of(node, DepthToSpace).block_size, 1)
    _, height, width, depth = x.shape
    sizes = [height * block, width * block, Size(fixed(depth)[0] // block**2)]
    return scope.emit(node, [x], [x.axes[0], *axes_of(sizes)])


@teaches("SPACE_TO_DEPTH", knows="block_size")
def space_to_depth(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank == 4, "the input must have four axes")
    x, block = layout.compact(scope, x, 1, 2), max(operator_of(node, SpaceToDepth).block_size, 1)
    _, height, width, depth = x.shape
    for size in (height, width):
        scope.equal(size % block, 0)
    sizes = [height // block, width // block, Size(fixed(depth)[0] * block**2)]
    return scope.emit(node, [x], [x.axes[0], *axes_of(sizes)])


def _blocks(x: Padded, given: Padded) -> list[int]:
    block = integers(given)
    require(1 <= len(block) < x.rank and min(block) > 0, f"the block {block} does not fit")
    return block


@teaches("SPACE_TO_BATCH_ND")
def space_to_batch(scope: Scope, node: Node, x: Padded, given: Padded, margins: Padded) -> Padded:
    block = _blocks(x, given)
    count, none = len(block), (Size(0), Size(0))
    x = _padded(scope, x, [none, *_margins(scope, count, margins)])
    batch, *spatial = x.shape[: count + 1]
    rest = x.shape[count + 1 :]
    for size, each in zip(spatial, block, strict=True):
        scope.equal(size % each, 0)
    outer = [size // each for size, each in zip(spatial, block, strict=True)]
    x = layout.reshaped(
        scope, x, [batch, *(n for pair in zip(outer, block, strict=True) for n in pair), *rest]
    )
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)]
    x = layout.transposed(scope, x, order)
    for _ in block:
        x = layout.merged(scope, x, 0)
    return _as_output(scope, x, node.output)


@teaches("BATCH_TO_SPACE_ND")
def batch_to_space(scope: Scope, node: Node, x: Padded, given: Padded, crops: Padded) -> Padded:
    block = _blocks(x, given)
    count = len(block)
    x = layout.reshaped(scope, x, [*block, x.shape[0] // product(map(Size, block)), *x.shape[1:]])
    order = [count, *(n for axis in range(count) for n in (count + 1 + axis, axis))]
    x = layout.transposed(scope, x, [*order, *range(2 * count + 1, x.rank)])
    for axis, (before, after) in enumerate(_margins(scope, count, crops), 1):
        x = layout.merged(scope, x, axis)
        scope.at_least(size := x.shape[axis] - before - after)
        x = layout.cut(scope, x, axis, before, size)
    return _as_output(scope, x, node.output)
