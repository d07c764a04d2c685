"""Between real values and stored integers: the one rule of operators, ports and the builder."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def quantize(real: ArrayLike, dtype: np.dtype, scale: ArrayLike | None, zero_point: ArrayLike) -> np.ndarray:
    """zero_point + even(real * (1 / scale)) in float32, saturated. With no scale, the nearest integer."""
    with np.errstate(all="ignore"):
        if scale is None:
            return saturate(np.rint(np.asarray(real, np.float64)), dtype)
        reciprocal = np.float32(1) / np.asarray(scale, np.float32)
        return store(np.asarray(real, np.float32) * reciprocal, dtype, zero_point)


def store(steps: np.ndarray, dtype: np.dtype, zero_point: ArrayLike) -> np.ndarray:
    """zero_point + even(steps), saturated."""
    exact = np.float32 if dtype.itemsize <= 2 else np.float64
    return saturate(np.rint(steps, dtype=exact) + np.asarray(zero_point, exact), dtype)


def saturate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats as integers, truncated and held to the type's range. NaN counts as minus infinity."""
    limits = np.iinfo(dtype)
    if dtype.itemsize <= 2 and x.dtype.itemsize >= 4:
        return np.asarray(np.fmin(np.fmax(x, limits.min), limits.max)).astype(dtype)
    x = np.fmax(x.astype(np.float64), float(limits.min))
    over = x >= float(limits.max)  # No float is exactly the greatest int64.
    return np.where(over, dtype.type(limits.max), np.where(over, 0, x).astype(dtype))


def dequantize(stored: ArrayLike, dtype: np.dtype, scale: ArrayLike, zero_point: ArrayLike) -> np.ndarray:
    """float32(stored - zero_point) * scale"""
    return np.asarray(centered(stored, dtype, zero_point) * np.asarray(scale, np.float32))


def centered(
    stored: ArrayLike, dtype: np.dtype, zero_point: ArrayLike, result: type = np.float32
) -> np.ndarray:
    """stored - zero_point, rounded at most once."""
    exact = result if dtype.itemsize <= 2 else np.int64
    return np.asarray(np.asarray(stored, exact) - np.asarray(zero_point, exact), result)
