"""The StableHLO operators that converters leave in a .tflite, in terms of builtin ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from atoll.graph import Graph, Node, Shape, Tensor
from atoll.graph.limits import check_shape
from atoll.operators import checks
from atoll.operators.checks import BOOL, INTEGER, NUMBERS
from atoll.operators.compose import Composer
from atoll.operators.definition import Math, Numbers, Operator, require
from atoll.operators.elementwise import Binary
from atoll.operators.registry import register

Numbered = tuple[int, ...]

# For the one node of a subgraph that combines two values: how it does so for numbers, and for truth values.
_COMBINATIONS = {
    **dict.fromkeys(("STABLEHLO_ADD", "ADD"), ("ADD", "MAXIMUM")),
    **dict.fromkeys(("STABLEHLO_MULTIPLY", "MUL"), ("MUL", "MINIMUM")),
    **dict.fromkeys(("STABLEHLO_MAXIMUM", "MAXIMUM"), ("MAXIMUM", "MAXIMUM")),
    **dict.fromkeys(("STABLEHLO_MINIMUM", "MINIMUM"), ("MINIMUM", "MINIMUM")),
    **dict.fromkeys(("STABLEHLO_OR", "LOGICAL_OR"), (None, "MAXIMUM")),
    **dict.fromkeys(("STABLEHLO_AND", "LOGICAL_AND"), (None, "MINIMUM")),
}


def _combination(body: Graph | None, x: Tensor) -> str:
    require(body is not None, "has no subgraph to combine values with")
    assert body is not None
    if not body.nodes:
        return "NONE"
    [first, *others] = body.nodes
    found = _COMBINATIONS.get(first.operator, (None, None))[x.dtype == bool]
    plain = not others and first.attributes.get("fused_activation_function", "NONE") == "NONE"
    require(
        found and plain and set(first.inputs) == set(body.inputs),
        "its subgraph must be one addition, multiplication, minimum or maximum of its two inputs",
    )
    return str(found)


class Rewritten(Operator):
    """Its shape is that of its expansion, whose nodes do much of the checking."""

    kinds: ClassVar[tuple[str, ...]] = checks.ANY
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.same_type(checks.expect(node.input(0), self.kinds), node.output)
        self.expand(node)
        return [node.output.shape]


class Twin(Rewritten):
    """It is a builtin operator under another name."""

    kinds = (*NUMBERS, BOOL)
    arity = (2, 2)
    keeps_range = False
    twins: ClassVar[tuple[str, str]]  # For numbers, and for truth values.

    def expand(self, node: Node) -> list[Node]:
        add = Composer(node)
        add(self.twins[node.output.dtype == bool], *node.inputs, out=node.output)
        return add.nodes


for _name, _twins in {
    "ADD": ("ADD", "LOGICAL_OR"),
    "MULTIPLY": ("MUL", "LOGICAL_AND"),
    "MAXIMUM": ("MAXIMUM", "LOGICAL_OR"),
    "MINIMUM": ("MINIMUM", "LOGICAL_AND"),
    "AND": ("BITWISE_AND", "LOGICAL_AND"),
    "OR": ("BITWISE_OR", "LOGICAL_OR"),
}.items():
    _kinds = (INTEGER, BOOL) if _name in ("AND", "OR") else Twin.kinds
    _fields = {"name": f"STABLEHLO_{_name}", "twins": _twins, "kinds": _kinds, "__module__": __name__}
    register(type(_name, (Twin,), _fields))


@register
class StablehloShiftLeft(Binary):
    """A count that is negative, or not below the type's width, gives 0."""

    name = "STABLEHLO_SHIFT_LEFT"
    kinds = (INTEGER,)

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        x, count = values
        usable = count & 8 * x.dtype.itemsize - 1
        return m.where(usable == count, x << usable, x * 0)


def _one_for_each_axis(x: Tensor, usual: int, **lists: Numbered) -> list[Numbered]:
    for name, values in lists.items():
        require(len(values) in (0, x.rank), f"{name} must have a value for each axis of {x}")
    return [values or (usual,) * x.rank for values in lists.values()]


def _spread(add: Composer, x: Tensor, fill: Tensor, low: Numbered, high: Numbered, steps: Numbered) -> Tensor:
    """With values so many steps apart, and then margins, which cut where they are negative."""
    if set(steps) - {1}:
        x = add("DILATE", x, list(steps), fill)
    sizes = [size + before + after for size, before, after in zip(x.shape, low, high, strict=True)]
    require(min(sizes, default=0) >= 0, f"the padding cuts more from {x} than it has")
    check_shape("the padded input", tuple(sizes))
    if max((*low, *high), default=0) > 0:
        x = add("PADV2", x, [[max(each, 0) for each in pair] for pair in zip(low, high, strict=True)], fill)
    if min((*low, *high), default=0) < 0:
        x = add("SLICE", x, [max(-before, 0) for before in low], sizes)
    return x


@register
class StablehloPad(Rewritten):
    """A negative margin cuts."""

    name = "STABLEHLO_PAD"
    edge_padding_low: Numbered = ()
    edge_padding_high: Numbered = ()
    interior_padding: Numbered = ()
    arity = (2, 2)

    def expand(self, node: Node) -> list[Node]:
        add, (x, fill) = Composer(node), node.operands
        low, high, gaps = _one_for_each_axis(
            x,
            0,
            edge_padding_low=self.edge_padding_low,
            edge_padding_high=self.edge_padding_high,
            interior_padding=self.interior_padding,
        )
        padded = _spread(add, x, fill, low, high, tuple(gap + 1 for gap in gaps))
        add("RESHAPE", padded, list(padded.shape), out=node.output)
        return add.nodes


@register
class StablehloReduceWindow(Rewritten):
    """The subgraph is one addition, multiplication, minimum or maximum. The first value also pads."""

    name = "STABLEHLO_REDUCE_WINDOW"
    kinds = (*checks.FLOATS, INTEGER, BOOL)
    window_dimensions: Numbered = ()
    window_strides: Numbered = ()
    base_dilations: Numbered = ()
    window_dilations: Numbered = ()
    padding: Numbered = ()
    body_subgraph: Graph | None = None
    arity = (2, 2)

    def expand(self, node: Node) -> list[Node]:
        add, (x, first) = Composer(node), node.operands
        steps, *window = _one_for_each_axis(
            x,
            1,
            base_dilations=self.base_dilations,
            window_dimensions=self.window_dimensions,
            window_strides=self.window_strides,
            window_dilations=self.window_dilations,
        )
        require(len(self.padding) in (0, 2 * x.rank), f"padding must have two values for each axis of {x}")
        padding, function = self.padding or (0, 0) * x.rank, _combination(self.body_subgraph, x)
        require(function != "NONE", "its subgraph is empty")
        if x.dtype == bool:
            function = "ANY" if function == "MAXIMUM" else "ALL"
        padded = _spread(add, x, first, padding[::2], padding[1::2], steps)
        add("REDUCE_WINDOW", padded, first, *map(list, window), out=node.output, reduce_function=function)
        return add.nodes


class Boxes:
    """Equal boxes in a tensor, whose corners come from a tensor of indices.

    The last axes, along which each box is the whole tensor, make a row. So a box is a list of rows.
    """

    def __init__(
        self, add: Composer, x: Tensor, indices: Tensor, vector_axis: int, axes: Numbered, box: Shape
    ) -> None:
        checks.typed(indices, "int32", "int64")
        require(0 <= vector_axis <= indices.rank, f"index_vector_dim does not fit {indices}")
        fits = x.size and all(0 <= length <= size for length, size in zip(box, x.shape, strict=True))
        require(fits, f"a window of {list(box)} does not fit {x}")
        _check_axes(axes, x.rank)
        require((*indices.shape, 1)[vector_axis] == len(axes), f"{indices} must hold {len(axes)} coordinates")
        self.add, self.x, self.box = add, x, box
        self.batch = (*indices.shape[:vector_axis], *indices.shape[vector_axis + 1 :])
        self.count = math.prod(self.batch)
        parts = add.split(indices, vector_axis, len(axes)) if axes else []
        self.corners = {
            axis: add("RESHAPE", part, [self.count, 1]) for axis, part in zip(axes, parts, strict=True)
        }

    def clamped(self, axis: int, least: int, most: int) -> Tensor:
        """Each box's first index along an axis, as a column of int32."""
        add, corner = self.add, self.corners[axis]
        corner = add("MINIMUM", add("MAXIMUM", corner, corner.dtype.type(least)), corner.dtype.type(most))
        return add("CAST", corner, out=add.tensor(np.int32))

    def rows(self, starts: dict[int, Tensor]) -> tuple[Tensor, Tensor, dict[int, np.ndarray]]:
        """The tensor as rows, the number of each [box, row in it], and each row's offset from the starts."""
        add, shape = self.add, self.x.shape
        partial = [axis for axis, size in enumerate(shape) if axis in starts or self.box[axis] < size]
        leading = max(partial, default=-1) + 1
        strides = [math.prod(shape[axis + 1 : leading]) for axis in range(leading)]
        length = math.prod(self.box[:leading])
        check_shape("its indices", (self.count, length))
        grid = np.indices(self.box[:leading], np.int32, sparse=True)
        within = sum((along * stride for along, stride in zip(grid, strides, strict=True)), np.int32(0))
        numbers = add("BROADCAST_TO", np.ravel(within), [self.count, length])
        offsets = {axis: np.broadcast_to(grid[axis], self.box[:leading]).ravel() for axis in starts}
        for axis, start in starts.items():
            numbers = add("ADD", numbers, add("MUL", start, strides[axis]))
        return (
            add("RESHAPE", self.x, [math.prod(shape[:leading]), math.prod(shape[leading:])]),
            numbers,
            offsets,
        )

    def order(self, window_axes: Numbered, count: int) -> list[int]:
        """The axes of a tensor that holds all the boxes: first those of the batch, then those of a box."""
        rank = len(self.batch) + count
        _check_axes(window_axes, rank)
        require(len(window_axes) == count, f"needs {count} axes of a window, not {list(window_axes)}")
        return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]


def _check_axes(axes: Numbered, rank: int) -> None:
    fits = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
    require(fits, f"{list(axes)} are not different axes below {rank}")


@register
class StablehloGather(Rewritten):
    """A slice is moved as far as it needs to fit."""

    name = "STABLEHLO_GATHER"
    offset_dims: Numbered = ()
    collapsed_slice_dims: Numbered = ()
    start_index_map: Numbered = ()
    index_vector_dim: int = 0
    slice_sizes: Numbered = ()
    hints = ("indices_are_sorted",)
    arity = (2, 2)

    def expand(self, node: Node) -> list[Node]:
        add, (x, indices), box = Composer(node), node.operands, self.slice_sizes
        require(len(box) == x.rank, f"slice_sizes must have a value for each axis of {x}")
        _check_axes(self.collapsed_slice_dims, x.rank)
        require(
            all(box[axis] == 1 for axis in self.collapsed_slice_dims), "a collapsed axis must have size 1"
        )
        found = Boxes(add, x, indices, self.index_vector_dim, self.start_index_map, box)
        room = {axis: x.shape[axis] - box[axis] for axis in self.start_index_map}
        rows, numbers, _ = found.rows({a: found.clamped(a, 0, most) for a, most in room.items() if most})
        kept = [size for axis, size in enumerate(box) if axis not in self.collapsed_slice_dims]
        order = found.order(self.offset_dims, len(kept))
        boxes = add("RESHAPE", add("GATHER", rows, numbers), [*found.batch, *kept])
        add("TRANSPOSE", boxes, np.argsort(order).tolist(), out=node.output)
        return add.nodes


@register
class StablehloScatter(Rewritten):
    """The subgraph is empty, to replace values, or else as for a window. What falls outside is dropped."""

    name = "STABLEHLO_SCATTER"
    update_window_dims: Numbered = ()
    inserted_window_dims: Numbered = ()
    scatter_dims_to_operand_dims: Numbered = ()
    index_vector_dim: int = 0
    update_computation_subgraph: Graph | None = None
    hints = ("indices_are_sorted", "unique_indices")
    arity = (3, 3)

    def expand(self, node: Node) -> list[Node]:
        add, (x, indices, updates) = Composer(node), node.operands
        _check_axes(self.update_window_dims, updates.rank)
        _check_axes(self.inserted_window_dims, x.rank)
        kept = [updates.shape[axis] for axis in self.update_window_dims]
        require(len(kept) + len(self.inserted_window_dims) == x.rank, f"the window's axes do not fit {x}")
        sizes = iter(kept)
        box = tuple(1 if axis in self.inserted_window_dims else next(sizes) for axis in range(x.rank))
        axes = self.scatter_dims_to_operand_dims
        found = Boxes(add, x, indices, self.index_vector_dim, axes, box)
        order = found.order(self.update_window_dims, len(kept))
        boxes = checks.shaped(add("TRANSPOSE", updates, order), (*found.batch, *kept))

        # A corner further out than this leaves nothing inside either, and might overflow.
        starts = {axis: found.clamped(axis, -box[axis], x.shape[axis]) for axis in axes}
        rows, numbers, offsets = found.rows(starts)
        for axis, start in starts.items():
            place = add("ADD", start, offsets[axis])
            for test, bound in (("GREATER_EQUAL", 0), ("LESS", x.shape[axis])):
                inside = add(test, place, bound, out=add.tensor(bool))
                numbers = add("SELECT_V2", inside, numbers, -1, out=add.like(numbers))
        updated = add(
            "SCATTER_INTO",
            rows,
            add("RESHAPE", numbers, [numbers.size, 1]),
            add("RESHAPE", boxes, [numbers.size, rows.shape[1]]),
            combine=_combination(self.update_computation_subgraph, x),
            skips_negative=True,
        )
        add("RESHAPE", updated, list(x.shape), out=node.output)
        return add.nodes
