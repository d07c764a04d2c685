"""Pools and resizes at live sizes."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, larger, smaller
from atoll.operators import arithmetic, operator_of, require
from atoll.operators.pools import Pool
from atoll.operators.resizes import Resize
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in
from atoll.passes.bounding.folds import levels_of, requantized
from atoll.passes.bounding.layers import WINDOW, slid
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import teaches
from atoll.passes.bounding.scope import Scope, Untaught

_MOST_PLACES = 1 << 20  # Along an axis of a resize.
_SURE = 2**19  # While a window's taps times its largest value are below this, float32 shows its mean's ties.


def _floats(scope: Scope, node: Node, x: Padded) -> Padded:
    """In float32. Integers are less their zero point."""
    scope.refuse_pairs(x)
    if node.output.quantization != x.tensor.quantization:
        raise Untaught
    x = x if x.tensor.dtype.kind == "f" else levels_of(scope, x)
    return x._replace(tensor=scope.op("CAST", x, dtype=np.float32, axes=x.axes))


def _as_given(scope: Scope, node: Node, x: Padded) -> Padded:
    """The reverse, which rounds to even."""
    if node.output.dtype.kind == "f":
        return scope.emit(Node("CAST", [], node.outputs), [x], x.axes)[0]
    return requantized(scope, x.tensor, scope.constant(np.float32(1)), node.output, x.axes)


def _pooled(scope: Scope, node: Node, x: Padded, fill: float | None) -> Padded:
    found = operator_of(node, Pool)
    x, counts, changes = slid(scope, node, x, [found.filter_height, found.filter_width], fill)
    return scope.emit(node, [x], [x.axes[0], *axes_of(counts), x.axes[3]], **changes)[0]


@teaches("MAX_POOL_2D", "AVERAGE_POOL_2D", knows=f"{WINDOW} explicit_padding filter_height filter_width")
def pool(scope: Scope, node: Node, x: Padded) -> Padded:
    found = operator_of(node, Pool)
    require(x.rank == 4, "the input must have four axes")
    margins = found.explicit_padding
    padded = found.padding == "SAME" if margins is None else any(map(any, margins))
    for size in x.shape[1:3]:
        scope.at_least(size, 1)
    if node.operator == "MAX_POOL_2D" or not (padded and {1, 2} & {*x.live}):
        return _pooled(scope, node, x, -math.inf if padded else None)
    return _padded_average(scope, node, layout.compact(scope, x, 1, 2))


def _padded_average(scope: Scope, node: Node, x: Padded) -> Padded:
    """The mean with zeros past the live size, over the share of each window that is live."""
    found, y = operator_of(node, Pool), node.output
    values, image = _floats(scope, node, x), [(Size(1),), *x.axes[1:3], (Size(1),)]
    one = Padded.whole(scope.constant(np.float32(1)))
    ones = scope.move("BROADCAST_TO", one, [1, *x.tensor.shape[1:3], 1], axes=image)
    plain = Node(node.operator, [], [ones.tensor], node.attributes | {"fused_activation_function": "NONE"})
    total, share = (_pooled(scope, plain, each, 0) for each in (values, ones))
    op = partial(scope.op, axes=total.axes)
    if y.dtype.kind == "f":
        mean = op("DIV", total, share, fused_activation_function=found.activation)
        return _as_given(scope, node, total._replace(tensor=mean))
    taps, zero = found.filter_height * found.filter_width, y.zero_point
    if taps * 256**y.dtype.itemsize // 2 >= _SURE:
        raise Untaught
    # The mean of the stored values is rounded away from zero. It is a tie, or 1 / (2 taps) from one.
    mean = op("ADD", op("DIV", total, share), zero)
    size = op("FLOOR", op("ADD", op("ABS", mean), np.float32(0.5 + 0.25 / taps)))
    low, high = map(np.float32, arithmetic.activation_bounds(found.activation, y))
    stored = op("MINIMUM", op("MAXIMUM", op("MUL", size, op("SIGN", mean)), low), high)
    return _as_given(scope, node, total._replace(tensor=op("SUB", stored, zero)))


@teaches("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR", knows="align_corners half_pixel_centers")
def resize(scope: Scope, node: Node, x: Padded, given: Padded) -> Padded:
    """By a whole factor, each result lies at the same place whatever the size."""
    sizes = shape_in(scope, given)
    require(x.rank == 4 and len(sizes) == 2, "the size does not fit")
    x, blends = layout.compact(scope, x, 1, 2), node.operator == "RESIZE_BILINEAR"
    varying = {axis: new for axis, new in enumerate(sizes, 1) if new.symbols or axis in x.live}
    if any(new.full > _MOST_PLACES for new in varying.values()):
        raise Untaught(*sizes, *x.shape[1:3])
    even = all(new == x.shape[axis] * (new.full // x.shape[axis].full) != 0 for axis, new in varying.items())
    if varying and (operator_of(node, Resize).align_corners or not even):
        return _resampled(scope, node, x, sizes)
    for axis in varying:
        scope.at_least(old := x.shape[axis], 2 if blends else 1)
        if blends:  # It blends the last element with the next.
            places = scope.op("MINIMUM", scope.counting(old.full), scope.scalar(old - 1))
            x = layout.taken(scope, x, axis, places, smaller(old + 1, old.full))
    return scope.emit(node, [x, [size.full for size in sizes]], [x.axes[0], *axes_of(sizes), x.axes[3]])[0]


def _positions(scope: Scope, found: Resize, old: Size, new: Size) -> Tensor:
    """As `Resize.positions`."""
    inset = int(found.align_corners and new.full > 1)
    scope.at_least(old, 1)
    scope.at_least(new, 1 + inset)
    ratio = scope.op("DIV", *(scope.cast(scope.scalar(size - inset), np.float32) for size in (old, new)))
    centres = np.arange(new.full, dtype=np.float32) + np.float32(0.5 * found.half_pixel_centers)
    return scope.op("MUL", centres, ratio)


def _resampled(scope: Scope, node: Node, x: Padded, sizes: list[Size]) -> Padded:
    """To any size, by the steps of the operator's definition, and so with its bits."""
    found, blends, op = operator_of(node, Resize), node.operator == "RESIZE_BILINEAR", scope.op
    if blends and x.tensor.dtype.kind == "f":  # With nothing to blend, an infinity must stay one.
        down, across = (new - old for new, old in zip(sizes, x.shape[1:3], strict=True))
        scope.at_least(larger(down, -down) + larger(across, -across), 1)
        scope.at_least(x.shape[1] + x.shape[2], 3)
    x = _floats(scope, node, x) if blends else x
    for axis, new in ((2, sizes[1]), (1, sizes[0])):
        old = x.shape[axis]
        at, last = _positions(scope, found, old, new), scope.scalar(old - 1)
        if blends and found.half_pixel_centers:
            at = op("SUB", at, np.float32(0.5))
        floor = op("FLOOR", at)
        fraction = op("SUB", at, floor)
        if not blends and found.align_corners:
            floor = op("ADD", floor, op("FLOOR", op("MUL", fraction, 2)))
        ends = (scope.cast(each, np.int32) for each in (floor, op("CEIL", at))[: 1 + blends])
        x, *upper = [layout.taken(scope, x, axis, op("MINIMUM", end, last), new) for end in ends]
        if blends:
            rise = op("SUB", *upper, x, axes=x.axes)
            part = op("MUL", rise, op("RESHAPE", fraction, [-1, *[1] * (3 - axis)]), axes=x.axes)
            x = x._replace(tensor=op("ADD", x, part, axes=x.axes))
    return _as_given(scope, node, x) if blends else layout.as_output(scope, x, node.output)
