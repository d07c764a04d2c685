"""The kernel that writes at offsets which are known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE, access_cost
from atoll.devices.cpu.generating.kernels.patch import GROUP, Patch, VectorSite, cover
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion import steps
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling, placed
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
