"""Operators whose outputs are strided views of one input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from atoll.graph import Node, Shape
from atoll.operators import checks
from atoll.operators.checks import axis_of, integers, values
from atoll.operators.definition import ResultType, Selection, require
from atoll.operators.moves import Move, view_of
from atoll.operators.registry import register


class Relabel(Move, Selection):
    """The same elements in the same order. Stored values are kept even if the quantization changes."""

    def expand(self, node: Node) -> list[Node] | None:
        return None

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        return [x]


@register
class Reshape(Relabel):
    name = "RESHAPE"
    new_shape: tuple[int, ...] | None = None
    arity = (1, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, given = node.input(0), node.optional(1)
        listed = self.new_shape
        if (
            given is not None
            and given.dtype.kind == "i"
            and (given.rank == 1 or (given.rank and listed is None))
        ):
            if (shape := integers(given)) is None:
                return [None]
        else:
            shape = [int(size) for size in listed or ()]
            if shape == [0] and x.size == 1:  # Old converters wrote a scalar's shape so.
                shape = []
        refusal = f"cannot reshape {x} to {shape[:16]}"
        require(min(shape, default=0) >= -1 and shape.count(-1) <= 1 and len(shape) <= 64, refusal)
        if -1 in shape:
            # Beside an empty axis, the free one is settled by the axes that are not empty.
            wanted = math.prod(size for size in x.shape if size or 0 not in shape)
            shape[shape.index(-1)] = wanted // math.prod(size for size in shape if size > 0)
        require(math.prod(shape) == x.size, refusal)
        return [tuple(shape)]


@register
class Squeeze(Relabel):
    name = "SQUEEZE"
    squeeze_dims: tuple[int, ...] = ()
    arity = (1, 1)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        axes = {axis_of(axis, x.rank) for axis in self.squeeze_dims}
        require(all(x.shape[axis] == 1 for axis in axes), f"cannot squeeze axes {sorted(axes)} of {x}")
        return [tuple(size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size != 1))]


@register
class ExpandDims(Relabel):
    name = "EXPAND_DIMS"
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        shape = node.input(0).shape
        if (given := integers(node.input(1), 1)) is None:
            return [None]
        axis = axis_of(given[0], len(shape) + 1)
        return [(*shape[:axis], 1, *shape[axis:])]


@register
class Densify(Relabel):
    """Sparse weights are made dense as the model is read."""

    name = "DENSIFY"
    arity = (1, 1)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        return [node.input(0).shape]


@register
class Transpose(Move, Selection):
    name = "TRANSPOSE"
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        if (order := integers(node.input(1), x.rank)) is None:
            return [None]
        require(len({axis_of(axis, x.rank) for axis in order}) == x.rank, f"{order} is not a permutation")
        return [tuple(x.shape[axis] for axis in order)]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        return [x.transpose(values(node.input(1)))]


@register
class Reverse(Move, Selection):
    name = "REVERSE_V2"
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        axes = [axis_of(axis, x.rank) for axis in integers(node.input(1)) or ()]
        require(len(set(axes)) == len(axes), "an axis is given twice")
        return [x.shape]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        return [np.flip(x, tuple(values(node.input(1)))) if x.ndim else x]


@register
class Slice(Move, Selection):
    name = "SLICE"
    arity = (3, 3)
    parameters = (1, 2)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        begins, sizes = integers(node.input(1), x.rank), integers(node.input(2), x.rank)
        if sizes is None or (begins is None and -1 in sizes):
            return [None]
        begins = begins or [0] * x.rank  # The real ones are checked at each run.
        shape = tuple(
            n - begin if size == -1 else size for n, begin, size in zip(x.shape, begins, sizes, strict=True)
        )
        fits = all(
            0 <= begin <= begin + size <= n for n, begin, size in zip(x.shape, begins, shape, strict=True)
        )
        require(fits, f"a slice of size {sizes} at {begins} does not lie inside {x}")
        return [shape]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        pairs = zip(values(node.input(1)), node.output.shape, strict=True)
        return [view_of(x, (slice(begin, begin + size) for begin, size in pairs))]


@register
class StridedSlice(Move, Selection):
    name = "STRIDED_SLICE"
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False
    arity = (4, 4)
    parameters = (1, 2, 3)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        count = node.input(1).size
        require(count <= 32, "there are more slices than the masks have bits")
        if None in [integers(tensor, count) for tensor in node.operands[1:]]:
            return [None]
        return [self.views(node, np.broadcast_to(np.False_, node.input(0).shape))[0].shape]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        entries = list(zip(*map(values, node.operands[1:]), strict=True))

        def marked(mask: int) -> set[int]:
            return {position for position in range(len(entries)) if mask >> position & 1}

        ellipsis = marked(self.ellipsis_mask)
        new = marked(self.new_axis_mask) - ellipsis
        spare = x.ndim - (len(entries) - len(new) - len(ellipsis))
        require(len(ellipsis) <= 1, "there is more than one ellipsis")
        require(spare >= 0 and len(new) <= 16, f"there are too many slices for {node.input(0)}")
        shrunk, from_start, to_end = map(marked, (self.shrink_axis_mask, self.begin_mask, self.end_mask))
        index: list[Any] = []
        sizes = iter(x.shape)
        for position, (begin, end, stride) in enumerate(entries):
            if position in ellipsis:
                index += [slice(next(sizes)) for _ in range(spare)]
            elif position in new:
                index.append(None)
            else:
                require(stride != 0, "a stride is zero")
                size = next(sizes)
                if position in shrunk:
                    begin = (0 if stride > 0 else -1) if position in from_start else begin
                    require(-size <= begin < size, f"index {begin} is out of range for an axis of {size}")
                    index.append(begin)
                    continue
                start, stop, _ = slice(
                    None if position in from_start else begin, None if position in to_end else end, stride
                ).indices(size)
                if self.offset and position not in to_end:  # The end counts from the start.
                    stop = min(max(start + end, -1), size)
                index.append(_as_slice(range(start, stop, stride)))
        return [view_of(x, index)]


def _as_slice(positions: range) -> slice:
    if len(positions) <= 1:  # Its stride means nothing, and may be too large to turn into bytes.
        return slice(positions[0], positions[0] + 1) if positions else slice(0, 0)
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


class Division(Move, Selection):
    """The outputs are consecutive stretches of one axis."""

    results = None

    def cuts(self, node: Node) -> tuple[int, list[int]]:
        """The axis, and each output's size along it."""
        raise NotImplementedError

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        require(node.outputs, "has no outputs")
        if None in [integers(node.input(position)) for position in self.parameters]:
            return [None] * len(node.outputs)
        shape = node.input(self.source).shape
        axis, sizes = self.cuts(node)
        fits = min(sizes) >= 0 and sum(sizes) == shape[axis]
        require(
            fits,
            f"cannot cut axis {axis} of {node.input(self.source)} into {len(sizes)} parts of {sizes[:16]}",
        )
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        axis, sizes = self.cuts(node)
        return [x[(*[slice(None)] * axis, slice(*ends))] for ends in pairwise(accumulate(sizes, initial=0))]

    def _axis(self, node: Node, position: int) -> int:
        integers(node.input(position), 1)
        return axis_of(values(node.input(position))[0], node.input(self.source).rank)


@register
class Split(Division):
    name = "SPLIT"
    num_splits: int = 1
    typed_like = 1
    arity = (2, 2)
    source = 1
    sources = (1,)
    parameters = (0,)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return [*super().result_types(node)] * min(self.num_splits, checks.MANY)

    def cuts(self, node: Node) -> tuple[int, list[int]]:
        axis, count = self._axis(node, 0), len(node.outputs)
        return axis, [node.input(1).shape[axis] // count] * count


@register
class SplitV(Division):
    name = "SPLIT_V"
    num_splits: int = 1
    arity = (3, 3)
    parameters = (1, 2)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return [*super().result_types(node)] * min(self.num_splits, checks.MANY)

    def cuts(self, node: Node) -> tuple[int, list[int]]:
        axis, sizes = self._axis(node, 2), values(node.input(1))
        require(len(sizes) == len(node.outputs), f"{node.input(1)} must hold a size for each output")
        if -1 in sizes:
            sizes[sizes.index(-1)] = node.input(0).shape[axis] - sum(sizes) - 1
        return axis, sizes


@register
class Unpack(Division):
    name = "UNPACK"
    axis: int = 0
    num: int = 1
    arity = (1, 1)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return [*super().result_types(node)] * min(self.num, checks.MANY)

    def cuts(self, node: Node) -> tuple[int, list[int]]:
        return axis_of(self.axis, node.input(0).rank), [1] * len(node.outputs)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        count = len(super().shapes(node))
        shape, (axis, _) = node.input(0).shape, self.cuts(node)
        return [shape[:axis] + shape[axis + 1 :]] * count


@register
class Tile(Move, Selection):
    name = "TILE"
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        if (counts := integers(node.input(1), x.rank)) is None:
            return [None]
        require(all(0 <= count < 2**31 for count in counts), f"cannot tile {counts} times")
        return [tuple(size * count for size, count in zip(x.shape, counts, strict=True))]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        if node.output.size == 0:
            return [x[tuple(slice(size) for size in node.output.shape)]]
        shape = [n for pair in zip(values(node.input(1)), x.shape, strict=True) for n in pair]
        return [np.broadcast_to(view_of(x, (None, slice(None)) * x.ndim), shape)]


@register
class BroadcastTo(Move, Selection):
    name = "BROADCAST_TO"
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(self.source)
        if (shape := integers(node.input(self.parameters[0]))) is None:
            return [None]
        require(
            checks.broadcast(x.shape, tuple(shape)) == tuple(shape), f"cannot broadcast {x} to {shape[:16]}"
        )
        return [tuple(shape)]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        return [np.broadcast_to(x, node.output.shape)]


@register
class Fill(BroadcastTo):
    name = "FILL"
    typed_like = 1
    source = 1
    sources = (1,)
    parameters = (0,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        require(node.input(1).size == 1, f"{node.input(1)} must be a scalar")
        return super().shapes(node)


@register
class SpaceToDepth(Move, Selection):
    name = "SPACE_TO_DEPTH"
    block_size: int = 2
    arity = (1, 1)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, [block] = checks.ranked(node.input(0), 4), checks.positive(block_size=self.block_size)
        batch, height, width, depth = x.shape
        require(height % block == width % block == 0, f"blocks of {block} do not divide {x}")
        return [(batch, height // block, width // block, depth * block * block)]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        (batch, height, width, _), block = node.output.shape, self.block_size
        return [x.reshape(batch, height, block, width, block, x.shape[3]).swapaxes(2, 3) if x.size else x]


@register
class DepthToSpace(Move, Selection):
    name = "DEPTH_TO_SPACE"
    block_size: int = 2
    arity = (1, 1)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, [block] = checks.ranked(node.input(0), 4), checks.positive(block_size=self.block_size)
        batch, height, width, depth = x.shape
        require(depth % (block * block) == 0, f"blocks of {block} by {block} do not divide the depth of {x}")
        return [(batch, height * block, width * block, depth // (block * block))]

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        block = self.block_size
        return [x.reshape(*x.shape[:3], block, block, node.output.shape[3]).swapaxes(2, 3) if x.size else x]
