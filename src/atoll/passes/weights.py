"""Keeping weights of few bits, and those with a scale for each block, as they are stored.

Folding would turn a DEQUANTIZE of a constant into floats, of up to eight times the size. So before any
folding, a product or a lookup is given the stored weights themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from atoll.graph import Graph, Node, Quantization, Tensor
from atoll.graph.tensor import NARROW
from atoll.operators import expand, infer, is_static

# The operators that take a constant with a scale for each block, and as which of their inputs.
_READS_BLOCKS = {"DEQUANTIZE": 0, "FULLY_CONNECTED": 1, "EMBEDDING_LOOKUP": 1}


def dequantize_for_other_readers(graph: Graph) -> Iterator[Node]:
    """Any other operator gets such a constant as floats."""
    for node in graph.nodes:
        inputs = list(node.inputs)
        for position, tensor in enumerate(inputs):
            if tensor is not None and tensor.blocks and _READS_BLOCKS.get(node.operator) != position:
                inputs[position] = real = Tensor(tensor.name, tensor.shape, np.dtype(np.float32))
                yield Node("DEQUANTIZE", [tensor], [real], origins=node.origins, derived=True)
        yield node if inputs == node.inputs else replace(node, inputs=inputs)


def read_stored_weights(graph: Graph) -> Iterator[Node]:
    matrices: dict[Tensor | None, Tensor] = {}  # For a float matrix, the constant in blocks that it equals.
    # Where activations are quantized too, weights without blocks are better left for an integer product.
    integers = any(node.operator == "QUANTIZE" for node in graph.nodes)
    for node in graph.nodes:
        first, second = node.optional(0), node.optional(1)
        if first is None or len(node.outputs) != 1 or node.output.dtype != np.float32:
            pass
        elif node.operator == "DEQUANTIZE":
            if (first.blocks or not integers) and (stored := _in_blocks(first)):
                matrices[node.output] = stored
        elif first in matrices and swaps_axes(node):
            matrices[node.output] = transposed(matrices[first])
        elif node.operator == "EMBEDDING_LOOKUP" and second and (stored := _in_blocks(second)):
            node = replace(node, inputs=[first, stored])
        elif node.operator == "FULLY_CONNECTED" and first.dtype.kind == "f" and second not in matrices:
            node = _reading(node, _off_centre) or node
        else:
            node = _reading(node, matrices.get) or node
        yield node


def read_folded_weights(graph: Graph) -> Iterator[Node]:
    """The same after folding, for weights that came through a call, a loop or another format's recipe."""
    for node in graph.nodes:
        reader = _reading(node, lambda real: real.levels and _in_blocks(real.levels))
        if reader is None or not is_static(node) or not node.output.size:
            yield node
        else:
            infer(reader)
            yield from expand(reader) or [reader]


def _reading(node: Node, stored_as: Callable[[Tensor], Tensor | None]) -> Node | None:
    """A product or a gather that is given its float matrix in blocks, if that has such a form."""
    first, second, attributes = node.optional(0), node.optional(1), node.attributes
    if first is None or second is None:
        return None
    inputs: list[Tensor | None]
    if node.operator == "FULLY_CONNECTED" and (stored := stored_as(second)):
        operator, inputs = node.operator, [first, stored, *node.inputs[2:]]
        attributes = attributes | {"weights_only": True}
    elif node.operator == "BATCH_MATMUL" and not attributes.get("adj_x") and (stored := stored_as(second)):
        operator, inputs = (
            "FULLY_CONNECTED",
            [first, stored if attributes.get("adj_y") else transposed(stored)],
        )
        attributes = {"keep_num_dims": True, "weights_only": True}
    elif node.operator == "GATHER" and not any(attributes.values()) and (stored := stored_as(first)):
        operator, inputs, attributes = "EMBEDDING_LOOKUP", [second, stored], {}
    else:
        return None
    return Node(operator, inputs, node.outputs, attributes, node.origins, derived=True)


def _in_blocks(tensor: Tensor) -> Tensor | None:
    """A constant matrix that is worth keeping as it is. One scale for a channel makes that a block."""
    found = tensor.quantization
    if tensor.data is None or tensor.rank != 2 or not tensor.size or found is None:
        return None
    if found.blocks:
        return tensor
    if NARROW.get(tensor.storage or "", 8) >= 8:
        return None
    varies = [found.per_channel and axis == found.axis for axis in range(2)]
    counts = [size if each else 1 for size, each in zip(tensor.shape, varies, strict=True)]
    shape = tuple(size // count for size, count in zip(tensor.shape, counts, strict=True))
    scales, zero_points = np.reshape(found.scales, counts), np.reshape(found.zero_points, counts)
    return replace(tensor, quantization=Quantization.blockwise(shape, scales, zero_points))


def _off_centre(weights: Tensor) -> Tensor | None:
    """Narrow weights with a zero point. Beside a float input they would be dequantized."""
    return _in_blocks(weights) if weights.quantization and any(weights.quantization.zero_points) else None


def swaps_axes(node: Node) -> bool:
    """Whether it transposes a matrix."""
    order = node.optional(1) if node.operator == "TRANSPOSE" else None
    return order is not None and order.data is not None and order.data.tolist() == [1, 0]


def transposed(matrix: Tensor) -> Tensor:
    blocks = matrix.blocks
    assert blocks is not None and matrix.data is not None
    quantization = Quantization.blockwise(blocks.shape[::-1], blocks.scales.T, blocks.zero_points.T)
    return replace(matrix, shape=matrix.shape[::-1], data=matrix.data.T, quantization=quantization)
