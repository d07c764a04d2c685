"""The roundings that every device must repeat bit for bit. docs/operators.md states them in prose."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from atoll.graph import Tensor, quantization
from atoll.operators.definition import Math, Numbers, require

# The fused activations that are clamps. Whole numbers, so that they suit integers too.
CLAMPS: dict[str, tuple[float, float]] = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
}


def signing_zeros(operation: np.ufunc, apply: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """`apply(*arrays)`, which combines values by `operation`. In a maximum or minimum, -0 lies below +0.

    NumPy passes a NaN on, as IEEE 754 asks, but which of two zeros it picks depends on the processor.
    """
    result = np.asarray(apply(*arrays))
    if operation not in (np.maximum, np.minimum) or result.dtype.kind != "f" or result.all():
        return result
    signs = apply(*(np.copysign(np.ones_like(array), array) for array in arrays))
    return np.where(result == 0, np.copysign(result, signs), result).astype(result.dtype, copy=False)


def _extreme(operation: np.ufunc, a: np.ndarray, b: np.ndarray | float) -> np.ndarray:
    if isinstance(b, np.ndarray):
        return signing_zeros(operation, operation, a, b)
    result = operation(a, b)
    if b or result.dtype.kind != "f":
        return result
    return result + 0 if operation is np.maximum else np.copysign(result, a)


class _NumpyMath:
    minimum, maximum = (
        staticmethod(partial(_extreme, np.minimum)),
        staticmethod(partial(_extreme, np.maximum)),
    )
    abs, floor, ceil, rint = np.abs, np.floor, np.ceil, np.rint
    sqrt, exp, log, tanh, sin, cos, power = np.sqrt, np.exp, np.log, np.tanh, np.sin, np.cos, np.power
    where = staticmethod(np.where)

    @staticmethod
    def floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """In float32 a quotient just below a whole number would round up to it."""
        return np.floor(a.astype(np.float64) / b).astype(a.dtype) if a.dtype.kind == "f" else a // b

    @staticmethod
    def logistic(x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))

    @staticmethod
    def erf(x: np.ndarray) -> np.ndarray:
        return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)

    def normal_share(self, x: np.ndarray) -> np.ndarray:
        return 0.5 * (1 + self.erf(x * math.sqrt(0.5)))


NUMPY: Any = _NumpyMath()  # `Math` on arrays.


def activate(m: Math, name: str, x: Numbers) -> Numbers:
    """A fused activation, on real values."""
    if name == "TANH":
        return m.tanh(x)
    if name == "SIGN_BIT":
        return m.where(x < 0, 1, m.minimum(x, 0))
    low, high = CLAMPS[name]
    if low > -math.inf:
        x = m.maximum(x, max(low, 0) if x.dtype.kind == "u" else low)
    return m.minimum(x, high) if high < math.inf else x


def activation_bounds(name: str, tensor: Tensor) -> tuple[Numbers, Numbers]:
    """The least and greatest value that a clamp leaves in `tensor`: stored integers if it is quantized."""
    if not tensor.quantized:
        return float(CLAMPS[name][0]), float(CLAMPS[name][1])
    limits = np.iinfo(tensor.dtype)
    with np.errstate(over="ignore"):
        steps = (np.array(CLAMPS[name], np.float32) / np.float32(tensor.scale)).astype(np.float64)
    low, high = np.clip(tensor.zero_point + away(steps), limits.min, limits.max)
    return int(low), int(high)


def away(x: np.ndarray) -> np.ndarray:
    """Round to the nearest whole number, with ties away from zero."""
    whole = np.trunc(x)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def zero(tensor: Tensor) -> np.ndarray:
    """The real value 0 as `tensor` stores it."""
    return np.array(tensor.zero_point if tensor.quantized and tensor.dtype.itemsize <= 2 else 0, tensor.dtype)


def centered(stored: np.ndarray, tensor: Tensor, dtype: type = np.float32) -> np.ndarray:
    """stored - zero_point, rounded at most once."""
    if not tensor.quantized:
        return stored.astype(dtype, copy=False)
    return quantization.centered(
        stored, stored.dtype, _along(tensor, "zero_points", np.int64, stored.ndim), dtype
    )


def dequantize(stored: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Real values in float32. A tensor that is not quantized is left as it is."""
    return (
        quantization.dequantize(stored, stored.dtype, *_steps(tensor, stored.ndim))
        if tensor.quantized
        else stored
    )


def quantize(real: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Real values as `tensor` stores them."""
    if not tensor.quantized:
        return real.astype(tensor.dtype, copy=False)
    return quantization.quantize(real, tensor.dtype, *_steps(tensor, real.ndim))


def store(steps: np.ndarray, tensor: Tensor) -> np.ndarray:
    """zero_point + even(steps), saturated."""
    return quantization.store(steps, tensor.dtype, _along(tensor, "zero_points", np.int64, steps.ndim))


def _steps(tensor: Tensor, rank: int) -> tuple[np.ndarray, np.ndarray]:
    return _along(tensor, "scales", np.float32, rank), _along(tensor, "zero_points", np.int64, rank)


def multipliers(x: Tensor, w: Tensor, y: Tensor) -> np.ndarray:
    """(sx * sw) / sy in float32: one value, or one for each output channel."""
    with np.errstate(all="ignore"):
        result = np.float32(x.scale) * _along(w, "scales", np.float32, 0).ravel() / np.float32(y.scale)
    require(
        np.isfinite(result).all(), f"the scales of {x}, {w} and {y} give a multiplier too large for float32"
    )
    return result


def requantize(sums: np.ndarray, multiplier: np.ndarray | np.floating, tensor: Tensor) -> np.ndarray:
    """Integer sums as `tensor` stores them. Several multipliers lie along the last axis."""
    return store(sums.astype(np.float32) * multiplier, tensor)


def factors(ratios: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """For int16 data, two float64 factors of each ratio, which is first rounded to 15, 31 or 53 bits.

    LiteRT has one set of int16 kernels, so a model agrees with it only if their roundings are repeated. The
    second factor is 1 unless there are 31 bits: those kernels round twice.
    """
    fraction, exponent = np.frexp(ratios)
    if bits < 53:
        fraction, carry = np.frexp(away(fraction * 2**31) / 2**31)
        exponent += carry
    if bits == 15:
        fraction = np.minimum(away(fraction * 2**15), 2**15 - 1) / 2**15
    later = np.minimum(exponent, 0) * (bits == 31)
    return np.ldexp(fraction, exponent - later), np.ldexp(1.0, later)


def rescale_wide(sums: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Integer sums times the two `factors`, as whole numbers in float64."""
    return away(np.floor(sums.astype(np.float64) * first + 0.5) * second)


def quantize_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dynamic-range quantization along the last axis, to asymmetric int8 as in LiteRT's default.

    Gives stored - zero_point, as float32, and each row's scale, which is NaN if its range is not finite.
    """
    low, high = rows.min(-1, keepdims=True, initial=0), rows.max(-1, keepdims=True, initial=0)
    span = high - low
    steps = np.where(span == 0, np.float32(1), np.float32(255) / span) + (span - span)  # In a real unit.
    low, high = low * steps, high * steps
    zero_point = np.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    zero_point = np.rint(np.fmin(np.fmax(zero_point, -128), 127))
    stored = np.fmin(np.fmax(np.rint(rows * steps) + zero_point, -128), 127)
    return stored - zero_point, np.float32(1) / steps


LEAST_RANGE = 2.0**-100  # Of a block. With less, its steps in a real unit might overflow.


def quantize_blocks(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `quantize_rows`, but to symmetric int8, whose largest value is 127 steps."""
    largest = np.abs(blocks).max(-1, keepdims=True, initial=LEAST_RANGE)
    steps = np.float32(127) / largest + (largest - largest)
    return np.rint(blocks * steps), np.float32(1) / steps


def _along(tensor: Tensor, field: str, dtype: type, rank: int) -> np.ndarray:
    """The tensor's scales or zero points, shaped to broadcast over an array of `rank`."""
    found = tensor.quantization
    if found is None:
        return np.array(field == "scales", dtype)
    if found.blocks:
        return found.blocks.spread(
            getattr(found.blocks, field).astype(dtype if field == "scales" else np.int16), tensor.shape
        )
    array: np.ndarray = np.array(getattr(found, field), dtype)
    return array.reshape((-1,) + (1,) * (rank - found.axis - 1)) if found.per_channel else array.reshape(())
