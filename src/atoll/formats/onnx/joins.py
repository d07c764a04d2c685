"""A sequence that is only appended to and then concatenated is held as that concatenation from the start.

Its elements may then differ in length, as the pieces of a decoder or of `repeat_interleave` do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from atoll.graph import Graph, Node, Tensor
from atoll.operators.control import subgraph

_JOINED = {
    "onnx.SequenceConstruct": "onnx.JoinedConstruct",
    "onnx.SequenceInsert": "onnx.JoinedInsert",
    "onnx.ConcatFromSequence": "onnx.JoinedResult",
}
_HANDING_ON = ("WHILE", "IF", "onnx.Identity")


def join_early(graphs: Sequence[Graph]) -> None:
    nodes = [node for graph in graphs for node in graph.nodes]
    ends = [node for node in nodes if node.operator == "onnx.ConcatFromSequence" and node.operands]
    if not ends:
        return
    links, users = defaultdict[Tensor, list[Tensor]](list), defaultdict[Tensor, list[Node]](list)
    for node in nodes:
        for tensor in (*node.operands, *node.outputs):
            users[tensor].append(node)
        for stages in _stages(node):
            first, *others = [tensor for tensor in stages if tensor.data is None or tensor.size]
            links[first] += others
            for tensor in others:
                links[tensor].append(first)
    seen: set[Tensor] = set()
    for end in (end for end in ends if end.input(0) not in seen):
        stages = [end.input(0)]
        seen.add(end.input(0))
        for tensor in stages:
            stages += (new := [each for each in dict.fromkeys(links[tensor]) if each not in seen])
            seen.update(new)
        group = dict.fromkeys(node for tensor in stages for node in users[tensor])
        axis = end.attributes.get("axis", 0)
        if all(tensor.data is None for tensor in stages) and all(_allows(node, axis) for node in group):
            for node in (node for node in group if node.operator in _JOINED):
                node.operator, node.attributes = _JOINED[node.operator], {"axis": axis}


def _stages(node: Node) -> Iterator[Sequence[Tensor]]:
    """The tensors that stand for one value, before and after the node and within it."""
    if node.operator == "WHILE":
        condition, body = subgraph(node, "cond"), subgraph(node, "body")
        yield from zip(node.outputs, node.operands, condition.inputs, body.inputs, body.outputs, strict=True)
    elif node.operator == "IF":
        first, second = node.subgraphs
        yield from zip(first.inputs, second.inputs, node.operands[1:], strict=True)
        yield from zip(node.outputs, first.outputs, second.outputs, strict=False)
    elif node.operator in ("onnx.Identity", "onnx.SequenceInsert"):
        yield node.output, *node.operands[:1]


def _allows(node: Node, axis: object) -> bool:
    if node.operator == "onnx.ConcatFromSequence":
        return not node.attributes.get("new_axis") and node.attributes.get("axis", 0) == axis
    if node.operator == "onnx.SequenceInsert":
        return len(node.operands) == 2
    return node.operator in (*_HANDING_ON, "onnx.SequenceConstruct")
