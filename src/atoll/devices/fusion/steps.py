"""The functions that expressions are made of. Each takes one vector of each argument, then its settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from atoll.devices.fusion import levels
from atoll.devices.fusion.language import BOOL, F32, F64, I32, I64, U8, Pointer, Value
from atoll.devices.fusion.language.mathematics import ROUNDER
from atoll.devices.fusion.levels import Level, Stored, Unrounded
from atoll.devices.fusion.vectors import Vectors
from atoll.operators import Elementwise, arithmetic, lookup

Function = TypeVar("Function", bound=Callable[..., Any])
INSTRUCTIONS: dict[Callable[..., Any], int] = {}  # Where a step takes about so many, not one.
TOGETHER: set[Callable[..., Any]] = set()  # These take and give a list of vectors, not one.
_ABREAST = 4  # Vectors in a long formula. Even with 16 registers, that hides more waiting than it spills.


class Table(NamedTuple):
    """An operand that is indexed at run time, where one vector's lanes start."""

    pointer: Pointer
    stride: int
    used: int  # How many of the lanes are real.
    lanes: int
    zero: int | None
    load: Callable[[Pointer], Any]  # Reads the vector that starts elsewhere.
    reach: int = 0  # As `Layout.reach`.


class Uniform(Value):
    """A vector with one scalar in every lane."""

    __slots__ = ("scalar",)
    scalar: Value


def costs(instructions: int) -> Callable[[Function], Function]:
    def record(function: Function) -> Function:
        INSTRUCTIONS[function] = instructions
        return function

    return record


def from_memory(value: Value, dtype: np.dtype, zero: int | None) -> Any:
    return value != 0 if dtype == BOOL else value if zero is None else Stored(value, zero)


real, centred = costs(2)(levels.real), levels.centred


@costs(3)
def quantize(v: Vectors, x: Value, low: int, high: int, tame: bool, short: bool = False) -> Level:
    return Unrounded(x, low, high, tame, short)


@costs(10)
def rescale_wide(v: Vectors, sums: Value, first: Value, *rest: Any) -> Level:
    """As `arithmetic.rescale_wide`, in float64. The second factor may be left out where it is 1."""
    *second, low, high = rest
    result = v.floor(sums.to(first.dtype) * first + 0.5)
    for factor in second:
        result = v.copysign(v.floor(v.abs(result * factor) + 0.5), result)
    return Stored(v.clamp(result, low, high).to(I32), 0)


@costs(4)
def wide_real(v: Vectors, x: Value, zero: int) -> Value:
    """This and the next are for quantized integers of 32 bits, which do not travel as levels."""
    return (x.to(F64) - zero).to(F32) if zero else x.to(F32)


@costs(8)
def wide_quantize(v: Vectors, x: Value, dtype: np.dtype, zero: int) -> Value:
    return v.cast(v.rint(x).to(F64) + zero if zero else v.rint(x), dtype)


def level(v: Vectors, x: Value, zero: int) -> Level:
    return Stored(x, zero)


def convert(v: Vectors, x: Value, dtype: np.dtype) -> Value:
    return v.cast(x, dtype)


def lifted(v: Vectors, x: Value) -> Value:
    """The float32 of a small integer to which the bits of `ROUNDER` have been added."""
    return x.view(F32) - ROUNDER


def add(v: Vectors, a: Value, b: Value) -> Value:
    return a + b


def subtract(v: Vectors, a: Value, b: Value) -> Value:
    return a - b


def multiply(v: Vectors, a: Value, b: Value) -> Value:
    return a * b


def shared_out(v: Vectors, power: Value, share: Value) -> Value:
    """A softmax's last step. A matrix product that follows may take the shares after its sums."""
    return power * share


@costs(8)
def divide(v: Vectors, a: Value, b: Value) -> Value:
    return a / b


@costs(2)
def divide_exactly(v: Vectors, x: Value, divisor: int) -> Value:
    """For a multiple of the divisor, which may have wrapped if the quotient leaves room for its twos."""
    twos = (divisor & -divisor).bit_length() - 1
    return x * pow(divisor >> twos, -1, 2**32) >> twos


def factors(v: Vectors, a: Value, b: Value) -> tuple[Value, Value]:
    """A product that a sum will take in one instruction."""
    return a, b


@costs(2)
def clamp(v: Vectors, x: Value, low: float, high: float) -> Value:
    """For where the sign of a zero does not count, or is a matter of rounding."""
    x = x if low == -np.inf else v.at_least(x, low)
    return x if high == np.inf else v.at_most(x, high)


@costs(2)
def leaky(v: Vectors, x: Value, slope: Value) -> Value:
    """As `clamp`, for where a zero's sign does not count. On x86 the sign bit chooses, with no comparison."""
    return v.where(x.view(I32) < 0, x * slope, x)


def size_bits(v: Vectors, x: Value) -> Value:
    """Integers in the order of the floats' sizes, with NaN above all."""
    return x.view(I32) & 2**31 - 1


def from_bits(v: Vectors, x: Value) -> Value:
    return x.view(F32)


def at_least(v: Vectors, x: Value, bound: Value) -> Value:
    return v.at_least(x, bound)


def at_most(v: Vectors, x: Value, bound: Value) -> Value:
    return v.at_most(x, bound)


@costs(3)
def attains(v: Vectors, x: Value, extreme: Value) -> Value:
    """Whether it is the greatest or the least of its kind, as any NaN is."""
    return (x == extreme) | (x != x) if x.dtype.kind == "f" else x == extreme


@costs(12)
def magnitude(v: Vectors, real: Value, imaginary: Value) -> Value:
    """The squares of very large and very small parts need float64."""
    squares = v.multiply_add(real, real, imaginary * imaginary)
    usual = (squares < np.inf) & ((squares > 2.0**-100) | (v.abs(real) + v.abs(imaginary) == 0))
    result = v.sqrt(squares)

    def widely() -> list[Value]:
        a, b = real.to(F64), imaginary.to(F64)
        return [v.where(usual, result, v.sqrt(a * a + b * b).to(result.dtype))]

    return v.amended(v.any(~usual), [result], widely)[0]


@costs(2)
def formula(v: Vectors, *arguments: Any) -> Value:
    *values, name, attributes = arguments
    operator = lookup(name).having(dict(attributes))
    assert isinstance(operator, Elementwise)
    return operator.formula(v, *values)


@costs(20)
def long_formula(v: Vectors, *arguments: Any) -> list[Value]:
    """Several vectors as one, which interleaves their long chains of dependent instructions."""
    *columns, name, attributes = arguments
    results = []
    for start in range(0, len(columns[0]), _ABREAST):
        joined = [v.join(column[start : start + _ABREAST]) for column in columns]
        results += formula(v, *joined, name, attributes).parts(columns[0][0].lanes)
    return results


@costs(8)
def look_up(v: Vectors, tables: Sequence[Table], indices: Sequence[Level], zero: int) -> list[Level]:
    """Through a table of 256 bytes. `zero` is the index of real zero."""
    table, results = tables[0], []
    assert table.zero is not None
    for start in range(0, len(indices), 4):
        some = levels.stored(v, indices[start : start + 4], U8, zero)
        found = v.look_up(table.pointer.view(U8), v.join(some + some[-1:] * (4 - len(some))))
        results += found.view(table.pointer.dtype).parts(some[0].lanes)[: len(some)]
    return [Stored(result, table.zero) for result in results]


@costs(12)
def falling_exp(v: Vectors, column: Sequence[Value]) -> list[Value]:
    return v.falling_exp(v.join(column)).parts(column[0].lanes)


TOGETHER.update((long_formula, look_up, falling_exp))


@costs(3)
def gather(v: Vectors, table: Table, offsets: Value) -> Any:
    """The offsets must be in range, unless the table says how far it reaches."""

    def within(offsets: Value) -> Value:
        return v.minimum(v.maximum(offsets, 0), table.reach - 1) if table.reach else offsets

    if isinstance(offsets, Uniform):
        return table.load(table.pointer + within(offsets.scalar))
    offsets = within(offsets)
    if table.stride:
        offsets += v.constants([min(lane, table.used - 1) * table.stride for lane in range(table.lanes)], I32)
    dtype = table.pointer.dtype
    found = v.gather(table.pointer.view(U8 if dtype == BOOL else dtype), offsets, table.used)
    return from_memory(found, dtype, table.zero)


@costs(16)
def tabulated(v: Vectors, table: Table, index: Value) -> Any:
    """As `gather`, where the lanes are known to differ."""
    return gather(v, table, index)


@costs(8)
def checked(v: Vectors, index: Value, fault: Table, number: Value, size: int) -> Value:
    """An index, as int32. One that is out of range reads element 0 and makes the run fail."""
    inside = (index >= 0) & (index < size)
    return v.where(required(v, inside, inside, fault, number), index, 0).to(I32)


@costs(4)
def required(v: Vectors, x: Value, holds: Value, fault: Table, number: Value) -> Value:
    """`x`. Unless the condition holds in every lane, the run fails with the message of this number."""
    counted = v.constants([lane < fault.used for lane in range(fault.lanes)], BOOL)
    with v.when(v.any(~holds & counted)):
        fault.pointer[0] = number.part(0, 1).to(I64)
    return x


@costs(12)
def average(v: Vectors, total: Value, count: Value, zero: int) -> Level:
    """away(sum / count) on the model's stored values, from the sum of levels, in the type of `count`."""
    raw = total.to(count.dtype) + count * zero
    # These whole numbers are so small that a float32 quotient never rounds up to the next.
    divide = (lambda a, b: v.floor(a / b)) if count.dtype.kind == "f" else v.floor_divide
    size = divide(v.abs(raw) + divide(count, 2), count)
    return Stored(v.where(raw < 0, -size, size).to(I32), zero)


def field(v: Vectors, x: Value, shift: int, mask: int) -> Value:
    return x.to(I32) >> shift & mask


def keyed(v: Vectors, x: Value, place: Value, bits: int) -> Value:
    return x << bits | place


def key_place(v: Vectors, key: Value, bits: int, flipped: bool) -> Value:
    return (~key if flipped else key) & (1 << bits) - 1


@costs(12)
def symmetric_steps(v: Vectors, largest: Value) -> Value:
    """As in `arithmetic.quantize_blocks`."""
    return 127 / v.at_least(largest, arithmetic.LEAST_RANGE) + (largest - largest)


@costs(12)
def steps_per_unit(v: Vectors, least: Value, greatest: Value) -> Value:
    """This and the next two are `arithmetic.quantize_rows`."""
    span = v.maximum(greatest, 0) - v.minimum(least, 0)
    return v.where(span == 0, 1, 255 / span) + (span - span)


@costs(12)
def row_zero_point(v: Vectors, least: Value, greatest: Value, per_unit: Value) -> Value:
    low, high = v.minimum(least, 0) * per_unit, v.maximum(greatest, 0) * per_unit
    return v.round(v.clamp(v.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high), -128, 127))


@costs(5)
def quantize_row(v: Vectors, x: Value, per_unit: Value, zero: Value) -> Level:
    return Stored(v.minimum(v.maximum(v.round(x * per_unit) + zero, -128), 127), 0)
