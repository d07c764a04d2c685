"""The vector language on one GPU thread. A vector is a few neighbouring values in its own registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from atoll.devices.cuda.cards import CHUNK, WARP
from atoll.devices.fusion.language import F32, I8, I32, U32, Index, Pointer, Value, ir
from atoll.devices.fusion.vectors import Vectors

_SHARED = 3  # LLVM's number for the memory that a block's threads share.


class Pascal(Vectors):
    """A kernel whose parameters are addresses."""

    triple = "nvptx64-nvidia-cuda"
    processor = "sm_61"
    features: ClassVar[tuple[str, ...]] = ("ptx60",)
    aligned = True
    tensor_cores: ClassVar[bool] = False

    def __init__(self, module: ir.Module, name: str, parameters: int, threads: int) -> None:
        super().__init__(module, name, parameters)
        note = f"!{len(module.globals)}"  # LLVM gathers all that are given under one name.
        limit = f'!{{{self.function.address}, !"maxntidx", i32 {threads}}}'
        module.globals[note] = f"{note} = {limit}\n!nvvm.annotations = !{{{note}}}"
        self.thread, self.block = (
            self.intrinsic(f"llvm.nvvm.read.ptx.sreg.{register}.x", dtype=U32, lanes=1)
            for register in ("tid", "ctaid")
        )
        self.number = self.block * threads + self.thread  # Among all of the kernel's threads.

    def _declared(self, module: ir.Module, name: str, parameters: int) -> ir.Function:
        function = ir.Function(module, name, ir.VOID, [ir.ADDRESS] * parameters)
        function.linkage = "ptx_kernel"
        return function

    def finish(self, result: object = None) -> None:
        self.function.end("ret void")

    def wait(self) -> None:
        """Before this, a kernel may read only constants, since the one before it may still be running."""

    def barrier(self) -> None:
        self.effect("llvm.nvvm.barrier0")

    def shared(self, count: int, dtype: np.dtype) -> Pointer:
        known, space = self.function.module.globals, f"addrspace({_SHARED})"
        name = f"@shared{len(known)}"
        known[name] = f"{name} = internal {space} global [{count * dtype.itemsize} x i8] undef, align {CHUNK}"
        memory = ir.Term(f"ptr {space}", name)
        return Pointer(self, self.function.convert("addrspacecast", memory, ir.ADDRESS), dtype)

    def exchanged(self, value: Value, distance: int) -> Value:
        """What the thread holds whose place in the warp differs from this one's in the bits of `distance`."""
        words = (value.to(I32) if value.dtype.itemsize < 4 else value.view(I32)).parts(1)
        everyone, flip, last = (self.constant(number, I32) for number in (-1, distance, WARP - 1))
        found = self.join(
            [self.intrinsic("llvm.nvvm.shfl.sync.bfly.i32", everyone, word, flip, last) for word in words]
        )
        return found.to(value.dtype) if value.dtype.itemsize < 4 else found.view(value.dtype)

    def bounded(self, index: Index, count: int) -> Index:
        """An index, moved back if it lies past the end."""
        return self.minimum(index, count - 1) if isinstance(index, Value) else min(index, count - 1)

    def constants(self, numbers: Sequence[float], dtype: np.dtype) -> Value:
        return self.constant(numbers[0], dtype) if len(numbers) == 1 else super().constants(numbers, dtype)

    def gathered(self, scalars: Sequence[Value], lanes: int) -> Value:
        return scalars[0] if lanes == 1 else super().gathered(scalars, lanes)

    def clamp(self, x: Value, low: float, high: float) -> Value:
        if x.dtype != F32:
            return super().clamp(x, low, high)
        raised = self.overloaded("llvm.maxnum", *self.alike(x, low))
        return self.overloaded("llvm.minnum", *self.alike(raised, high))

    def round(self, x: Value) -> Value:
        return self.join([self.intrinsic("llvm.nvvm.f2i.rn", lane, dtype=I32) for lane in x.parts(1)])

    def narrow(
        self, values: Sequence[Value], dtype: np.dtype, add: int, low: int, high: int, short: bool = False
    ) -> list[Value]:
        return [self.minimum(self.maximum(value + add, low), high).to(dtype) for value in values]

    def multiply_word(self, total: Value, word: Value, weights: Value, inputs: np.dtype) -> Value:
        """Add the product of two floats, or those of four bytes of type `inputs` with four signed ones."""
        if inputs == F32:
            return self.multiply_add(word, weights, total)
        return self.intrinsic(f"llvm.nvvm.idp4a.{_sign(inputs)}.s", word, weights, total)

    def multiply_tile(
        self, sums: Sequence[Value], rows: Sequence[Value], column: Sequence[Value], inputs: np.dtype
    ) -> list[Value]:
        """With the rest of the warp, multiply 16 x 32 bytes by 32 x 8, as PTX's `mma.m16n8k32` lays them out.

        A thread gives two words of two rows, word by word, and two words of a column. It holds two sums of
        each of its rows, row by row.
        """
        raise NotImplementedError

    def _mma(
        self, shape: str, inputs: np.dtype, factors: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        kind = f"{{{', '.join(['i32'] * len(sums))}}}"
        results = self._call_named(
            f"llvm.nvvm.mma.{shape}.row.col.{'s8' if inputs == I8 else 'u8.s8'}", kind, [*factors, *sums]
        )
        return [total.computed(f"extractvalue {results}, {place}") for place, total in enumerate(sums)]


def _sign(dtype: np.dtype) -> str:
    return "s" if dtype == I8 else "u"


class Turing(Pascal):
    processor = "sm_75"
    features = ("ptx65",)
    tensor_cores = True

    def multiply_tile(
        self, sums: Sequence[Value], rows: Sequence[Value], column: Sequence[Value], inputs: np.dtype
    ) -> list[Value]:
        halves = [list(sums[:2]), list(sums[2:])]
        for place, word in enumerate(rows):
            halves[place % 2] = self._mma("m8n8k16", inputs, [word, column[place // 2]], halves[place % 2])
        return halves[0] + halves[1]


class Ampere(Turing):
    processor = "sm_80"
    features = ("ptx70",)

    def multiply_tile(
        self, sums: Sequence[Value], rows: Sequence[Value], column: Sequence[Value], inputs: np.dtype
    ) -> list[Value]:
        return self._mma("m16n8k32", inputs, [*rows, *column], sums)


class Hopper(Ampere):
    processor = "sm_90"
    features = ("ptx78",)

    def wait(self) -> None:
        # The next kernel may then start, and read its weights while this one works. Let go any sooner,
        # many would start, and crowd this one out.
        for action in ("wait", "launch_dependents"):
            self.function.assembly(f"griddepcontrol.{action};", "~{memory}", [])


TARGETS: dict[int, type[Pascal]] = {61: Pascal, 75: Turing, 80: Ampere, 90: Hopper}
