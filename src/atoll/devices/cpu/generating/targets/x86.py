"""x86-64, from what every such processor has up to AVX-512."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from atoll.devices.fusion.language import F32, I8, I16, I32, U8, Pointer, Value
from atoll.devices.fusion.language.mathematics import ROUNDER
from atoll.devices.fusion.vectors import Multiplier, Vectors
from atoll.system.processor import X86_TRIPLE

_FLUSH_RESULTS_AND_OPERANDS = 0x8040  # The FTZ and DAZ bits of MXCSR.


class Sse2(Vectors):
    triple = X86_TRIPLE
    processor = "x86-64"
    register_class, register_prefix = "x", "xmm"

    floats = Multiplier(F32, F32, 1, temporaries=4)
    words = Multiplier(I32, I32, 1, cycles=3, latency=1, temporaries=3)
    shorts = Multiplier(I16, I16, 2, cycles=0.62, latency=1, temporaries=4)

    def _sized(self, name: str) -> str:
        return f"llvm.x86.{ {4: 'sse2.%s', 8: 'avx2.%s', 16: 'avx512.%s.512'}[self.lanes] % name }"

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        result = super().dot(sums, inputs, weights)
        self.pin([result])  # With no fused instruction, LLVM would make all the products first.
        return result

    def dots(self, sums: Sequence[Value], factors: Sequence[Sequence[tuple[Value, Value]]]) -> list[Value]:
        dtype = factors[0][0][0].dtype
        if dtype.itemsize == 4 or self.bytes:
            return super().dots(sums, factors)
        if dtype == U8:
            ones, name = self.constant(1, I16, 2 * self.lanes), self._sized("pmadd.ub.sw")
            halves = [
                [self.intrinsic(name, *pair, dtype=I16, lanes=ones.lanes) for pair in chain]
                for chain in factors
            ]
            factors = [[(sum(chain[1:], chain[0]), ones)] for chain in halves]
        # Multiplications side by side keep the additions from taking their ports.
        products = [self._pairs(*pair) for [pair] in factors]
        self.pin(products)
        results = [total + product for total, product in zip(sums, products, strict=True)]
        self.pin(results)
        return results

    def _pairs(self, inputs: Value, weights: Value) -> Value:
        return self.intrinsic(self._sized("pmadd.wd"), inputs, weights, dtype=I32, lanes=self.lanes)

    def pack(self, a: Value, b: Value, dtype: np.dtype) -> Value:
        name = {I16: "packssdw", I8: "packsswb", U8: "packuswb"}[dtype] + (".128" if self.lanes == 4 else "")
        return self.intrinsic(self._sized(name), a, b, dtype=dtype, lanes=2 * a.lanes)

    def round(self, x: Value) -> Value:
        return self.intrinsic("llvm.x86.sse2.cvtps2dq", x, dtype=I32)

    def rint(self, x: Value) -> Value:
        size, whole = self.abs(x), 2.0 ** np.finfo(x.dtype).nmant  # From here up, every float is an integer.
        return self.where(size < whole, self.copysign(size + whole - whole, x), x)

    def rint_small(self, x: Value) -> Value:
        return x + ROUNDER - ROUNDER

    def floor(self, x: Value) -> Value:
        nearest = self.rint(x)
        return self.where(nearest > x, nearest - 1, nearest)

    _modes: Pointer | None = None  # While it flushes: the caller's modes, and then its own.

    @contextmanager
    def flushing(self, wanted: bool) -> Iterator[None]:
        outer = self._modes
        if wanted:
            modes = self.local(0).view(I32)
            self._modes = outer or modes
            self.effect("llvm.x86.sse.stmxcsr", modes)
            modes[1] = modes[0] | _FLUSH_RESULTS_AND_OPERANDS
            self.effect("llvm.x86.sse.ldmxcsr", modes + 1)
        yield
        if wanted:
            self.effect("llvm.x86.sse.ldmxcsr", modes)
        self._modes = outer  # Code after this may be reached without it, and would load unset modes.

    @contextmanager
    def unflushed(self) -> Iterator[None]:
        if self._modes:
            self.effect("llvm.x86.sse.ldmxcsr", self._modes)
        yield
        if self._modes:
            self.effect("llvm.x86.sse.ldmxcsr", self._modes + 1)

    def relax(self) -> None:
        self.effect("llvm.x86.sse2.pause")


class Avx2(Sse2):
    features: ClassVar[tuple[str, ...]] = ("avx2", "fma", "f16c", "bmi", "bmi2")
    lanes = 8
    half_floats = True
    floats = Multiplier(F32, F32, 1)
    words = Vectors.words
    shorts = Sse2.shorts._replace(temporaries=1)
    # pmaddubsw saturates at 16 bits, which 255 times 128 cannot reach.
    small_bytes = (
        Multiplier(U8, I8, 4, chain=1, budget=128, cycles=1.05, latency=1, temporaries=2),
        Multiplier(U8, I8, 4, chain=2, budget=128, cycles=0.85, latency=1, temporaries=3),
    )

    dot, rint, rint_small, floor = Vectors.dot, Vectors.rint, Vectors.rint_small, Vectors.floor

    def round(self, x: Value) -> Value:
        return self.intrinsic("llvm.x86.avx.cvt.ps2dq.256", x, dtype=I32)

    @classmethod
    def arrange_table(cls, table: np.ndarray) -> np.ndarray:
        rows = table.reshape(2, 8, 16).copy()
        rows[:, :-1] ^= table.reshape(2, 8, 16)[:, 1:]
        return np.tile(rows, cls.lanes // 4).ravel()

    def look_up(self, table: Pointer, indices: Value) -> Value:
        # pshufb reads a row of 16, or gives 0 for an index with its top bit set. Adding 16s sets that bit
        # for all rows before an index's own, so the rest, each stored xor the next, fold to its entry.
        low, halves = indices & 127, []
        selectors = [low + 16 * (7 - row) for row in range(8)]
        for half in range(2):
            total = self.constant(0, U8, indices.lanes)
            for row, selector in enumerate(selectors):
                entries = (table + (8 * half + row) * indices.lanes).load(indices.lanes)
                total ^= self.intrinsic(self._sized("pshuf.b"), entries, selector)
            halves.append(total)
        return self.where(indices.view(I8) < 0, halves[1], halves[0])


class AvxVnni(Avx2):
    # Unless it is told that vpdpwssd is fast, LLVM splits it into a multiplication and an addition.
    features = (*Avx2.features, "fast-dpwssd", "avxvnni")
    shorts = Multiplier(I16, I16, 2, latency=5)
    bytes = Multiplier(U8, I8, 4, latency=5)

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if inputs.lanes == sums.lanes:
            return super().dot(sums, inputs, weights)
        name = "vpdpwssd" if inputs.dtype == I16 else "vpdpbusd"
        words = inputs.view(I32), weights.view(I32)  # LLVM before 22 takes only words.
        return self.intrinsic(f"llvm.x86.avx512.{name}.{32 * self.lanes}", sums, *words)


class Avx512Vnni(AvxVnni):
    features = (*Avx2.features, "fast-dpwssd", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    lanes = 16
    registers = 32
    register_class = "v"

    def round(self, x: Value) -> Value:
        unused, every_lane = self.constant(0, I32, self.lanes), self.constant(-1, I16)
        current_mode = self.constant(4, I32)
        return self.intrinsic(
            "llvm.x86.avx512.mask.cvtps2dq.512", x, unused, every_lane, current_mode, dtype=I32
        )


class Avx512Vbmi(Avx512Vnni):
    features = (*Avx512Vnni.features, "avx512vbmi", "avx512vbmi2")
    wide_shuffles = True
    table_steps = 3

    @classmethod
    def arrange_table(cls, table: np.ndarray) -> np.ndarray:
        return table

    def look_up(self, table: Pointer, indices: Value) -> Value:
        a, b, c, d = ((table + start).load(64) for start in range(0, 256, 64))
        name = "llvm.x86.avx512.vpermi2var.qi.512"  # Picks from two registers, by the low seven bits.
        return self.where(
            indices.view(I8) < 0, self.intrinsic(name, c, indices, d), self.intrinsic(name, a, indices, b)
        )
