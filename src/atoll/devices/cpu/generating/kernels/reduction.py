"""The kernel that folds an expression over its inner axes: reductions, pools, and any sum of products."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE, Walk, access_cost, walk_along
from atoll.devices.cpu.generating.kernels.patch import GROUP, Patch, VectorSite, cover
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion import folds
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling, placed
from atoll.devices.fusion.language import BOOL, F64, I32, I64, Index, Value
from atoll.devices.fusion.levels import Stored
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View

_UNROLLED = 160  # Instructions that the innermost axis may take when written out in full.


def _flipped(x: Value) -> Value:
    """-x, in a form that LLVM does not move through the comparisons."""
    bits = I64 if x.dtype == F64 else I32
    return (x.view(bits) ^ np.iinfo(bits).min).view(x.dtype)


@dataclass(frozen=True)
class Reduction(Kernel):
    """Operands: those of `body`, which have inner axes after the free ones, then those of `last`."""

    body: Recipe
    fold: str  # "sum", "product", "maximum", "minimum", or "at_least": a maximum that may miss a NaN.
    dtype: np.dtype
    last: Recipe
    # The inner axis that vectors lie along, if any, and the totals kept for each result. These settle the
    # order of a float sum, so they are fixed before the work is cut for any number of threads.
    order: tuple[int | None, int] | None = None
    stops_early = True

    def with_another_axis(self) -> Kernel:
        inner, chains = self.order or (None, 1)
        return replace(self, free=self.free + 1, order=self.order and (inner and inner + 1, chains))

    def ordered(self, target: type[Vectors], views: Sequence[View]) -> Reduction:
        if (self.fold, self.dtype) == ("product", F64):  # It defines a quantized product's bits.
            return replace(self, order=(None, 1))
        _, walk, inner = self._plan(target.lanes, views)
        vectors = 1 if inner is None else views[0].shape[inner] // target.lanes
        return replace(self, order=(inner, max(min(GROUP // walk.length, vectors), 1)))

    def _mirrored(self, v: Vectors) -> bool:
        """Whether it takes the minimum of the negated terms, which is shorter on x86."""
        return self.fold == "maximum" and self.dtype.kind == "f" and not v.exact_extremes

    def _kind(self, v: Vectors) -> str:
        return "minimum" if self._mirrored(v) else self.fold

    def _terms(self, patch: Patch, operands: Sequence[Operand]) -> list[Any]:
        terms = patch.evaluate(self.body, operands)
        terms = [
            term.value if isinstance(term, Stored) else term for term in terms
        ]  # Picking needs no conversion.
        return [_flipped(term) for term in terms] if self._mirrored(patch.v) else terms

    def _combine(self, v: Vectors, total: Value, term: Any) -> Value:
        return folds.combine(v, self._kind(v), total, term)

    def _plan(self, lanes: int, operands: Sequence[Any]) -> tuple[float, Walk, int | None]:
        """Its instructions, its walk over the free axes, and any inner axis that vectors lie along."""
        body, last = operands[: self.body.operands], operands[self.body.operands :]
        shape, whole = last[-1].shape, body[0].shape
        size, terms = instructions(self.body) + 1, math.prod(whole[self.free :])
        choices: list[tuple[float, Walk, int | None]] = []
        for axis in range(self.free):
            ending = instructions(self.last) + access_cost(last, axis, lanes) + 2
            extra = access_cost(body, axis, lanes)
            wide = lanes
            plain = len(self.body.steps) == 1 and len(self.last.steps) <= 2 and not extra
            while plain and wide * self.dtype.itemsize < 4 * lanes and 2 * wide <= shape[axis]:
                wide *= 2
            walk = walk_along(shape, axis, wide, 1 if extra else GROUP)
            choices.append((walk.vectors(shape) * (terms * (size + extra) + ending), walk, None))
            for inner in range(self.free, len(whole)):
                vectors = terms // whole[inner] * ceiling(whole[inner], lanes)
                each = size + access_cost(body, inner, lanes)
                rows = min(shape[axis], lanes if vectors * each * lanes < 4 * _UNROLLED else GROUP)
                walk = Walk(axis, lanes, rows)
                across = 3 * (rows + math.log2(lanes / rows))
                choices.append((walk.vectors(shape) * (rows * vectors * each + across + ending), walk, inner))
        choices = [choice for choice in choices if self.order is None or choice[2] == self.order[0]]
        return min(reversed(choices), key=lambda choice: choice[0])

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return self._plan(target.lanes, views)[0] / PER_CYCLE

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        _, walk, inner = self._plan(v.lanes, operands)
        ends = operands[-1].inner_ends()
        for position, patch in walk.turns(v, operands[-1].shape, operands[-1].stops):
            here = [operand.at(position) for operand in operands]
            body, last = here[: self.body.operands], here[self.body.operands :]
            totals = (
                self._down(patch, body, ends) if inner is None else [self._along(patch, body, inner, ends)]
            )
            patch.finish(
                self.last, last, [_flipped(each) for each in totals] if self._mirrored(v) else totals
            )

    def _start(self, patch: Patch, count: int) -> list[Value]:
        return [
            patch.v.constant(folds.identity(self._kind(patch.v), self.dtype), self.dtype, patch.lanes)
        ] * count

    def _down(self, patch: Patch, body: Sequence[Operand], ends: Mapping[int, Index]) -> list[Value]:
        """Each lane is a result of its own."""
        v, inner = patch.v, body[0].shape[self.free :]
        size = instructions(self.body) * len(patch.sites)
        if self.fold in ("maximum", "minimum") and math.prod(inner) * size <= _UNROLLED // 4 and not ends:
            # A small window is written out, so that its first term can stand in for the identity.
            totals, *others = (
                self._terms(patch, [operand.at([0] * self.free + list(index)) for operand in body])
                for index in np.ndindex(*inner)
            )
            for terms in others:
                totals = [self._combine(v, *pair) for pair in zip(totals, terms, strict=True)]
            return totals
        counts = [ends.get(axis, count) for axis, count in enumerate(inner, self.free)]
        unrolled = isinstance(counts[-1], int) and inner[-1] * size <= _UNROLLED
        with v.loops(counts[:-1] if unrolled else counts, self._start(patch, len(patch.sites)), True) as loop:
            moved = [operand.at([0] * self.free + list(loop.index)) for operand in body]
            for index in range(inner[-1] if unrolled else 1):
                position = placed(self.free + len(inner), {self.free + len(inner) - 1: index})
                terms = self._terms(patch, [operand.at(position) for operand in moved])
                loop.values = [self._combine(v, *pair) for pair in zip(loop.values, terms, strict=True)]
        return loop.values

    def _along(self, patch: Patch, body: Sequence[Operand], axis: int, ends: Mapping[int, Index]) -> Value:
        """Each result has whole vectors of its own, which are folded into one lane at the end."""
        v, whole, rows = patch.v, body[0].shape, patch.sites[0].used
        others = [other for other in range(self.free, len(whole)) if other != axis]
        chains = self.order[1] if self.order else 1  # Independent totals hide the latency.
        span = chains * v.lanes

        def take(
            totals: list[Value], here: Sequence[Operand], vectors: Sequence[tuple[int, int]]
        ) -> list[Value]:
            totals = list(totals)
            for chain, (start, count) in enumerate(vectors):
                # A short last vector moves back if it can, and then its first lanes are the ones to ignore.
                back = v.lanes - count if whole[axis] >= v.lanes else 0
                sites = [
                    VectorSite(((patch.axis, row), (axis, start - back)), count + back) for row in range(rows)
                ]
                for row, term in enumerate(self._terms(Patch(v, axis, sites), here)):
                    old = totals[chain * rows + row]
                    new = self._combine(v, old, term)
                    if count < v.lanes and (not back or self.fold in ("sum", "product")):
                        new = v.where(
                            v.constants([back <= lane < back + count for lane in range(v.lanes)], BOOL),
                            new,
                            old,
                        )
                    totals[chain * rows + row] = new
            return totals

        def take_rest(totals: list[Value], moved: Sequence[Operand], start: Index, end: Index) -> list[Value]:
            """Up to an end that the run gives."""
            with v.loop(end, totals, start, v.lanes, may_skip=True) as loop:
                at = v.minimum(loop.index, whole[axis] - v.lanes)
                lanes = v.constants(range(v.lanes), I32)
                counted = (lanes >= (loop.index - at).to(I32)) & (lanes < (end - at).to(I32))
                here = [operand.at(placed(len(whole), {axis: at})) for operand in moved]
                pairs = zip(take(loop.values[:rows], here, [(0, v.lanes)]), loop.values, strict=False)
                loop.values = [*(v.where(counted, *pair) for pair in pairs), *loop.values[rows:]]
            return loop.values

        counts = [ends.get(other, whole[other]) for other in others]
        with v.loops(counts, self._start(patch, rows * chains), may_skip=True) as outer:
            moved = [
                operand.at(placed(len(whole), dict(zip(others, outer.index, strict=True))))
                for operand in body
            ]
            full = whole[axis] // span * span
            stop = v.value(ends[axis]) / span * span if axis in ends else full
            if full:
                with v.loop(stop, outer.values, step=span, may_skip=True) as loop:
                    here = [operand.at(placed(len(whole), {axis: loop.index})) for operand in moved]
                    loop.values = take(loop.values, here, cover(span, v.lanes, False))
                outer.values = loop.values
            if axis in ends:
                outer.values = take_rest(outer.values, moved, stop, ends[axis])
            else:
                rest = [(full + start, count) for start, count in cover(whole[axis] - full, v.lanes, False)]
                outer.values = take(outer.values, moved, rest)
        totals = outer.values[:rows]
        for place, total in enumerate(outer.values[rows:]):
            totals[place % rows] = self._combine(v, totals[place % rows], total)
        return v.across(totals, lambda a, b: self._combine(v, a, b))
