"""Cutting a layer's channels into the blocks that one tile makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from atoll.devices.fusion.kernel import ceiling

_MOST_VECTORS = 8
_SECOND_KERNEL = 1.03  # What a tail of channels must gain to be worth its own code.


class Blocks(NamedTuple):
    """A run of channels, as `number` blocks of `width` each. One tile makes a block's sums for a few rows."""

    start: int
    number: int
    width: int


class Blocking(NamedTuple):
    cycles: float
    parts: list[Blocks]


def best_blocks(channels: int, lanes: int, cycles: Callable[[Blocks], float]) -> Blocking:
    """Equal blocks of whole vectors, and one more of whatever is left.

    A wider block reads each input fewer times, but leaves registers for fewer rows. So every width is priced.
    """
    choices = []
    for vectors in range(min(ceiling(channels, lanes), _MOST_VECTORS), 0, -1):
        width = min(vectors * lanes, channels)
        number, rest = divmod(channels, width)
        parts = [Blocks(0, number, width), *[Blocks(channels - rest, 1, rest)] * (rest > 0)]
        choices.append(Blocking(sum(map(cycles, parts)) * (_SECOND_KERNEL if rest else 1), parts))
    return min(choices, key=lambda choice: choice.cycles)
