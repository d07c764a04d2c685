"""Every primitive in portable IR. These are their definitions, so a new target is right before it is fast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np

from atoll.devices.fusion.language import BOOL, F32, F64, I8, I16, I32, I64, U8, U32, Pointer, Value
from atoll.devices.fusion.language.doubles import Doubles
from atoll.devices.fusion.language.mathematics import ROUNDER
from atoll.devices.fusion.language.values import ir_type

ROUNDER_BITS = int(np.float32(ROUNDER).view(I32))


class Multiplier(NamedTuple):
    """One way to multiply and add: each 32-bit lane of the sums gains `group` products at once."""

    inputs: np.dtype
    weights: np.dtype
    group: int
    chain: int = 1  # Steps that it takes together.
    # If not 0, it first adds pairs of products in 16 bits, through the chain. That is exact only while the
    # positive weights of each such sum total no more than this, and the negative ones likewise.
    budget: int = 0
    cycles: float = 0.5  # From one to the next, where they are independent.
    latency: float = 4.0  # Until the sums can be used again.
    temporaries: int = 0  # Registers that it needs for itself.
    widest: int = 8  # Vectors in a tile.
    by_lane: bool = False  # Whether it can take its input from any lane of a register.
    fold: int = 1  # Neighbouring lanes that share a channel's group between them, and are added at the end.

    @property
    def sums(self) -> np.dtype:
        return F32 if self.inputs == F32 else I32


class Vectors(Doubles):
    triple: ClassVar[str]
    processor: ClassVar[str] = "generic"
    features: ClassVar[tuple[str, ...]] = ()  # As LLVM names them.

    lanes: ClassVar[int] = 4  # Of 32 bits.
    registers: ClassVar[int] = 16
    register_class: ClassVar[str] = ""  # The letter by which inline assembly asks for a vector register.
    register_prefix: ClassVar[str] = ""  # And what comes before the number in such a register's name.
    half_floats: ClassVar[bool] = False  # Whether float16 widens in one instruction.
    exact_extremes: ClassVar[bool] = False  # Whether the `maximum` of floats is one instruction.

    # Whether going between integers and floats costs more than adding.
    slow_conversions: ClassVar[bool] = False
    shuffles_bytes: ClassVar[bool] = False  # Whether one instruction picks any bytes from two registers.
    wide_shuffles: ClassVar[bool] = False  # The same, where that is slower than a shift.
    table_steps: ClassVar[int] = 16  # What `look_up` costs for a vector of levels, in plain instructions.

    stored_bytes: ClassVar[np.dtype] = U8  # What 8-bit tensors are kept as: the inputs of its byte products.
    floats: ClassVar[Multiplier] = Multiplier(F32, F32, 1)
    words: ClassVar[Multiplier] = Multiplier(I32, I32, 1, cycles=1.5, latency=1, temporaries=1)
    shorts: ClassVar[Multiplier] = Multiplier(I16, I16, 1)
    bytes: ClassVar[Multiplier | None] = None
    small_bytes: ClassVar[
        tuple[Multiplier, ...]
    ] = ()  # Those with a budget, for where there is none without.

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """Add to each lane the products of its group of inputs and weights, wrapping and never saturating."""
        group = inputs.lanes // sums.lanes
        if group == 1:
            return self.multiply_add(inputs.to(sums.dtype), weights.to(sums.dtype), sums)
        products = inputs.to(I32) * weights.to(I32)
        return sum((products.shuffle(range(i, products.lanes, group)) for i in range(group)), sums)

    def dots(self, sums: Sequence[Value], factors: Sequence[Sequence[tuple[Value, Value]]]) -> list[Value]:
        """One line of a tile, in the order that suits the target. Each sum has a chain of factors."""
        results = list(sums)
        for place, chain in enumerate(factors):
            for inputs, weights in chain:
                results[place] = self.dot(results[place], inputs, weights)
        self.pin(results)
        return results

    def broadcasts(self, pointer: Pointer, product: Multiplier, count: int) -> Callable[[int], Value]:
        """A function that gives any of `count` consecutive groups of inputs, repeated in every lane."""
        if product.fold > 1:
            words, fold = pointer.view(F32), product.fold
            return lambda step: self.repeated((words + step * fold).load(fold)).view(pointer.dtype)
        unit = pointer.view(I32) if product.group > 1 else pointer
        if product.by_lane:
            # No load takes three, and LLVM would make the third early, with no register to keep it in.
            size = 2 if count == 3 else count
            loaded = functools.cache(lambda start: (unit + start).load(min(size, count - start)))
            return lambda step: (
                loaded(step - step % size).shuffle([step % size] * self.lanes).view(pointer.dtype)
            )
        return lambda step: unit[step].splat(self.lanes).view(pointer.dtype)

    def repeated(self, some: Value) -> Value:
        """A few floats, again and again through a vector."""
        if some.lanes == 2:
            return some.view(F64).splat(self.lanes // 2).view(F32)
        return some.shuffle([lane % some.lanes for lane in range(self.lanes)])

    def round(self, x: Value) -> Value:
        """To int32, ties to even. Below 2^31 in size, a large number may come out as another large one."""
        return (self.clamp(x, -(2.0**21), 2.0**21) + ROUNDER).view(I32) - ROUNDER_BITS

    def offset_integers(self, stored: Value, add: int) -> Value:
        """Narrower integers as int32, plus a constant."""
        return stored.to(I32) + add

    def rint_small(self, x: Value) -> Value:
        """`rint` of float32 below 2^22 in size."""
        return self.rint(x)

    def pack(self, a: Value, b: Value, dtype: np.dtype) -> Value:
        """Saturate two signed vectors into one of half the width, 128 bits of each in turn."""
        limits = np.iinfo(dtype)
        return self.minimum(self.maximum(_alternated(a, b), limits.min), limits.max).to(dtype)

    def narrow(
        self, values: Sequence[Value], dtype: np.dtype, add: int, low: int, high: int, short: bool = False
    ) -> list[Value]:
        """clamp(value + add, low, high) as an 8- or 16-bit type, for up to four vectors of int32.

        If they are `short`, only their low halves count.
        """

        def halved(a: Value, b: Value) -> Value:
            return _alternated(a, b).to(I16) if short else self.pack(a, b, I16)

        limits, together = np.iinfo(dtype), 4 // dtype.itemsize
        results = []
        for start in range(0, len(values), together):
            some = values[start : start + together]
            filled = [*some, *[some[-1]] * (together - len(some))]
            if add and dtype == I16:
                filled = [value + add for value in filled]
            packed = halved(filled[0], filled[1])
            if together == 4:
                halves = [packed, halved(filled[2], filled[3]) if len(some) > 2 else packed]
                if add:
                    halves = [self.overloaded("llvm.sadd.sat", *self.alike(half, add)) for half in halves]
                packed = self.pack(halves[0], halves[1], dtype)
            if low > limits.min:
                packed = self.maximum(packed, low)
            if high < limits.max:
                packed = self.minimum(packed, high)
            blocks = np.arange(packed.lanes).reshape(-1, together, 4)  # In the order that `pack` leaves.
            results += packed.shuffle(blocks.swapaxes(0, 1).ravel().tolist()).parts(self.lanes)[: len(some)]
        return results

    def gather(self, pointer: Pointer, indices: Value, count: int | None = None) -> Value:
        scalars = [pointer[indices.part(lane, 1)] for lane in range(count or indices.lanes)]
        return self.gathered(scalars, indices.lanes)

    @classmethod
    def arrange_table(cls, table: np.ndarray) -> np.ndarray:
        """256 bytes in the form that `look_up` reads."""
        return table

    def look_up(self, table: Pointer, indices: Value) -> Value:
        """Map a register of unsigned bytes through a table."""
        return self.gather(table, indices)

    def shift_in(self, word: Value, byte: Value) -> Value:
        """Drop each lane's lowest byte, and make the low byte of `byte` its highest."""
        return self.overloaded("llvm.fshr", *self.alike(byte.view(U32), word.view(U32), 8)).view(I32)

    def across(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce each of several vectors to one lane of the result, by halving all of them together."""
        width = values[0].lanes  # How many neighbouring lanes belong to one of the original vectors.
        values, count = list(values), len(values)
        while width > 1:
            width //= 2
            if len(values) % 2:
                values.append(values[-1])
            halves = np.arange(2 * values[0].lanes).reshape(-1, 2, width)
            values = [
                combine(
                    a.shuffle(halves[:, 0].ravel().tolist(), b), a.shuffle(halves[:, 1].ravel().tolist(), b)
                )
                for a, b in zip(values[::2], values[1::2], strict=True)
            ]
        assert len(values) == 1, count
        return values[0]

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """A square block, by rounds of interleaving that stay within 128 bits for as long as they can."""
        rows, size = list(rows), len(rows)
        for first, second, distance in _interleavings(size):
            for a in range(size):
                if not a & distance:
                    pair = rows[a], rows[a + distance]
                    rows[a], rows[a + distance] = (pair[0].shuffle(mask, pair[1]) for mask in (first, second))
        return [rows[a & ~3 | a >> 1 & 1 | (a & 1) << 1] for a in range(size)]

    def transpose_blocks(self, rows: Sequence[Value]) -> list[Value]:
        """Each 128 bits as a square block of its own, by interleaving the first rows with the last."""
        size, half = len(rows), len(rows) // 2
        low, high = np.arange(2 * rows[0].lanes).reshape(2, -1, 2, half).transpose(2, 1, 3, 0)
        masks, rows = (low.ravel().tolist(), high.ravel().tolist()), list(rows)
        for _ in range(size.bit_length() - 1):
            rows = [rows[a].shuffle(mask, rows[a + half]) for a in range(half) for mask in masks]
        return rows

    def prefetch(self, pointer: Pointer, nearest: bool = False) -> None:
        """Into the second cache, or the nearest."""
        read, level, data = (self.constant(flag, I32) for flag in (0, 2 + nearest, 1))
        self.effect("llvm.prefetch.p0", pointer.view(I8), read, level, data)

    def pin(self, values: Sequence[Value]) -> None:
        """Have these values computed by here, and nothing later begun. It changes no result.

        LLVM hoists loads until a full tile spills, and an empty volatile statement fences its scheduler.
        """
        if self.register_class:
            self.function.assembly(
                "", ",".join(self.register_class * len(values)), [each.ir for each in values]
            )

    def vacate(self) -> None:
        """Have no vector stay in its register past here. It changes no result.

        LLVM hoists the constants of a last step out of all loops, and then spills a full tile's sums instead.
        """
        if self.register_class:
            names = (f"~{{{self.register_prefix}{number}}}" for number in range(self.registers))
            self.function.assembly("", ",".join(names), [])

    @contextmanager
    def flushing(self, wanted: bool) -> Iterator[None]:
        """Code in which subnormal floats may count as zero, on processors that are very slow with them."""
        yield

    @contextmanager
    def unflushed(self) -> Iterator[None]:
        """Code within `flushing` that calls out, and so needs the caller's rules for floats."""
        yield

    def first_lane(self, condition: Value) -> Value:
        """The first in which it holds. There must be one, of 8, 16 or 32."""
        dtype = np.dtype(f"u{condition.lanes // 8}")
        bits = Value(self, self.function.convert("bitcast", condition.ir, ir_type(dtype)), dtype).to(I64)
        return self.intrinsic("llvm.cttz.i64", bits, self.constant(True, BOOL))

    def relax(self) -> None:
        """Tell the processor that this is a spin."""


def _alternated(a: Value, b: Value) -> Value:
    """128 bits of each in turn."""
    block = 16 // a.dtype.itemsize
    return a.shuffle(np.arange(2 * a.lanes).reshape(2, -1, block).swapaxes(0, 1).ravel().tolist(), b)


@functools.cache
def _interleavings(size: int) -> list[tuple[list[int], list[int], int]]:
    lanes = np.arange(2 * size)
    singles = lanes.reshape(2, -1, 2, 2).transpose(2, 1, 3, 0)
    rounds = [(singles, 1)]
    for bits in range(1, size.bit_length() - 1):
        rounds.append((lanes.reshape(2, -1, 2, 1 << bits).transpose(2, 1, 0, 3), 1 << bits))
    return [(order[0].ravel().tolist(), order[1].ravel().tolist(), distance) for order, distance in rounds]
