"""The kernel for all but dense products: an expression of each element, or of a fold over inner axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from atoll.devices.cuda.cards import WARP, Card
from atoll.devices.cuda.generating.grid import LONGEST, Access, Grid, evaluated, first_reads
from atoll.devices.cuda.generating.threads import Pascal
from atoll.devices.fusion import folds
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import U32, Index, Value
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View

_THREADS = 128
_LARGEST_TEAM = 1024
_FILLING = 1024  # Threads that keep one multiprocessor busy.
_ALONE = 9  # Terms that one thread folds faster than it could share them.
_UNROLLED = 200  # Instructions of a fold that are written out.


class Fold(NamedTuple):
    body: Recipe
    kind: str
    dtype: np.dtype
    team: int = 1  # How many neighbouring threads share the terms of one result.


@dataclass(frozen=True)
class Sweep(Grid):
    """Operands: those of the fold, which have inner axes after the free ones, then those of `last`."""

    last: Recipe
    fold: Fold | None

    def write(self, v: Pascal, operands: Sequence[Access]) -> None:
        fold, items = self.fold, math.prod(operands[-1].shape[:-1])
        team = fold.team if fold else 1
        item, member = v.number / team, v.number % team
        # Spare threads repeat the last item, since all of a warp must take part in folding.
        here = [operand.at(v.bounded(item, items), self.free) for operand in operands]
        if fold:
            count = fold.body.operands
            values, total = self._folded(v, fold, here[:count], here[count:-1], member if team > 1 else 0)
            total = self._gathered(v, fold, total)
        else:
            [values], total = first_reads(v, [here[:-1]]), None
        with v.when((item < items) & (member == 0)):
            here[-1].finish(v, self.last, values, total)

    def _folded(
        self, v: Pascal, fold: Fold, body: Sequence[Access], last: Sequence[Access], member: Index
    ) -> tuple[list[object], Value]:
        """The values of `last`, and this thread's share of the fold."""
        *inner, lanes = body[0].shape
        terms = math.prod(inner)
        turns = ceiling(terms, fold.team)
        batch = ceiling(turns, ceiling(turns, max(_UNROLLED // (instructions(fold.body) + 1), 1)))

        def places(start: Index) -> list[list[Access]]:
            indices = (v.bounded((start + turn) * fold.team + member, terms) for turn in range(batch))
            return [[operand.at(index, len(inner)) for operand in body] for index in indices]

        def take(total: Value, start: Index, rows: Sequence[Sequence[object]]) -> Value:
            for turn, values in enumerate(rows):
                [term] = evaluated(v, fold.body, values)
                more = folds.combine(v, fold.kind, total, term)
                if (turn + 1 + (turns - 1) // batch * batch) * fold.team > terms:
                    more = v.where(v.value((start + turn) * fold.team + member, U32) < terms, more, total)
                total = more
            return total

        values, *rows = first_reads(v, [last, *places(0)])
        total = take(v.constant(folds.identity(fold.kind, fold.dtype), fold.dtype, lanes), 0, rows)
        if turns > batch:
            with v.loop(turns, [total], batch, batch) as loop:
                start = loop.index.to(U32) if isinstance(loop.index, Value) else loop.index
                rows = [[each.read(v) for each in group] for group in places(start)]
                loop.values = [take(loop.values[0], start, rows)]
            [total] = loop.values
        return values, total

    def _gathered(self, v: Pascal, fold: Fold, total: Value) -> Value:
        """The fold of the team's shares. A team of several warps is a whole block."""

        def across(total: Value, count: int) -> Value:
            for bit in range(count.bit_length() - 1):
                total = folds.combine(v, fold.kind, total, v.exchanged(total, 1 << bit))
            return total

        total, warps = across(total, min(fold.team, WARP)), fold.team // WARP
        if warps <= 1:
            return total
        shares = v.shared(warps * total.lanes, total.dtype)
        with v.when(v.thread % WARP == 0):
            (shares + v.thread / WARP * total.lanes).store(total)
        v.barrier()
        return across((shares + v.thread % warps * total.lanes).load(total.lanes), warps)


def sweep(card: Card, last: Recipe, fold: Fold | None, views: Sequence[View]) -> tuple[Sweep, list[View]]:
    """The kernel for views whose first axes are the output's, and those views as it wants them."""
    out, room = views[-1], card.multiprocessors * _FILLING
    free, body = len(out.shape), views[: fold.body.operands if fold else 0]
    # Where a fold runs along memory, a team reads it better than a vector would.
    dense = out.strides[-1] == 1 and all(abs(view.strides[free - 1]) <= 1 for view in body)
    lanes = (
        math.gcd(out.shape[-1], 8 if out.dtype.itemsize == 1 and out.size > 8 * room else 4) if dense else 1
    )
    items, team = out.size // lanes, 1
    if fold:
        terms = math.prod(body[0].shape[free:])
        along = any(view.strides[-1] == 1 for view in body) and not dense
        while (
            team < min(_LARGEST_TEAM, LONGEST // 2 // items)
            and terms > max(_ALONE, 2 * team)
            and (items * team < room or (along and team < min(WARP, terms // 8)))
        ):
            team *= 2
        fold = fold._replace(team=team)

    def vectored(view: View) -> View:
        axes = view.blocks(free - 1, 0, out.shape[-1] // lanes, lanes).axes
        return view.with_axes([*axes[:free], *axes[free + 1 :], axes[free]])

    threads = team if team > WARP else _THREADS
    return Sweep(free, ceiling(items * team, threads), threads, last, fold), list(map(vectored, views))
