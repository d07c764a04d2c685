"""Rearranging padded values. The rules for operators are written with these."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, as_size, product
from atoll.operators import require
from atoll.passes.bounding.padded import Factors, Padded, axes_of, joined
from atoll.passes.bounding.scope import Scope, Untaught


def taken(scope: Scope, x: Padded, axis: int, places: Tensor, size: Size) -> Padded:
    """The elements at these places along an axis. A place that is out of range gives any value."""
    x = x if x.tensor.shape[axis] else refitted(scope, x, axis, Size(1))
    places = scope.clamped(places, 0, x.tensor.shape[axis] - 1)
    return scope.move("GATHER", x, places, axes=x.resized(axis, size), axis=axis, within_range=True)


def compact(scope: Scope, x: Padded, *axes: int) -> Padded:
    """Without gaps along these axes."""
    for axis in axes:
        if len(factors := x.axes[axis]) > 1:
            size, step = product(factors), 1
            rest, places = scope.counting(size.full), scope.constant(0)
            for factor in reversed(factors[1:]):
                # Float32 gives these quotients exactly, since a capacity is far below 2**24.
                count = scope.op("MAXIMUM", scope.scalar(factor), 1)
                ratio = scope.op("DIV", *(scope.cast(each, np.float32) for each in (rest, count)))
                outer = scope.cast(scope.op("FLOOR", ratio), np.int32)
                own = scope.op("SUB", rest, scope.op("MUL", outer, count))
                rest, places, step = (
                    outer,
                    scope.op("ADD", places, scope.op("MUL", own, step)),
                    step * factor.full,
                )
            x = taken(scope, x, axis, scope.op("ADD", places, scope.op("MUL", rest, step)), size)
    return x


def refitted(scope: Scope, x: Padded, axis: int, size: Size) -> Padded:
    """With the live size and the room of `size` along an axis without gaps. Elements stay where they are."""
    shape, axes = list(x.tensor.shape), x.resized(axis, size)
    if size.full > shape[axis]:
        margins = [(0, (size.full - shape[axis]) * (each == axis)) for each in range(x.rank)]
        return scope.move("PAD", x, margins, axes=axes)
    if x.axes[axis] == (size,):
        return x
    shape[axis] = size.full
    return scope.move("SLICE", x, [0] * x.rank, shape, axes=axes)


def pinned(scope: Scope, x: Padded, axis: int, size: Size) -> Padded:
    """With the one size along an axis that a run can have, if it is to go on.

    An input's size is better compiled for, since it is known before the run.
    """
    if (old := x.shape[axis]).bare().symbols and not scope.shared.of_data(old):
        raise Untaught(old)
    scope.equal(old, size)
    return refitted(scope, compact(scope, x, axis), axis, size)


def cut(scope: Scope, x: Padded, axis: int, start: Size, count: Size, step: int = 1) -> Padded:
    """So many elements along an axis, which the caller knows to be live."""
    if start == 0 and step == 1 and count == x.shape[axis]:
        return x
    count = scope.shared.roomy(count)
    x, last = compact(scope, x, axis), start.full + (count.full - 1) * step
    if start.symbols or step < 0 or last >= x.tensor.shape[axis]:
        steps = scope.op("MUL", scope.counting(count.full), step)
        return taken(scope, x, axis, scope.op("ADD", steps, scope.scalar(start)), count)
    ends = [[0] * x.rank, list(x.tensor.shape), [1] * x.rank]
    ends[0][axis], ends[1][axis], ends[2][axis] = start.full, max(last + 1, start.full), step
    return scope.move("STRIDED_SLICE", x, *ends, axes=x.resized(axis, count))


def framed(scope: Scope, x: Padded, frames: dict[int, tuple[Size, Size]], fill: float | Tensor = 0) -> Padded:
    """Along some axes, so many elements of `fill` before the values, and more after up to a whole length.

    The fill goes on to the end of the capacity, so the result needs no mask.
    """
    x = compact(scope, x, *frames)
    frames = {axis: (before, scope.shared.roomy(length)) for axis, (before, length) in frames.items()}
    moves, inside = [axis for axis, (before, _) in frames.items() if before.symbols], []
    for axis in moves:
        before, length = frames[axis]
        places = scope.op("SUB", scope.counting(length.full), scope.scalar(before))
        size, x = x.shape[axis], taken(scope, x, axis, places, length)
        places = scope.op("RESHAPE", places, [-1, *[1] * (x.rank - axis - 1)])
        inside.append(scope.op("GREATER_EQUAL", places, 0, dtype=np.bool_))
        inside.append(scope.op("LESS", places, scope.scalar(size), dtype=np.bool_))
    if inside:
        if fill != 0:
            scope.refuse_pairs(x)
        x = x._replace(tensor=scope.select(scope.all_of(inside), x.tensor, scope.filler(x.tensor, fill)))
    rest = {axis: frame for axis, frame in frames.items() if axis not in moves}
    x, margins, axes = scope.masked(x, rest, fill), [(0, 0)] * x.rank, list(x.axes)
    for axis, (before, length) in rest.items():
        room = length.full - before.full
        require(room > 0 or room == x.tensor.shape[axis], f"there is no room for {length}")
        if room < x.tensor.shape[axis]:
            x = refitted(scope, x, axis, Size(room))
        margins[axis], axes[axis] = (before.full, room - x.tensor.shape[axis]), (length,)
    tensor = x.tensor
    if any(map(any, margins)):
        zero = not isinstance(fill, Tensor) and fill == 0
        tensor = scope.op(
            *(("PAD", x, margins) if zero else ("PADV2", x, margins, scope.filler(tensor, fill)))
        )
    return scope.held(tensor, axes)


def transposed(scope: Scope, x: Padded, order: Sequence[int]) -> Padded:
    return scope.move("TRANSPOSE", x, list(order), axes=[x.axes[axis] for axis in order])


def relabelled(scope: Scope, x: Padded, axes: Sequence[Factors]) -> Padded:
    """The same memory in another shape."""
    if tuple(axes) == x.axes:
        return x
    return scope.move("RESHAPE", x, [product(factors).full for factors in axes], axes=axes)


def merged(scope: Scope, x: Padded, axis: int) -> Padded:
    """With an axis and the next as one."""
    return relabelled(
        scope, x, [*x.axes[:axis], joined(x.axes[axis] + x.axes[axis + 1]), *x.axes[axis + 2 :]]
    )


def reshaped(scope: Scope, x: Padded, shape: Sequence[Size | int]) -> Padded:
    """One size may be -1."""
    sizes, total = [as_size(size) for size in shape], product(x.shape)
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        scope.at_least(others, 1)
        sizes[sizes.index(Size(-1))] = _plainest(scope, total // others, x.shape)
    if x.live and not product(sizes).symbols:
        flat = relabelled(scope, x, [joined(size for each in x.axes for size in each)])
        return relabelled(scope, pinned(scope, flat, 0, product(sizes)), axes_of(sizes))
    if not x.tensor.size and product(sizes).symbols:  # There is nothing to fill the room from.
        raise Untaught(*sizes)
    scope.equal(total, product(sizes))
    for size in sizes:
        scope.at_least(size)
    if not product(sizes).symbols:
        return relabelled(scope, x, axes_of(sizes))
    factors = joined(size for each in x.axes for size in each)
    if (axes := _regrouped(scope, list(factors), sizes)) is not None:
        return relabelled(scope, x, axes)
    flat, places, step = compact(scope, relabelled(scope, x, [factors]), 0), scope.constant(0), Size(1)
    for depth, size in enumerate(reversed(sizes)):
        along = scope.op("RESHAPE", scope.counting(size.full), [-1, *[1] * depth])
        places, step = scope.op("ADD", places, scope.op("MUL", along, scope.scalar(step))), step * size
    places = scope.clamped(places, 0, flat.tensor.size - 1)
    return scope.move("GATHER", flat, places, axes=axes_of(sizes), within_range=True)


def _plainest(scope: Scope, size: Size, shape: Sequence[Size]) -> Size:
    """A model may reach one size in two ways, so that a quotient does not cancel. The caller checks it."""
    if not any(
        atom.operation == "//" and atom.arguments[1].symbols for term, _ in size.terms for atom in term
    ):
        return size
    return next((each for each in (Size(size.full), *shape) if scope.shared.agree(each, size)), size)


def _regrouped(scope: Scope, factors: list[Size], shape: Sequence[Size]) -> list[Factors] | None:
    """The axes of a shape with as many elements, if every live element can stay where it is."""
    axes, relied, agree = [], [], scope.shared.agree
    for wanted in reversed(shape):
        found: list[Size] = []
        while wanted != 1:
            if not factors:
                return None
            last = factors.pop()
            if (more := wanted.over(last)) is not None:
                found, wanted = [last, *found], more
            elif (
                not wanted.symbols
                and last.full % wanted.full == 0
                and (not factors or agree(last % wanted, Size(0)))
            ):
                relied.append((last % wanted, Size(0)))
                found, wanted, factors = [wanted, *found], Size(1), [*factors, last // wanted]
            elif wanted.symbols and wanted.full == last.full and not product(factors).symbols:
                relied.append((wanted, last))
                found, wanted = [wanted, *found], Size(1)
            elif part := next((each for each in wanted.factors() if agree(each, last)), None):
                relied.append((part, last))
                found, wanted = [part, *found], wanted // part
            else:
                return None
            factors = [size for size in factors if size != 1]
        axes.append(joined(found))
    if any(size != 1 for size in factors):
        return None
    for pair in relied:
        scope.equal(*pair)
    return axes[::-1]


def alike(scope: Scope, values: Sequence[tuple[Padded, int]]) -> list[Padded]:
    """Values with one live size and one layout, each along an axis of its own."""
    if len({x.axes[axis] for x, axis in values}) <= 1:
        return [x for x, _ in values]
    sizes = [x.shape[axis] for x, axis in values]
    if known := [size for size in sizes if not size.symbols]:
        require(len(set(known)) == 1, f"the sizes {known} differ")
        return [pinned(scope, x, axis, known[0]) for x, axis in values]
    widest = max(sizes, key=lambda size: size.full)
    for size in sizes:
        scope.equal(size, widest)
    return [refitted(scope, compact(scope, x, axis), axis, widest) for x, axis in values]


def broadcast(scope: Scope, values: Sequence[Padded], skip: int = 0) -> tuple[list[Padded], list[Factors]]:
    """Values that broadcast as their live shapes do, and the result's axes, but for the last `skip`."""
    values, axes = list(values), []
    for axis in range(-max(x.rank for x in values), -skip):
        having = [at for at, x in enumerate(values) if x.rank >= -axis and x.axes[axis] != (Size(1),)]
        if any(values[at].shape[axis].bounds[1] > 1 for at in having):
            # A first element, such as `x[:1]`, is missing only if there are none.
            for at in [at for at in having if values[at].shape[axis].bounds == (0, 1)]:
                values[at] = pinned(scope, values[at], values[at].rank + axis, Size(1))
                having.remove(at)
        for at, x in zip(
            having, alike(scope, [(values[at], values[at].rank + axis) for at in having]), strict=True
        ):
            values[at] = x
        axes.append(values[having[0]].axes[axis] if having else (Size(1),))
    return values, axes


def as_output(scope: Scope, x: Padded, output: Tensor) -> Padded:
    """Rescaled, as a move does if its output is quantized in another way."""
    if not (output.quantized and x.tensor.quantized) or output.quantization == x.tensor.quantization:
        return x
    if any(each.quantization and each.quantization.per_channel for each in (output, x.tensor)):
        raise Untaught
    return scope.emit(Node("QUANTIZE", [], [output]), [x], x.axes)[0]


def widened(scope: Scope, x: Padded, axis: int) -> Padded:
    return relabelled(scope, x, [*x.axes[:axis], (Size(1),), *x.axes[axis:]])
