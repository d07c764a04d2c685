"""Operators that join, pad or repeat values, or make them from sizes, at live sizes."""

from __future__ import annotations

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, larger, product, smaller
from atoll.operators import operator_of, require
from atoll.operators.assemblies import Concatenation, MirrorPad, Pack
from atoll.operators.checks import axis_of
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in, sizes_in
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, in_rows, teaches
from atoll.passes.bounding.scope import Scope, Untaught

_ONE = (Size(1),)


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
        old, new = (layout.as_output(scope, x, node.output) for x in values)
        places = scope.op("RESHAPE", scope.counting(total.full), [-1, *[1] * (first.rank - axis - 1)])
        before = scope.op("LESS", places, scope.scalar(first.shape[axis]), dtype=np.bool_)
        inputs = [before, layout.refitted(scope, old, axis, total), new]
        [longer] = scope.emit(Node("SELECT_V2", [], [node.output]), inputs, first.resized(axis, total))
        scope.appended[longer.tensor] = old.tensor, new.tensor, axis
        return longer
    [whole] = scope.emit(node, values, first.resized(axis, Size(total.full)))
    if not total.bare().symbols:  # Such as a part and the rest.
        total = total.bare()
    places = counting = scope.counting(total.full)
    end = Size(0)
    for size in (x.shape[axis] for x in values[:-1]):  # Whatever follows a part steps over that part's gap.
        end += size
        follows = scope.op("GREATER_EQUAL", counting, scope.scalar(end), dtype=np.bool_)
        places = scope.op("ADD", places, scope.select(follows, scope.scalar(size.full - size), 0))
    longer = layout.taken(scope, whole, axis, places, total)
    if len(values) == 2 and not node.output.quantized:
        scope.appended[longer.tensor] = first.tensor, values[1].tensor, axis
    return longer


def margins_in(scope: Scope, count: int, given: Padded) -> list[tuple[Size, ...]]:
    flat = sizes_in(scope, given)
    for size in flat:
        scope.at_least(size)
    return in_rows(count, flat[::2], flat[1::2])


def with_margins(
    scope: Scope, x: Padded, margins: list[tuple[Size, ...]], fill: float | Tensor = 0
) -> Padded:
    frames = {
        axis: (before, before + x.shape[axis] + after)
        for axis, (before, after) in enumerate(margins)
        if before != 0 or after != 0
    }
    return layout.framed(scope, x, frames, fill)


@teaches("PAD", "PADV2")
def pad(scope: Scope, node: Node, x: Padded, margins: Padded, fill: Padded | None = None) -> Padded:
    x, listed = layout.as_output(scope, x, node.output), margins_in(scope, x.rank, margins)
    if fill is None:
        return with_margins(scope, x, listed)
    if fill.live or fill.tensor.quantization != x.tensor.quantization:
        raise Untaught
    return with_margins(scope, x, listed, layout.reshaped(scope, fill, []).tensor)


@teaches("MIRROR_PAD", knows="mode")
def mirror_pad(scope: Scope, node: Node, x: Padded, margins: Padded) -> Padded:
    skip = int(operator_of(node, MirrorPad).mode == "REFLECT")
    for axis, (before, after) in enumerate(margins_in(scope, x.rank, margins)):
        if before != 0 or after != 0:
            size, x = x.shape[axis], layout.compact(scope, x, axis)
            scope.at_least(size - skip, larger(before, after))
            total = before + size + after
            places = scope.op("SUB", scope.counting(total.full), scope.scalar(before))
            places = scope.op("MAXIMUM", places, scope.op("SUB", skip - 1, places))
            places = scope.op("MINIMUM", places, scope.op("SUB", scope.scalar(2 * size - 1 - skip), places))
            x = layout.taken(scope, x, axis, places, total)
    return layout.as_output(scope, x, node.output)


def spread(scope: Scope, x: Padded, shape: list[Size]) -> Padded:
    require(x.rank <= len(shape), f"cannot broadcast to {shape}")
    axes = list(axes_of(shape))
    for axis in range(x.rank):
        size, place = shape[axis - x.rank], axis - x.rank
        if x.axes[axis] != _ONE:
            if axis in x.live and not size.symbols:
                x = layout.pinned(scope, x, axis, size)
            elif size.symbols and axis not in x.live and not scope.shared.of_data(size):
                raise Untaught(size)
            scope.equal(size, x.shape[axis])
            axes[place] = x.axes[axis]
    return scope.move("BROADCAST_TO", x, [product(factors).full for factors in axes], axes=axes)


@teaches("BROADCAST_TO")
def broadcast_to(scope: Scope, node: Node, x: Padded, shape: Padded) -> Padded:
    return spread(scope, layout.as_output(scope, x, node.output), shape_in(scope, shape))


@teaches("FILL")
def fill_(scope: Scope, node: Node, shape: Padded, value: Padded) -> Padded:
    return broadcast_to(scope, node, layout.reshaped(scope, value, []), shape)


@teaches("ZEROS_LIKE")
def zeros_like(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    return scope.emit(node, [x], x.axes)


@teaches("MATRIX_DIAG")
def matrix_diag(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank, "the diagonal must have an axis")
    return scope.emit(node, [x], [*x.axes, x.axes[-1]])


@teaches("MATRIX_SET_DIAG")
def matrix_set_diag(scope: Scope, node: Node, x: Padded, diagonal: Padded) -> list[Padded]:
    require(x.rank == diagonal.rank + 1 >= 2, "the diagonal does not fit")
    last = diagonal.rank - 1
    for axis in range(last):
        x, diagonal = layout.alike(scope, [(x, axis), (diagonal, axis)])
    x, diagonal = layout.compact(scope, x, last, last + 1), layout.compact(scope, diagonal, last)
    scope.equal(diagonal.shape[last], count := smaller(*x.shape[last:]))
    return scope.emit(node, [x, layout.refitted(scope, diagonal, last, count)], x.axes)


@teaches("TILE")
def tile(scope: Scope, node: Node, x: Padded, given: Padded) -> Padded:
    counts = [count for (count,) in in_rows(x.rank, shape_in(scope, given))]
    for axis, count in enumerate(counts):
        if count != 1:
            wide = layout.widened(scope, x, axis)
            wide = spread(scope, wide, [*x.shape[:axis], count, *x.shape[axis:]])
            x = layout.merged(scope, wide, axis)
    return layout.as_output(scope, x, node.output)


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
    return scope.held(scope.op("ADD", offsets, start, axes=(axes := axes_of([count]))), axes)


@teaches("RANGE")
def range_(scope: Scope, node: Node, *given: Padded) -> Padded:
    first, last, stride = tensors = [x.tensor for x in given]
    sized = (first.data is not None or first in scope.known) and stride.data is not None
    whole = last.dtype.kind == "i" or last in scope.known or last.data is not None
    if not (sized and whole) and last.dtype not in (np.float16, np.float64):
        fits = all(x.tensor.size == 1 and not x.live and x.tensor.dtype == node.output.dtype for x in given)
        require(fits and not last.quantized, "start, limit and delta must be scalars of one type")
        return _range_of_data(scope, *tensors)
    [(start, limit, delta)] = in_rows(1, *(sizes_in(scope, each) for each in given))
    [step] = fixed(delta)
    require(step != 0 and all(x.tensor.dtype == node.output.dtype for x in given), "the steps do not fit")
    distance = (limit - start) * (1 if step > 0 else -1)
    scope.at_least(distance)
    count = scope.shared.roomy((distance + abs(step) - 1) // abs(step))
    values = scope.op("ADD", scope.op("MUL", scope.counting(count.full), step), scope.scalar(start))
    return scope.held(scope.cast(values, node.output.dtype), axes_of([count]))
