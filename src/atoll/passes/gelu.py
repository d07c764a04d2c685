"""Finding GELU where an exporter has spelled it out, in any order. The one operator takes half as long."""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial import polynomial

from atoll.graph import Graph, Node, Tensor
from atoll.graph.graph import live
from atoll.operators import Composer, operator_of

# GELU(x) is x (1 + f(p(x))) / 2. These are f, and p's coefficients from the lowest.
_GATES = {
    "ERF": [0, math.sqrt(0.5)],
    "TANH": [0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)],
}
_DEEPEST = 6  # Nodes that spell a polynomial.
_ROUNDING = 3e-7  # Of a few constants in float32.
Steps = dict[Tensor, Node]


def gather_gelus(graph: Graph) -> list[Node]:
    if not any(node.operator in _GATES for node in graph.nodes):
        return graph.nodes
    steps: Steps = {}
    nodes = []
    for node in graph.nodes:
        add = Composer(node)
        if node.operator in ("ADD", "MUL", "DIV", "POW", "SQUARE", *_GATES) and _is_plain(node):
            steps[node.output] = node
            if node.operator == "MUL" and (found := _gelu_of(node.output, steps)):
                x, gate = found
                add("GELU", x, out=node.output, approximate=gate.operator == "TANH")
                add.nodes[0].origins = (*gate.origins, *node.origins)
                del steps[node.output]
        nodes += add.nodes or [node]
    return live(nodes, graph.outputs)


def _is_plain(node: Node) -> bool:
    y = node.output
    alike = all(x.shape == y.shape if x.data is None else x.size == 1 for x in node.operands)
    return alike and y.dtype == np.float32 and not y.dynamic and operator_of(node).activation == "NONE"


def _gelu_of(y: Tensor, steps: Steps) -> tuple[Tensor, Node] | None:
    """Its input, and the node that is its gate."""
    before = _ancestors(y, steps, 4)
    for gate in (steps[each] for each in before if each in steps and steps[each].operator in _GATES):
        for x in _ancestors(gate.input(0), steps, _DEEPEST):
            inner = x in before and _is(gate.input(0), {x: [0, 1]}, _GATES[gate.operator], steps)
            # The gate stands as a power of x that is too high for anything else to reach.
            if inner and _is(y, {x: [0, 1], gate.output: [0] * 16 + [1]}, [0, 0.5, *[0] * 15, 0.5], steps):
                return x, gate
    return None


def _ancestors(y: Tensor, steps: Steps, depth: int) -> dict[Tensor, None]:
    found = {y: None}
    for _ in range(depth):
        found.update({x: None for each in found if each in steps for x in steps[each].operands})
    return found


def _is(y: Tensor, known: dict[Tensor, list[int]], wanted: list[float], steps: Steps) -> bool:
    """Whether it is this polynomial, where some tensors are others."""

    def spelled(tensor: Tensor, depth: int) -> np.ndarray:
        if tensor in known or tensor.data is not None:
            return np.ravel(known.get(tensor, tensor.data)).astype(float)  # type: ignore[arg-type]
        if depth and (node := steps.get(tensor)):
            a, b = (spelled(node.operands[place], depth - 1) for place in (0, -1))
            if node.operator == "ADD":
                return polynomial.polyadd(a, b)
            if node.operator in ("MUL", "SQUARE"):
                return np.convolve(a, b)
            if node.operator == "DIV" and len(b) == 1:
                return a / b
            if node.operator == "POW" and b.tolist() in ([2], [3]):
                return polynomial.polypow(a, int(b[0]))
        return np.array([math.nan])

    with np.errstate(all="ignore"):
        found = spelled(y, _DEEPEST)
    return len(found) == len(wanted) and np.allclose(found, wanted, _ROUNDING, 0)
