"""Operators that read at indices: gathers and resizes."""

from __future__ import annotations

import numpy as np

from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.language import F32, I32, I64
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.moves import mixed
from atoll.devices.fusion.lowering.rules import lowers
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View
from atoll.graph import Node
from atoll.operators import lookup, operator_of
from atoll.operators.gathers import Gather
from atoll.operators.reductions import Reducer
from atoll.operators.registry import describe
from atoll.operators.resizes import ResizeBilinear, ResizeNearest

_LONGEST_AXIS = 1 << 20


def _forwards(low: Lowering, view: View) -> View:
    return view if min(view.strides, default=0) >= 0 else low.dense(view)


def _gathered(source: View, start: int, stop: int, offsets: View, batch: int = 0) -> Term:
    """Axes from `start` to `stop` give way to those of `offsets`, which may share the first `batch` axes."""
    axes, counts = source.axes, offsets.shape[batch:]
    reach = 1 + sum((size - 1) * stride for size, stride in axes[start:stop])
    table = source.with_axes([*axes[:start], *((count, 0) for count in counts), *axes[stop:]])
    offsets = offsets.inserted(len(offsets.shape), *source.shape[stop:]).inserted(
        batch, *source.shape[batch:start]
    )
    return apply(steps.gather, table._replace(reach=reach), offsets)


def _regular(offsets: np.ndarray) -> list[tuple[int, int]] | None:
    """Axes that step through these offsets, as they do in framing a signal or doubling an image."""
    steps, axes = offsets.ravel() - offsets.flat[0], []
    while steps.size > 1:
        uneven = np.flatnonzero(np.diff(steps) != steps[1])
        size = int(uneven[0]) + 1 if uneven.size else steps.size
        if steps.size % size or (np.diff(steps.reshape(-1, size)) != steps[1]).any():
            return None
        axes.append((size, int(steps[1])))
        steps = steps[::size]
    return axes[::-1]


def _taken(low: Lowering, source: View, start: int, stop: int, offsets: np.ndarray) -> Term:
    """As `_gathered` with constant offsets, which may be no more than a view."""
    if (axes := _regular(offsets)) is not None:
        return source.with_axes([*source.axes[:start], *axes, *source.axes[stop:]], int(offsets.flat[0]))
    return _gathered(source, start, stop, low.constant(offsets.astype(I32)))


def _offsets(low: Lowering, node: Node, indices: Term, count: int, size: int, stride: int) -> Term:
    """Run-time indices along an axis, checked and multiplied by its stride."""
    low.shared.faults.append(f"{describe(node)}: an index is out of range for an axis of {size}")
    fault = low.shared.fault._replace(reach=1)
    number = terms.filled(low, np.int32(len(low.shared.faults)), count)
    wide = apply(
        steps.convert,
        indices,
        dtype=I64 if node.input(1).dtype.itemsize >= 4 and node.input(1).dtype != I32 else I32,
    )
    index = apply(steps.checked, wide, fault.broadcast((count,)), number, size=size)
    return apply(steps.multiply, index, terms.filled(low, np.int32(stride), count))


def _refusal(node: Node) -> str | None:
    indices = node.input(1)
    return "its indices are quantized" if indices.quantized and indices.dtype.itemsize <= 2 else mixed(node)


@lowers("GATHER", unless=_refusal)
def gather(low: Lowering, node: Node) -> None:
    operator = operator_of(node, Gather)
    batch, outer, size, inner, count = operator.layout(node)
    source, indices = (
        _forwards(low, low.fit(low.view(node.input(0)), (batch, outer, size, inner))),
        node.input(1),
    )
    if indices.data is not None and batch == 1:
        term = _taken(low, source, 2, 3, indices.data.astype(I64) * source.strides[2])
    else:
        offsets = _offsets(low, node, low.term(indices), indices.size, size, source.strides[2])
        term = _gathered(source, 2, 3, low.temporary(offsets, (batch, count), I32), batch=1)
    low.define(node.output, term)


@lowers("GATHER_ND", unless=lambda node: _refusal(node) if node.input(1).size else "it has no indices")
def gather_nd(low: Lowering, node: Node) -> None:
    source, depth = _forwards(low, low.view(node.input(0))), node.input(1).shape[-1]
    count = node.input(1).size // depth
    indices = low.fit(low.view(node.input(1)), (count, depth))
    parts = [
        _offsets(low, node, indices.slice(1, axis, 1), count, *source.axes[axis]) for axis in range(depth)
    ]
    offsets = low.temporary(terms.formula("ADD_N", *parts), (count,), I32)
    low.define(node.output, _gathered(source, 0, depth, offsets))


def _resize_refusal(node: Node) -> str | None:
    x = node.input(0)
    if node.operator == "RESIZE_BILINEAR" and x.dtype != F32 and not x.quantized:
        return "generated code does not blend plain integers"
    return (
        "its tables of positions would be too long"
        if max(node.output.shape[1:3]) > _LONGEST_AXIS
        else mixed(node)
    )


@lowers("RESIZE_NEAREST_NEIGHBOR", unless=_resize_refusal)
def resize_nearest(low: Lowering, node: Node) -> None:
    operator = operator_of(node, ResizeNearest)
    source = _forwards(low, low.view(node.input(0)))
    offsets = operator.taps(node, 2) * source.strides[2]
    wide = _taken(low, source, 2, 3, offsets)
    if not isinstance(wide, View):
        wide = low.temporary(
            wide, (*source.shape[:2], offsets.size, source.shape[3]), source.dtype, source.zero
        )
    low.define(node.output, _taken(low, wide, 1, 2, operator.taps(node, 1) * wide.strides[1]))


@lowers("RESIZE_BILINEAR", unless=_resize_refusal)
def resize_bilinear(low: Lowering, node: Node) -> None:
    """Along the width and then down the height, where the vectors are as long as whole rows."""
    operator = operator_of(node, ResizeBilinear)
    x, y = node.input(0), node.output

    def blend(source: View, axis: int) -> Term:
        *ends, fractions = operator.taps(node, axis)
        a, b = (
            _gathered(source, axis, axis + 1, low.constant((end * source.strides[axis]).astype(I32)))
            for end in ends
        )
        if source.zero is not None:
            a, b = apply(steps.real, a), apply(steps.real, b)
        shape = (*source.shape[:axis], fractions.size, *source.shape[axis + 1 :])
        fraction = low.constant(fractions.astype(F32).reshape(-1, *[1] * (3 - axis)), shape=shape)
        return apply(steps.add, a, apply(steps.multiply, apply(steps.subtract, b, a), fraction))

    source = _forwards(low, low.view(x))
    if x.shape[1:3] == (1, 1):
        return low.define(y, source.broadcast(y.shape))
    if x.shape == y.shape:
        return low.define(y, source)
    wide = View.new((*x.shape[:2], *y.shape[2:]), F32)
    if y in low.placement.inlined and isinstance(lookup(low.placement.consumers[y][0].operator), Reducer):
        # Picking each pixel's best class goes much faster with pixels, and not classes, side by side.
        wide = View.new((*x.shape[:2], y.shape[3], y.shape[2]), F32).transpose([0, 1, 3, 2])
    result = blend(low.store(blend(source, 2), wide), 1)
    low.define(y, terms.rounded(result, y, most=2**17) if y.quantized else result)
