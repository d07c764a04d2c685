"""Moves: a selection is a new view, and an assembly copies what was not already written in place."""

from __future__ import annotations

from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.rules import lowers
from atoll.devices.fusion.lowering.tensors import carrier, held_as, pieces, selected, zero_point
from atoll.devices.fusion.views import View, dense_strides
from atoll.graph import Node
from atoll.operators import operator_of
from atoll.operators.definition import Assembly, Selection
from atoll.operators.moves import Move
from atoll.operators.selections import Relabel


def mixed(node: Node) -> str | None:
    """Levels are moved, not stored values, so all that a move touches must have one zero point."""
    operator = operator_of(node, Move)
    places = range(len(node.inputs)) if operator.sources is None else operator.sources
    tensors = [*filter(None, map(node.optional, places)), *operator.targets(node)]
    # A constant that is not quantized, such as the value to pad with, is taken in the output's terms.
    zeros = {zero_point(tensor) for tensor in tensors if tensor.data is None or tensor.size > 1}
    return "its tensors are quantized in different ways" if len(zeros) > 1 else None


@lowers(Relabel)
def relabel(low: Lowering, node: Node) -> None:
    x, y = node.input(0), node.output
    term = low.term(x)
    if zero_point(x) != zero_point(y):
        if isinstance(term, View) and (term.dtype, term.zero) == (x.dtype, zero_point(x)):
            term = term._replace(zero=zero_point(y))
        else:
            term = terms.from_stored(terms.to_stored(low, term, x, x.size), y)
    low.define(y, term)


@lowers("BITCAST")
def bitcast(low: Lowering, node: Node) -> None:
    x, y = node.input(0), node.output
    view, own, dtype = low.view(x), held_as(x), carrier(y)
    start, odd = divmod(view.offset * view.dtype.itemsize, dtype.itemsize)
    if odd or (view.dtype, view.zero, view.runs()) != (own.dtype, own.zero, own.runs()):
        view, start = low.store(view, own), 0
    low.define(y, View(view.buffer, dtype, y.shape, dense_strides(y.shape), start, zero_point(y)))


def _source(low: Lowering, node: Node, position: int) -> View:
    tensor = node.input(position)
    view = low.view(tensor)
    return view if tensor.data is None else view._replace(zero=zero_point(node.output))


@lowers(Selection, unless=mixed)
def selection(low: Lowering, node: Node) -> None:
    operator = operator_of(node, Selection)
    for tensor, view in zip(node.outputs, selected(node, _source(low, node, operator.source)), strict=True):
        low.define(tensor, view)


@lowers(Assembly, unless=mixed)
def assembly(low: Lowering, node: Node) -> None:
    y = node.output
    inputs = [_source(low, node, position) if tensor else None for position, tensor in enumerate(node.inputs)]
    out = low.placement.place(y)
    for target, _, source in pieces(node, out, inputs):
        if not isinstance(source, View):
            source = low.constant(source.view(carrier(y)), zero_point(y), target.shape)
        with low.filling(y, out):
            low.store(source, target)
    low.values[y] = out
