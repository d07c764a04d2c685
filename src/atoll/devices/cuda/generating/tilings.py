"""Choosing how to cut a product. The figures were fitted on an H200, and serve only to rank choices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from atoll.devices.cuda.cards import WARP, Card
from atoll.devices.cuda.generating.tile import TEAM, TEAMS, Tiling
from atoll.devices.fusion.kernel import ceiling

_SHARED_WORDS = 12 << 10  # That a block may have on any card.
_REGISTERS = 1 << 16  # In a multiprocessor.
_IN_FLIGHT = 96  # Registers of one thread that may wait for memory.
_WARPS = 4  # In a block, unless more share one tile. A multiprocessor issues from as many at once.
_LATENCY = 700  # Cycles for a batch of reads from the second-level cache.
_BYTES_A_CYCLE = 20  # From there to one multiprocessor.


class Problem(NamedTuple):
    pixels: int
    groups: int
    channels: int
    depth: int  # In words.
    piece: int  # The bytes of a row that can be read at once.
    cores: bool

    def tiles(self, tiling: Tiling) -> int:
        down, across = (
            ceiling(self.pixels, TEAMS * tiling.rows),
            ceiling(self.channels, TEAM * tiling.columns),
        )
        return down * self.groups * across


def choices(problem: Problem) -> Iterator[Tiling]:
    parts = TEAM if problem.cores else 1
    words = 2 if problem.cores and problem.depth <= 2 * TEAM else 4
    steps = ceiling(problem.depth, words * parts)
    for rows, columns, splits in itertools.product((2, 4, 8), (2, 4, 8), (1, 2, 4, 8, 16)):
        tiles, each = max(_WARPS // splits, 1), ceiling(steps, splits)
        waiting = (
            rows * max(words, 4 * words // problem.piece)
            + (columns // 2 if problem.cores else columns) * words
        )
        turns = ceiling(each, max(_IN_FLIGHT // waiting // (2 if splits > 8 else 1), 1))
        if splits == 1 or (splits < 2 * steps and splits * tiles * WARP * rows * columns <= _SHARED_WORDS):
            yield Tiling(problem.cores, rows, columns, words, ceiling(each, turns), turns, splits, tiles)


def cycles(card: Card, problem: Problem, tiling: Tiling) -> float:
    rows, columns, words = tiling.rows, tiling.columns, tiling.words
    blocks = ceiling(ceiling(problem.tiles(tiling), tiling.tiles), card.multiprocessors)  # On the busiest.
    warps, steps = tiling.tiles * tiling.splits, tiling.batch * tiling.turns
    loads = rows * 4 * words / min(problem.piece, 4 * words), columns // 2 if tiling.cores else columns
    registers = 32 + rows * columns + tiling.batch * (rows + loads[1]) * words
    waves = ceiling(blocks, max(_REGISTERS // (registers * warps * WARP), 1))

    multiplies = rows * columns * words * (0.5 if tiling.cores else 1)
    ending = rows * columns * 12 / min(tiling.splits, rows) + (tiling.splits > 1) * rows * columns * 2
    instructions = 60 + steps * (multiplies + 6 * loads[0] + loads[1]) + ending  # Of one warp.
    issuing = (blocks * warps / _WARPS + 2 * waves) * instructions
    # Weights count for less, since they lie in the order of their use and are asked for early.
    moving = blocks * tiling.tiles * tiling.depth * 4 * (TEAMS * rows + TEAM * columns / 8) / _BYTES_A_CYCLE
    waiting = waves * (tiling.turns * _LATENCY + (tiling.splits > 1) * (60 + 8 * tiling.splits))
    return issuing + moving + waiting


def best_tiling(card: Card, problem: Problem) -> Tiling:
    return min(choices(problem), key=lambda tiling: cycles(card, problem, tiling))
