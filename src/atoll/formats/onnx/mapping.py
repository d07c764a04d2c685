"""From a function on values to an operator. Its keywords are the attributes, and the rest are the inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import numpy as np

from atoll.errors import ModelError
from atoll.formats.onnx.values import Traced, Transcriber
from atoll.graph import Node, Tensor
from atoll.operators import register, require
from atoll.operators.checks import MANY
from atoll.operators.deferred import Deferred, Site

STANDARD, MICROSOFT = "onnx", "com.microsoft"
FLOAT32 = np.dtype(np.float32)

Integers = tuple[int, ...]
# A type, or the position of the input that has it, or the first of several of those that is there.
TypeRule = int | str | tuple[int | str, ...]
Recipe = Callable[..., "Traced | Sequence[Traced]"]
Function = TypeVar("Function", bound=Recipe)


class Mapped(Deferred):
    """The reader fills in three attributes of its own, if the function has them.

    `version` is the opset, `outputs` how many there are, and `result` the type of the first.
    """

    function: ClassVar[Recipe]
    needed: ClassVar[int]  # How many inputs must be there,
    allowed: ClassVar[int]  # and how many may.
    # A result may carry a quantization, to spare the next node a relabelling. To ONNX it is a plain integer,
    # and so it is to every function but those that say otherwise.
    sees_quantization: ClassVar[bool]
    types: ClassVar[tuple[TypeRule, ...] | None]  # Of the outputs of an operator that has no schema.
    partial: ClassVar[bool]  # It is for the usual case, and the standard's function serves the others.

    def write(self, node: Node, site: Site) -> list[Tensor]:
        require(node.outputs, "has no outputs")
        require(len(node.inputs) <= self.allowed, f"takes at most {self.allowed} inputs")
        for position in range(len(node.inputs) if self.allowed == MANY else self.needed):
            node.input(position)
        writer = Transcriber(node, site)
        inputs = [None if tensor is None else Traced(writer, tensor) for tensor in node.inputs]
        if not self.sees_quantization:
            inputs = [None if value is None else value.labelled(None) for value in inputs]
        try:
            with np.errstate(all="ignore"):
                made = type(self).function(*inputs, **{name: node.attributes[name] for name in self.defaults})
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            # These come of unpacking and indexing shapes and lists of the wrong length.
            raise ModelError(f"its attributes do not fit its inputs {node.operands[:8]}: {error}") from error
        results = [made] if isinstance(made, Traced) else made
        require(len(results) >= len(node.outputs), f"has {len(results)} outputs, not {len(node.outputs)}")
        return [value.cast(output.dtype).tensor for value, output in zip(results, node.outputs, strict=False)]


def maps(
    *names: str,
    domain: str = STANDARD,
    sees_quantization: bool = False,
    types: tuple[TypeRule, ...] | None = None,
    partial: bool = False,
) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
        inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        fields = {
            **{each.name: each.default for each in keywords},
            "__annotations__": {each.name: each.annotation for each in keywords},
            "__module__": function.__module__,
            "function": function,
            "needed": sum(each.default is each.empty for each in inputs),
            "allowed": MANY if variadic else len(inputs),
            "sees_quantization": sees_quantization,
            "partial": partial,
            "types": (0,) if types is None and domain != STANDARD else types,
        }
        for name in names:
            register(type(name, (Mapped,), {**fields, "name": f"{domain}.{name}"}))
        return function

    return decorate
