"""STABLEHLO_CASE, which is read as a tree of IF nodes. An index out of range takes the last branch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Graph, Node, Tensor

_MOST_BRANCHES = 32


def as_composite(node: Node, branches: Sequence[Graph], where: str) -> Node:
    """It stays one node, so that the others keep their numbers."""
    if not 0 < len(branches) <= _MOST_BRANCHES or not node.inputs or None in node.inputs:
        raise ModelError(f"{where} needs an index, and from 1 to {_MOST_BRANCHES} branches")
    return _call(_choice(node, branches, 0), node.operands, node.outputs, node.origins)


def _call(graph: Graph, inputs: Sequence[Tensor], outputs: list[Tensor], origins: tuple[int, ...]) -> Node:
    attributes: dict[str, object] = {"name": "stablehlo.case", "decomposition_subgraph": graph}
    return Node("STABLEHLO_COMPOSITE", [*inputs], outputs, attributes, origins)


def _choice(node: Node, branches: Sequence[Graph], first: int) -> Graph:
    """A graph with the node's inputs and outputs, which chooses among the branches from number `first`."""
    inputs, outputs = (
        [replace(tensor, data=None, index=None, variable=False) for tensor in each]
        for each in (node.operands, node.outputs)
    )
    if len(branches) == 1:
        return Graph(inputs, outputs, [_call(branches[0], inputs[1:], outputs, ())], "case")
    index, half = inputs[0], len(branches) // 2
    low, high = (
        Tensor("bound", (), np.dtype(np.int32), data=np.array(n, np.int32)) for n in (0, first + half)
    )
    above, below, inside = (
        Tensor(name, index.shape, np.dtype(bool)) for name in ("above", "below", "inside")
    )
    halves: dict[str, object] = {
        "then_subgraph": _choice(node, branches[:half], first),
        "else_subgraph": _choice(node, branches[half:], first + half),
    }
    nodes = [
        Node("GREATER_EQUAL", [index, low], [above]),
        Node("LESS", [index, high], [below]),
        Node("LOGICAL_AND", [above, below], [inside]),
        Node("IF", [inside, *inputs], outputs, halves),
    ]
    return Graph(inputs, outputs, nodes, "case")
