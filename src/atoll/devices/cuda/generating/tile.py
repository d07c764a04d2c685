"""The kernel for dense products with constant weights. Each warp holds a tile of sums in its registers.

A warp is 8 teams of 4 threads. A team has one row in every 8 of the tile, and each of its threads a quarter
of the channels, side by side, which is how tensor cores hold their sums. Inputs are read straight from the
image, with no staging, because at batch 1 a layer waits for memory rather than for arithmetic. For the same
reason several warps may share the depth of one tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from atoll.devices.cuda.cards import CHUNK, WARP
from atoll.devices.cuda.generating.grid import Access, Grid, first_reads, quotient
from atoll.devices.cuda.generating.threads import Pascal
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I32, U8, U32, Index, Value

TEAM, TEAMS = 4, 8
_ONES = 0x01010101
Words = list[list[Value]]  # For each of a thread's rows or columns.


class Tiling(NamedTuple):
    """How a product is cut. Along the depth, all is counted in words of four bytes or one float."""

    cores: bool  # With tensor cores, a team's threads each take a part of a step. Without, each takes all.
    rows: int  # Of one thread.
    columns: int  # Likewise.
    words: int  # That a thread reads of a row in one step.
    batch: int  # Steps that are read together.
    turns: int  # Batches for each warp.
    splits: int  # Warps that share a tile.
    tiles: int  # In a block.

    @property
    def steps(self) -> int:
        return self.batch * self.turns * self.splits

    @property
    def depth(self) -> int:
        """Words in all, with the padding."""
        return self.steps * self.words * (TEAM if self.cores else 1)

    def packed(self, weights: np.ndarray) -> np.ndarray:
        """Weights [group, channel, depth] as words [group, tile, step, load, thread, word]."""
        groups, channels, depth = weights.shape
        width, size = TEAM * self.columns, self.depth * 4 // weights.itemsize
        padded = np.pad(weights, [(0, 0), (0, -channels % width), (0, size - depth)])
        words = np.ascontiguousarray(padded).view(F32 if weights.dtype == F32 else I32)
        if (
            self.cores
        ):  # Thread 4 * n + t gives part t of column n, whose sums go to member n // 2 of each team.
            cut = words.reshape(groups, -1, TEAM, self.columns // 2, 2, self.steps, TEAM, self.words)
            return cut.transpose(0, 1, 5, 3, 2, 4, 6, 7).reshape(
                *cut.shape[:2], self.steps, -1, WARP, self.words
            )
        return words.reshape(groups, -1, TEAM, self.columns, self.steps, self.words).transpose(
            0, 1, 4, 3, 2, 5
        )


@dataclass(frozen=True)
class WarpTile(Grid):
    """Operands: inputs [*pixels, group, *pieces, piece], packed weights, and those of `last`.

    The latter are [*pixels, group, vectors, lanes], and `free` counts the axes of the pixels.
    """

    tiling: Tiling
    shift: int  # What was taken off each weight to fit it in a byte.
    last: Recipe

    def write(self, v: Pascal, operands: Sequence[Access]) -> None:
        tiling, (inputs, weights, *ending) = self.tiling, operands
        *image, groups, vectors, lanes = ending[-1].shape
        pixels, across, height = math.prod(image), weights.shape[1], TEAMS * tiling.rows
        count = ceiling(pixels, height) * groups * across

        warp, member, team = v.thread / WARP, v.thread % TEAM, v.thread % WARP / TEAM
        part: Index = warp % tiling.splits if tiling.splits > 1 else 0
        number = v.block * tiling.tiles + warp / tiling.splits
        tile = v.minimum(number, count - 1)
        column, group, top = tile % across, tile / across % groups, tile / (across * groups) * height + team
        sources = [
            inputs.at(v.bounded(top + TEAMS * row, pixels), self.free).at(group) for row in range(tiling.rows)
        ]
        weights = weights.at(group).at(column)

        # Warps that share a tile each finish some of its rows.
        finishers, each = min(tiling.splits, tiling.rows), tiling.columns // lanes
        rows = [part % finishers + start for start in range(0, tiling.rows, finishers)]
        sites = [
            (top + row * TEAMS, (column * TEAM + member) * each + vector)
            for row in rows
            for vector in range(each)
        ]
        places = [
            [
                operand.at(v.bounded(pixel, pixels), self.free).at(group).at(v.bounded(vector, vectors))
                for operand in ending
            ]
            for pixel, vector in sites
        ]

        first, zero = part * (tiling.batch * tiling.turns), v.constant(0, weights.pointer.dtype)
        columns = self._columns(v, weights, first)
        values = first_reads(v, [place[:-1] for place in places])
        sums = [zero] * (tiling.rows * self._width)
        sums = self._multiplied(v, sums, sources, first, columns)
        if tiling.turns > 1:
            with v.loop(tiling.turns, sums, 1) as loop:
                step = first + v.value(loop.index).to(U32) * tiling.batch
                loop.values = self._multiplied(v, loop.values, sources, step, self._columns(v, weights, step))
            sums = loop.values

        totals = [v.join(sums[start : start + tiling.columns]) for start in range(0, len(sums), self._width)]
        if self.shift:
            totals = [
                total + row_sum * self.shift
                for total, row_sum in zip(totals, sums[tiling.columns :: self._width], strict=True)
            ]
        if tiling.splits > 1:
            totals = self._shared(v, totals, rows)
        results = [vector for total in totals for vector in total.parts(lanes)]
        with v.when((number < count) & (v.value(part, U32) < finishers)):
            for (pixel, vector), place, given, result in zip(sites, places, values, results, strict=True):
                with v.when((pixel < pixels) & (vector < vectors)):
                    place[-1].finish(v, self.last, given, result)

    @property
    def _width(self) -> int:
        """Sums in a thread's row. With a shift, a column of ones after the others adds up the inputs."""
        return self.tiling.columns + bool(self.shift) * (1 + self.tiling.cores)

    def _columns(self, v: Pascal, weights: Access, first: Index) -> list[Words]:
        """The weights of a batch of steps."""
        loads, threads, words = weights.shape[1:]
        ones = [[v.constant(_ONES, I32)] * words] * bool(self.shift)
        # A step's place is a constant distance from the first's, which then lies inside the instruction.
        origin = weights.at(first)
        batch = origin._replace(axes=weights.axes)
        dtype, thread = weights.pointer.dtype, v.thread % threads
        return [
            [batch.at(step).at(load).at(thread).load(dtype).parts(1) for load in range(loads)] + ones
            for step in range(self.tiling.batch)
        ]

    def _row(self, v: Pascal, source: Access, step: Index, ahead: int) -> list[Value]:
        """This thread's words of a row, `ahead` steps after `step`. Past the depth they are zero."""
        tiling, (*outer, piece) = self.tiling, source.shape
        nbytes, pieces = piece * source.pointer.dtype.itemsize, math.prod(outer)
        count = 4 * tiling.words // nbytes  # Pieces in a step.
        start = (step + ahead) * TEAM + v.thread % TEAM if tiling.cores else step + ahead
        kind = F32 if source.pointer.dtype == F32 else I32 if nbytes >= 4 else U8
        words: list[Value] = []
        for place in range(count):
            index = start * count + place
            reach = (
                (tiling.steps - tiling.batch + ahead + 1) * (TEAM if tiling.cores else 1) * count
                - count
                + place
            )
            if reach < pieces:
                value = source.at(index, len(outer)).load(kind)
            else:
                value = source.at(v.bounded(index, pieces), len(outer)).load(kind)
                value = v.where(v.value(index, U32) < pieces, value, 0)
            words += value.parts(1)
        if kind != U8:
            return words
        shifted = [byte.to(I32) << 8 * (place % 4) for place, byte in enumerate(words)]
        return [sum(shifted[start + 1 : start + 4], shifted[start]) for start in range(0, len(words), 4)]

    def _multiplied(
        self,
        v: Pascal,
        sums: Sequence[Value],
        sources: Sequence[Access],
        first: Index,
        columns: Sequence[Words],
    ) -> list[Value]:
        sums, width, dtype = list(sums), self._width, sources[0].pointer.dtype
        batch = [[self._row(v, source, first, step) for source in sources] for step in range(len(columns))]
        for rows, weights in zip(batch, columns, strict=True):
            if self.tiling.cores:
                for word, pair, column in np.ndindex(self.tiling.words // 2, len(rows) // 2, len(weights)):
                    held = [(2 * pair + row) * width + 2 * column + half for row, half in np.ndindex(2, 2)]
                    factors = [rows[2 * pair + row][2 * word + half] for half, row in np.ndindex(2, 2)]
                    results = v.multiply_tile(
                        [sums[at] for at in held], factors, weights[column][2 * word : 2 * word + 2], dtype
                    )
                    for at, result in zip(held, results, strict=True):
                        sums[at] = result
            else:
                for word, row, column in np.ndindex(self.tiling.words, len(rows), width):
                    at = row * width + column
                    sums[at] = v.multiply_word(sums[at], rows[row][word], weights[column][word], dtype)
        return sums

    def _shared(self, v: Pascal, totals: Sequence[Value], rows: Sequence[Index]) -> list[Value]:
        """The sums of these rows over all the warps that share the tile."""
        tiling, lanes = self.tiling, min(self.tiling.columns, CHUNK // 4)
        line, alignment = WARP * tiling.columns, 4 * lanes  # The words of one row of a warp.
        memory = (
            v.shared(self.threads * tiling.rows * tiling.columns, totals[0].dtype) + v.thread % WARP * lanes
        )
        warp = v.thread / WARP
        own = memory + warp * (tiling.rows * line)
        for row, total in enumerate(totals):
            for place, vector in enumerate(total.parts(lanes)):
                (own + (row * line + place * WARP * lanes)).store(vector, alignment)
        v.barrier()
        results = []
        for wanted in rows:
            start = memory + (quotient(warp, tiling.splits) * (tiling.splits * tiling.rows) + wanted) * line
            shares = [
                v.join(
                    [
                        (start + (part * tiling.rows * line + at)).load(lanes, alignment)
                        for at in range(0, line, WARP * lanes)
                    ]
                )
                for part in range(tiling.splits)
            ]
            results.append(sum(shares[1:], shares[0]))
        return results
