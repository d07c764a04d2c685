"""Constants that have a scale and a zero point for each block."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from atoll.graph import Tensor
from atoll.operators.compose import Composer


class RowBlocks(NamedTuple):
    """A matrix whose blocks each lie in one row, and are all of one length."""

    values: np.ndarray  # [row, block, place] of uint8. A short last block is filled with its zero point.
    scales: np.ndarray  # [row, block]
    zero_points: np.ndarray  # [row, block] of uint8.
    nibbles: bool  # Whether the values and the zero points all fit four bits.


def row_blocks(matrix: Tensor, multiple: int = 2) -> RowBlocks:
    """Values and zero points move together, so that neither is negative. That changes no real value.

    A block that is a whole row is lengthened to a multiple of so many.
    """
    blocks, (rows, depth) = matrix.blocks, matrix.shape
    assert blocks is not None and matrix.data is not None
    count = blocks.scales.shape[1]
    length = blocks.shape[1] if count > 1 else depth + -depth % multiple
    scales, zeros = (each[np.arange(rows) // blocks.shape[0]] for each in (blocks.scales, blocks.zero_points))
    least = min(int(matrix.data.min()), int(zeros.min()))
    most = max(int(matrix.data.max()), int(zeros.max()))
    zeros = (zeros.astype(np.int16) - least).astype(np.uint8)
    values = np.empty((rows, count * length), np.uint8)
    np.subtract(matrix.data.view(np.uint8), np.uint8(least % 256), out=values[:, :depth])
    values[:, depth:] = zeros[:, -1:]
    return RowBlocks(values.reshape(rows, count, length), scales, zeros, most - least < 16)


def look_up_blocks(add: Composer, table: Tensor, ids: Tensor, out: Tensor) -> None:
    """Rows of a table as floats. Only those rows are widened, and four-bit values lie two to a byte."""
    if table.rank != 2 or not table.size:
        add("GATHER", add("DEQUANTIZE", table, out=add.like(out)), ids, out=out)
        return

    def of_rows(stored: np.ndarray) -> Tensor:
        return add("CAST", add("GATHER", stored, ids), out=add.like(out))

    values, scales, zeros, nibbles = row_blocks(table)
    half, odd = divmod(values.shape[2], 2)
    if nibbles and not odd:
        both = add("GATHER", (values[..., :half] | values[..., half:] << 4)[:, :, None], ids)
        parted = add("RIGHT_SHIFT", add("CAST", both, out=add.tensor(np.int32)), [[0], [4]])
        rows = add("CAST", add("BITWISE_AND", parted, 15), out=add.like(out))
        rows = add("RESHAPE", rows, [*ids.shape, *values.shape[1:]])
    else:
        rows = of_rows(values)
    zero = float(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else of_rows(zeros[..., None])
    real = add("MUL", add("SUB", rows, zero), of_rows(scales[..., None]))
    whole = values[0].size == table.shape[1]
    real = add("RESHAPE", real, [*ids.shape, values[0].size], out=out if whole else None)
    if not whole:
        add("SLICE", real, [0] * real.rank, [*ids.shape, table.shape[1]], out=out)
