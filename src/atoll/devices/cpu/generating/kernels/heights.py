"""How many rows a tile of dot products should have, going by its registers and its cycles."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32

_MOST_ROWS = 14
# Widening favours tall tiles, but a language model's rows lie 4 KB apart, and so in one set of the cache.
_CACHE_WAYS = 7  # One is left for the weights.
_LOADS_PER_CYCLE = 2
_STREAMED_BYTES = 24  # A cycle.
_TILE_CYCLES = 6  # To enter and leave a tile's loop.
_OVERLAP_WASTE = 0.03  # The share of rows worth doing twice to save a second copy of the tile's code.
_WIDENING = 0.75  # Cycles to part a vector of nibbles and take off its zero point: three instructions.
_BROADCAST = 0.85  # Cycles to load an input into every lane, which is slower than other loads.
_HALVING = 2.0  # Cycles to add the neighbouring lanes of two vectors.


class Rows(NamedTuple):
    cycles: float
    size: int
    overlap: bool


def _tile_cycles(
    target: type[Vectors], product: Multiplier, rows: int, vectors: int, depth: float, nibbles: bool
) -> float:
    """A step makes `rows * vectors` products from `rows + vectors` loads, so square tiles load least.

    It takes as long as its slowest part: the multipliers, the loads, or the wait for a sum of the last step.
    """
    loads = vectors + (rows / 4 if product.by_lane else rows)
    arithmetic, widening = vectors * rows * product.cycles, vectors * nibbles * _WIDENING
    # Floats are multiplied in half of the vector units, and the others are free to widen.
    arithmetic = max(arithmetic, arithmetic / 2 + widening) if product.sums == F32 else arithmetic + widening
    # Loads and arithmetic share the front end, so a tile that is only just fed runs a little slower.
    spreading = rows * _BROADCAST * (product.sums == F32 and not product.by_lane)
    step = max(arithmetic, loads / _LOADS_PER_CYCLE, spreading, product.latency) + 0.1 * loads
    # Weights often come from the second cache, and then a tile of few rows waits for them.
    step += 0.1 * vectors * target.lanes * 4 / _STREAMED_BYTES
    halvings = sum(ceiling(vectors, 1 << level) for level in range(1, product.fold.bit_length()))
    return depth * step + _TILE_CYCLES + rows * halvings * _HALVING


def registers_for(product: Multiplier, rows: int, vectors: int, nibbles: bool) -> int:
    """Beside the sums, the tile's shorter side is held, and one of the longer, for each step of a chain."""
    shorter = min(rows, vectors)
    held = rows + 2 if product.by_lane else (shorter + 1) * product.chain
    # A mask, a zero point, one to work in, and the bytes of the next step unless both are taken at once.
    parting = nibbles * (3 + (vectors if product.chain == 1 else 0))
    return rows * vectors + held + product.temporaries * max(shorter - 1, 1) + parting


@functools.lru_cache(maxsize=8192)
def best_rows(
    target: type[Vectors],
    product: Multiplier,
    count: int,
    vectors: int,
    depth: int,
    nibbles: bool = False,
    slack: float = 0.0,
) -> Rows:
    """Rows that whole tiles leave over take either one more, which overlaps, or a shorter one."""
    choices = [Rows(math.inf, 1, False)]
    for size in (
        range(min(count, _CACHE_WAYS if nibbles else _MOST_ROWS), 0, -1) if vectors <= product.widest else ()
    ):
        if registers_for(product, size, vectors, nibbles) > target.registers:
            continue
        steps = depth * (1 + slack * (size - 1))
        tile, rest = _tile_cycles(target, product, size, vectors, steps, nibbles), count % size
        choices.append(Rows(ceiling(count, size) * tile, size, True))
        if rest:
            exact = count // size * tile + _tile_cycles(target, product, rest, vectors, steps, nibbles)
            choices.append(Rows(exact * (1 + _OVERLAP_WASTE), size, False))
    return min(choices, key=lambda rows: rows.cycles)
