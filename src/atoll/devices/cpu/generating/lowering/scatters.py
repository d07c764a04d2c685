"""Operators that change some elements of a tensor, in place where they can."""

from __future__ import annotations

import math

import numpy as np

from atoll.devices.cpu.generating.kernels.scatter import Grouping, GroupSums, Scatter
from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.language import BOOL, I32, U8
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.gathers import checked_offsets, flat_offsets, index_refusal
from atoll.devices.fusion.lowering.moves import mixed
from atoll.devices.fusion.lowering.tensors import carrier, zero_point
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View, dense_strides, merged
from atoll.graph import Node, Tensor
from atoll.operators import checks, operator_of
from atoll.operators.scatters import ScatterInto

_ON_TRUTHS = {"ADD": "MAXIMUM", "MUL": "MINIMUM"}


def scatter(
    low: Lowering, offsets: View | None, updates: View, out: View, combine: str = "NONE", skips: bool = False
) -> None:
    """Write each update at its offset from its place in `out`. The offsets lack the axes of whole rows."""
    if (updates.dtype, updates.zero) != (out.dtype, out.zero):
        updates = low.temporary(updates, updates.shape, out.dtype, out.zero)
    offsets = offsets or low.constant(np.int32(0))
    rank = len(offsets.shape)
    views = [offsets.inserted(rank, *out.shape[rank:]), low.fit(updates, out.shape), out]
    views = merged(merged(views, rank, len(out.shape)), 0, rank)
    if out.dtype == BOOL:
        combine = _ON_TRUTHS.get(combine, combine)
    raw = [view._replace(zero=None, dtype=U8 if view.dtype == BOOL else view.dtype) for view in views]
    low.launch(Scatter(0, combine, skips), raw)


def _begun(low: Lowering, node: Node, first: Term) -> View:
    """The output, with the values that it has before the changes."""
    out = low.values[node.output] = low.store(first, low.placement.place(node.output))
    return out


def _in_terms_of(low: Lowering, tensor: Tensor, y: Tensor) -> View:
    """A constant that is not quantized has the output's zero point."""
    view = low.view(tensor)
    return view if tensor.data is None else view._replace(zero=zero_point(y))


def _refusal(node: Node) -> str | None:
    if operator_of(node, ScatterInto).combine != "NONE" and carrier(node.output) != node.output.dtype:
        return f"generated code has no arithmetic on {node.output.dtype}"
    return index_refusal(node)


@lowers(ScatterInto, unless=_refusal, takes_expressions=True)
def scatter_into(low: Lowering, node: Node) -> None:
    operator, (x, indices, updates) = operator_of(node, ScatterInto), node.operands
    out = _begun(low, node, low.term(x))
    if operator.axis is not None:
        axis, shape = operator.axis % x.rank, indices.shape
        offsets = checked_offsets(low, node, low.term(indices), indices.size, *out.axes[axis])
        axes = [(size, out.strides[each] * (each != axis)) for each, size in enumerate(shape)]
    else:
        depth, shape = indices.shape[-1], (math.prod(indices.shape[:-1]),)
        axes, given = [(shape[0], 0), *out.axes[depth:]], low.view(indices)
        if operator.skips_negative:
            zero = terms.filled(low, indices.dtype.type(0), indices.size)
            offsets = checked_offsets(low, node, apply(steps.at_least, given, zero), shape[0], *out.axes[0])
            dropped = terms.formula("LESS", given, zero)
            offsets = terms.formula("SELECT_V2", dropped, terms.filled(low, np.int32(-1), shape[0]), offsets)
        else:
            offsets = flat_offsets(low, node, given, out.axes[:depth])
    target = out.with_axes(axes)
    scatter(
        low,
        low.temporary(offsets, shape, I32),
        _in_terms_of(low, updates, node.output),
        target,
        operator.combine,
        operator.skips_negative,
    )


@lowers("SCATTER_ND", unless=lambda node: index_refusal(node, 0))
def summed_levels(low: Lowering, node: Node) -> None:
    (indices, updates, _), y = node.operands, node.output
    head, count = y.shape[: indices.shape[-1]], math.prod(indices.shape[:-1])
    groups, width = math.prod(head), updates.size // count
    numbers = flat_offsets(low, node, low.view(indices), list(zip(head, dense_strides(head), strict=True)))
    low.clear(listing := View.new((groups + 2 + count,), I32))
    low.launch(Grouping(0), [low.temporary(numbers, (count,), I32), listing])
    sources = listing, listing.slice(0, groups + 2, count), low.fit(low.view(updates), (count, width))
    low.values[y] = low.placement.place(y)
    low.writable(
        low.placement.place(y), (groups, width), lambda out: low.launch(GroupSums(0), [*sources, out])
    )


@lowers("DYNAMIC_UPDATE_SLICE", unless=lambda node: index_refusal(node, 2), takes_expressions=True)
def update_slice(low: Lowering, node: Node) -> None:
    x, update, starts = node.operands
    out, given = _begun(low, node, low.term(x)), low.fit(low.view(starts), (x.rank,))
    parts: list[Term] = [terms.filled(low, np.int32(0), 1)]
    for axis, (size, stride) in enumerate(out.axes):
        if room := min(size - update.shape[axis], np.iinfo(starts.dtype).max):
            start = apply(steps.clamp, given.slice(0, axis, 1), low=0, high=room)
            start = apply(steps.convert, start, dtype=I32)
            parts.append(apply(steps.multiply, start, terms.filled(low, np.int32(stride), 1)))
    offset = low.temporary(terms.formula("ADD_N", *parts), (), I32)
    target = out.with_axes(list(zip(update.shape, out.strides, strict=True)))
    scatter(low, offset, _in_terms_of(low, update, node.output), target)


@lowers("MATRIX_DIAG", "MATRIX_SET_DIAG", unless=mixed)
def set_diagonal(low: Lowering, node: Node) -> None:
    if node.operator == "MATRIX_SET_DIAG":
        out = _begun(low, node, low.view(node.input(0)))
    else:
        low.clear(out := low.placement.place(node.output))
        low.values[node.output] = out
    diagonal = out.with_axes([*out.axes[:-2], (min(out.shape[-2:]), sum(out.strides[-2:]))])
    scatter(low, None, _in_terms_of(low, node.operands[-1], node.output), diagonal)


@lowers("DILATE", unless=mixed)
def dilate(low: Lowering, node: Node) -> None:
    x, y = node.input(0), node.output
    out = _begun(low, node, low.fit(_in_terms_of(low, node.input(2), y), ()).broadcast(y.shape))
    axes = zip(x.shape, out.strides, checks.values(node.input(1)), strict=True)
    scatter(low, None, low.view(x), out.with_axes([(size, stride * step) for size, stride, step in axes]))
