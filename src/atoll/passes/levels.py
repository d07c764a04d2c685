"""Remembering the integers behind a float constant as it is folded, for the pass in `pairs`."""

from __future__ import annotations

import numpy as np

from atoll import operators
from atoll.graph import Node, Quantization, Tensor
from atoll.operators import Selection
from atoll.passes.weights import swaps_axes, transposed


def is_paired(node: Node) -> bool:
    return node.operator == "DEQUANTIZE" and bool(node.attributes.get("paired"))


def keep_levels(node: Node) -> None:
    """Give the outputs of a node that has just been folded their `levels`, if they have any."""
    operator = operators.lookup(node.operator)
    if node.operator == "DEQUANTIZE" and (
        node.input(0).blocks or (is_paired(node) and node.input(0).quantized)
    ):
        node.output.levels = node.input(0)
    elif isinstance(operator, Selection) and (stored := node.input(operator.source).levels):
        if stored.blocks:
            node.output.levels = transposed(stored) if swaps_axes(node) else None
            return
        found = stored.quantization
        assert found is not None and stored.data is not None

        def moved(array: np.ndarray) -> list[np.ndarray]:
            views = operators.operator_of(node, Selection).views(node, array)
            return [view.reshape(out.shape) for view, out in zip(views, node.outputs, strict=True)]

        numbers = np.arange(len(found.scales), dtype=np.int32)
        spread = _along(numbers, found.axis, stored.rank) if found.per_channel else numbers[0]
        channels = moved(np.broadcast_to(spread, stored.shape))
        for out, data, channel in zip(node.outputs, moved(stored.data), channels, strict=True):
            if out.size and (varying := _varying(channel)) is not None:
                axis, kept = varying
                scales, zeros = [found.scales[i] for i in kept], [found.zero_points[i] for i in kept]
                quantization = Quantization(tuple(scales), tuple(zeros), axis)
                data = np.asarray(data, order="C")
                out.levels = Tensor(
                    out.name, out.shape, stored.dtype, quantization, data, storage=stored.storage
                )


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - 1 - axis))


def _varying(array: np.ndarray) -> tuple[int, list[int]] | None:
    """The one axis along which an array varies, and its values along that."""
    first = array.flat[0]
    lines = {
        axis: array[tuple(slice(None) if i == axis else 0 for i in range(array.ndim))]
        for axis in range(array.ndim)
    }
    axis = next((axis for axis, line in lines.items() if (line != first).any()), None)
    if axis is None:
        return (0, [int(first)]) if (array == first).all() else None
    return (axis, lines[axis].tolist()) if (array == _along(lines[axis], axis, array.ndim)).all() else None
