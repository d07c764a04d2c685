"""64-bit Arm: plain NEON, as in a Raspberry Pi 4, and NEON with the dot product, as in a Pi 5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from atoll.devices.fusion.language import F32, I8, I16, I32, Pointer, Value
from atoll.devices.fusion.language.code import suffix
from atoll.devices.fusion.vectors import Multiplier, Vectors
from atoll.system.processor import ARM_TRIPLE


class Neon(Vectors):
    triple = ARM_TRIPLE
    features: ClassVar[tuple[str, ...]] = ("neon",)
    registers = 32
    register_class, register_prefix = "w", "v"
    half_floats = True
    exact_extremes = True
    table_steps = 8
    slow_conversions = True  # A Cortex-A76 converts one vector in the time that it adds four.

    stored_bytes = I8
    floats = Multiplier(F32, F32, 1, by_lane=True)
    words = Vectors.words._replace(by_lane=True)
    shorts = Multiplier(I16, I16, 1, cycles=1, by_lane=True)
    # A Cortex-A72 multiplies eight bytes as fast as four shorts. 128 times 255 fits in their 16-bit sums.
    # There is no chain: the inputs are signed, so weights of opposite signs would add up too.
    small_bytes = (Multiplier(I8, I8, 4, budget=255, cycles=2.3, latency=2, temporaries=5),)

    def dots(self, sums: Sequence[Value], factors: Sequence[Sequence[tuple[Value, Value]]]) -> list[Value]:
        if self.bytes or factors[0][0][0].dtype != I8:
            return super().dots(sums, factors)
        results = []
        for total, [(inputs, weights)] in zip(sums, factors, strict=True):
            halves = zip(inputs.parts(8), weights.parts(8), strict=True)
            products = [self.intrinsic("llvm.aarch64.neon.smull.v8i16", *half, dtype=I16) for half in halves]
            pairs = self.overloaded("llvm.aarch64.neon.addp", *products)
            results.append(
                total + self.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", pairs, dtype=I32, lanes=4)
            )
        self.pin(results)
        return results

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if inputs.dtype != I16:
            return super().dot(sums, inputs, weights)
        return sums + self.intrinsic("llvm.aarch64.neon.smull.v4i32", weights, inputs, dtype=I32)

    def pack(self, a: Value, b: Value, dtype: np.dtype) -> Value:
        name = f"llvm.aarch64.neon.{'sqxtun' if dtype.kind == 'u' else 'sqxtn'}.{suffix(dtype, a.lanes)}"
        return self.join([self.intrinsic(name, half, dtype=dtype) for half in (a, b)])

    def round(self, x: Value) -> Value:
        return self.intrinsic("llvm.aarch64.neon.fcvtns.v4i32.v4f32", x, dtype=I32)

    def minimum(self, a: Value | float, b: Value | float) -> Value:
        a, b = self.alike(a, b)
        return self.overloaded("llvm.minimum", a, b) if a.dtype.kind == "f" else super().at_most(a, b)

    def maximum(self, a: Value | float, b: Value | float) -> Value:
        a, b = self.alike(a, b)
        return self.overloaded("llvm.maximum", a, b) if a.dtype.kind == "f" else super().at_least(a, b)

    def at_most(self, x: Value | float, bound: Value | float) -> Value:
        return self.minimum(x, bound)

    def at_least(self, x: Value | float, bound: Value | float) -> Value:
        return self.maximum(x, bound)

    def look_up(self, table: Pointer, indices: Value) -> Value:
        result = self.constant(0, indices.dtype, 16)
        for start in range(0, 256, 64):  # tbx leaves a lane alone if its index is past the four registers.
            rows = [(table + start + offset).load(16) for offset in range(0, 64, 16)]
            result = self.intrinsic("llvm.aarch64.neon.tbx4.v16i8", result, *rows, indices - start)
        return result

    def relax(self) -> None:
        self.effect("llvm.aarch64.hint", self.constant(1, I32))  # yield


class NeonDot(Neon):
    features = ("neon", "dotprod")
    shuffles_bytes = True
    bytes = Multiplier(I8, I8, 4, latency=2, by_lane=True)

    def offset_integers(self, stored: Value, add: int) -> Value:
        if stored.dtype != I8 or stored.lanes != self.lanes:
            return super().offset_integers(stored, add)
        identity = self.constants(np.eye(4, dtype=int).ravel().tolist(), I8)  # It widens in one instruction.
        return self.dot(self.constant(add, I32, 4), stored.view(I32).splat(4).view(I8), identity)

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if inputs.dtype != I8:
            return super().dot(sums, inputs, weights)
        return self.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, weights, inputs)
