"""IF and WHILE whose subgraphs have static shapes, as jumps between stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from atoll.devices.cpu.generating.kernels.jump import Jump
from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.cpu.generating.lowering.graphs import lower_into, refusal
from atoll.devices.fusion.language import BOOL
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.tensors import zero_point
from atoll.devices.fusion.views import View
from atoll.graph import Graph, Node, Tensor
from atoll.operators.control import subgraph

_UPDATES = ("DYNAMIC_UPDATE_SLICE", "SCATTER_INTO")


def _alike(inner: Sequence[Tensor], outer: Sequence[Tensor]) -> bool:
    pairs = zip(inner, outer, strict=True)
    return all(not a.dynamic and (a.shape, zero_point(a)) == (b.shape, zero_point(b)) for a, b in pairs)


def _refusal(node: Node) -> str | None:
    given = node.operands[1:] if node.operator == "IF" else node.operands
    if not all(tensor.size for tensor in given) or not (node.operator == "IF" or _alike(given, node.outputs)):
        return "its values are empty, or change their shape or quantization"
    for role in ("then", "else") if node.operator == "IF" else ("cond", "body"):
        graph = subgraph(node, role)
        if not _alike(graph.inputs, given) or not (role == "cond" or _alike(graph.outputs, node.outputs)):
            return "its values change their shape or quantization"
        for inner in graph.nodes:
            if reason := refusal(inner):
                return f"it holds {inner.operator}, and {reason}"
    return None


def _jump(low: Lowering, to: object, unless: View | None = None) -> None:
    low.launch(Jump(0), [unless or low.constant(np.False_)], jumps_to=to)


def fence(low: Lowering) -> None:
    """All that came before has ended before anything later begins."""
    low.launch(Jump(0), [low.constant(np.True_)])


def _land(low: Lowering, label: object) -> None:
    low.launch(Jump(0), [low.constant(np.True_)], lands=label)


@lowers("IF", unless=_refusal)
def branch(low: Lowering, node: Node) -> None:
    condition, *inputs = map(low.view, node.operands)
    outputs, otherwise, end = [low.placement.place(tensor) for tensor in node.outputs], object(), object()
    _jump(low, otherwise, unless=condition)
    lower_into(low.shared, subgraph(node, "then"), inputs, outputs)
    _jump(low, end)
    _land(low, otherwise)
    lower_into(low.shared, subgraph(node, "else"), inputs, outputs)
    _land(low, end)
    low.values.update(zip(node.outputs, outputs, strict=True))


def _updated(body: Graph) -> list[bool]:
    """Which values only have a part changed, and nothing else reads. A turn then need not copy the rest."""
    readers, returned = body.consumers(), Counter(body.outputs)
    return [
        [(each.operator, each.inputs[0], each.output) for each in readers[before]]
        in [[(name, before, after)] for name in _UPDATES]
        and (returned[before], returned[after]) == (0, 1)
        for before, after in zip(body.inputs, body.outputs, strict=True)
    ]


def _postponed(body: Graph, in_place: Sequence[bool]) -> dict[int, Node]:
    """The nodes that change a part of a value which others read, but whose result only the next turn does."""
    makers, readers, returned = body.producers(), body.consumers(), Counter(body.outputs)
    return {
        place: node
        for place, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True))
        if (node := makers.get(after)) and node.operator in _UPDATES and node.inputs[0] is before
        if not (in_place[place] or readers[after] or returned[after] > 1 or before in node.inputs[1:])
    }


@lowers("WHILE", unless=_refusal)
def loop(low: Lowering, node: Node) -> None:
    body, start, end = subgraph(node, "body"), object(), object()
    changes = [before is not after for before, after in zip(body.inputs, body.outputs, strict=True)]
    values = [
        low.store(low.view(tensor), low.placement.new(tensor)) if changed else low.view(tensor)
        for tensor, changed in zip(node.operands, changes, strict=True)
    ]
    # The body may read any value after it has written another, so new ones wait until it has ended.
    late = _postponed(body, in_place := _updated(body))
    following = [
        low.placement.new(tensor) if changes[place] and not (in_place[place] or place in late) else view
        for place, (tensor, view) in enumerate(zip(node.operands, values, strict=True))
    ]
    parts = {t: low.placement.new(t) for each in late.values() for t in each.operands[1:] if t.data is None}
    kept = [body.inputs[place] if place in late else tensor for place, tensor in enumerate(body.outputs)]
    early = Graph(body.inputs, [*kept, *parts], [each for each in body.nodes if each not in late.values()])
    condition = View.new(subgraph(node, "cond").outputs[0].shape, BOOL)
    _land(low, start)
    lower_into(low.shared, subgraph(node, "cond"), values, [condition])
    _jump(low, end, unless=condition)
    lower_into(low.shared, early, values, [*following, *parts.values()])
    fence(low)  # Or a band, whose tasks overlap, could join the body to these copies.
    for place, update in late.items():
        graph = Graph([update.input(0), *parts], update.outputs, [update])
        lower_into(low.shared, graph, [values[place], *parts.values()], [values[place]])
    sizes = dict(zip(body.outputs, following, strict=True))
    for tensor, source, target in zip(body.outputs, following, values, strict=True):
        with low.filling(tensor, target, sizes):
            low.store(source, target)
    _jump(low, start)
    _land(low, end)
    low.values.update(zip(node.outputs, values, strict=True))
