"""The operator in which Google's compiler wraps the part of a model that it compiled for the Edge TPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from atoll.graph import Node, Shape
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register


@register
class EdgeTpuOperator(Operator):
    """Opaque instructions for the Edge TPU. Its shapes are those that the model declares.

    The `edgetpu` device checks them against the instructions' own layers.
    """

    name = "edgetpu-custom-op"
    custom_options: bytes = b""
    foldable = False

    def infer(self, node: Node) -> Sequence[Shape]:
        require(self.custom_options, "holds no compiled package")
        require(node.inputs and node.outputs, "needs at least one input and one output")
        for position in range(len(node.inputs)):
            node.input(position)
        return [tensor.shape for tensor in node.outputs]

    def updates(self, node: Node) -> Mapping[int, Shape]:
        return {i: tensor.shape for i, tensor in enumerate(node.inputs) if tensor and tensor.variable}
