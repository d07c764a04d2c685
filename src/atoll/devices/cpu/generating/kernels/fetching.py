"""Bringing weights into a cache before the tile of dot products needs them."""

from __future__ import annotations

from typing import NamedTuple

from atoll.devices.cpu.generating.targets import CACHE_LINE, Vectors
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import Index, Pointer

_LEAD = 16 << 10  # Bytes that are read in the time that one takes to come from memory.


class Fetch(NamedTuple):
    """So many bytes at each step."""

    start: Pointer
    share: Index
    most: int
    nearest: bool

    def emit(self, v: Vectors, step: Index, count: int) -> None:
        for line in range(0, count * self.most, CACHE_LINE):
            v.prefetch(self.start + step * self.share + line, self.nearest)


class Pass(NamedTuple):
    """One of the tiles that go over a block of weights. It fetches its share of the next block.

    The figures are in any unit of work, such as rows or tiles.
    """

    before: Index
    own: Index
    total: Index

    def fetch(self, v: Vectors, block: Pointer, step_bytes: int, steps: int, done: Index) -> Fetch:
        """From the pass's step `done` on. The next block follows this one in memory.

        A lone pass need only keep a little ahead of itself, and so can fetch into the nearest cache.
        """
        nbytes, (before, own, total) = steps * step_bytes, self
        share: Index
        if isinstance(own, int) and isinstance(total, int):
            share = most = ceiling(step_bytes * own, total)
            start = (_LEAD if own == total else nbytes) + before * ceiling(nbytes, total)
        else:
            each = v.value(step_bytes << 8) / total + 1  # Finer than a byte, and the same for every pass.
            share, most = v.minimum((each * own >> 8) + 1, step_bytes), step_bytes
            start = v.where(v.value(own) == total, v.value(_LEAD), nbytes) + (each * before * steps >> 8)
        return Fetch(block + start + done * share, share, most, most == step_bytes)
