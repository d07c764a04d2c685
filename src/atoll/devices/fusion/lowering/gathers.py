"""Operators that read at indices: gathers and resizes."""

from __future__ import annotations

from collections.abc import Sequence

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
from atoll.operators.gathers import Gather, GatherElements
from atoll.operators.moves import Move
from atoll.operators.reductions import Reducer
from atoll.operators.resizes import ResizeBilinear, ResizeNearest
from atoll.operators.scatters import ReverseSequence

_LONGEST_AXIS = 1 << 20


def forwards(low: Lowering, view: View) -> View:
    return view if min(view.strides, default=0) >= 0 else low.dense(view)


def gathered(source: View, start: int, stop: int, offsets: View, batch: int = 0) -> Term:
    """Axes from `start` to `stop` give way to those of `offsets`, which may share the first `batch` axes."""
    axes, counts = source.axes, offsets.shape[batch:]
    reach = 1 + sum((size - 1) * stride for size, stride in axes[start:stop])
    table = source.with_axes([*axes[:start], *((count, 0) for count in counts), *axes[stop:]])
    offsets = offsets.inserted(len(offsets.shape), *source.shape[stop:]).inserted(
        batch, *source.shape[batch:start]
    )
    return apply(steps.gather, table._replace(reach=reach), offsets)


def picked(source: View, axis: int, shape: Sequence[int], offsets: Term) -> Term:
    """Each element of `shape` comes from its place in the source, but for its offset along an axis."""
    axes = [(size, source.strides[each] * (each != axis)) for each, size in enumerate(shape)]
    reach = 1 + (source.shape[axis] - 1) * source.strides[axis]
    return apply(steps.gather, source.with_axes(axes)._replace(reach=reach), offsets)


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
    """As `gathered` with constant offsets, which may be no more than a view."""
    if (axes := _regular(offsets)) is not None:
        return source.with_axes([*source.axes[:start], *axes, *source.axes[stop:]], int(offsets.flat[0]))
    return gathered(source, start, stop, low.constant(offsets.astype(I32)))


def checked_offsets(low: Lowering, node: Node, indices: Term, count: int, size: int, stride: int) -> Term:
    """Run-time indices along an axis, checked and multiplied by its stride."""
    wide = apply(
        steps.convert,
        indices,
        dtype=I64 if node.input(1).dtype.itemsize >= 4 and node.input(1).dtype != I32 else I32,
    )
    if node.attributes.get("within_range"):  # A kernel that checks could not stop at a live size.
        index = apply(steps.convert, apply(steps.clamp, wide, low=0, high=size - 1), dtype=I32)
    else:
        # Where sizes vary, `size` is only a capacity.
        where = "" if node.input(0).extents else f" for an axis of {size}"
        fault = terms.fault(low, node, f"an index is out of range{where}", count)
        index = apply(steps.checked, wide, *fault, size=size)
    return apply(steps.multiply, index, terms.filled(low, np.int32(stride), count))


def flat_offsets(low: Lowering, node: Node, indices: View, axes: Sequence[tuple[int, int]]) -> Term:
    """The same for coordinates along several axes, which lie along the last axis of the indices."""
    count = indices.size // len(axes)
    rows = low.fit(indices, (count, len(axes)))
    parts = [
        checked_offsets(low, node, rows.slice(1, place, 1), count, *axis) for place, axis in enumerate(axes)
    ]
    return terms.formula("ADD_N", *parts)


def index_refusal(node: Node, position: int = 1) -> str | None:
    indices = node.input(position)
    if indices.quantized and indices.dtype.itemsize <= 2:
        return "its indices are quantized"
    return mixed(node) if isinstance(lookup(node.operator), Move) else None


@lowers("GATHER", unless=index_refusal)
def gather(low: Lowering, node: Node) -> None:
    operator = operator_of(node, Gather)
    batch, outer, size, inner, count = operator.layout(node)
    source, indices = (
        forwards(low, low.fit(low.view(node.input(0)), (batch, outer, size, inner))),
        node.input(1),
    )
    if indices.data is not None and batch == 1:
        term = _taken(low, source, 2, 3, indices.data.astype(I64) * source.strides[2])
    else:
        offsets = checked_offsets(low, node, low.term(indices), indices.size, size, source.strides[2])
        term = gathered(source, 2, 3, low.temporary(offsets, (batch, count), I32), batch=1)
    low.define(node.output, term)


@lowers("GATHER_ND", unless=lambda node: index_refusal(node) if node.input(1).size else "it has no indices")
def gather_nd(low: Lowering, node: Node) -> None:
    source, depth = forwards(low, low.view(node.input(0))), node.input(1).shape[-1]
    offsets = flat_offsets(low, node, low.view(node.input(1)), source.axes[:depth])
    count = node.input(1).size // depth
    low.define(node.output, gathered(source, 0, depth, low.temporary(offsets, (count,), I32)))


@lowers(GatherElements, unless=index_refusal)
def gather_elements(low: Lowering, node: Node) -> None:
    x, indices = node.operands
    source, axis = forwards(low, low.view(x)), operator_of(node, GatherElements).axis % x.rank
    offsets = checked_offsets(low, node, low.plain(indices), indices.size, *source.axes[axis])
    low.define(node.output, picked(source, axis, indices.shape, offsets))


@lowers(ReverseSequence, unless=index_refusal)
def reverse_sequence(low: Lowering, node: Node) -> None:
    operator, (x, given) = operator_of(node, ReverseSequence), node.operands
    source, batch, time = forwards(low, low.view(x)), operator.batch_dim % x.rank, operator.seq_dim % x.rank
    (size, stride), count = source.axes[time], given.size
    fault = terms.fault(low, node, f"a length is not between 0 and {size}", count)
    checked = apply(steps.checked, apply(steps.convert, low.term(given), dtype=I64), *fault, size=size + 1)
    lengths = low.temporary(checked, (count,), I32).inserted(1, size)
    times, shape = low.constant(np.arange(size, dtype=I32), shape=(count, size)), (count, size)
    mirrored = apply(
        steps.subtract, apply(steps.subtract, lengths, times), low.constant(np.int32(1), shape=shape)
    )
    chosen = terms.formula("SELECT_V2", terms.formula("LESS", times, lengths), mirrored, times)
    offsets = low.temporary(
        apply(steps.multiply, chosen, low.constant(np.int32(stride), shape=shape)), shape, I32
    )
    axes = [(length, {batch: size, time: 1}.get(axis, 0)) for axis, length in enumerate(x.shape)]
    low.define(node.output, picked(source, time, x.shape, offsets.with_axes(axes)))


def _resize_refusal(node: Node) -> str | None:
    return (
        "its tables of positions would be too long"
        if max(node.output.shape[1:3]) > _LONGEST_AXIS
        else mixed(node)
    )


@lowers("RESIZE_NEAREST_NEIGHBOR", unless=_resize_refusal)
def resize_nearest(low: Lowering, node: Node) -> None:
    operator = operator_of(node, ResizeNearest)
    source = forwards(low, low.view(node.input(0)))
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
            gathered(source, axis, axis + 1, low.constant((end * source.strides[axis]).astype(I32)))
            for end in ends
        )
        if source.zero is not None:
            a, b = apply(steps.real, a), apply(steps.real, b)
        elif source.dtype != F32:
            a, b = apply(steps.convert, a, dtype=F32), apply(steps.convert, b, dtype=F32)
        shape = (*source.shape[:axis], fractions.size, *source.shape[axis + 1 :])
        fraction = low.constant(fractions.astype(F32).reshape(-1, *[1] * (3 - axis)), shape=shape)
        return apply(steps.add, a, apply(steps.multiply, apply(steps.subtract, b, a), fraction))

    source = forwards(low, low.view(x))
    if x.shape[1:3] == (1, 1):
        return low.define(y, source.broadcast(y.shape))
    if x.shape == y.shape:
        return low.define(y, source)
    wide = View.new((*x.shape[:2], *y.shape[2:]), F32)
    if y in low.placement.inlined and isinstance(lookup(low.placement.consumers[y][0].operator), Reducer):
        # Picking each pixel's best class goes much faster with pixels, and not classes, side by side.
        wide = View.new((*x.shape[:2], y.shape[3], y.shape[2]), F32).transpose([0, 1, 3, 2])
    result = blend(low.store(blend(source, 2), wide), 1)
    if y.dtype != F32 and not y.quantized:
        result = apply(steps.convert, terms.formula("ROUND", result), dtype=y.dtype)
    low.define(y, terms.rounded(result, y, most=2**17) if y.quantized else result)
