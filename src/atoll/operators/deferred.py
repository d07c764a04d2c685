"""Operators that are only a recipe, which is followed once their operands' shapes and constants are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks, registry
from atoll.operators.definition import Operator


class Unsettled(Exception):
    """A recipe needs a shape or a value that only a run can tell."""


class Site:
    """Where a recipe is followed. Here a size is a whole number or unknown.

    Where sizes vary, a subclass hands out stand-ins for them, which do arithmetic as whole numbers do. Two of
    those are equal only if they always are, so a recipe takes its general way wherever sizes differ.
    """

    def __init__(self, emit: Callable[[Node], list[Tensor]]) -> None:
        self.emit = emit  # Takes a node with new outputs, and gives its results, inferred and perhaps folded.

    def shape(self, tensor: Tensor) -> Shape:
        if tensor.dynamic:
            raise Unsettled
        return tensor.shape

    def integers(self, tensor: Tensor, within: Tensor | None) -> list[int]:
        """The values of a tensor that is not constant. They may be places anywhere `within` another."""
        raise Unsettled

    def vector(self, sizes: Sequence[int]) -> Tensor:
        """An int32 tensor of sizes, some of which are stand-ins."""
        raise Unsettled


class Deferred(Operator):
    """Specialising replaces it. If it is `Unsettled` it stays, and each run follows the recipe in NumPy."""

    internal = True
    kinds = checks.ANY
    accepts_dynamic = True
    foldable = False

    def write(self, node: Node, site: Site) -> list[Tensor]:
        """Emit the nodes that stand for this one, and give a tensor for each of its outputs."""
        raise NotImplementedError

    def infer(self, node: Node) -> Sequence[Shape | None]:
        return [None] * len(node.outputs)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        constants = [
            None if tensor is None else replace(tensor, shape=array.shape, data=array, dynamic=False)
            for tensor, array in zip(node.inputs, inputs, strict=True)
        ]
        try:
            results = self.write(replace(node, inputs=constants), Site(_at_once))
        except ModelError as error:
            raise InputError(f"with these inputs, {error}") from None
        return [np.asarray(tensor.data) for tensor in results]


@registry.register
class AwaitsShapes(Deferred):
    """All of a model that cannot take the placeholders for its free sizes. Real shapes get other graphs."""

    name = "AWAITS_SHAPES"
    reason: str = ""

    def write(self, node: Node, site: Site) -> list[Tensor]:
        raise ModelError(self.reason)


def written(node: Node, site: Site) -> list[Tensor] | None:
    """The results of a node whose recipe can be followed now, or else None."""
    if not isinstance(registry.lookup(node.operator), Deferred):
        return None
    where = registry.describe(node)
    try:
        operator = registry.check_attributes(node)
        assert isinstance(operator, Deferred)
        return operator.write(node, site)
    except Unsettled:
        return None
    except ModelError as error:
        raise ModelError(f"{where}: {error}") from None


def _at_once(node: Node) -> list[Tensor]:
    registry.infer(node)
    arrays = registry.evaluate(node, [None if tensor is None else tensor.data for tensor in node.inputs])
    for tensor, array in zip(node.outputs, arrays, strict=True):
        tensor.shape, tensor.data, tensor.dynamic = array.shape, array, False
    return node.outputs
