"""Keeping each quantized tensor in the type that the cpu's products want."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from atoll.devices.cpu.generating.lowering import overflow
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.language import I16
from atoll.devices.fusion.lowering.placement import Placement
from atoll.devices.fusion.lowering.rules import Rules
from atoll.devices.fusion.lowering.tensors import held_as
from atoll.devices.fusion.views import View
from atoll.graph import Graph, Node, Tensor
from atoll.operators import lookup, operator_of
from atoll.operators.definition import Assembly, Selection
from atoll.operators.products import Product


class CpuPlacement(Placement):
    def __init__(
        self, graph: Graph, outputs: Sequence[View], rules: Rules, target: type[Vectors], fuse: bool
    ) -> None:
        self._multiplied: set[Tensor] = set()  # The tensors that a product reads as int16.
        self._products: dict[tuple[Tensor, int], Any] = {}
        super().__init__(graph, outputs, rules, target, fuse)

    def note(self, node: Node) -> None:
        operator = lookup(node.operator)
        if isinstance(operator, Product) and node.operator != "DEPTHWISE_CONV_2D":
            if not self.byte_product(node):
                self._multiplied.add(operator.operands(node)[0])
        elif isinstance(operator, Selection | Assembly) and self._multiplied.intersection(node.outputs):
            self._multiplied.update(node.operands)

    def new(self, tensor: Tensor) -> View:
        wide = tensor in self._multiplied and not self._target.bytes
        return held_as(tensor, I16 if wide else self._target.stored_bytes)

    def byte_product(self, node: Node) -> Any:
        """How a node that multiplies integers does so on bytes, if it does."""
        operator = operator_of(node, Product)
        (x, w, _), axis = operator.operands(node), operator.channel_axis(node)
        if x.dtype == I16 or w.dtype.itemsize > 1:
            return None
        if (w, axis) not in self._products:
            self._products[w, axis] = overflow.byte_product(self._target, w, axis)
        product = self._products[w, axis]
        # A tile of one row needs many vectors, or it does little but load.
        return None if product and product.widest == 1 and node.output.size == w.shape[axis] else product
