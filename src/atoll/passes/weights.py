"""Keeping weights of few bits, and those with a scale for each block, as they are stored.

Folding would turn a DEQUANTIZE of a constant into floats, of up to eight times the size. So before any
folding, a product or a lookup is given the stored weights themselves.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from atoll.graph import Graph, Node, Quantization, Tensor
from atoll.graph.tensor import NARROW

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
        first, second, attributes = node.optional(0), node.optional(1), node.attributes
        if first is None or len(node.outputs) != 1 or node.output.dtype != np.float32:
            pass
        elif (
            node.operator == "DEQUANTIZE" and (first.blocks or not integers) and (stored := _in_blocks(first))
        ):
            matrices[node.output] = stored
        elif node.operator == "TRANSPOSE" and first in matrices and second and _swaps(second):
            matrices[node.output] = _transposed(matrices[first])
        elif node.operator == "FULLY_CONNECTED" and second in matrices:
            inputs = [first, matrices[second], *node.inputs[2:]]
            node = replace(node, inputs=inputs, attributes=attributes | {"weights_only": True})
        elif (
            node.operator == "FULLY_CONNECTED"
            and first.dtype.kind == "f"
            and second
            and (stored := _off_centre(second))
        ):
            inputs = [first, stored, *node.inputs[2:]]
            node = replace(node, inputs=inputs, attributes=attributes | {"weights_only": True})
        elif node.operator == "EMBEDDING_LOOKUP" and second and (stored := _in_blocks(second)):
            node = replace(node, inputs=[first, stored])
        elif node.operator == "BATCH_MATMUL" and second in matrices and not attributes.get("adj_x"):
            rows = matrices[second] if attributes.get("adj_y") else _transposed(matrices[second])
            attributes = {"keep_num_dims": True, "weights_only": True}
            node = Node(
                "FULLY_CONNECTED", [first, rows], node.outputs, attributes, node.origins, derived=True
            )
        elif node.operator == "GATHER" and first in matrices and not any(attributes.values()):
            inputs = [second, matrices[first]]
            node = Node("EMBEDDING_LOOKUP", inputs, node.outputs, {}, node.origins, derived=True)
        yield node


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


def _swaps(order: Tensor) -> bool:
    return order.data is not None and order.data.tolist() == [1, 0]


def _transposed(matrix: Tensor) -> Tensor:
    blocks = matrix.blocks
    assert blocks is not None and matrix.data is not None
    quantization = Quantization.blockwise(blocks.shape[::-1], blocks.scales.T, blocks.zero_points.T)
    return replace(matrix, shape=matrix.shape[::-1], data=matrix.data.T, quantization=quantization)
