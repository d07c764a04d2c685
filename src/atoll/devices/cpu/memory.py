"""The arena that suits a number of threads, and how calls name places in memory."""

from __future__ import annotations

from collections.abc import Sequence

from atoll.devices.cpu.batches import Batch, loops_of
from atoll.devices.cpu.frames import Base
from atoll.devices.fusion.memory import Arena, Memory
from atoll.devices.fusion.views import View

_SPARE_BYTES = 3 << 20


class CpuMemory(Memory):
    def __init__(self, batches: Sequence[Batch], arena: Arena, reuse: bool) -> None:
        super().__init__([batch.launches for batch in batches], arena, reuse, loops_of(batches))

    def operand(self, view: View) -> int:
        """The word by which a call names a view's first element."""
        buffer = view.buffer
        base = buffer.base if buffer.base is not None else Base.ARENA if buffer.data is None else Base.WEIGHTS
        return self.offset(view) << Base.BITS | base


class _SteadyArena(Arena):
    """Reuses a block only for a buffer of the same size, so each thread goes on writing the same lines.

    Writing a line that another core holds costs several times as much as writing one's own.
    """

    def take(self, nbytes: int) -> int:
        for start, end in reversed(self._gaps):
            if end - start == nbytes:
                self._gaps.remove((start, end))
                return start
        self.size += nbytes
        return self.size - nbytes

    def give(self, start: int, nbytes: int) -> None:
        self._gaps.append((start, start + nbytes))


def place_buffers(batches: Sequence[Batch], threads: int, reuse: bool) -> CpuMemory:
    compact = CpuMemory(batches, Arena(), reuse)
    if threads == 1:
        return compact
    steady = CpuMemory(batches, _SteadyArena(), reuse)
    return steady if steady.arena <= compact.arena + _SPARE_BYTES else compact
