"""Quantized values in registers.

A level is a quantized value less its zero point. It is held as whatever came last, a stored integer or a
float not yet rounded, so that each use pays only for the conversion that it needs. It also frees storage from
the model's types: an 8-bit tensor is kept unsigned, signed or as int16, as its reader's dot product wants.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.fusion.language import F32, I16, I32, Value
from atoll.devices.fusion.language.mathematics import ROUNDER
from atoll.devices.fusion.vectors import ROUNDER_BITS, Vectors

SHORT = 32_000  # With any zero point of eight bits, this is still an int16.


class Stored(NamedTuple):
    value: Value
    zero: int


class Unrounded(NamedTuple):
    """Stands for `clamp(even(value), low, high)`."""

    value: Value
    low: int
    high: int
    tame: bool  # Known to be a number below 2^31 in size, where converting it is safe.
    short: bool = False  # Known to be below `SHORT` in size.


Level = Stored | Unrounded


def centred(v: Vectors, level: Level) -> Value:
    """As int32."""
    if isinstance(level, Stored):
        return v.offset_integers(level.value, -level.zero)
    if level.tame:  # Comparing integers leaves the multipliers' ports free.
        return v.minimum(v.maximum(v.round(level.value), level.low), level.high)
    return v.round(v.clamp(level.value, level.low, level.high))


def real(v: Vectors, level: Level) -> Value:
    """As float32."""
    if isinstance(level, Stored) and v.slow_conversions and level.value.dtype.itemsize < 4:
        return v.offset_integers(level.value, ROUNDER_BITS - level.zero).view(F32) - ROUNDER
    if isinstance(level, Stored):
        return centred(v, level).to(F32)
    return v.rint_small(v.clamp(level.value, level.low, level.high))


def stored(v: Vectors, levels: Sequence[Level], dtype: np.dtype, zero: int) -> list[Value]:
    """As a type whose range holds them once `zero` is added."""
    first, limits = levels[0], np.iinfo(dtype)
    values = [level.value for level in levels]
    if isinstance(first, Stored):
        change, held = zero - first.zero, first.value.dtype
        if held == I32 and dtype != I32:
            return v.narrow(values, dtype, change, limits.min, limits.max)
        common = dtype if dtype.itemsize >= held.itemsize else I16
        return [(value.to(common) + change).to(dtype) for value in values]
    if dtype == I32:
        return [centred(v, level) + zero for level in levels]
    if first.short and abs(zero) < 256:
        # Adding `ROUNDER` leaves the rounded number in a float's low bits. An odd one would move the ties.
        odd = zero % 2
        bits = [(value + (ROUNDER + zero - odd)).view(I32) for value in values]
        return v.narrow(bits, dtype, odd, first.low + zero, first.high + zero, short=True)
    if first.tame and not (dtype == I16 and zero):
        return v.narrow(
            [v.round(value) for value in values], dtype, zero, first.low + zero, first.high + zero
        )
    return v.narrow([centred(v, level) for level in levels], dtype, zero, limits.min, limits.max)
