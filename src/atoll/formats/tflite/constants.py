"""How constants are stored: plainly, in fewer bits than NumPy has, sparsely, or quantized in blocks."""

from __future__ import annotations

import math

import numpy as np

from atoll.errors import ModelError
from atoll.formats.flatbuffer import NO_MEMBER, UNKNOWN_TAG, Record, unknown
from atoll.graph import Quantization, Shape, Tensor
from atoll.graph.tensor import NARROW
from atoll.graph.verify import block_counts


def unpack(tensor: Tensor, raw: memoryview, count: int) -> np.ndarray:
    """The first `count` stored values: a view of `raw` where NumPy can use them as they are."""
    bits = NARROW.get(tensor.storage or "", 8 * tensor.dtype.itemsize)
    needed = (count * bits + 7) // 8
    if len(raw) < needed:
        raise ModelError(f"the constant {tensor!r} needs {needed} bytes, but the file holds {len(raw)}")
    stored = np.frombuffer(raw, np.uint8, needed)
    if tensor.storage == "bfloat16":
        return (stored.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    if tensor.storage:
        # The first value is in the lowest bits. Moving each to the top and back extends its sign.
        raised = stored[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (raised.view(tensor.dtype) >> tensor.dtype.type(8 - bits)).reshape(-1)[:count]
    if tensor.dtype == bool:
        return stored != 0
    values = stored.view(tensor.dtype)
    return values if values.flags.aligned else values.copy()


def pack(tensor: Tensor, values: np.ndarray) -> memoryview:
    values = np.ascontiguousarray(values).reshape(-1)
    if tensor.storage == "bfloat16":
        values = (values.view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    elif tensor.storage:
        bits = NARROW[tensor.storage]
        fields = np.pad(values.view(np.uint8) & np.uint8(2**bits - 1), (0, -values.size % (8 // bits)))
        shifted = fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        values = np.bitwise_or.reduce(shifted, axis=1)
    return values.view(np.uint8).data


def densify(tensor: Tensor, raw: memoryview, sparsity: Record) -> np.ndarray:
    """Expand a sparse constant.

    Some axes are cut into blocks, which adds an axis for each. The axes are then stored in traversal order
    as the levels of a tree, where a level has either every index or a list of them for each parent.
    """

    def require(condition: object) -> None:
        if not condition:
            raise ModelError(f"the sparse constant {tensor!r} has indices that do not fit its shape")

    order, blocked, levels = (sparsity[n] or () for n in ("traversal_order", "block_map", "dim_metadata"))
    require(len(blocked) == len(set(blocked)) and all(0 <= axis < tensor.rank for axis in blocked))
    require(len(levels) == len(order) and sorted(order) == list(range(tensor.rank + len(blocked))))
    sizes = list(tensor.shape)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(tensor.rank)]
    for number, axis in enumerate(blocked):
        block = levels[order.index(tensor.rank + number)]["dense_size"]
        require(block > 0 and sizes[axis] % block == 0)
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    positions = np.zeros(1, np.int32)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == "DENSE":
            require(level["dense_size"] == sizes[axis] and positions.size * sizes[axis] <= tensor.size)
            steps = np.arange(sizes[axis], dtype=np.int32) * np.int32(strides[axis])
            positions = (positions[:, None] + steps).reshape(-1)
            continue
        segments, indices = (_indices(tensor, level, name) for name in ("array_segments", "array_indices"))
        counts = np.diff(segments)
        require(segments.size == positions.size + 1 and segments[0] == 0 and segments[-1] == indices.size)
        require((counts >= 0).all() and ((indices >= 0) & (indices < sizes[axis])).all())
        positions = np.repeat(positions, counts) + (indices * strides[axis]).astype(np.int32)
    dense = np.zeros(tensor.size, tensor.dtype)
    dense[positions] = unpack(tensor, raw, positions.size)
    return dense


def _indices(tensor: Tensor, level: Record, name: str) -> np.ndarray:
    vector = (level[name] or NO_MEMBER)[1]
    if UNKNOWN_TAG in vector:
        raise unknown(f"the sparse constant {tensor!r} has {name} of type {vector[UNKNOWN_TAG]}")
    return np.array(vector.get("values") or (), np.int64)


def blockwise(tensor: Tensor, block: Shape, scales: Tensor, zero_points: Tensor | None) -> Quantization:
    """The file keeps each block's scale and zero point in other constants, whose shapes do not count."""
    counts = block_counts(tensor, block) if len(block) == tensor.rank and min(block) > 0 else None

    def values(parameter: Tensor, kinds: str) -> np.ndarray:
        data = parameter.data
        if counts is None or data is None or data.size != math.prod(counts) or data.dtype.kind not in kinds:
            raise ModelError(f"{tensor!r} is quantized in blocks of {list(block)} that do not fit it")
        return data.reshape(counts)

    with np.errstate(all="ignore"):
        zeros = values(zero_points, "iuf") if zero_points else np.zeros((), np.int16)
        if not np.array_equal(zeros.astype(np.int16), zeros):
            raise ModelError(f"{tensor!r} has a zero point that is no value of {tensor.dtype}")
        return Quantization.blockwise(block, values(scales, "iuf"), zeros.astype(np.int16))
