"""Deciding, from the outputs backwards, which tensors are never stored and where the others go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from atoll.devices.fusion.lowering.rules import Rules
from atoll.devices.fusion.lowering.tensors import held_as, pieces
from atoll.devices.fusion.vectors import Vectors
from atoll.devices.fusion.views import View
from atoll.graph import Graph, Node, Tensor
from atoll.operators import lookup
from atoll.operators.definition import Assembly, Elementwise
from atoll.operators.selections import Relabel


class Placement:
    def __init__(
        self, graph: Graph, outputs: Sequence[View], rules: Rules, target: type[Vectors], fuse: bool
    ) -> None:
        # Where a tensor must end up anyway: an output, or its part of a concatenation or a padded image.
        self.homes: dict[Tensor, View] = dict(zip(graph.outputs, outputs, strict=True))
        # The tensors that stay expressions, because one kernel takes in every use of them.
        self.inlined: set[Tensor] = set()
        self.fuse, self._target = fuse, target
        self.consumers = consumers = graph.consumers()
        # Kernels read the sizes at which they stop from memory.
        returned = set(graph.outputs)
        for tensor in graph.tensors():
            returned.update(each.size for each in (*tensor.extents, *(f.extent for f in tensor.fillings)))
        kernels: dict[Node, Node] = {}  # The last node of the kernel that each node joins.
        for node in reversed(graph.nodes):
            operator, kernels[node] = lookup(node.operator), node
            for tensor in node.outputs if fuse else ():
                ends = {
                    kernels[reader] if _follows(reader, tensor) else reader for reader in consumers[tensor]
                }
                if (
                    len(ends) == 1
                    and tensor not in returned
                    and all(_takes(rules, each, tensor) for each in consumers[tensor])
                ):
                    self.inlined.add(tensor)
                    kernels[node] = ends.pop() if _follows(consumers[tensor][0], tensor) else node
            self.note(node)
            if fuse and isinstance(operator, Assembly):
                self._house_inputs(node)
            elif fuse and isinstance(operator, Relabel) and node.output in self.homes:
                self._house(node.input(0), node.output, self.homes[node.output])

    def note(self, node: Node) -> None:
        """Learn what a node wants of its inputs, before any memory is found for them."""

    def new(self, tensor: Tensor) -> View:
        """Memory for a tensor, in the type that its readers want."""
        return held_as(tensor, self._target.stored_bytes)

    def place(self, tensor: Tensor) -> View:
        if tensor not in self.homes:
            self.homes[tensor] = self.new(tensor)
        return self.homes[tensor]

    def _house(self, tensor: Tensor, whole: Tensor, part: View) -> None:
        home, runs = part.reshape(tensor.shape), part.runs()
        # Writing a few elements at a time would slow the producer by more than the copy costs.
        dense = len(runs) <= 1 or runs[-1][0] >= self._target.lanes or runs[-1][0] >= tensor.shape[-1] > 1
        alike = (tensor.dtype, tensor.quantized, tensor.zero_point) == (
            whole.dtype,
            whole.quantized,
            whole.zero_point,
        )
        if home and dense and alike and (not runs or runs[-1][1] == 1):
            self.homes.setdefault(tensor, home)

    def _house_inputs(self, node: Node) -> None:
        inputs = [held_as(tensor) if tensor else None for tensor in node.inputs]
        for target, position, source in pieces(node, self.place(node.output), inputs):
            whole: Any = inputs[position]
            if isinstance(source, View) and source.same(whole):
                self._house(node.input(position), node.output, target)


def _follows(reader: Node, tensor: Tensor) -> bool:
    """Whether a node works element by element, so that whatever takes its output takes this too."""
    return isinstance(lookup(reader.operator), Elementwise | Relabel) and reader.output.size == tensor.size


def _takes(rules: Rules, reader: Node, tensor: Tensor) -> bool:
    rule = rules.find(reader)
    return _follows(reader, tensor) or bool(rule and rule.takes_expressions and reader.inputs[0] is tensor)
