"""The loops around the tile of dot products."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from atoll.devices.cpu.generating.kernels.elementwise import PER_CYCLE
from atoll.devices.cpu.generating.kernels.fetching import Pass
from atoll.devices.cpu.generating.kernels.heights import Rows
from atoll.devices.cpu.generating.kernels.tile import USUAL_ROWS, Contraction
from atoll.devices.cpu.generating.kernels.wrapping import Places, Wrap, can_wrap
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling, placed
from atoll.devices.fusion.language import F32, Index, Value
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View, dense_strides

_LONG = 20_000  # Multiply-adds.
_MOST_PASSES = 40  # With more tiles than this to a block of weights, waiting for it once does not matter.
_WAY, _CROWDING = 1024, 0.1  # Floats, and the time that is lost.
_SURE_PASSES = 2
_WIDE, _DEEP = 256, 32  # A longer row loses too little at its end, and a shallower tile has no time to wrap.
_BUSY_SUMS = 8  # A tile with fewer waits for its own sums, and so is no quicker.


def _tiles(
    v: Vectors, count: int, rows: Rows, end: Index | None, vectors: int
) -> Iterator[tuple[Index, int]]:
    """Where the run says how many rows there are, lower tiles take the last few."""
    size, lower, lowest = rows.size, rows.size * 2 // 3, ceiling(rows.size, 3)
    if not isinstance(end, Value) or lower < 2:
        yield from v.tiles(count, size, rows.overlap, end)
        return
    covered, third = (
        (end + (size - lower - 1)) / size * size,
        lowest < lower and lowest * vectors >= _BUSY_SUMS,
    )
    if not third:  # Two lower tiles then take the place of a whole one and a very few rows.
        few = (covered > 0) & (covered < end) & (end <= covered + (2 * lower - size))
        covered = v.where(few, covered - size, covered)
    with v.when(covered > 0):
        yield from v.tiles(count, size, True, covered)
    if third:
        with v.when((covered < end) & (end <= covered + lowest)):
            yield v.hidden(v.minimum(covered, count - lowest)), lowest
    with v.when(covered + lowest * third < end), v.loop(end, start=covered, step=lower) as loop:
        yield v.hidden(v.minimum(loop.index, count - lower)), lower


@dataclass(frozen=True)
class Dot(Kernel):
    """After the free axes comes one of a block's channels. Operands: the contraction's, then `last`'s."""

    contraction: Contraction
    last: Recipe
    distant: bool  # Whether the weights will have left the core's own caches since they were last read.
    stops_early = True

    def with_another_axis(self) -> Kernel:
        return replace(self, free=self.free + 1)

    def _row_axis(self, target: type[Vectors], operands: Sequence[Any]) -> tuple[float, int, Rows]:
        shape = operands[-1].shape[: self.free]
        choices = []
        for axis in reversed(range(self.free)):
            # Rows share their weights, so along any other axis a tile has only one.
            count = 1 if operands[1].strides[axis] else shape[axis]
            rows = self.contraction.rows(target, count)
            # Rows a whole number of the cache's ways apart compete for one set of it.
            crowded = count > 1 and operands[0].strides[axis] % _WAY == 0
            choices.append(
                (
                    rows.cycles * math.prod(shape) / count * (1 + _CROWDING * crowded),
                    axis if count > 1 else -1,
                    rows,
                )
            )
        return min(choices, key=lambda choice: choice[0])

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        vectors = math.prod(views[-1].shape[: self.free]) * ceiling(self.contraction.width, target.lanes)
        return self._row_axis(target, views)[0] + vectors * instructions(self.last) / PER_CYCLE

    def multiplies_floats(self, operands: Sequence[Operand]) -> bool:
        work = math.prod(operands[-1].shape) * self.contraction.depth
        return self.contraction.product.sums == F32 and work >= _LONG

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        _, axis, rows = self._row_axis(type(v), operands)
        contraction, shape, (inputs, weights) = self.contraction, operands[-1].shape, operands[:2]
        usual = contraction.rows(type(v), USUAL_ROWS)
        if axis in operands[-1].stops:  # How well its tiles would fit the capacity means nothing.
            rows = usual if usual.size <= shape[axis] else rows
        others = [each for each in range(self.free) if each != axis]
        pixels = [each for each in others if not weights.strides[each]]
        groups = [each for each in others if weights.strides[each] and inputs.strides[each]]
        blocks = [each for each in others if weights.strides[each] and not inputs.strides[each]]
        length, reached = shape[axis] if axis >= 0 else 1, operands[-1].stops.get(axis)
        if (partner := self._partner(operands[-1], axis, pixels, usual.size)) is not None:
            pixels.remove(partner)
            wrap = Wrap(v, operands[-1], *sorted((axis, partner)))
            rows, length, reached = usual, length * shape[partner], wrap.count

        def size(axes: Sequence[int]) -> int:
            return math.prod(shape[each] for each in axes if each >= 0)

        # The inner loop goes over one operand again and again, so that should be the smaller.
        input_bytes = size(pixels) * length * inputs.pointer.dtype.itemsize / math.prod(contraction.taps)
        inner = (
            blocks if size(blocks) * contraction.width * weights.pointer.dtype.itemsize < input_bytes else []
        )
        outer = groups + pixels if inner else groups + blocks + pixels
        counts = [*(shape[each] for each in pixels), ceiling(length, rows.size)]
        end, vectors, passes = operands[-1].end, contraction.vectors(v.lanes), math.prod(counts)
        live = reached if passes == counts[-1] else None  # Rows that settle the passes.
        wanted = self.distant if passes == 1 else passes <= _MOST_PASSES or live is not None
        fetches = wanted and contraction.padded and not inner
        with v.loops(list(map(end, outer))) as first:
            for start, count in _tiles(v, length, rows, reached, vectors):
                places = [] if partner is None else wrap.places(start, count, self.free)
                with v.loops(list(map(end, inner))) as second:
                    indices = dict(zip([*outer, *inner], [*first.index, *second.index], strict=True))
                    indices[axis] = 0 if places else start
                    here, ahead = [operand.at(placed(self.free, indices)) for operand in operands], None
                    if fetches and live is not None:
                        ahead = Pass(start, v.minimum(v.value(live) - start, count), live)
                    elif fetches:
                        tile = [
                            *(indices[each] for each in pixels),
                            (v.value(start) + (rows.size - 1)) / rows.size,
                        ]
                        number = sum(
                            index * stride for index, stride in zip(tile, dense_strides(counts), strict=True)
                        )
                        # Where the rows may end early, the first passes must do all of the fetching.
                        total = min(passes, _SURE_PASSES if operands[-1].stops else _MOST_PASSES)
                        ahead = Pass(v.value(number) % total if total < passes else number, 1, total)
                    self._tile(v, here, max(axis, 0), count, ahead, places)

    def _tile(
        self, v: Vectors, here: Sequence[Operand], axis: int, rows: int, ahead: Pass | None, places: Places
    ) -> None:
        contraction, rest = self.contraction, here[self.contraction.operands :]
        patch, sums = contraction.accumulate(v, here, axis, self.free, rows, ahead, places)
        if not places:
            return patch.finish(self.last, rest, sums)
        patch, each = contraction.patch(v, axis, self.free, 1), len(sums) // rows
        for row, place in enumerate(places):
            patch.finish(self.last, [operand.at(place) for operand in rest], sums[row * each :][:each])

    def _partner(self, out: Operand, axis: int, pixels: Sequence[int], tall: int) -> int | None:
        """The axis along which a tile goes on, where its own may end after a few rows."""
        others = [each for each in pixels if out.shape[each] > 1]
        if axis not in out.stops or not others or out.shape[axis] > _WIDE or self.contraction.depth < _DEEP:
            return None
        sizes = out.shape[axis], out.shape[others[-1]]
        return others[-1] if tall <= math.prod(sizes) and can_wrap(*sizes) else None
