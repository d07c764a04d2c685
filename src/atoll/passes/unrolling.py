"""Taking several steps of a scan in each turn, where a step costs hardly more than the turn around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from atoll.graph import Graph, Node, Tensor
from atoll.graph.limits import MAX_RANK
from atoll.operators import Composer, operator_of, work
from atoll.operators.control import subgraph
from atoll.operators.scans import Scan, looped, unrolled

_SMALL_WORK, _FEW_NODES = 1 << 14, 48  # Of one step.
_STEPS_A_TURN = (4, 3, 5)


def lengthen_turns(graph: Graph) -> Graph:
    nodes = [each for node in graph.nodes for each in (_lengthened(node) if _is_slight(node) else [node])]
    return replace(graph, nodes=nodes)


def _is_slight(node: Node) -> bool:
    if node.operator != Scan.name or node.input(0).shape[0] < 3 * max(_STEPS_A_TURN):
        return False
    nodes = subgraph(node, "body").nodes
    if operator_of(node, Scan).counted or any(
        tensor.rank >= MAX_RANK for tensor in (*node.operands, *node.outputs)
    ):
        return False
    plain = len(nodes) <= _FEW_NODES and not any(each.subgraphs for each in nodes)
    return plain and sum(map(work, nodes)) <= _SMALL_WORK


def _lengthened(node: Node) -> list[Node]:
    add, operator, body = Composer(node), operator_of(node, Scan), subgraph(node, "body")
    (sequences, states, shared), length = operator.parts(node.operands), node.input(0).shape[0]
    size = min(_STEPS_A_TURN, key=lambda size: length % size)
    (turns, rest), reverse = divmod(length, size), operator.reverse

    def step(add: Composer, rows: list[Tensor], before: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        values = dict(zip(body.inputs, (*rows, *before, *shared), strict=True))
        for each in body.nodes:
            inputs, outputs = (
                [t and values.get(t, t) for t in each.inputs],
                [replace(t) for t in each.outputs],
            )
            add.nodes.append(replace(each, inputs=inputs, outputs=outputs))
            values.update(zip(each.outputs, outputs, strict=True))
        given = [values.get(tensor, tensor) for tensor in body.outputs]
        return given[len(before) :], given[: len(before)]

    def part(start: int, count: int) -> list[Tensor]:
        return [add("SLICE", x, [start, *[0] * (x.rank - 1)], [count, *x.shape[1:]]) for x in sequences]

    def regrouped(tensors: Sequence[Tensor], axes: int, *sizes: int) -> list[Tensor]:
        return [add("RESHAPE", x, [*sizes, *x.shape[axes:]]) for x in tensors]

    def turn(add: Composer, rows: list[Tensor], before: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return unrolled(add, step, rows, before, reverse)

    blocks = regrouped(part(rest * reverse, turns * size), 1, turns, size)
    results, states = looped(add, turn, blocks, states, reverse)
    results = regrouped(results, 2, turns * size)
    if rest:
        last, states = unrolled(add, step, part(0 if reverse else turns * size, rest), states, reverse)
        results = [
            add("CONCATENATION", *pair[:: -1 if reverse else 1], axis=0)
            for pair in zip(results, last, strict=True)
        ]
    for tensor, output in zip((*states, *results), node.outputs, strict=True):
        add("RESHAPE", tensor, list(output.shape), out=output)
    return add.nodes
