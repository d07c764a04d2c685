"""Steps for the functions that are no formula, since they loop, look things up or have a limited domain.

Each gives some result for any arguments, and never traps: lanes past the end of an axis hold anything.
"""

from __future__ import annotations

import math

import numpy as np

from atoll.devices.fusion.language import F32, F64, I32, Value
from atoll.devices.fusion.steps import Table, costs
from atoll.devices.fusion.vectors import Vectors

_EXACT_QUOTIENT = 2.0**28  # Below this, its product with a float32 is exact in float64.
FEW_BOUNDARIES = 32  # Up to here, comparing with all is faster than halving.


@costs(20)
def quotient(v: Vectors, a: Value, b: Value, floors: bool) -> Value:
    """Of integers. The least one by -1 wraps."""
    if a.dtype.kind == "u":
        return v.truncated(a, v.maximum(b, 1))
    result = v.where(b == -1, -a, v.truncated(a, v.where((b == 0) | (b == -1), 1, b)))
    if floors:
        result -= ((result * b != a) & (a ^ b < 0)).to(a.dtype)
    return result


@costs(30)
def modulo(v: Vectors, a: Value, b: Value) -> Value:
    """With the sign of `b`."""
    if a.dtype.kind != "f":
        return a - quotient(v, a, b, True) * b
    size, unit = v.abs(a), v.abs(b)
    defined = (size < math.inf) & (unit > 0)
    size, unit = v.where(defined, size, 0), v.where(defined, unit, 1)
    if a.dtype == F32:
        times = v.floor(size.to(F64) / unit.to(F64))
        rest = v.where(size < unit, size, (size.to(F64) - times * unit.to(F64)).to(F32))
        [rest] = v.amended(v.any(times > _EXACT_QUOTIENT), [rest], lambda: [_long_division(v, size, unit)])
    else:
        rest = _long_division(v, size, unit)
    rest = v.copysign(rest, a)
    rest = v.where(rest == 0, v.copysign(0, b), v.where((a < 0) ^ (b < 0), rest + b, rest))
    return v.where(defined, rest, math.nan)


def _long_division(v: Vectors, size: Value, unit: Value) -> Value:
    """The exact remainder of a finite size, one bit of the quotient at a time."""
    lanes = size.lanes
    rest, part = v.reserve(size.dtype, lanes), v.reserve(size.dtype, lanes)
    rest.store(size)
    part.store(unit)
    with v.forever() as leave:
        fits = (now := part.load(lanes)) * 2 <= size
        leave(~v.any(fits))
        part.store(v.where(fits, now * 2, now))
    with v.forever() as leave:
        left, now = rest.load(lanes), part.load(lanes)
        leave(~v.any(left >= unit))
        rest.store(v.where(left >= now, left - now, left))
        part.store(v.where(now > unit, now * 0.5, now))
    return rest.load(lanes)


@costs(30)
def whole_power(v: Vectors, a: Value, b: Value) -> Value:
    """By squaring, which wraps."""
    result, square, count = held = [v.reserve(a.dtype, a.lanes) for _ in range(3)]
    for pointer, value in zip(held, (v.constant(1, a.dtype, a.lanes), a, v.maximum(b, 0)), strict=True):
        pointer.store(value)
    with v.forever() as leave:
        product, factor, left = (pointer.load(a.lanes) for pointer in held)
        leave(~v.any(left != 0))
        result.store(v.where(left & 1 != 0, product * factor, product))
        square.store(factor * factor)
        count.store(left >> 1)
    return result.load(a.lanes)


@costs(3)
def shifted(v: Vectors, x: Value, count: Value) -> Value:
    return x >> v.minimum(v.maximum(count, 0), 8 * x.dtype.itemsize - 1)


@costs(40)
def angle(v: Vectors, y: Value, x: Value) -> Value:
    return v.arctangent(y, x)


@costs(60)
def bucket(v: Vectors, boundaries: Table, x: Value, count: int) -> Value:
    """How many of so many sorted boundaries it has reached. After them come as many infinities."""
    reached = v.constant(0, I32, x.lanes)
    if count <= FEW_BOUNDARIES:
        return sum(((~(x < boundaries.pointer[place])).to(I32) for place in range(count)), reached)
    for bit in reversed(range(count.bit_length())):
        probe = v.gather(boundaries.pointer + ((1 << bit) - 1), reached)
        reached = v.where(x < probe, reached, reached + (1 << bit))
    return v.minimum(reached, count)


@costs(20)
def wide_magnitude(v: Vectors, real: Value, imaginary: Value) -> Value:
    """Of float64 parts, which are scaled so that their squares stay in range."""
    most = v.maximum(v.abs(real), v.abs(imaginary))
    scale = v.where(
        most > 2.0**500, v.constant(2.0**-600, F64), v.where(most < 2.0**-500, v.constant(2.0**600, F64), 1)
    )
    real, imaginary = real * scale, imaginary * scale
    return v.sqrt(real * real + imaginary * imaginary) / scale


def _part_type(dtype: np.dtype) -> np.dtype:
    return F32 if dtype.itemsize == 8 else F64


@costs(4)
def complex_of(v: Vectors, real: Value, imaginary: Value, dtype: np.dtype) -> Value:
    """Each pair as one element of the type that carries it."""
    order = [lane + part * real.lanes for lane in range(real.lanes) for part in range(2)]
    return real.to(_part_type(dtype)).shuffle(order, imaginary.to(_part_type(dtype))).view(dtype)


@costs(14)
def complex_product(v: Vectors, a: Value, b: Value) -> Value:
    x, y, lanes = a.view(_part_type(a.dtype)), b.view(_part_type(a.dtype)), range(2 * a.lanes)
    straight = x.shuffle([lane & ~1 for lane in lanes]) * y
    crossed = x.shuffle([lane | 1 for lane in lanes]) * y.shuffle([lane ^ 1 for lane in lanes])
    mixed = [lane + lane % 2 * len(lanes) for lane in lanes]
    return (straight - crossed).shuffle(mixed, straight + crossed).view(a.dtype)


UNEVEN = (quotient, modulo, whole_power, angle, bucket)  # Their time depends much on the type or the data.
