"""The Coral Edge TPU, over USB and PCIe.

From the model down: `schema`, `package` and `layers` read what Google's compiler made; `binding` and
`program` fit it to a graph; `pool` and `chips` find chips for it; `chip` runs and heals one; `image` is the
linked copy that a `transport` plays, in `usb` or `pcie`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from atoll.devices.protocol import Artifact, Control, Cost, Device, Options, Program

if TYPE_CHECKING:
    from atoll.graph import Graph, Node

OPERATOR = "edgetpu-custom-op"


class EdgeTpuDevice(Device):
    """It is a candidate for every model, so the driver is imported only once a model needs it."""

    name = "edgetpu"
    own_operator, own_suffix = OPERATOR, "_edgetpu"
    overhead = Cost(3e-4, 6e-4)

    def __init__(self, selector: str = "") -> None:
        """`selector` is a bus, an index or a path, and without one all chips share the work."""
        self.selector = selector
        if selector:
            from atoll.devices.edgetpu.chips import Selector

            Selector.parse(selector)

    def refusal(self, node: Node) -> str | None:
        if node.operator != OPERATOR:
            return "it runs only what edgetpu_compiler has compiled"
        return "it needs inputs of a fixed size" if any(tensor.dynamic for tensor in node.operands) else None

    def cost(self, node: Node) -> Cost:
        return Cost(1e-3, 2e-3)  # Nothing else can run the node, so this never decides a plan.

    def compile(self, graph: Graph, options: Options, control: Control | None = None) -> Artifact:
        from atoll.devices.edgetpu.binding import Binding, TensorForm
        from atoll.devices.edgetpu.package import ChipPackage
        from atoll.devices.edgetpu.schema import unwrap
        from atoll.operators import operator_of
        from atoll.operators.edgetpu import EdgeTpuOperator

        constants = [t for t in graph.tensors() if t.data is not None and t not in graph.inputs]
        tensors = [*graph.inputs, *constants, *(tensor for node in graph.nodes for tensor in node.outputs)]
        numbers = {tensor: number for number, tensor in enumerate(tensors)}
        ports = [TensorForm(t.shape, t.dtype.name, t.scale, t.zero_point) for t in tensors]
        sections = {
            f"constant{numbers[t]}": np.frombuffer(np.asarray(t.data).tobytes(), np.uint8) for t in constants
        }
        nodes = []
        for position, node in enumerate(graph.nodes):
            data = unwrap(operator_of(node, EdgeTpuOperator).custom_options)
            reads, writes = [numbers[t] for t in node.operands], [numbers[t] for t in node.outputs]
            Binding(ChipPackage(memoryview(data)), [ports[i] for i in reads], [ports[i] for i in writes])
            sections[f"package{position}"] = np.frombuffer(data, np.uint8)
            nodes.append({"inputs": reads, "outputs": writes, "origins": node.origins})
        description = {
            "ports": ports,
            "inputs": len(graph.inputs),
            "constants": [numbers[tensor] for tensor in constants],
            "nodes": nodes,
            "outputs": [numbers[tensor] for tensor in graph.outputs],
        }
        return Artifact(description, sections)

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        from atoll.devices.edgetpu.chips import Selector
        from atoll.devices.edgetpu.program import EdgeTpuProgram

        return EdgeTpuProgram(artifact, Selector.parse(self.selector), options.signer)
