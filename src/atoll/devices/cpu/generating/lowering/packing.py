"""Laying constant weights out in the order in which the tile reads them.

One step of the tile multiplies `group` neighbours along the depth, for every channel of a block. A lane
belongs to one channel, so a vector holds `lanes * group` weights: channel by channel, each with its group.
The steps of a block follow one another, which makes all its reads one run through memory:

    [block, tap, step, channel, place in the group]

With 4 lanes and groups of 2, and `c.d` for channel `c` at depth `d`, a block of 4 channels starts

    0.0 0.1 1.0 1.1 2.0 2.1 3.0 3.1 | 0.2 0.3 1.2 1.3 ...

Zeros fill the channels up to whole vectors and the depth up to whole groups, so the tile has no edges.
"""

from __future__ import annotations

import numpy as np

from atoll.devices.fusion.kernel import ceiling

_SAMPLE = 256


def whole_vectors(values: np.ndarray, blocks: tuple[int, int, int], lanes: int) -> np.ndarray:
    """From [matrix, channel, ...], the blocks (start, number, width) as [matrix, block, channel, ...]."""
    start, number, width = blocks
    values = values[:, start : start + number * width].reshape(len(values), number, width, *values.shape[2:])
    return _filled(values, 2, lanes)


def in_tile_order(values: np.ndarray, group: int) -> np.ndarray:
    """From [matrix, block, channel, *taps, depth], [matrix, block, tap, step, channel, group]."""
    steps = ceiling(values.shape[-1], group)
    values = _filled(values, values.ndim - 1, group)
    return values.reshape(*values.shape[:3], -1, steps, group).transpose(0, 1, 3, 4, 2, 5)


def paired(packed: np.ndarray) -> np.ndarray:
    """Values below 16 in tile order, two to a byte: an even step in the low bits and the next in the high.

    So one load serves two steps, a mask and a shift part them, and no lane has to move.
    """
    return packed[:, :, :, ::2] | packed[:, :, :, 1::2] << 4


def fits(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a narrower type holds them exactly."""
    with np.errstate(over="ignore"):
        sample = values.flat[:_SAMPLE]  # Most weights that do not fit show it at once.
        return all(np.array_equal(each.astype(dtype), each) for each in (sample, values))


def _filled(values: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    missing = -values.shape[axis] % multiple
    return (
        np.pad(values, [(0, missing * (each == axis)) for each in range(values.ndim)]) if missing else values
    )
