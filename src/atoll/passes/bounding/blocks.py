"""Operators that move blocks between space and the depth or the batch, at live sizes."""

from __future__ import annotations

from atoll.graph import Node
from atoll.graph.sizes import Size, product
from atoll.operators import operator_of, require
from atoll.operators.selections import DepthToSpace, SpaceToDepth
from atoll.passes.bounding import layout
from atoll.passes.bounding.assemblies import margins_in, with_margins
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, integers, teaches
from atoll.passes.bounding.scope import Scope


@teaches("DEPTH_TO_SPACE", knows="block_size")
def depth_to_space(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank == 4, "the input must have four axes")
    x, block = layout.compact(scope, x, 1, 2), max(operator_of(node, DepthToSpace).block_size, 1)
    _, height, width, depth = x.shape
    sizes = [height * block, width * block, Size(fixed(depth)[0] // block**2)]
    return scope.emit(node, [x], [x.axes[0], *axes_of(sizes)])


@teaches("SPACE_TO_DEPTH", knows="block_size")
def space_to_depth(scope: Scope, node: Node, x: Padded) -> list[Padded]:
    require(x.rank == 4, "the input must have four axes")
    x, block = layout.compact(scope, x, 1, 2), max(operator_of(node, SpaceToDepth).block_size, 1)
    _, height, width, depth = x.shape
    for size in (height, width):
        scope.equal(size % block, 0)
    sizes = [height // block, width // block, Size(fixed(depth)[0] * block**2)]
    return scope.emit(node, [x], [x.axes[0], *axes_of(sizes)])


def _blocks(x: Padded, given: Padded) -> list[int]:
    block = integers(given)
    require(1 <= len(block) < x.rank and min(block) > 0, f"the block {block} does not fit")
    return block


@teaches("SPACE_TO_BATCH_ND")
def space_to_batch(scope: Scope, node: Node, x: Padded, given: Padded, margins: Padded) -> Padded:
    block = _blocks(x, given)
    count, none = len(block), (Size(0), Size(0))
    x = with_margins(scope, x, [none, *margins_in(scope, count, margins)])
    batch, *spatial = x.shape[: count + 1]
    rest = x.shape[count + 1 :]
    for size, each in zip(spatial, block, strict=True):
        scope.equal(size % each, 0)
    outer = [size // each for size, each in zip(spatial, block, strict=True)]
    x = layout.reshaped(
        scope, x, [batch, *(n for pair in zip(outer, block, strict=True) for n in pair), *rest]
    )
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)]
    x = layout.transposed(scope, x, order)
    for _ in block:
        x = layout.merged(scope, x, 0)
    return layout.as_output(scope, x, node.output)


@teaches("BATCH_TO_SPACE_ND")
def batch_to_space(scope: Scope, node: Node, x: Padded, given: Padded, crops: Padded) -> Padded:
    block = _blocks(x, given)
    count = len(block)
    x = layout.reshaped(scope, x, [*block, x.shape[0] // product(map(Size, block)), *x.shape[1:]])
    order = [count, *(n for axis in range(count) for n in (count + 1 + axis, axis))]
    x = layout.transposed(scope, x, [*order, *range(2 * count + 1, x.rank)])
    for axis, (before, after) in enumerate(margins_in(scope, count, crops), 1):
        x = layout.merged(scope, x, axis)
        scope.at_least(size := x.shape[axis] - before - after)
        x = layout.cut(scope, x, axis, before, size)
    return layout.as_output(scope, x, node.output)
