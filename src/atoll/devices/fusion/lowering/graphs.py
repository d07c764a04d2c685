"""Which nodes can be lowered, and lowering all of a graph's."""

from __future__ import annotations

from collections.abc import Sequence

from atoll import operators
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.rules import Rules
from atoll.devices.fusion.views import View
from atoll.graph import Graph, Node
from atoll.system.files import let_go_behind


def refusal(rules: Rules, node: Node) -> str | None:
    rule, tensors = rules.find(node), (*node.operands, *node.outputs)
    if rule is None:
        return "it has no generated code"
    if not operators.is_static(node) or operators.expand(node) is not None:
        return "its shapes or parameters are not known until the run"
    # An empty constant may be a list of no axes or no dimensions, but not data.
    if any(tensor.size == 0 and (tensor.data is None or tensor is node.inputs[0]) for tensor in tensors):
        return "it has an empty tensor"
    for tensor in tensors:
        if tensor.dtype.kind not in "biufc":
            return f"generated code has no {tensor.dtype}"
    return rule.refusal(node)


def lower_nodes(
    low: Lowering, rules: Rules, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]
) -> None:
    low.values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        low.shared.control.check()
        rule = rules.find(node)
        assert rule is not None
        with low.working_on(node):
            rule.lower(low, node)
        for tensor in node.operands:  # Once weights are packed, the model's file need not stay in memory.
            let_go_behind(tensor.data)
    for tensor, out in zip(graph.outputs, outputs, strict=True):
        # One branch may give nothing where the other gives much. Stale integers might serve as indices.
        vacant = tensor.dtype.kind == "f" and any(each.size.data == 0 for each in tensor.extents)
        if tensor.size and not vacant:
            with low.filling(tensor, out):
                low.store(low.term(tensor), out)
