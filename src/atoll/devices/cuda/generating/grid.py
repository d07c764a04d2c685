"""What the GPU's kernels share: their operands, and how a thread finds its part of one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from atoll.devices.cuda.cards import CHUNK
from atoll.devices.cuda.generating.threads import Pascal
from atoll.devices.fusion import levels, steps
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Layout
from atoll.devices.fusion.language import BOOL, I32, U8, Index, Pointer, Value
from atoll.devices.fusion.recipes import follow
from atoll.devices.fusion.views import merged_axes
from atoll.graph import Shape

LONGEST = 2**31 - 1  # Threads are numbered, and elements within an operand, in 32 bits.


class Argument(NamedTuple):
    """All of an operand that code depends on."""

    layout: Layout
    alignment: int  # Bytes, up to `CHUNK`.
    constant: bool


@dataclass(frozen=True)
class Grid(Kernel):
    """A kernel that `blocks` of `threads` run. The last axis of each operand lies in one thread's vector."""

    blocks: int
    threads: int

    def write(self, v: Pascal, operands: Sequence[Access]) -> None:
        raise NotImplementedError


def quotient(index: Index, divisor: int) -> Index:
    return index / divisor if isinstance(index, Value) else index // divisor


class Access(NamedTuple):
    """An operand, along the axes on which a thread has not yet chosen its place."""

    pointer: Pointer
    axes: Sequence[tuple[int, int]]
    alignment: int
    argument: Argument

    @classmethod
    def of(cls, v: Pascal, place: int, argument: Argument) -> Access:
        layout = argument.layout
        pointer = Pointer(v, v.function.arguments[place], layout.dtype)
        return cls(
            pointer, list(zip(layout.shape, layout.strides, strict=True)), argument.alignment, argument
        )

    @property
    def shape(self) -> Shape:
        return tuple(size for size, _ in self.axes)

    def at(self, index: Index, count: int = 1) -> Access:
        """At a row-major index into the first `count` axes."""
        runs, size = merged_axes(self.axes[:count]), self.pointer.dtype.itemsize
        offset: Index = 0
        for place, (length, stride) in enumerate(reversed(runs), 1):
            if stride:
                along = index % length if place < len(runs) else index
                offset = (along.to(I32) if isinstance(along, Value) else along) * stride + offset
            index = quotient(index, length)
        moves = [stride for _, stride in runs] if isinstance(offset, Value) else [offset]
        alignment = math.gcd(self.alignment, *(move * size for move in moves))
        return Access(self.pointer + offset, self.axes[count:], alignment, self.argument)

    def load(self, dtype: np.dtype) -> Value:
        """The bytes of a dense vector, as another type."""
        [(lanes, _)] = self.axes
        return self.pointer.view(dtype).load(
            lanes * self.pointer.dtype.itemsize // dtype.itemsize, self.alignment
        )

    def read(self, v: Pascal) -> object:
        """The vector as a recipe takes it."""
        [(lanes, stride)], layout = self.axes, self.argument.layout
        if layout.indexed:
            return steps.Table(self.pointer, stride, lanes, lanes, layout.zero, partial(self._read, v, 0))
        return self._read(v, self.alignment, self.pointer)

    def _read(self, v: Pascal, alignment: int, pointer: Pointer) -> object:
        [(lanes, stride)], dtype = self.axes, pointer.dtype
        pointer = pointer.view(U8 if dtype == BOOL else dtype)
        if stride == 1:
            value = pointer.load(lanes, alignment)
        elif stride == 0:
            value = pointer.load().splat(lanes)
        else:
            value = v.gathered([pointer[lane * stride] for lane in range(lanes)], lanes)
        return steps.from_memory(value, dtype, self.argument.layout.zero)

    def finish(self, v: Pascal, recipe: Recipe, values: Sequence[object], produced: Value | None) -> None:
        """Follow a recipe, and store its result here. The vector is dense."""
        [result], zero = evaluated(v, recipe, values, produced), self.argument.layout.zero
        if zero is not None:
            [result] = levels.stored(v, [result], self.pointer.dtype, zero)
        self.pointer.store(result.to(U8) if result.dtype == BOOL else result, self.alignment)


def evaluated(v: Pascal, recipe: Recipe, values: Sequence[object], produced: Value | None = None) -> list:
    return follow(v, recipe, lambda place: [values[place]], [produced])


def first_reads(v: Pascal, groups: Sequence[Sequence[Access]]) -> list[list[object]]:
    """Read the constants, wait for the kernel before, and read the rest. All are then on their way."""
    early = [[each.read(v) if each.argument.constant else None for each in group] for group in groups]
    v.wait()
    return [
        [each.read(v) if value is None else value for each, value in zip(group, values, strict=True)]
        for group, values in zip(groups, early, strict=True)
    ]


def alignment_of(offset: int) -> int:
    return math.gcd(offset, CHUNK)
