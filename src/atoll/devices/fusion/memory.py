"""Giving every buffer a place: in the weights, in the workspace's arena, or in a thread's scratch."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from atoll.devices.fusion.kernel import Launch
from atoll.devices.fusion.views import Storage, View

ALIGNMENT = 64  # Also the slack after each kind of memory, since a dot product may read on to a whole group.


def _rounded(nbytes: int, unit: int = ALIGNMENT) -> int:
    return -(-nbytes // unit) * unit


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Start and end, in order.

    def take(self, nbytes: int) -> int:
        fitting = [(end - start, start, end) for start, end in self._gaps if end - start >= nbytes]
        if fitting:
            _, start, end = min(fitting)
            self._gaps.remove((start, end))
            self.give(start + nbytes, end - start - nbytes)
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + nbytes
        return start

    def give(self, start: int, nbytes: int) -> None:
        end, place = start + nbytes, bisect.bisect(self._gaps, (start, 0))
        if place < len(self._gaps) and self._gaps[place][0] == end:
            end = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        if end > start:
            self._gaps.insert(place, (start, end))


class Memory:
    def __init__(
        self,
        stages: Sequence[Sequence[Launch]],
        arena: Arena,
        reuse: bool,
        loops: Sequence[tuple[int, int]] = (),
    ) -> None:
        """The launches of one stage may run together. A loop is its first stage and its last."""
        used = [
            dict.fromkeys(view.buffer for launch in launches for view in launch.views) for launches in stages
        ]
        last = {buffer: time for time, buffers in enumerate(used) for buffer in buffers}
        first = {buffer: time for time, buffers in reversed(list(enumerate(used))) for buffer in buffers}
        for start, end in loops:  # What a loop finds made must last through all of its turns.
            for buffer in [each for buffers in used[start:end] for each in buffers if first[each] < start]:
                last[buffer], used[end][buffer] = max(last[buffer], end), None
        self._places: dict[Storage, int] = {}
        self.constants: dict[Storage, int] = {}
        weights = scratch = 0
        for time, buffers in enumerate(used):
            local = 0
            for buffer in buffers:
                if buffer in self._places or buffer.base is not None:
                    continue
                if buffer.data is not None:  # In the order of use, which the processor's prefetcher follows.
                    self._places[buffer] = start = _rounded(weights, ALIGNMENT if buffer.nbytes > 16 else 8)
                    self.constants[buffer] = start
                    weights = start + buffer.nbytes
                elif buffer.local:
                    self._places[buffer], local = local, local + _rounded(buffer.nbytes + 8)
                else:
                    self._places[buffer] = arena.take(_rounded(buffer.nbytes))
            scratch = max(scratch, local)
            for buffer in buffers:
                if (
                    reuse
                    and last[buffer] == time
                    and buffer.data is None
                    and buffer.base is None
                    and not buffer.local
                ):
                    arena.give(self._places[buffer], _rounded(buffer.nbytes))
        self.arena, self.scratch, self._weights = (
            _rounded(size) + ALIGNMENT for size in (arena.size, scratch, weights)
        )

    def offset(self, view: View) -> int:
        """The bytes from the start of its kind of memory to a view's first element."""
        return self._places.get(view.buffer, 0) + view.offset * view.dtype.itemsize

    def weights(self) -> tuple[np.ndarray, list[tuple[str, str, int, int]]]:
        """The constants' bytes, and the name, layout, offset and size of those that are the model's own."""
        section = np.zeros(self._weights, np.uint8)
        for buffer, start in self.constants.items():
            section[start : start + buffer.nbytes] = np.asarray(buffer.data)
        named = unique_names(self.constants).items()
        return section, [(name, each.layout, self.constants[each], each.nbytes) for each, name in named]


def unique_names(buffers: Iterable[Storage]) -> dict[Storage, str]:
    """Of those that have one. A name that comes again in the same layout gets a number."""
    names, counts = {}, Counter[tuple[str, str]]()
    for buffer in buffers:
        if buffer.name:
            counts[key := (buffer.name, buffer.layout)] += 1
            names[buffer] = buffer.name + f"#{counts[key]}" * (counts[key] > 1)
    return names
