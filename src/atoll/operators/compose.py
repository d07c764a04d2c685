"""Writing one operator in terms of others."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from atoll.graph import Node, Quantization, Tensor
from atoll.operators.registry import infer


class Composer:
    """Collects the inferred nodes that `Operator.expand` returns.

    add = Composer(node)
    add("DIV", x, add("SUM", x, [-1], keep_dims=True), out=node.output)
    return add.nodes
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.nodes: list[Node] = []

    def __call__(
        self, operator: str, *inputs: object, out: Tensor | None = None, **attributes: object
    ) -> Tensor:
        """Add a node with one output: `out`, or a new tensor of the first input's type and quantization.

        An input that is not a Tensor or None becomes a constant.
        """
        tensors = self._tensors(inputs)
        if out is None:
            out = self.like(next(tensor for tensor in tensors if tensor is not None))
        return self.several(operator, *tensors, outputs=[out], **attributes)[0]

    def several(
        self, operator: str, *inputs: object, outputs: list[Tensor], **attributes: object
    ) -> list[Tensor]:
        """Add a node with the given outputs."""
        node = Node(operator, self._tensors(inputs), outputs, attributes, self.node.origins, derived=True)
        infer(node)
        self.nodes.append(node)
        return outputs

    def again(self, node: Node, *inputs: object, out: Tensor | None = None) -> Tensor:
        """Add a node with the operator and attributes of another."""
        return self.several(
            node.operator, *inputs, outputs=[out or self.like(node.output)], **node.attributes
        )[0]

    def split(self, x: Tensor, axis: int, count: int) -> list[Tensor]:
        """Equal parts."""
        if count == 1:
            return [x]
        return self.several("SPLIT", axis, x, outputs=[self.like(x) for _ in range(count)], num_splits=count)

    def widened(self, x: Tensor) -> Tensor:
        """A quantized tensor's real values, in float64."""
        return self("CAST", self("DEQUANTIZE", x, out=self.tensor(np.float32)), out=self.tensor(np.float64))

    def narrowed(self, real: Tensor, out: Tensor) -> list[Node]:
        """All the nodes, ending with those that quantize float64 values into `out`."""
        self("QUANTIZE", self("CAST", real, out=self.tensor(np.float32)), out=out)
        return self.nodes

    def tensor(self, dtype: DTypeLike, quantization: Quantization | None = None) -> Tensor:
        """A new tensor, whose shape is set by the node that writes it."""
        name = f"{self.node.output.name}/{len(self.nodes)}"
        return Tensor(name, (), np.dtype(dtype), quantization)

    def like(self, tensor: Tensor) -> Tensor:
        return self.tensor(tensor.dtype, tensor.quantization)

    def constant(self, value: object, quantization: Quantization | None = None) -> Tensor:
        """A constant. Python's numbers and lists of them become int32 or float32."""
        data = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and data.dtype.kind != "b":
            data = data.astype(np.float32 if data.dtype.kind == "f" and data.size else np.int32)
        tensor = self.tensor(data.dtype, quantization)
        tensor.shape, tensor.data = data.shape, data
        return tensor

    def _tensors(self, inputs: tuple[object, ...]) -> list[Tensor | None]:
        return [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
