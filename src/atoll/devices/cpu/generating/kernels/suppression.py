"""The kernel for non-maximum suppression. It looks only at the candidates that come to the top."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cpu.generating.kernels.tournament import (
    Tournament,
    cycles_to_build,
    cycles_to_take,
    float_of,
    keys_of,
)
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling
from atoll.devices.fusion.language import F32, I32, I64, Index, Pointer, Value
from atoll.devices.fusion.views import View
from atoll.operators.suppression import overlap

_FIELDS = 5  # Of a kept box: its corners and its class.
_COMPARISON = 8  # Cycles for a vector of kept boxes.
_USUAL_CANDIDATES = 3  # For each box that is kept.


@dataclass(frozen=True)
class Suppression(Kernel):
    """`operators.suppression.Suppress`. After the free axes, all of its operands are dense.

    They are the corners, the scores, the three settings, a tournament, its notes, and two rows of results:
    the numbers, and the bits of the scores.
    """

    boxes: int
    classes: int
    limit: int
    class_limit: int
    reaching: bool
    soft: bool

    def _room(self, lanes: int) -> int:
        return ceiling(min(self.limit, self.boxes * self.classes), lanes) * lanes

    def notes(self, lanes: int) -> int:
        """Words for the kept boxes, for each class's count, and for how many each candidate has met."""
        return _FIELDS * self._room(lanes) + self.classes * (1 + self.boxes * self.soft)

    def _cycles(self, lanes: int, candidates: int) -> float:
        count = self.boxes * self.classes
        each = cycles_to_take(lanes, count) + _COMPARISON * ceiling(min(self.limit, count), lanes)
        return cycles_to_build(lanes, count) + min(candidates, count) * each

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        each = self._cycles(target.lanes, _USUAL_CANDIDATES * self.limit)
        return math.prod(views[-1].shape[: self.free]) * each

    @property
    def erratic(self) -> bool:
        return self.boxes * self.classes > _USUAL_CANDIDATES * self.limit

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        with v.loops(operands[-1].shape[: self.free]) as loop:
            _Choice(self, v, *(operand.at(loop.index).pointer for operand in operands)).make()


class _Choice:
    """The code for one set of boxes."""

    def __init__(self, kernel: Suppression, v: Vectors, *pointers: Pointer) -> None:
        self.kernel, self.v = kernel, v
        self.corners, self.scores, settings, memory, self.notes, self.out = pointers
        self.most, self.least, sigma = (settings[place] for place in range(3))
        self.decay = v.where(sigma > 0, -0.5 / sigma, 0)
        self.tree = Tournament(v, memory, kernel.boxes * kernel.classes)
        room = kernel._room(v.lanes)
        self.kept = [self.notes.view(F32) + field * room for field in range(4)]
        self.labels, self.counts = self.notes + 4 * room, self.notes + _FIELDS * room
        self.met, self.count = self.counts + kernel.classes, v.local(0)

    def make(self) -> None:
        v, tree, limit = self.v, self.tree, self.kernel.limit
        for start, used in v.tiles(self.kernel.notes(v.lanes), v.lanes):
            (self.notes + start).store(v.constant(0, I32, used))
        tree.build(lambda start, used: self._keys((self.scores + start).load(used).padded(tree.group)))
        with v.forever() as leave:
            leave((tree.greatest == tree.absent) | (self.count[0] == limit))
            self._consider(tree.winner(), float_of(tree.greatest, F32))
        with v.each(self.count[0], limit) as row:
            self.out[row], self.out[row + limit] = -1, 0

    def _keys(self, scores: Value) -> Value:
        return self.v.where(scores > self.least, keys_of(self.v, scores), self.tree.absent)

    def _consider(self, place: Value, score: Value) -> None:
        v, kernel, count = self.v, self.kernel, self.count[0]
        label, number = (place / kernel.boxes, place % kernel.boxes) if kernel.classes > 1 else (0, place)
        box = [self.corners[number + field * kernel.boxes] for field in range(4)]
        lowered = v.reserve(F32, 1)  # NaN if it is suppressed.
        lowered.store(v.where(self.counts[label] < kernel.class_limit, score, math.nan))
        self._meet(box, label, self.met[place].to(I64) if kernel.soft else v.value(0), lowered)
        keeps = lowered.load() == score
        with v.when(keeps):
            for row, corner in zip(self.kept, box, strict=True):
                row[count] = corner
            self.labels[count] = v.value(label).to(I32)
            self.counts[label] += 1
            self.out[count], self.out[count + kernel.limit] = place.to(I32), score.view(I32)
            self.count[0] = count + 1
        if kernel.soft:
            self.met[place] = count.to(I32)
        waits = v.where(keeps, self.tree.absent, self._keys(lowered.load()))
        self.tree.replace(place, waits if kernel.soft else self.tree.absent)

    def _meet(self, box: Sequence[Value], label: Index, first: Value, score: Pointer) -> None:
        """Lower a candidate's score by each box of its class that was kept, from the `first` on."""
        v, kernel, count = self.v, self.kernel, self.count[0]
        start = v.local(first & -v.lanes)
        with v.forever() as leave:
            leave((start[0] >= count) | (score.load() != score.load()))
            rows = v.constants(range(v.lanes), I32) + start[0].to(I32)
            counted = (rows >= first.to(I32)) & (rows < count.to(I32))
            if kernel.classes > 1:
                counted &= (self.labels + start[0]).load(v.lanes) == v.value(label).to(I32)
            kept = [(row + start[0]).load(v.lanes) for row in self.kept]
            shares = overlap(v, kept, [corner.splat(v.lanes) for corner in box])
            if kernel.soft:
                weights = v.where(counted & (shares > 0), v.exp(self.decay * shares * shares), 1)
                score.store(score.load() * v.across([weights], lambda a, b: a * b).part(0, 1))
            with v.when(v.any(counted & (shares >= self.most if kernel.reaching else shares > self.most))):
                score.store(v.constant(math.nan, F32))
            start[0] += v.lanes
