"""The kernel for one expression of each element: arithmetic, tables, copies and gathers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from atoll.devices.cpu.generating.kernels.patch import BLOCK, GROUP, Patch, VectorSite, cover
from atoll.devices.cpu.generating.targets import CACHE_LINE, Vectors
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling, placed
from atoll.devices.fusion.language import Index
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View
from atoll.graph import Shape

PER_CYCLE = 2.5  # Vector instructions.
_LONG_RECIPE = 48  # Instructions, past which unrolling only adds code.


class Walk(NamedTuple):
    """How a loop nest covers its axes: vectors along `axis`, and `rows` of them at once along `across`."""

    axis: int
    lanes: int
    length: int  # Elements along `axis` in one turn.
    across: int = -1
    rows: int = 1

    def turns(
        self, v: Vectors, shape: Shape, stops: Mapping[int, Index] = {}
    ) -> Iterator[tuple[list[Index], Patch]]:
        across = shape[self.across] if self.rows > 1 else 1
        outer = [axis for axis in range(len(shape)) if axis not in (self.axis, self.across)]
        with v.loops([stops.get(axis, shape[axis]) for axis in outer]) as loop:
            indices = dict(zip(outer, loop.index, strict=True))
            for row, rows in v.tiles(across, self.rows, True, stops.get(self.across)):
                for start, length in v.tiles(shape[self.axis], self.length, True, stops.get(self.axis)):
                    sites = [
                        VectorSite(((self.axis, first), (self.across, shift)), count)
                        for shift in range(rows)
                        for first, count in cover(length, self.lanes, overlap=True)
                    ]
                    position = placed(len(shape), {**indices, self.across: row, self.axis: start})
                    yield position, Patch(v, self.axis, sites, self.lanes)

    def vectors(self, shape: Shape) -> int:
        along = ceiling(shape[self.axis], self.length) * ceiling(self.length, self.lanes)
        return math.prod(shape) // shape[self.axis] * along


def walk_along(shape: Shape, axis: int, lanes: int, vectors: int = GROUP) -> Walk:
    """About so many vectors a turn, with little work repeated at the ends."""
    size = shape[axis]
    if size > (vectors + 1) * lanes:
        best = min(range(vectors, 0, -1), key=lambda count: ceiling(size, count * lanes) * (count + 1))
        return Walk(axis, lanes, best * lanes)
    others = [other for other in range(len(shape)) if other != axis and shape[other] > 1]
    rows = min(vectors // ceiling(size, lanes), shape[others[-1]]) if others else 1
    return Walk(axis, lanes, size, others[-1], rows) if rows > 1 else Walk(axis, lanes, size)


def access_cost(operands: Sequence[Any], axis: int, lanes: int) -> float:
    """Instructions, beyond one each, to move a vector along an axis to or from all of the operands."""
    count = min(operands[0].shape[axis], lanes)
    strides = [abs(operand.strides[axis]) for operand in operands]
    return sum(0 if stride <= 1 else 2 * count for stride in strides)


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    recipe: Recipe
    stops_early = True

    def with_another_axis(self) -> Kernel:
        return replace(self, free=self.free + 1)

    def _walk(self, lanes: int, operands: Sequence[Any], widest: int) -> tuple[float, Walk]:
        shape, size = operands[-1].shape, instructions(self.recipe) + 1
        vectors = GROUP if size < _LONG_RECIPE else 2 if size < 2 * _LONG_RECIPE else 1
        choices = []
        for axis in range(len(shape)):
            extra = access_cost(operands, axis, lanes)
            wide = lanes
            while (
                len(self.recipe.steps) == 1
                and not extra
                and wide * widest < 4 * lanes
                and 2 * wide <= shape[axis]
            ):
                wide *= 2  # A copy of a narrow type can fill the registers.
            walk = walk_along(shape, axis, wide, 1 if extra else vectors)
            choices.append((walk.vectors(shape) * (size + extra), walk))
            for across in range(len(shape)) if extra else ():
                choices += self._turning(lanes, operands, widest, axis, across)
        return min(reversed(choices), key=lambda choice: choice[0])

    def _turning(
        self, lanes: int, operands: Sequence[Any], widest: int, axis: int, across: int
    ) -> Iterator[tuple[float, Walk]]:
        """Walks that take several rows at once, where an operand's vectors lie across the others'."""
        out, size = operands[-1], instructions(self.recipe) + 1
        shape, extra = out.shape, access_cost(operands, axis, lanes)
        length, rows = shape[axis], shape[across]
        if 1 < rows == out.strides[axis] <= GROUP and out.strides[across] == 1 and length >= lanes:
            walk = Walk(axis, lanes, lanes, across, rows)  # `Patch.store` interleaves them.
            yield walk.vectors(shape) * (size + extra - 2 * lanes + rows), walk
        turned = [operand for operand in operands[:-1] if operand.strides[across] == 1]
        if not turned or across == axis:
            return
        if min(length, rows) >= lanes and size < _LONG_RECIPE:
            walk = Walk(axis, lanes, lanes, across, lanes)
            left = extra - access_cost(turned, axis, lanes) + 4 * len(turned)
            yield walk.vectors(shape) * (size + left), walk
        copies = len(self.recipe.steps) == 1 and out.strides[axis] == 1
        if copies and widest < 4 and length * widest >= CACHE_LINE and rows * widest >= BLOCK:
            line = CACHE_LINE // widest
            walk = Walk(axis, line, line, across, BLOCK // widest)
            yield walk.vectors(shape) * (size + 4 + CACHE_LINE / lanes), walk

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return self._walk(target.lanes, views, max(view.dtype.itemsize for view in views))[0] / PER_CYCLE

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        _, walk = self._walk(v.lanes, operands, max(operand.pointer.dtype.itemsize for operand in operands))
        for position, patch in walk.turns(v, operands[-1].shape, operands[-1].stops):
            here = [operand.at(position) for operand in operands]
            patch.store(here[-1], patch.evaluate(self.recipe, here))
