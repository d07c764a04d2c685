"""Scans and recurrent operators over a live number of steps. Their other sizes must be fixed."""

from __future__ import annotations

from dataclasses import replace

from atoll import operators
from atoll.graph import Graph, Node
from atoll.operators import operator_of
from atoll.operators.control import subgraph
from atoll.operators.recurrent import Recurrent
from atoll.operators.scans import Scan, looped
from atoll.passes.bounding import layout
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import call, fixed, teaches
from atoll.passes.bounding.scope import Scope, Untaught
from atoll.passes.simplifier import blank


@teaches(Scan, knows="body_subgraph sequences states reverse")
def steps(scope: Scope, node: Node, *given: Padded) -> list[Padded]:
    sequences, states, shared = operator_of(node, Scan).parts(given)
    fixed(*(size for x in sequences for size in x.shape[1:]))
    fixed(*(size for x in (*states, *shared) for size in x.shape))
    sequences = layout.alike(scope, [(layout.compact(scope, x, 0), 0) for x in sequences])
    scope.at_least(length := sequences[0].shape[0], 1)
    rows = subgraph(node, "body").outputs[len(states) :]
    axes = [*(x.axes for x in states), *(axes_of((length, *row.shape)) for row in rows)]
    return scope.emit(node, [*sequences, *states, *shared, scope.scalar(length)], *axes, counted=True)


@teaches(Recurrent, knows=None)
def recurrent(scope: Scope, node: Node, *given: Padded) -> list[Padded]:
    """Its expansion at the capacity names no length, and so serves for all."""
    operator = operator_of(node, Recurrent)
    if operator.input_rank != 3:
        raise Untaught
    time = int(not operator.time_major)
    fixed(*(size for x in given for axis, size in enumerate(x.shape) if (x.rank, axis) != (3, time)))
    values = [layout.compact(scope, x, *x.live) for x in given]
    if live := [place for place, x in enumerate(values) if x.live]:
        for place, x in zip(live, layout.alike(scope, [(values[each], time) for each in live]), strict=True):
            values[place] = x
    inputs = [blank(x.tensor) if x.live else replace(x.tensor) for x in values]
    remaining = iter(inputs)
    whole = replace(
        node, inputs=[t and next(remaining) for t in node.inputs], outputs=[*map(blank, node.outputs)]
    )
    operators.infer(whole)
    return call(scope, Graph(inputs, whole.outputs, operator.written(whole, looped)), values)
