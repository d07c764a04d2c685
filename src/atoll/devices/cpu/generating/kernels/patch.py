"""A few vectors of a loop nest's turn: reading operands there, following a recipe, and storing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from atoll.devices.fusion import levels, steps
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Operand
from atoll.devices.fusion.language import BOOL, I8, I32, U8, Pointer, Value
from atoll.devices.fusion.recipes import follow
from atoll.devices.fusion.vectors import Vectors

GROUP = 4  # Vectors that are finished together. Four of int32 pack into one of bytes.
BLOCK = 16  # Bytes within which every target shuffles quickly.
_SHUFFLED_STRIDE = 4  # Up to here it pays to load the gaps too.


class VectorSite(NamedTuple):
    """One vector: how far along some axes it starts, and how many of its lanes are real."""

    shifts: tuple[tuple[int, int], ...]
    used: int

    def offset(self, operand: Operand) -> int:
        return sum(distance * operand.strides[axis] for axis, distance in self.shifts)


def cover(count: int, lanes: int, overlap: bool) -> list[tuple[int, int]]:
    """The start and length of vectors along an axis. With `overlap`, a short last one moves back."""
    if overlap and count >= lanes:
        return [(min(start, count - lanes), lanes) for start in range(0, count, lanes)]
    return [(start, min(lanes, count - start)) for start in range(0, count, lanes)]


def _words(pointer: Pointer, places: Sequence[tuple[int, int]]) -> list[Value]:
    """Four bytes at each place. LLVM widens and narrows them on Arm, unless they are loaded as words."""
    first = places[0][0]
    if len(places) in (2, GROUP) and all(at == first + 4 * number for number, (at, _) in enumerate(places)):
        return (pointer + first).load(4 * len(places)).parts(4)
    return [(pointer + at).view(I32).load().view(pointer.dtype) for at, _ in places]


class Patch:
    """Vectors along one axis, at constant distances from the operands' pointers.

    Nothing is read or written outside the real lanes, so the caller's arrays need no padding.
    """

    def __init__(self, v: Vectors, axis: int, sites: Sequence[VectorSite], lanes: int = 0) -> None:
        self.v, self.axis, self.sites, self.lanes = v, axis, sites, lanes or v.lanes

    def _read(self, pointer: Pointer, stride: int, count: int, zero: int | None) -> Any:
        v, lanes, dtype = self.v, self.lanes, pointer.dtype
        pointer = pointer.view(U8 if dtype == BOOL else dtype)
        if stride == 0:
            scalar = pointer.load()
            uniform = steps.Uniform(v, scalar.splat(lanes).ir, scalar.dtype, lanes)
            uniform.scalar = scalar
            value: Value = uniform
        elif stride == 1 or lanes == 1:
            value = pointer.load(count).padded(lanes)
        elif abs(stride) <= _SHUFFLED_STRIDE and count == lanes:
            first = min(stride * (lanes - 1), 0)
            starts = [first + start for start, _ in cover(abs(stride) * (lanes - 1) + 1, lanes, True)]
            held = [start + lane for start in starts for lane in range(lanes)]
            whole = v.join([(pointer + start).load(lanes) for start in starts])
            value = whole.shuffle([held.index(lane * stride) for lane in range(lanes)])
        else:
            value = v.gathered([pointer[lane * stride] for lane in range(count)], lanes)
        return steps.from_memory(value, dtype, zero)

    def load(self, operand: Operand) -> list[Any]:
        stride, zero, lanes = operand.strides[self.axis], operand.zero, self.lanes
        places = [(site.offset(operand), site.used) for site in self.sites]
        if operand.indexed:
            read = functools.partial(self._read, stride=stride, zero=zero)
            return [
                steps.Table(
                    operand.pointer + at,
                    stride,
                    n,
                    lanes,
                    zero,
                    functools.partial(read, count=n),
                    operand.reach,
                )
                for at, n in places
            ]
        size, dtype = len(places), operand.pointer.dtype
        square = size in (lanes, BLOCK // dtype.itemsize) and not lanes % size and size > 1
        if square and stride not in (0, 1) and places == [(places[0][0] + row, lanes) for row in range(size)]:
            pointer = (operand.pointer + places[0][0]).view(U8 if dtype == BOOL else dtype)
            columns = [(pointer + lane * stride).load(size) for lane in range(lanes)]
            turn = self.v.transpose_blocks if size * dtype.itemsize == BLOCK else self.v.transpose
            rows = turn([self.v.join(columns[first::size]) for first in range(size)])
            return [steps.from_memory(row, dtype, zero) for row in rows]
        whole = stride == 1 and all(used == lanes == 4 for _, used in places)
        if self.v.shuffles_bytes and whole and operand.pointer.dtype == I8:
            return [steps.from_memory(each, I8, zero) for each in _words(operand.pointer, places)]
        loaded = {
            place: self._read(operand.pointer + place[0], stride, place[1], zero)
            for place in dict.fromkeys(places)
        }
        return [loaded[place] for place in places]

    def evaluate(
        self, recipe: Recipe, operands: Sequence[Operand], produced: Sequence[Any] = ()
    ) -> list[Any]:
        return follow(self.v, recipe, lambda place: self.load(operands[place]), produced)

    def store(self, out: Operand, results: Sequence[Any]) -> None:
        v, pointer, stride = self.v, out.pointer, out.strides[self.axis]
        if out.zero is not None:
            values = levels.stored(v, results, pointer.dtype, out.zero)
        else:
            values = [value.to(U8) if value.dtype == BOOL else value for value in results]
        first = self.sites[0].offset(out)  # A few rows that together fill a run of memory are interleaved.
        places = [(site.offset(out), site.used) for site in self.sites]
        if stride > 1 and places == [(first + row, self.lanes) for row in range(stride)]:
            order = [row * self.lanes + lane for lane in range(self.lanes) for row in range(stride)]
            return (pointer + first).store(v.join(values).shuffle(order))
        runs: list[tuple[int, int, list[Value]]] = []
        for site, value in zip(self.sites, values, strict=True):
            offset = site.offset(out)
            if stride != 1:
                for lane in range(site.used):
                    (pointer + offset + lane * stride).store(value.part(lane, 1))
                continue
            start, count, held = runs[-1] if runs else (0, 0, [])
            narrow = (count + self.lanes) * value.dtype.itemsize <= 4 * v.lanes
            if held and narrow and offset == start + count and count == len(held) * self.lanes:
                runs[-1] = start, count + site.used, [*held, value]
            else:
                runs.append((offset, site.used, [value]))
        for start, count, held in runs:
            (pointer + start).store(v.join(held).part(0, count))

    def groups(self, produced: Sequence[Any] = ()) -> list[tuple[Patch, Sequence[Any]]]:
        """A few sites at a time, which bounds the registers that a recipe needs."""
        spans = [slice(start, start + GROUP) for start in range(0, len(self.sites), GROUP)]
        return [(Patch(self.v, self.axis, self.sites[span], self.lanes), produced[span]) for span in spans]

    def finish(self, recipe: Recipe, operands: Sequence[Operand], produced: Sequence[Any] = ()) -> None:
        """Follow a recipe and store its results in the last operand."""
        for patch, some in self.groups(produced):
            patch.store(operands[-1], patch.evaluate(recipe, operands, some))
