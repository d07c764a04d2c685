"""The kernels that write at offsets which are known only at run time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE, access_cost
from atoll.devices.cpu.generating.kernels.patch import GROUP, Patch, VectorSite, cover
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion import steps
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling, placed
from atoll.devices.fusion.language import I32, I64, Index
from atoll.devices.fusion.levels import Stored
from atoll.devices.fusion.views import View

_CACHED_BYTES = 1 << 20
_MISS = 30  # Cycles to reach a row of a larger output, with several on their way at once.


@dataclass(frozen=True)
class Scatter(Kernel):
    """Operands, of one shape: offsets, updates, and the output, whose element lies so much further on.

    The offsets repeat along the last axis, which vectors follow. Updates are made in row-major order, and
    in place, so it has no free axis: tasks overlap, and would make some of them twice.
    """

    combine: str  # The elementwise operator that joins an update to what was there, or "NONE".
    skips: bool  # Whether an offset may be negative, which drops its updates.
    amends = True

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        *outer, width = views[-1].shape
        each = 4 + access_cost(views, len(outer), target.lanes)
        reaching = _MISS if views[-1].buffer.nbytes > _CACHED_BYTES else 2
        return math.prod(outer) * (reaching + ceiling(width, target.lanes) * each / PER_CYCLE)

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        *outer, width = operands[-1].shape
        axis, size = len(outer), operands[-1].pointer.dtype.itemsize
        widest = v.lanes if access_cost(operands, axis, v.lanes) else v.lanes * max(4 // size, 1)
        lanes = min(widest, 1 << (width - 1).bit_length())
        with v.loops(outer) as loop:
            offsets, updates, out = (operand.at(loop.index) for operand in operands)
            offset = offsets.pointer.load()
            out = out._replace(pointer=out.pointer + offset, indexed=False)
            with v.when(offset >= 0) if self.skips else nullcontext():
                for start, length in v.tiles(width, GROUP * lanes):
                    sites = [
                        VectorSite(((axis, first),), used) for first, used in cover(length, lanes, False)
                    ]
                    patch, position = Patch(v, axis, sites, lanes), placed(axis + 1, {axis: start})
                    values = patch.load(updates.at(position))
                    if self.combine != "NONE":
                        pairs = zip(patch.load(out.at(position)), values, strict=True)
                        values = [steps.formula(v, *pair, self.combine, ()) for pair in pairs]
                    patch.store(out.at(position), values)


@dataclass(frozen=True)
class GroupSums(Kernel):
    """Each row of the output is the sum of a group of rows of levels, saturated once.

    Operands: where each group starts in a `Grouping`'s order, that order, the rows, and the output.
    """

    @property
    def erratic(self) -> bool:
        return True

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return 1.5 * (views[2].size + views[3].size) / target.lanes

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        starts, order, rows, out = operands
        zero, wanted = rows.zero or 0, out.zero or 0

        def patches(lanes: int) -> Iterator[tuple[Index, Patch]]:
            for start, length in v.tiles(out.shape[1], 2 * GROUP * lanes):
                sites = [VectorSite(((1, at),), used) for at, used in cover(length, lanes, True)]
                yield start, Patch(v, 1, sites, lanes)

        with v.loop(out.shape[0]) as group:
            first, end = (starts.pointer[group.index + side].to(I64) for side in (0, 1))
            with v.when(end - first < 2):  # As most are, and these need no widening.
                row = order.pointer[v.minimum(first, order.shape[0] - 1)].to(I64)
                for start, patch in patches(GROUP * v.lanes):
                    loaded = patch.load(rows.at([row, start]))
                    values = [Stored(v.where(first < end, each.value, zero), zero) for each in loaded]
                    patch.store(out.at([group.index, start]), values)
            with v.when(end - first >= 2):
                initial = ((first - end).to(I32) * zero + wanted).splat(v.lanes)
                for start, patch in patches(v.lanes):
                    with v.loop(end, [initial] * len(patch.sites), first) as loop:
                        terms = patch.load(rows.at([order.pointer[loop.index].to(I64), start]))
                        loop.values = [a + b.value.to(I32) for a, b in zip(loop.values, terms, strict=True)]
                    for part, sums in patch.groups(loop.values):
                        part.store(out.at([group.index, start]), [Stored(each, wanted) for each in sums])


@dataclass(frozen=True)
class Grouping(Kernel):
    """A counting sort. Operands: each row's group, and zeros for the results.

    Those are where each group starts, two words more, and then the rows' numbers by group.
    """

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return 4.0 * (views[0].size + views[1].size)

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        (groups, out), count = operands, operands[0].shape[0]
        starts, size = out.pointer, out.shape[0] - count
        with v.loop(count) as row:
            starts[groups.pointer[row.index].to(I64) + 2] += 1
        with v.loop(size, [v.constant(0, I32)]) as loop:
            starts[loop.index] = total = loop.values[0] + starts[loop.index]
            loop.values = [total]
        with v.loop(count) as row:
            free = starts + (groups.pointer[row.index].to(I64) + 1)
            place = free[0]
            starts[place.to(I64) + size], free[0] = v.value(row.index).to(I32), place + 1
