"""Making the counter of each random operator a variable, so that every run draws new numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from atoll.graph import Graph, Node, Tensor
from atoll.graph.tensor import RESOURCE
from atoll.operators import OPERATORS
from atoll.operators.draws import Draw
from atoll.system.entropy import UNSEEDED


def count_draws(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        operator = OPERATORS.get(node.operator)
        if not isinstance(operator, Draw) or (len(node.inputs), len(node.outputs)) != (operator.given, 1):
            yield node
            continue
        seeded = any(node.attributes.get(key) for key in ("seed", "seed2"))
        name = f"{'seeded/' if seeded else UNSEEDED}{node.origins[0]}/{node.output.name}"
        handle = Tensor(name, (), RESOURCE)
        before, after = (Tensor(name, (), np.dtype(np.uint64)) for _ in range(2))
        yield Node("VAR_HANDLE", [], [handle], {"shared_name": name}, node.origins)
        yield Node("READ_VARIABLE", [handle], [before], {}, node.origins)
        yield replace(node, inputs=[*node.inputs, before], outputs=[node.output, after])
        yield Node("ASSIGN_VARIABLE", [handle, after], [], {}, node.origins)
