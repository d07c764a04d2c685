"""Choosing scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from atoll.errors import ModelError
from atoll.graph import Quantization


def choose(
    dtype: np.dtype,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    span: Sequence[float] | None = None,
    axis: int = 0,
) -> Quantization | None:
    """The quantization that a caller asked for by scale and zero point, or by range, if any."""
    if scale is None and zero_point is None and span is None:
        return None
    if dtype.kind not in "iu":
        raise ModelError(f"only integers are quantized, not {dtype}; give a dtype such as 'int8'")
    if (scale is None) == (span is None) or (span is not None and zero_point is not None):
        raise ModelError("give either a scale, with or without a zero_point, or a range")
    if span is not None:
        if np.shape(span) != (2,) or not -math.inf < span[0] <= span[1] < math.inf:
            raise ModelError(f"a range is two finite numbers, the lower first, not {span!r}")
        return from_range(float(span[0]), float(span[1]), dtype)
    scales, points = np.ravel(np.asarray(scale)), np.ravel(0 if zero_point is None else zero_point)
    if scales.dtype.kind not in "iuf" or points.dtype.kind not in "iu" or points.size not in (1, scales.size):
        raise ModelError("scales must be numbers, and zero points one integer or one for each scale")
    points = np.broadcast_to(points, scales.shape)
    return Quantization(tuple(scales.astype(np.float32).tolist()), tuple(points.tolist()), axis)


def from_range(low: float, high: float, dtype: np.dtype) -> Quantization:
    """The finest quantization that covers the range, and in which zero is exact."""
    low, high, bounds = min(low, 0.0), max(high, 0.0), np.iinfo(dtype)
    if low == high:
        return Quantization.single(1.0)
    if dtype.itemsize > 1 and bounds.min:  # The wider signed types are always symmetric.
        return Quantization.single(max(-low, high) / bounds.max)
    steps = bounds.max - bounds.min

    def scale(below: int) -> float:
        """With this many steps below zero, the least scale that reaches both ends."""
        ends = ((-low, below), (high, steps - below))
        return max(end / count if count else math.inf for end, count in ends if end)

    ideal = steps * -low / (high - low)
    below = min(math.floor(ideal), min(math.ceil(ideal), steps), key=scale)
    return Quantization.single(scale(below), bounds.min + below)


def symmetric_scales(values: np.ndarray, axis: int) -> np.ndarray:
    """For int8 weights: one scale for each index along `axis`, with -128 unused."""
    peaks = np.abs(values).max(tuple(each for each in range(values.ndim) if each != axis), initial=0)
    return np.where(peaks > 0, peaks, peaks.max(initial=0) or 1) / 127
