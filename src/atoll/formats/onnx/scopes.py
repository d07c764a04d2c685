"""The names of one ONNX graph or function call, and the nodes that are made of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, TensorProto

from atoll.errors import ModelError
from atoll.formats.onnx.tensors import computed
from atoll.graph import Node, Tensor


class Typed(NamedTuple):
    """A tensor, and the type that the file gives it. That may be narrower than the one it is computed in."""

    tensor: Tensor
    code: int

    @classmethod
    def new(cls, name: str, code: int) -> Typed:
        return cls(Tensor(name, (), computed(code), dynamic=True), code)

    def fresh(self) -> Typed:
        return Typed.new(self.tensor.name, self.code)


class Refused(Exception):
    """A value comes from a node that was refused, so nothing can be made of its readers either."""


@dataclass
class Namespace:
    opsets: dict[str, int]
    outer: Namespace | None = None
    nodes: list[Node] = field(default_factory=list)
    arguments: dict[str, AttributeProto] = field(default_factory=dict)  # The attributes of a function's call.
    prefix: str = ""  # Of its tensors' names.
    depth: int = 0
    values: dict[str, Typed | None] = field(default_factory=dict)  # None is an argument that was left out.
    refused: set[str] = field(default_factory=set)
    captured: dict[Typed, Typed] = field(default_factory=dict)  # What stands here for each outer value.

    def inner(self) -> Namespace:
        """For a branch or a loop's body."""
        return Namespace(self.opsets, self, [], self.arguments, self.prefix, self.depth + 1)

    def knows(self, name: str) -> bool:
        return name in self.values or name in self.refused or bool(self.outer and self.outer.knows(name))

    def find(self, name: str) -> Typed | None:
        if not name or name in self.values:
            return self.values.get(name)
        if name in self.refused:
            raise Refused
        if self.outer is None:
            raise ModelError(f"nothing gives {name!r:.80} a value")
        found = self.outer.find(name)
        return None if found is None else self.capture(found)

    def get(self, name: str) -> Typed:
        if (found := self.find(name)) is None:
            raise ModelError("a value that it needs is missing")
        return found

    def capture(self, value: Typed) -> Typed:
        return value if value.tensor.data is not None else self.captured.setdefault(value, value.fresh())

    def add(self, operator: str, inputs: Sequence[Typed], code: int = 0, **attributes: object) -> Typed:
        """A node that the file only implies. Its result has this type, or else its first input's."""
        result = Typed.new(f"{inputs[0].tensor.name[:200]}/{len(self.nodes)}", code or inputs[0].code)
        self.nodes.append(Node(operator, [each.tensor for each in inputs], [result.tensor], attributes))
        return result


def literal(value: object, code: int = TensorProto.INT64) -> Typed:
    data = np.asarray(value, computed(code))
    return Typed(Tensor("constant", data.shape, data.dtype, data=data), code)
