"""Checks of a graph's structure and size. What each node means is checked by its operator."""

from __future__ import annotations

import math

import numpy as np

from atoll.errors import ModelError
from atoll.graph import limits
from atoll.graph.graph import Graph
from atoll.graph.tensor import BlockScales, Quantization, Shape, Tensor


def verify(*graphs: Graph) -> None:
    """Raise ModelError unless the graphs, and the branches and loop bodies in them, are sound."""
    measured: dict[Graph, tuple[int, int]] = {}
    for graph in graphs:
        _visit(graph, (), measured)


def verify_tensor(tensor: Tensor) -> None:
    data = tensor.data
    if not tensor.dynamic:
        limits.check_shape(tensor, tensor.shape, tensor.dtype.itemsize, constant=data is not None)
    if data is not None and (data.shape != tensor.shape or data.dtype != tensor.dtype):
        raise ModelError(f"the constant {tensor!r} holds {data.dtype}{list(data.shape)}")
    if tensor.maximum is not None and not tensor.dynamic:
        if len(tensor.maximum) != tensor.rank:
            raise ModelError(f"{tensor!r} has a maximum of another rank, {list(tensor.maximum)}")
        if any(0 <= most < size for most, size in zip(tensor.maximum, tensor.shape, strict=True)):
            raise ModelError(f"{tensor!r} is larger than its maximum, {list(tensor.maximum)}")
    if tensor.blocks:
        verify_blocks(tensor, tensor.blocks)
    elif tensor.quantization and tensor.quantized:
        _check_quantization(tensor, tensor.quantization)


def verify_blocks(tensor: Tensor, blocks: BlockScales) -> None:
    if tensor.data is None or tensor.dtype not in (np.int8, np.uint8):
        raise ModelError(f"{tensor!r} is quantized in blocks, which only constants of 8 bits or fewer may be")
    fits = len(blocks.shape) == tensor.rank and min(blocks.shape, default=0) > 0
    if not fits or not blocks.scales.shape == blocks.zero_points.shape == block_counts(tensor, blocks.shape):
        raise ModelError(f"{tensor!r} is quantized in blocks of {list(blocks.shape)} that do not fit it")
    if not np.isfinite(blocks.scales).all():
        raise ModelError(f"{tensor!r} has a scale that is not a finite number")
    bounds, zeros = np.iinfo(tensor.dtype), blocks.zero_points
    if zeros.dtype.kind not in "iu" or zeros.min(initial=0) < bounds.min or zeros.max(initial=0) > bounds.max:
        raise ModelError(f"{tensor!r} has a zero point outside the range of {tensor.dtype}")


def block_counts(tensor: Tensor, block: Shape) -> Shape:
    return tuple(-(-size // length) for size, length in zip(tensor.shape, block, strict=True))


def _check_quantization(tensor: Tensor, quantization: Quantization) -> None:
    scales, zero_points, axis = quantization.scales, quantization.zero_points, quantization.axis
    if not scales or len(scales) != len(zero_points):
        raise ModelError(f"{tensor!r} has {len(scales)} scales and {len(zero_points)} zero points")
    if len(scales) > 1 and not (0 <= axis < tensor.rank and tensor.shape[axis] == len(scales)):
        raise ModelError(f"{tensor!r} has {len(scales)} scales, which do not fit its axis {axis}")
    # Converters give a scale of 0 to weights that are all zero. Nothing is ever divided by those.
    if not math.isfinite(sum(scales)) or min(scales) < 0 or (min(scales) == 0 and tensor.data is None):
        raise ModelError(f"{tensor!r} has a scale that is not a positive, finite number")
    bounds = np.iinfo(tensor.dtype)
    if min(zero_points) < bounds.min or max(zero_points) > bounds.max:
        raise ModelError(f"{tensor!r} has a zero point outside the range of {tensor.dtype}")


def _visit(graph: Graph, path: tuple[Graph, ...], measured: dict[Graph, tuple[int, int]]) -> tuple[int, int]:
    """Check each graph once. Gives its nesting depth, and its number of nodes with every use written out."""
    if graph in path:
        raise ModelError(f"the subgraph {graph.name!r} calls itself")
    if graph not in measured and len(path) <= limits.MAX_NESTING:
        inner = [_visit(child, (*path, graph), measured) for node in graph.nodes for child in node.subgraphs]
        count = len(graph.nodes) + sum(count for _, count in inner)
        if count > limits.MAX_NODES:
            raise ModelError(f"the graph has {count:,} nodes; the limit is {limits.MAX_NODES:,}")
        _check_order(graph)
        _check_memory(graph)
        measured[graph] = (max((depth + 1 for depth, _ in inner), default=0), count)
    if graph not in measured or len(path) + measured[graph][0] > limits.MAX_NESTING:
        raise ModelError(f"branches and loops are nested more than {limits.MAX_NESTING} deep")
    return measured[graph]


def _check_order(graph: Graph) -> None:
    """Every tensor is sound, and gets its value once, before it is read."""
    for tensor in graph.tensors():
        verify_tensor(tensor)
    written: set[Tensor] = set()

    def write(tensor: Tensor, writer: str) -> None:
        if tensor in written or tensor.data is not None:
            raise ModelError(f"{tensor!r} already has a value, but is also {writer}")
        written.add(tensor)

    def read(tensor: Tensor, reader: str) -> None:
        if tensor not in written and tensor.data is None and not tensor.variable:
            raise ModelError(f"{tensor!r} is {reader}, but nothing before gives it a value")

    for tensor in graph.inputs:
        write(tensor, "an input of the graph")
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.operator})"
        for tensor in node.operands:
            read(tensor, "read by " + where)
        for tensor in node.outputs:
            write(tensor, "written by " + where)
    for tensor in graph.outputs:
        read(tensor, "an output of the graph")
        if tensor.blocks:
            raise ModelError(f"{tensor!r} is quantized in blocks, so it cannot be an output; dequantize it")


def _check_memory(graph: Graph) -> None:
    tensors = list(graph.tensors())
    if len(tensors) > limits.MAX_TENSORS:
        raise ModelError(f"the graph has {len(tensors):,} tensors; the limit is {limits.MAX_TENSORS:,}")
    constant = sum(tensor.nbytes for tensor in tensors if tensor.data is not None)
    if constant > limits.MAX_CONSTANT_BYTES:
        raise ModelError(f"constants take {constant:,} bytes; the limit is {limits.MAX_CONSTANT_BYTES:,}")

    # Walking backwards, a tensor is live from its last reader to its writer.
    sizes = {tensor: tensor.nbytes for tensor in tensors if tensor.data is None and not tensor.dynamic}
    live = {*graph.inputs, *graph.outputs, *(tensor for tensor in tensors if tensor.variable)}
    peak = total = sum(sizes.get(tensor, 0) for tensor in live)
    for node in reversed(graph.nodes):
        arriving = {*node.operands, *node.outputs} - live
        live |= arriving
        total += sum(sizes.get(tensor, 0) for tensor in arriving)
        peak = max(peak, total)
        total -= sum(sizes.get(tensor, 0) for tensor in node.outputs)
    if peak > limits.MAX_LIVE_BYTES:
        raise ModelError(f"a run needs {peak:,} bytes at once; the limit is {limits.MAX_LIVE_BYTES:,}")
