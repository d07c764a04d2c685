"""Which nodes the cpu takes, and lowering all of a graph's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from atoll.devices.cpu.generating.lowering.context import RULES, CpuLowering
from atoll.devices.cpu.generating.lowering.depthwise import uses_ring
from atoll.devices.cpu.generating.lowering.placement import CpuPlacement
from atoll.devices.cpu.generating.lowering.winograd import best_tile
from atoll.devices.fusion.lowering import graphs
from atoll.devices.fusion.lowering.context import Shared
from atoll.devices.fusion.lowering.windows import settle_padding
from atoll.devices.fusion.views import View
from atoll.graph import Graph, Node
from atoll.operators import lookup
from atoll.operators.products import Product
from atoll.passes.algebra import multiply_fewer_values
from atoll.passes.unrolling import lengthen_turns

_NEAR_WEIGHTS = 3 << 20  # Bytes.


def refusal(node: Node) -> str | None:
    return graphs.refusal(RULES, node)


def _weight_bytes(graph: Graph) -> int:
    """Of what every run reads, unlike the rows of a table."""
    weights = {node.input(1) for node in graph.nodes if isinstance(lookup(node.operator), Product)}
    return sum(tensor.nbytes for tensor in weights if tensor.data is not None)


def lower_into(
    shared: Shared, graph: Graph, inputs: Sequence[View], outputs: Sequence[View], any_shape: bool = False
) -> None:
    graph = lengthen_turns(multiply_fewer_values(graph)) if shared.fuse else graph
    graph = settle_padding(graph, partial(best_tile, target=shared.target, any_shape=any_shape), uses_ring)
    low = CpuLowering(shared, CpuPlacement(graph, outputs, RULES, shared.target, shared.fuse))
    low.any_shape, low.distant_weights = any_shape, _weight_bytes(graph) > _NEAR_WEIGHTS
    graphs.lower_nodes(low, RULES, graph, inputs, outputs)
