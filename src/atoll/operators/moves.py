"""What all operators that only move or pick values share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require


class Move(Operator):
    """Stored values pass through unchanged, so devices meet it only with one quantization on both sides."""

    kinds: ClassVar[tuple[str, ...]] = checks.ANY
    results: ClassVar[int | None] = 1
    # The positions of the inputs whose values pass; None for all.
    sources: ClassVar[tuple[int, ...] | None] = (0,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        """`infer`, once the types are checked."""
        raise NotImplementedError

    def infer(self, node: Node) -> Sequence[Shape | None]:
        first, *others = [*self._sources(node).values(), *self.targets(node)]
        found = checks.kind(first)
        require(found in self.kinds, f"{first} is {found}, but must be {' or '.join(self.kinds)}")
        checks.same_type(first, *others)
        for tensor in (first, *others):
            if checks.kind(tensor) == checks.QUANTIZED:
                checks.scales(tensor)
        return self.shapes(node)

    def targets(self, node: Node) -> list[Tensor]:
        """The outputs that receive the values."""
        return node.outputs

    def expand(self, node: Node) -> list[Node] | None:
        """Rescale where the quantization differs: after the move, or before it if it joins several inputs."""
        sources, targets = self._sources(node), self.targets(node)
        tensors = [*sources.values(), *targets]
        if not all(map(_rescalable, tensors)) or len({(t.scale, t.zero_point) for t in tensors}) == 1:
            return None
        add = Composer(node)
        common = tensors[0] if len(sources) == 1 else targets[0]
        stand_ins = {
            t: add.like(common)
            for t in tensors
            if (t.scale, t.zero_point) != (common.scale, common.zero_point)
        }
        inputs = list(node.inputs)
        for position, tensor in sources.items():
            if tensor in stand_ins:
                inputs[position] = add("QUANTIZE", tensor, out=add.like(common))
        add.several(
            self.name, *inputs, outputs=[stand_ins.get(t, t) for t in node.outputs], **node.attributes
        )
        for tensor in targets:
            if tensor in stand_ins:
                add("QUANTIZE", stand_ins[tensor], out=tensor)
        return add.nodes

    def _sources(self, node: Node) -> dict[int, Tensor]:
        if self.sources is None:
            return {position: node.input(position) for position in range(len(node.inputs))}
        return {position: tensor for position in self.sources if (tensor := node.optional(position))}


def view_of(x: np.ndarray, index: Iterable[Any]) -> np.ndarray:
    """Index the leading axes. The ellipsis keeps a single element an array, so that nothing is read."""
    key: Any = (*index, ...)
    return x[key]


def _rescalable(tensor: Tensor) -> bool:
    """Values with a scale for each channel, or with none, are copied as they are."""
    found = tensor.quantization
    return checks.kind(tensor) == checks.QUANTIZED and found is not None and not found.per_channel
