"""The arena that suits a number of threads, and how calls name places in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.devices.cpu.generating.batches import Batch, loops_of
from atoll.devices.cpu.running.interface import Base
from atoll.devices.fusion.kernel import Launch
from atoll.devices.fusion.memory import ALIGNMENT, Arena, Memory, unique_names
from atoll.devices.fusion.views import Storage, View
from atoll.system.files import let_go_behind
from atoll.system.memory import return_freed_memory

_SPARE_BYTES = 3 << 20
_LARGE_BYTES = 16 << 10
_COPIED_BYTES = 8 << 20


class CpuMemory(Memory):
    def __init__(self, batches: Sequence[Batch], arena: Arena, reuse: bool) -> None:
        stages = [list(map(_with_counts, batch.launches)) for batch in batches]
        super().__init__(stages, arena, reuse, loops_of(batches))

    def operand(self, view: View) -> int:
        """The word by which a call names a view's first element."""
        buffer = view.buffer
        base = buffer.base if buffer.base is not None else Base.ARENA if buffer.data is None else Base.WEIGHTS
        return self.offset(view) << Base.BITS | base


def _with_counts(launch: Launch) -> Launch:
    return (
        launch._replace(views=[*launch.views, *(stop.size for stop in launch.stops)])
        if launch.stops
        else launch
    )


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


def set_apart(batches: Sequence[Batch], first_base: int) -> list[Storage]:
    """Give each large constant a base of its own, so that it may lie wherever the store already has it."""
    used = dict.fromkeys(v.buffer for batch in batches for launch in batch.launches for v in launch.views)
    large = [buffer for buffer in used if buffer.data is not None and buffer.nbytes >= _LARGE_BYTES]
    for base, buffer in enumerate(large, first_base):
        buffer.base = base
    return large


def weight_sections(
    memory: Memory, large: Sequence[Storage]
) -> tuple[dict[str, np.ndarray], list[tuple[str, str, int, int, str]]]:
    """The constants' bytes, and where the model's own lie among them."""
    sections = {"weights": memory.weights()[0]}
    places = {buffer: (start, "weights") for buffer, start in memory.constants.items()}
    freed = 0
    for number, buffer in enumerate(large):
        # A dot product may read on to a whole group.
        section = sections[f"weights{number}"] = np.zeros(buffer.nbytes + ALIGNMENT, np.uint8)
        data, buffer.data = np.asarray(buffer.data), section[: buffer.nbytes]  # So only one is held twice.
        for start in range(0, data.size, _COPIED_BYTES):
            buffer.data[start : start + _COPIED_BYTES] = data[start : start + _COPIED_BYTES]
            let_go_behind(data)
        if (freed := freed + buffer.nbytes) > _COPIED_BYTES:  # No section fits the gap that its data left.
            freed = 0
            return_freed_memory()
        places[buffer] = 0, f"weights{number}"
    named = unique_names(places).items()
    return sections, [
        (name, each.layout, places[each][0], each.nbytes, places[each][1]) for each, name in named
    ]
