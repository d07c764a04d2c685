"""Replacements for one node with static shapes, given what came before it."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import as_strided

from atoll.graph import Node, Shape, Tensor
from atoll.operators import Composer, Selection, is_static, operator_of
from atoll.operators.assemblies import Concatenation
from atoll.operators.convolutions import Conv2D
from atoll.operators.gathers import Gather
from atoll.operators.scatters import ScatterInto
from atoll.passes.simplifier import Rewrite

Producers = dict[Tensor, Node]

DEEPEST_LIST = 64  # How far a slice is followed into concatenations of concatenations.
LARGEST_REST = 32  # Times the part of a tensor that a scatter replaces.


def reshape_once(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    x, before = node.input(0), producers.get(node.input(0))
    if before is not None and before.operator in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"):
        first = before.input(0)
        if alike(first, node.output) and not first.dynamic:
            return _reshaped(add, first, node.output)
    return x if x.shape == node.output.shape and alike(x, node.output) else None


def cast_to_itself(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    return node.input(0) if alike(node.input(0), node.output) else None


def gather_as_slice(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    """Consecutive constant indices, such as the counter of an unrolled loop."""
    x, indices, gather = node.input(0), node.input(1).data, operator_of(node, Gather)
    if indices is None or gather.batch_dims or not alike(x, node.output):
        return None
    axis, start = gather.axis % x.rank, int(indices.flat[0])
    stop = start + indices.size
    if not 0 <= start < stop <= x.shape[axis] or not np.array_equal(indices.ravel(), np.arange(start, stop)):
        return None
    return _reshaped(add, _sliced(add, x, axis, start, stop), node.output)


def slice_of_concatenation(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    """Read from the pieces themselves, so that a loop's tensor array is not copied at each step."""
    x = node.input(0)
    if not alike(x, node.output) or any(tensor.data is None for tensor in node.operands[1:]):
        return None
    axis = joined_axis(producers.get(x))
    span = None if axis is None else _span(node, axis)
    if axis is None or span is None:
        return None
    start, stop = span
    for _ in range(DEEPEST_LIST):
        if joined_axis(producers.get(x)) != axis or stop - start == x.shape[axis]:
            break
        pieces = producers[x].operands
        edges = [0, *accumulate(piece.shape[axis] for piece in pieces)]
        first, last = bisect_right(edges, start) - 1, bisect_left(edges, stop)
        if last - first == 1:
            x, start, stop = pieces[first], start - edges[first], stop - edges[first]
        elif (edges[first], edges[last]) == (start, stop):
            x, start, stop = add("CONCATENATION", *pieces[first:last], axis=axis), 0, stop - start
        else:
            break
    else:
        return None
    if x is node.input(0) and stop - start < x.shape[axis]:
        return None
    return _reshaped(add, _sliced(add, x, axis, start, stop), node.output)


def concatenate_no_empties(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    pieces = [tensor for tensor in node.operands if tensor.size]
    if len(pieces) == 1 and joined_axis(node) is not None:
        return pieces[0]
    if len(pieces) < len(node.inputs):
        return add.again(node, *pieces, out=node.output)
    return None


def concatenate_whole(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    """All the parts of a tensor in a row are that tensor, which its producer can then write in place."""
    if (axis := joined_axis(node)) is None or any(piece.rank != node.output.rank for piece in node.operands):
        return None
    pieces: list[Tensor] = []
    whole, reached, first = (
        None,
        0,
        0,
    )  # The tensor that the last pieces are the start of, and how much of it.
    for piece in node.operands:
        source, start, stop = _part(piece, producers.get(piece), axis)
        if start == 0:
            whole, first = source, len(pieces)
        elif (source, start) != (whole, reached):
            whole = None
        pieces.append(piece)
        reached = stop
        if whole is not None and reached == whole.shape[axis]:
            pieces[first:], whole = [whole], None
    return add.again(node, *pieces, out=node.output) if len(pieces) < len(node.inputs) else None


def scatter_as_concatenation(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    """PyTorch writes an assignment to a slice as a scatter, with a constant index for each element."""
    (x, indices, updates), scatter = node.operands, operator_of(node, ScatterInto)
    plain = scatter.axis is None and scatter.combine == "NONE" and alike(x, updates, node.output)
    # A scatter may write in place, so a small one is not worth a copy of all the rest.
    if indices.data is None or not plain or not 0 < x.size <= updates.size * LARGEST_REST:
        return None
    rows = indices.data.reshape(-1, indices.shape[-1]).astype(np.int64)
    starts, stops, counts = rows[0].tolist(), (rows[-1] + 1).tolist(), rows[-1] + 1 - rows[0]
    if min(*starts, *counts) < 0 or math.prod(counts.tolist()) != len(rows):
        return None
    if not np.array_equal(rows - rows[0], np.indices(counts).reshape(len(counts), -1).T):
        return None
    around = [x]
    for axis, span in enumerate(zip(starts, stops, strict=True)):
        around.append(_sliced(add, around[-1], axis, *span))
    result = add("RESHAPE", updates, list(around.pop().shape))
    for axis, old in reversed(list(enumerate(around))):
        before, after = (
            _sliced(add, old, axis, 0, starts[axis]),
            _sliced(add, old, axis, stops[axis], x.shape[axis]),
        )
        result = add("CONCATENATION", before, result, after, axis=axis)
    return result


def dilated_convolution(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    """Older converters write a dilated convolution as a plain one between two rearrangements."""
    convolution = producers.get(node.input(0))
    if convolution is None or convolution.operator not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return None
    spread = producers.get(convolution.input(0))
    if spread is None or spread.operator != "SPACE_TO_BATCH_ND":
        return None
    x, weights, window = spread.input(0), convolution.input(1), operator_of(convolution, Conv2D)
    block, paddings, crops = spread.input(1).data, spread.input(2).data, node.input(2).data
    if block is None or paddings is None or crops is None or x.dynamic or block.shape != (2,):
        return None
    plain = window.padding == "VALID" and window.strides() == window.dilations() == [1, 1]
    # A dynamic-range convolution quantizes image by image, and the rearranged images are other ones.
    hybrid = x.dtype.kind == "f" and weights.dtype.kind != "f"
    copies = alike(x, spread.output) and alike(convolution.output, node.output)
    undone = node.input(1).data
    if not plain or hybrid or not copies or undone is None or not np.array_equal(block, undone):
        return None
    border = paddings - crops
    if border.min() < 0:
        return None
    node.origins = (*spread.origins, *convolution.origins, *node.origins)
    settings = {
        **convolution.attributes,
        "dilation_h_factor": int(block[0]),
        "dilation_w_factor": int(block[1]),
    }
    total = (np.array(weights.shape[1:3]) - 1) * block
    if np.array_equal(border, np.stack([total // 2, total - total // 2], axis=1)):
        settings["padding"] = "SAME"
    elif border.any():
        x = add("PAD", x, [[0, 0], *border.tolist(), [0, 0]])
    return add(convolution.operator, x, *convolution.inputs[1:], out=node.output, **settings)


def joined_axis(node: Node | None) -> int | None:
    """The axis of a static concatenation that only copies."""
    if node is None or node.operator != "CONCATENATION" or node.output.dynamic:
        return None
    if not alike(node.output, *node.operands):
        return None
    return operator_of(node, Concatenation).axis % node.output.rank if node.output.rank else None


def alike(first: Tensor, *others: Tensor) -> bool:
    """Whether stored values mean the same in all, wherever they lie."""
    if first.quantization is not None and first.quantization.per_channel:
        return False
    return all(other.dtype == first.dtype and other.quantization == first.quantization for other in others)


def in_place_of(new: Tensor, old: Tensor) -> Tensor:
    """A tensor with another's elements in their order, which may therefore stop at the same live sizes."""
    new.extents, new.masked = old.extents, old.masked
    return new


def _part(piece: Tensor, node: Node | None, axis: int) -> tuple[Tensor, int, int]:
    """What a tensor was cut from along this axis alone, and where. Any other is all of itself."""
    if (
        node is not None
        and node.operator in ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V")
        and is_static(node)
    ):
        x = node.input(operator_of(node, Selection).source)
        fits = piece.size and x.rank == piece.rank and _with(x.shape, axis, 0) == _with(piece.shape, axis, 0)
        if fits and alike(x, piece) and (span := _span(node, axis, node.outputs.index(piece))):
            return x, *span
    return piece, 0, piece.shape[axis]


def _span(node: Node, axis: int, output: int = 0) -> tuple[int, int] | None:
    """The range along `axis` that a slice takes, if it takes all of the rest, in order."""
    operator = operator_of(node, Selection)
    shape = node.input(operator.source).shape
    strides = [int(np.prod(shape[i + 1 :])) for i in range(len(shape))]
    whole = as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)  # Never read.
    view = operator.views(node, whole)[output]
    start, misaligned = divmod(view.ctypes.data - whole.ctypes.data, strides[axis])
    stop = start + view.size * shape[axis] // whole.size
    wanted, view = whole[(slice(None),) * axis + (slice(start, stop),)].squeeze(), view.squeeze()
    same = not misaligned and (view.shape, view.strides) == (wanted.shape, wanted.strides)
    return (start, stop) if same and stop <= shape[axis] else None


def _sliced(add: Composer, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if stop - start == x.shape[axis]:
        return x
    return add("SLICE", x, _with((0,) * x.rank, axis, start), _with(x.shape, axis, stop - start))


def _reshaped(add: Composer, x: Tensor, out: Tensor) -> Tensor:
    return x if x.shape == out.shape else add("RESHAPE", x, list(out.shape), out=out)


def _with(shape: Shape, axis: int, value: int) -> list[int]:
    return [*shape[:axis], value, *shape[axis + 1 :]]


# Tried in this order on each node of these operators, as the tracer meets it.
REWRITES: list[tuple[tuple[str, ...], Rewrite]] = [
    (("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), reshape_once),
    (("CAST",), cast_to_itself),
    (("GATHER",), gather_as_slice),
    (("SLICE", "STRIDED_SLICE"), slice_of_concatenation),
    (("CONCATENATION",), concatenate_no_empties),
    (("CONCATENATION",), concatenate_whole),
    (("SCATTER_INTO",), scatter_as_concatenation),
    (("BATCH_TO_SPACE_ND",), dilated_convolution),
]
