"""Nodes and graphs. They hold structure only; `atoll.operators` gives them meaning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from atoll.errors import ModelError
from atoll.graph.tensor import Tensor


@dataclass(eq=False)
class Node:
    """One use of an operator."""

    operator: str  # Such as "CONV_2D", or a custom operator's own name.
    inputs: list[Tensor | None]  # None stands for an optional input that was left out.
    outputs: list[Tensor]
    attributes: dict[str, object] = field(default_factory=dict)  # Read them through `operator_of`, typed.
    origins: tuple[int, ...] = ()  # Positions of the model's own nodes that this one stands for.
    derived: bool = False  # An expansion or a rewrite made it, so no converter may ever write its like.

    def input(self, position: int) -> Tensor:
        """An input that must be there."""
        tensor = self.optional(position)
        if tensor is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are there."""
        return list(filter(None, self.inputs))

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def subgraphs(self) -> list[Graph]:
        """Its branches, or its loop's condition and body."""
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


@dataclass(frozen=True)
class State:
    """A value that one run leaves for the next."""

    name: str
    initial: np.ndarray


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run.

    A specialised graph is pure: its last `len(states)` inputs are the state before a run, and its last
    `len(states)` outputs are the state after it.
    """

    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]
    name: str = ""
    states: list[State] = field(default_factory=list)

    def tensors(self) -> Iterator[Tensor]:
        """Each tensor once, in order of first use."""
        used = (tensor for node in self.nodes for tensor in (*node.operands, *node.outputs))
        return iter(dict.fromkeys((*self.inputs, *used, *self.outputs)))

    def listing(self, indent: str = "") -> str:
        """For people: a line for each node, with branches and loop bodies beneath."""
        lines = [f"{indent}graph {self.name!r} of {self.inputs}"]
        for node in self.nodes:
            plain = {name: value for name, value in node.attributes.items() if not isinstance(value, Graph)}
            lines.append(
                f"{indent}  {node.outputs} = {node.operator}{node.inputs} {plain or ''!s:.300}".rstrip()
            )
            lines += [graph.listing(indent + "    ") for graph in node.subgraphs]
        return "\n".join([*lines, f"{indent}  gives {self.outputs}"])

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def consumers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, once for each time they do."""
        readers: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.tensors()}
        for node in self.nodes:
            for tensor in node.operands:
                readers[tensor].append(node)
        return readers


def live(
    nodes: list[Node], outputs: Iterable[Tensor], has_effect: Callable[[Node], object] = lambda _: False
) -> list[Node]:
    """Those of the nodes that the outputs need, or that have an effect of their own or serve one that has."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or has_effect(node):
            needed.update(node.operands)
            kept.append(node)
    return kept[::-1]
