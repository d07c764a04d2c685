"""Operators whose output is put together from copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.graph.limits import MAX_RANK
from atoll.operators import arithmetic, checks
from atoll.operators.checks import axis_of, integers, values
from atoll.operators.compose import Composer
from atoll.operators.definition import Assembly, require
from atoll.operators.moves import Move, view_of
from atoll.operators.registry import register

Pieces = Iterator[tuple[np.ndarray, np.ndarray]]


@register
class Concatenation(Move, Assembly):
    name = "CONCATENATION"
    axis: int = 0
    fused_activation_function: Literal["NONE"] = "NONE"
    arity = (1, checks.MANY)
    sources = None

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        first = node.input(0)
        shapes = [tensor.shape or (1,) for tensor in node.operands]  # Scalars join into a vector.
        axis = axis_of(self.axis, len(shapes[0]))
        head, tail = shapes[0][:axis], shapes[0][axis + 1 :]
        for tensor, shape in zip(node.operands, shapes, strict=True):
            fits = len(shape) == len(shapes[0]) and (shape[:axis], shape[axis + 1 :]) == (head, tail)
            require(fits, f"{tensor} and {first} may differ only along axis {axis}")
        return [(*head, sum(shape[axis] for shape in shapes), *tail)]

    def pieces(self, node: Node, out: np.ndarray, *inputs: Any) -> Pieces:
        axis, start = self.axis % out.ndim, 0
        for x in inputs:
            x = x if x.ndim else x[None]
            yield out[(*[slice(None)] * axis, slice(start, start + x.shape[axis]))], x
            start += x.shape[axis]


@register
class Pack(Move, Assembly):
    name = "PACK"
    axis: int = 0
    hints = ("values_count",)
    arity = (1, checks.MANY)
    sources = None

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        shape = node.input(0).shape
        axis = axis_of(self.axis, len(shape) + 1)
        for tensor in node.operands:
            checks.shaped(tensor, shape)
        return [(*shape[:axis], len(node.inputs), *shape[axis:])]

    def pieces(self, node: Node, out: np.ndarray, *inputs: Any) -> Pieces:
        axis = self.axis % out.ndim
        for position, x in enumerate(inputs):
            yield view_of(out, [*[slice(None)] * axis, position]), x


def _margins(tensor: Tensor) -> list[tuple[int, int]]:
    flat = values(tensor)
    return list(zip(flat[::2], flat[1::2], strict=True))


@register
class Pad(Move, Assembly):
    name = "PAD"
    arity = (2, 3)
    sources = (0, 2)
    parameters = (1,)

    def margins(self, node: Node) -> list[tuple[int, int]]:
        """How much goes before and after each axis."""
        return _margins(node.input(1))

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, fill = node.input(0), node.optional(2)
        require(fill is None or fill.size == 1, f"{fill} must be a scalar")
        if (flat := integers(node.input(1), 2 * x.rank)) is None:
            return [None]
        require(min(flat, default=0) >= 0, f"the padding {flat} is negative")
        return [tuple(size + sum(pair) for size, pair in zip(x.shape, self.margins(node), strict=True))]

    def pieces(self, node: Node, out: np.ndarray, *inputs: Any) -> Pieces:
        x, given = inputs[0], node.optional(2)
        if given is None:
            fill = arithmetic.zero(node.output)
        else:
            fill = (inputs[2] if given.data is None else given.data).reshape(())
        # Peel the two margins off one axis after another. What is left at the end is the input.
        for axis, (before, _) in enumerate(self.margins(node)):
            lead, end = [slice(None)] * axis, before + x.shape[axis]
            for margin in (out[(*lead, slice(before))], out[(*lead, slice(end, None))]):
                if margin.size:
                    varies = given is not None and given.data is None
                    yield margin, np.broadcast_to(fill, margin.shape) if varies else fill.astype(out.dtype)
            out = out[(*lead, slice(before, end))]
        yield out, x


@register
class PadV2(Pad):
    name = "PADV2"


@register
class MirrorPad(Pad):
    name = "MIRROR_PAD"
    mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT"
    arity = (2, 2)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        skip = self.mode == "REFLECT"
        x, [shape] = node.input(0), super().shapes(node)
        if shape is not None:
            fits = all(
                max(pair) <= max(n - skip, 0) for n, pair in zip(x.shape, self.margins(node), strict=True)
            )
            require(fits, f"{x} is too small to mirror by {self.margins(node)}")
        return [shape]

    def pieces(self, node: Node, out: np.ndarray, *inputs: Any) -> Pieces:
        x, skip = inputs[0], self.mode == "REFLECT"
        stretches = []  # For each axis, pairs of where in the output and where in the input.
        for size, (before, after) in zip(x.shape, self.margins(node), strict=True):
            pairs = [(slice(before, before + size), slice(None))]
            if before:
                pairs.append((slice(before), slice(skip + before - 1 - size, skip - 1 - size, -1)))
            if after:
                pairs.append((slice(before + size, None), slice(-1 - skip, -1 - skip - after, -1)))
            stretches.append(pairs)
        for choice in product(*stretches):
            yield view_of(out, (target for target, _ in choice)), view_of(x, (source for _, source in choice))


class BlockBatch(Move):
    """Trades blocks of the leading spatial axes for batch entries."""

    arity = (3, 3)
    parameters = (1, 2)

    def blocks(self, node: Node) -> tuple[list[int], list[tuple[int, int]]] | None:
        """The block's size, and the padding or cropping, along each spatial axis."""
        x, sizes = node.input(0), integers(node.input(1))
        count = node.input(1).size
        require(
            1 <= count <= min(x.rank - 1, MAX_RANK - x.rank), f"{node.input(1)} does not fit the rank of {x}"
        )
        if (flat := integers(node.input(2), 2 * count)) is None or sizes is None:
            return None
        require(
            min(sizes) > 0 and min(flat) >= 0, f"the block {sizes} or the margins {flat} are out of range"
        )
        return sizes, _margins(node.input(2))


@register
class SpaceToBatch(BlockBatch):
    name = "SPACE_TO_BATCH_ND"

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        if (found := self.blocks(node)) is None:
            return [None]
        (block, margins), shape = found, list(node.input(0).shape)
        for axis, (size, pair) in enumerate(zip(block, margins, strict=True), 1):
            shape[axis], left = divmod(shape[axis] + sum(pair), size)
            shape[0] *= size
            require(left == 0, f"the block {block} does not divide {node.input(0)} padded by {margins}")
        return [tuple(shape)]

    def expand(self, node: Node) -> list[Node] | None:
        x, shape, block = node.input(0), node.output.shape, values(node.input(1))
        count, rest = len(block), shape[len(block) + 1 :]
        add = Composer(node)
        padded = add("PAD", x, [(0, 0), *_margins(node.input(2)), *[(0, 0)] * len(rest)])
        pairs = [n for pair in zip(shape[1:], block, strict=False) for n in pair]
        split = add("RESHAPE", padded, [x.shape[0], *pairs, *rest])
        order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, split.rank)]
        add("RESHAPE", add("TRANSPOSE", split, order), list(shape), out=node.output)
        return add.nodes


@register
class BatchToSpace(BlockBatch):
    name = "BATCH_TO_SPACE_ND"

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        if (found := self.blocks(node)) is None:
            return [None]
        (block, margins), shape = found, list(node.input(0).shape)
        for axis, (size, pair) in enumerate(zip(block, margins, strict=True), 1):
            shape[0], left = divmod(shape[0], size)
            shape[axis] = shape[axis] * size - sum(pair)
            require(left == 0, f"the block {block} does not divide the batch of {node.input(0)}")
        return [tuple(shape)]

    def expand(self, node: Node) -> list[Node] | None:
        x, shape, block = node.input(0), node.output.shape, values(node.input(1))
        count, rest = len(block), shape[len(block) + 1 :]
        add = Composer(node)
        split = add("RESHAPE", x, [*block, shape[0], *x.shape[1:]])
        pairs = [n for axis in range(count) for n in (count + 1 + axis, axis)]
        mixed = add("TRANSPOSE", split, [count, *pairs, *range(2 * count + 1, split.rank)])
        whole = add(
            "RESHAPE",
            mixed,
            [shape[0], *(n * size for n, size in zip(x.shape[1:], block, strict=False)), *rest],
        )
        begins = [0, *(before for before, _ in _margins(node.input(2))), *[0] * len(rest)]
        add("SLICE", whole, begins, list(shape), out=node.output)
        return add.nodes
