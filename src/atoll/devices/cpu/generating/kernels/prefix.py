"""The kernel for running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cpu.generating.kernels.elementwise import Walk, walk_along
from atoll.devices.cpu.generating.kernels.patch import GROUP
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Kernel, Operand, placed
from atoll.devices.fusion.language import Index, Pointer, Value
from atoll.devices.fusion.views import View

_LATENCY = 4  # Cycles of one addition.
_TURNING = 6  # Cycles for a vector that is turned on its way in and out.
_FAR, _MISS = 2048, 16  # Terms so many bytes apart are not fetched ahead, and a vector takes so many cycles.


@dataclass(frozen=True)
class Prefix(Kernel):
    """Operands: the terms and the sums, along one axis after the free ones. Terms are added in order."""

    exclusive: bool
    stops_early = True

    @property
    def stopping_axes(self) -> int:
        return self.free + 1

    def _walk(self, lanes: int, operands: Sequence[View] | Sequence[Operand]) -> tuple[Walk, bool]:
        """Each lane has a sum of its own. Also whether blocks are turned, to get the terms into lanes."""
        *shape, length = operands[-1].shape
        for axis, size in enumerate(shape):
            if size > 1 and all(operand.strides[axis] == 1 for operand in operands):
                return walk_along(tuple(shape), axis, lanes), False
        axis = max(range(self.free), key=shape.__getitem__)
        if min(shape[axis], length) >= lanes and all(abs(operand.strides[-1]) == 1 for operand in operands):
            return Walk(axis, lanes, lanes), True
        return Walk(axis, 1, min(shape[axis], GROUP)), False

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        (walk, turns), shape = self._walk(target.lanes, views), views[-1].shape
        each = _TURNING if turns else max(_LATENCY * walk.lanes / walk.length, 1.5)
        if abs(views[0].strides[-1]) * views[0].dtype.itemsize >= _FAR:
            each = max(each, _MISS)
        return walk.vectors(shape[:-1]) * shape[-1] * each

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        (*shape, length), dtype = operands[-1].shape, operands[-1].pointer.dtype
        walk, turns = self._walk(v.lanes, operands)
        end = operands[-1].end(self.free)
        for position, patch in walk.turns(v, tuple(shape), operands[-1].stops):
            rows = [operand.at(position) for operand in operands]
            nothing = v.constant(0.0 if self.exclusive else -0.0, dtype, patch.lanes)  # -0 changes no term.
            totals, blocks = [nothing] * len(patch.sites), length // v.lanes * v.lanes * turns
            if blocks:
                with v.loop(
                    v.minimum(end, blocks) if isinstance(end, Value) else blocks, totals, step=v.lanes
                ) as loop:
                    loop.values = [self._block(v, walk.axis, *self._at(rows, loop.index), *loop.values)]
                totals = loop.values
            if blocks < length:
                with v.loop(end, totals, start=blocks, may_skip=True) as loop:
                    terms, out = self._at(rows, loop.index)
                    sums = [total + term for total, term in zip(loop.values, patch.load(terms), strict=True)]
                    patch.store(out, loop.values if self.exclusive else sums)
                    loop.values = sums

    def _at(self, rows: Sequence[Operand], index: Index) -> tuple[Operand, Operand]:
        terms, out = (row.at(placed(self.free + 1, {self.free: index})) for row in rows)
        return terms, out

    def _block(self, v: Vectors, axis: int, terms: Operand, out: Operand, total: Value) -> Value:
        def starts(operand: Operand) -> list[Pointer]:
            first = operand.pointer + min(operand.strides[-1], 0) * (v.lanes - 1)
            return [first + row * operand.strides[axis] for row in range(v.lanes)]

        sums = [total]
        for column in v.transpose([start.load(v.lanes) for start in starts(terms)])[:: terms.strides[-1]]:
            sums.append(sums[-1] + column)
        columns = (sums[:-1] if self.exclusive else sums[1:])[:: out.strides[-1]]
        for start, row in zip(starts(out), v.transpose(columns), strict=True):
            start.store(row)
        return sums[-1]
