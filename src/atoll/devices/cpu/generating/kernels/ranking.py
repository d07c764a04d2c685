"""The kernel that finds the greatest values of each row, in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cpu.generating.kernels.tournament import (
    Tournament,
    cycles_to_build,
    cycles_to_take,
    keys_of,
)
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Kernel, Operand
from atoll.devices.fusion.language import I32, Pointer
from atoll.devices.fusion.views import View


@dataclass(frozen=True)
class Ranking(Kernel):
    """Operands, each with a dense row after the free axes: the values, a tournament, and the places."""

    stops_early = True

    def with_another_axis(self) -> Kernel:
        return Ranking(self.free + 1)

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        count, (*rows, taken) = views[0].shape[-1], views[-1].shape
        each = cycles_to_build(target.lanes, count) + taken * cycles_to_take(target.lanes, count)
        return math.prod(rows) * each

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        with v.loops(list(map(operands[-1].end, range(self.free)))) as loop:
            values, memory, out = (operand.at(loop.index).pointer for operand in operands)
            _rank(v, values, Tournament(v, memory, operands[0].shape[-1]), out, operands[-1].shape[-1])


def _rank(v: Vectors, values: Pointer, tree: Tournament, out: Pointer, taken: int) -> None:
    tree.build(lambda start, used: keys_of(v, (values + start).load(used).padded(tree.group)))
    place, searched = v.local(0), v.local(-1)
    with v.loop(taken) as loop:
        place[0] = tree.winner()
        if values.dtype.kind in "iu" and values.dtype.itemsize >= 4:
            # The least integer looks like no key at all, so those values are sought one by one, last.
            with v.when(tree.greatest == tree.absent), v.forever() as leave:
                place[0] = searched[0] = searched[0] + 1
                leave(keys_of(v, values[place[0]]) == tree.absent)
        out[loop.index] = place[0].to(I32)
        if taken > 1:
            tree.replace(place[0], tree.absent)
