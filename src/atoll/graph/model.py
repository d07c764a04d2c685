"""A model: its first graph, with all that belongs to the whole and that no device needs."""

from __future__ import annotations

from dataclasses import dataclass, field

from atoll.graph.graph import Graph, Node
from atoll.graph.tensor import Tensor


@dataclass(frozen=True)
class Signature:
    """A named way into a model: one of its graphs, with its own names for the inputs and outputs."""

    graph: Graph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(eq=False)
class Model(Graph):
    signatures: dict[str, Signature] = field(default_factory=dict, repr=False)
    subgraphs: list[Graph] = field(default_factory=list, repr=False)  # All of its file's, itself first.
    metadata: dict[str, bytes] = field(default_factory=dict, repr=False)
    about: dict[str, str] = field(default_factory=dict, repr=False)  # Its producer, and the like.
    attachments: bytes = field(default=b"", repr=False)  # A zip archive of labels and the like.
    # So that a file which is saved again is as it was: each graph's tensors by `index`, the unused included,
    # and the version of each node's operator.
    numbered: dict[Graph, list[Tensor]] = field(default_factory=dict, repr=False)
    versions: dict[Node, int] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(graph: Graph) -> Model:
        """A plain graph as a model that has nothing more."""
        return graph if isinstance(graph, Model) else Model(**vars(graph))

    def graphs(self) -> list[Graph]:
        """Itself, its subgraphs and signatures, and the branches and loop bodies in any of those."""
        found = dict.fromkeys((self, *self.subgraphs, *(entry.graph for entry in self.signatures.values())))
        graphs: list[Graph] = list(found)
        for graph in graphs:
            for inner in (inner for node in graph.nodes for inner in node.subgraphs if inner not in found):
                found[inner] = None
                graphs.append(inner)
        return graphs
