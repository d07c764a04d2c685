"""The nodes that can work on their tensors with the axes in any order, and what then changes in each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import Elementwise, is_static, lookup, operator_of
from atoll.operators.assemblies import Concatenation, Pack
from atoll.operators.checks import values
from atoll.operators.elementwise import PlainBinary
from atoll.operators.gathers import Gather
from atoll.operators.reductions import Reducer
from atoll.operators.selections import Relabel, StridedSlice, Unpack
from atoll.passes.rewrites import alike

Order = tuple[int, ...]  # Axes from the outermost to the innermost, as `np.transpose` takes them.
Spans = tuple[Order, ...]  # For each axis of a tensor, the axes of the frame that it is made of.
Changes = Mapping[int | str, object]  # New values for inputs, by position, and for attributes, by name.


@dataclass
class AxisFrame:
    """The axes that a node works along, and how its tensors lie in them. Their order settles the rest."""

    node: Node
    rank: int
    operands: dict[int, Spans]  # By position. The other inputs are parameters.
    result: Spans  # Of each output.
    changes: Callable[[Order], Changes] = lambda order: {}
    broadcasts: bool = False
    keeps_last: bool = False
    wide: set[int] = field(init=False)  # The axes that are longer than 1 in some tensor.

    def __post_init__(self) -> None:
        self.wide = {axis for port in self.ports() for axis in _wide(*port)}

    def ports(self) -> Iterator[tuple[Tensor, Spans]]:
        yield from ((self.node.input(position), spans) for position, spans in self.operands.items())
        yield from ((tensor, self.result) for tensor in self.node.outputs)

    def following(self, tensor: Tensor, spans: Spans, held: Order) -> Order | None:
        """The order in which one tensor stays as it is held, if that settles it and the node can work so."""
        order = tuple(axis for own in held for axis in spans[own])
        order = (*(axis for axis in range(self.rank) if axis not in order), *order)
        if not self.wide <= set(_wide(tensor, spans)) or (self.keeps_last and order[-1] != self.rank - 1):
            return None
        merged = (span for each in (*self.operands.values(), self.result) for span in each if len(span) > 1)
        whole = all(order[order.index(span[0]) :][: len(span)] == span for span in merged)
        return order if whole else None


@lru_cache(maxsize=1024)
def induced(spans: Spans, order: Order) -> Order:
    """A tensor's order, given its frame's. An axis that is not in the frame keeps its place."""
    moved = iter(sorted((i for i, span in enumerate(spans) if span), key=lambda i: order.index(spans[i][0])))
    return tuple(next(moved) if span else axis for axis, span in enumerate(spans))


def frame_of(node: Node) -> AxisFrame | None:
    """None for a node that needs its tensors as they are."""
    operator = lookup(node.operator)
    make: Callable[[Node], AxisFrame | None]
    if isinstance(operator, Elementwise | PlainBinary):
        make = _elementwise
    elif isinstance(operator, Relabel):
        make = _reshape
    elif isinstance(operator, Reducer):
        make = _reduction
    elif node.operator in _FRAMES:
        make = _FRAMES[node.operator]
    else:
        return None
    tensors = (*node.operands, *node.outputs)
    per_channel = any(t.quantization is not None and t.quantization.per_channel for t in tensors)
    plain = not per_channel and is_static(node) and all(t.size for t in tensors if t.data is None)
    return make(node) if plain else None


def _wide(tensor: Tensor, spans: Spans) -> Iterator[int]:
    return (axis for size, span in zip(tensor.shape, spans, strict=True) if size != 1 for axis in span)


def _each(axes: Iterable[int]) -> Spans:
    return tuple((axis,) for axis in axes)


def _along(
    node: Node, changes: Callable[[Order], Changes], source: int = 0, without: Sequence[int] = ()
) -> AxisFrame:
    """The frame of one input, of whose axes the outputs have all but some."""
    rank = node.input(source).rank
    kept = _each(axis for axis in range(rank) if axis not in without)
    return AxisFrame(node, rank, {source: _each(range(rank))}, kept, changes)


def _elementwise(node: Node) -> AxisFrame:
    rank = node.output.rank
    operands = {i: _each(range(rank - t.rank, rank)) for i, t in enumerate(node.inputs) if t is not None}
    return AxisFrame(node, rank, operands, _each(range(rank)), broadcasts=True)


def _broadcast(node: Node) -> AxisFrame:
    rank, shape = node.output.rank, node.output.shape
    operands = {0: _each(range(rank - node.input(0).rank, rank))}
    return AxisFrame(
        node,
        rank,
        operands,
        _each(range(rank)),
        lambda order: {1: [shape[i] for i in order]},
        broadcasts=True,
    )


def _transpose(node: Node) -> AxisFrame | None:
    x = node.input(0)
    result = _each(axis % x.rank for axis in values(node.input(1)))
    return AxisFrame(node, x.rank, {0: _each(range(x.rank))}, result) if alike(x, node.output) else None


def _reshape(node: Node) -> AxisFrame | None:
    """Its frame is the coarsest shape from which both of its own come by merging axes."""
    shapes: tuple[Shape, Shape] = node.input(0).shape, node.output.shape
    left = [[(axis, size) for axis, size in enumerate(shape) if size != 1] for shape in shapes]
    spans: list[list[Order]] = [[()] * len(shape) for shape in shapes]
    rank = 0
    while all(left):
        common = min(side[0][1] for side in left)
        for side, found in zip(left, spans, strict=True):
            axis, size = side.pop(0)
            if size % common:
                return None
            found[axis] += (rank,)
            if size != common:
                side.insert(0, (axis, size // common))
        rank += 1
    return AxisFrame(node, rank, {0: tuple(spans[0])}, tuple(spans[1]))


def _reduction(node: Node) -> AxisFrame | None:
    operator = operator_of(node, Reducer)
    axes = operator.axes(node)
    if node.operator == "REDUCE_PROD":  # Its order of rounding is part of its meaning.
        return None
    gone = () if operator.keep_dims else axes
    return _along(node, lambda order: {1: sorted(map(order.index, axes))}, without=gone)


def _by_rows(*positions: int) -> Callable[[Node], AxisFrame]:
    """For an operator whose parameters have a row for each axis."""

    def rows(tensor: Tensor, order: Order) -> np.ndarray:
        return np.asarray(tensor.data).reshape(len(order), -1)[list(order)].reshape(tensor.shape)

    return lambda node: _along(node, lambda order: {i: rows(node.input(i), order) for i in positions})


def _by_axes(position: int, source: int = 0) -> Callable[[Node], AxisFrame]:
    """For an operator with a parameter that lists axes."""

    def axes(tensor: Tensor, order: Order) -> np.ndarray:
        return np.asarray(np.argsort(order).astype(tensor.dtype)[tensor.data])

    return lambda node: _along(node, lambda order: {position: axes(node.input(position), order)}, source)


def _strided_slice(node: Node) -> AxisFrame | None:
    operator, rank, count = operator_of(node, StridedSlice), node.input(0).rank, node.input(1).size
    if operator.ellipsis_mask or operator.new_axis_mask:
        return None
    given, whole = (1 << count) - 1, (1 << rank) - (1 << count)  # Axes past the last slice are taken whole.
    masks = {
        "begin_mask": operator.begin_mask | whole,
        "end_mask": operator.end_mask | whole,
        "shrink_axis_mask": operator.shrink_axis_mask & given,
    }

    def changes(order: Order) -> Changes:
        found: dict[int | str, object] = {
            name: sum((mask >> axis & 1) << place for place, axis in enumerate(order))
            for name, mask in masks.items()
        }
        for position, tensor in enumerate(node.operands[1:], 1):
            found[position] = np.array([*values(tensor), *[1] * (rank - count)], tensor.dtype)[list(order)]
        return found

    return _along(node, changes, without=[i for i in range(rank) if masks["shrink_axis_mask"] >> i & 1])


def _gather(node: Node) -> AxisFrame | None:
    operator, indices = operator_of(node, Gather), node.input(1)
    axis = operator.axis % node.input(0).rank
    if operator.batch_dims or indices.rank > 1:
        return None
    return _along(node, lambda order: {"axis": order.index(axis)}, without=() if indices.rank else [axis])


def _unpack(node: Node) -> AxisFrame:
    axis = operator_of(node, Unpack).axis % node.input(0).rank
    return _along(node, lambda order: {"axis": order.index(axis)}, without=[axis])


def _join(node: Node) -> AxisFrame | None:
    operator, rank = operator_of(node), node.output.rank
    assert isinstance(operator, Concatenation | Pack)
    axis, packs = operator.axis % rank, isinstance(operator, Pack)
    piece = _each(each for each in range(rank) if not packs or each != axis)
    if any(tensor.rank != len(piece) for tensor in node.operands):
        return None
    operands = dict.fromkeys(range(len(node.inputs)), piece)
    return AxisFrame(node, rank, operands, _each(range(rank)), lambda order: {"axis": order.index(axis)})


def _rows(node: Node) -> AxisFrame:
    frame = _along(node, lambda order: {})
    frame.keeps_last = True
    return frame


_FRAMES: dict[str, Callable[[Node], AxisFrame | None]] = {
    "BROADCAST_TO": _broadcast,
    "CONCATENATION": _join,
    "CUMSUM": _by_axes(1),
    "GATHER": _gather,
    "MIRROR_PAD": _by_rows(1),
    "PACK": _join,
    "PAD": _by_rows(1),
    "PADV2": _by_rows(1),
    "REVERSE_V2": _by_axes(1),
    "SLICE": _by_rows(1, 2),
    "SOFTMAX": _rows,
    "SPLIT": _by_axes(0, source=1),
    "SPLIT_V": _by_axes(2),
    "STRIDED_SLICE": _strided_slice,
    "TILE": _by_rows(1),
    "TRANSPOSE": _transpose,
    "UNPACK": _unpack,
}
