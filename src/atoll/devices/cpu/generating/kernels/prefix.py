"""The kernel for running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cpu.generating.kernels.elementwise import Walk, walk_along
from atoll.devices.cpu.generating.kernels.patch import GROUP
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Kernel, Operand, placed
from atoll.devices.fusion.views import View

_LATENCY = 4  # Cycles of one addition.


@dataclass(frozen=True)
class Prefix(Kernel):
    """Operands: the terms and the sums, along one axis after the free ones. Terms are added in order."""

    exclusive: bool

    def _walk(self, lanes: int, operands: Sequence[View] | Sequence[Operand]) -> Walk:
        """Vectors if neighbours in memory have sums of their own, and otherwise a few rows of scalars."""
        shape = operands[-1].shape[: self.free]
        for axis, size in enumerate(shape):
            if size > 1 and all(operand.strides[axis] == 1 for operand in operands):
                return walk_along(shape, axis, lanes)
        axis = max(range(self.free), key=shape.__getitem__)
        return Walk(axis, 1, min(shape[axis], GROUP))

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        walk, shape = self._walk(target.lanes, views), views[-1].shape
        return walk.vectors(shape[:-1]) * shape[-1] * max(_LATENCY * walk.lanes / walk.length, 1.5)

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        shape, dtype = operands[-1].shape, operands[-1].pointer.dtype
        for position, patch in self._walk(v.lanes, operands).turns(v, shape[:-1]):
            rows = [operand.at(position) for operand in operands]
            nothing = v.constant(0.0 if self.exclusive else -0.0, dtype, patch.lanes)  # -0 changes no term.
            with v.loop(shape[-1], [nothing] * len(patch.sites)) as loop:
                terms, out = (row.at(placed(len(shape), {self.free: loop.index})) for row in rows)
                sums = [total + term for total, term in zip(loop.values, patch.load(terms), strict=True)]
                patch.store(out, loop.values if self.exclusive else sums)
                loop.values = sums
