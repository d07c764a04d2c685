"""The small passes. Each gives a graph's new nodes. `order` lists them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from atoll.errors import ModelError
from atoll.graph import Graph, Node, Tensor
from atoll.graph.graph import live
from atoll.operators import OPERATORS
from atoll.passes import rewrites

LARGE_TABLE = 1 << 16  # Elements.


def number_nodes(graph: Graph) -> list[Node]:
    """Whatever is made of a node remembers its position, for profiles and errors."""
    return [node if node.origins else replace(node, origins=(i,)) for i, node in enumerate(graph.nodes)]


def drop_dead_nodes(graph: Graph) -> list[Node]:
    """What changes state stays, for the sake of later runs."""
    uses = _Uses()
    return live(graph.nodes, graph.outputs, lambda node: uses.node(node, "ASSIGN_VARIABLE"))


def without_needless_state(graph: Graph) -> list[Node]:
    """If the chosen outputs depend on no state, the rest of the model need not run for its sake."""
    pure, uses = live(graph.nodes, graph.outputs), _Uses()
    stateful = any(t.variable for t in graph.outputs) or any(
        uses.node(node, "READ_VARIABLE") for node in pure
    )
    return graph.nodes if stateful else pure


class _Uses:
    """Whether a node or its subgraphs have an operator, or a variable tensor."""

    def __init__(self) -> None:
        self._graphs: dict[Graph, bool] = {}

    def node(self, node: Node, operator: str) -> bool:
        for graph in node.subgraphs:
            if graph not in self._graphs:
                self._graphs[graph] = any(self.node(inner, operator) for inner in graph.nodes)
        direct = node.operator == operator or any(tensor.variable for tensor in node.operands)
        return direct or any(map(self._graphs.get, node.subgraphs))


def refuse_unknown(graphs: list[Graph]) -> None:
    unknown = sorted({node.operator for graph in graphs for node in graph.nodes} - OPERATORS.keys())
    if unknown:
        names = ", ".join(name if name.isidentifier() else repr(name) for name in unknown)
        remedy = "atoll.register_operator adds one as a NumPy function"
        if any(name.startswith("Flex") for name in unknown):
            remedy = "Flex operators need TensorFlow, so convert the model with builtin operators only"
        raise ModelError(f"the model uses operators that atoll does not have: {names}; {remedy}")


def gather_before_dequantizing(graph: Graph) -> Iterator[Node]:
    """An embedding table stays small, and only the rows that are looked up become floats."""
    dequantized: dict[Tensor | None, Node] = {}
    for node in graph.nodes:
        table = node.optional(0)
        if table is None or len(node.outputs) != 1:
            yield node
        elif node.operator == "GATHER" and table in dequantized:
            stored, origins = dequantized[table].input(0), dequantized[table].origins
            rows = Tensor(f"{node.output.name}/stored", node.output.shape, stored.dtype, stored.quantization)
            yield replace(node, inputs=[stored, *node.inputs[1:]], outputs=[rows])
            yield Node("DEQUANTIZE", [rows], node.outputs, origins=origins, derived=True)
        else:
            per_channel = table.quantization is not None and table.quantization.per_channel
            large = table.data is not None and table.size >= LARGE_TABLE
            if node.operator == "DEQUANTIZE" and large and not per_channel:
                dequantized[node.output] = node
            yield node


def flatten_concatenations(graph: Graph) -> list[Node]:
    """A list that grows step by step is put together once."""
    joins = {node.output: node for node in graph.nodes if rewrites.joined_axis(node) is not None}
    if len(joins) < 2:
        return graph.nodes
    uses = Counter((*graph.outputs, *(tensor for node in graph.nodes for tensor in node.operands)))
    absorbed: set[Node] = set()
    for node in reversed(joins.values()):
        if node in absorbed:
            continue
        axis, pending, origins = rewrites.joined_axis(node), node.operands[::-1], set(node.origins)
        node.inputs = []
        while pending:
            tensor = pending.pop()
            inner = joins.get(tensor)
            if inner is not None and uses[tensor] == 1 and rewrites.joined_axis(inner) == axis:
                absorbed.add(inner)
                origins.update(inner.origins)
                pending += reversed(inner.operands)
            else:
                node.inputs.append(tensor)
        node.origins = tuple(sorted(origins))
    return [node for node in graph.nodes if node not in absorbed]
