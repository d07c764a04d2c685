"""The one tile of dot products, behind every convolution, fully connected layer and matrix product."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.fetching import Fetch, Pass
from atoll.devices.cpu.generating.kernels.heights import Rows, best_rows, registers_for
from atoll.devices.cpu.generating.kernels.patch import Patch, VectorSite, cover
from atoll.devices.cpu.generating.kernels.wrapping import Places, row_offsets
from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion.kernel import Operand, ceiling
from atoll.devices.fusion.language import F32, I16, I32, I64, U8, Index, Pointer, Value
from atoll.devices.fusion.views import dense_strides
from atoll.graph import Shape

USUAL_ROWS = 240  # What weights that serve many shapes are packed for. Tiles of most heights divide it.
_TURN = 24  # Products in one turn of the inner loop, if unrolling can reach that.
_SPARE = 4  # Registers. With fewer left over, constants that stay in theirs push out sums.
HOLE = -0.0  # A float weight that only fills a place, in a contraction with `holes`.
NIBBLE_ZERO = 8  # What is added to a signed weight of four bits to store it.
_WIDEST_FOLDED = 3  # Vectors of channels.
_SHORT_RUN = 16

Reader = Callable[[int, int], Value]  # Gives the weights of a vector and a step, in the product's type.


class Bounds(NamedTuple):
    """Loops over the taps that pass over those on padding."""

    axes: int = 0  # The first so many.
    share: float = 1.0  # Of the taps, which they leave.
    slack: float = 0.0  # What each row that a tile gains adds to those, as a share of them.


_NO_BOUNDS = Bounds()


@dataclass(frozen=True)
class Contraction:
    """Sums for a tile of some rows by one block of channels. After their leading axes, the operands are:

    - inputs: `taps`, then a run of `steps` groups of consecutive elements;
    - weights: `taps`, `steps`, then for each channel its group;
    - the sums' initial values;
    - with `extras`: weights for more steps, then how many there are and each one's offset into the inputs;
    - with `probes`: the total of each row's inputs;
    - if `corrected`: for each tap along the bounded axes, what to add to the sums with it;
    - with `bounds`: for each of those axes, the first tap that is not on padding, and their end.
    """

    product: Multiplier
    taps: Shape
    steps: int
    width: int  # Channels in the block.
    padded: bool = True  # Whether the weights have whole vectors to read.
    extras: bool = False
    sparse: int = 0  # If not 0, most steps are all zero and only the extras are taken, about so many.
    holes: bool = False  # Whether some weights are `HOLE`, which must not turn an infinity or NaN into NaN.
    careful: bool = False  # Whether it looks at each weight to see. That is slow, and seldom needed.
    nibbles: bool = False  # Whether two steps share their bytes, as `packing.paired` leaves them.
    missing: int = 0  # Words that a run's last step must not read, if its product folds.
    bounds: Bounds = _NO_BOUNDS
    corrected: bool = False  # Whether the padding is stored as other than 0, so that each tap has a bias.

    @property
    def operands(self) -> int:
        return 3 + 2 * self.extras + self.probes + self.corrected + bool(self.bounds.axes)

    @property
    def probes(self) -> bool:
        """Whether it skips float weights of zero, which must still make NaN of an infinity or a NaN."""
        return bool(self.sparse) and self.product.sums == F32

    @property
    def depth(self) -> int:
        return self.sparse or math.prod(self.taps) * self.steps

    def vectors(self, lanes: int) -> int:
        """Of sums, for each row."""
        return ceiling(self.width * self.product.fold, lanes)

    def rows(self, target: type[Vectors], count: int) -> Rows:
        """The best way to cover so many rows."""
        depth = math.ceil(self.depth * self.bounds.share)
        return best_rows(
            target, self.product, count, self.vectors(target.lanes), depth, self.nibbles, self.bounds.slack
        )

    def accumulate(
        self,
        v: Vectors,
        operands: Sequence[Operand],
        axis: int,
        channel: int,
        rows: int,
        ahead: Pass | None = None,
        places: Places = (),
    ) -> tuple[Patch, list[Value]]:
        """Rows lie along `axis` or at `places`. Channels lie along `channel`, the last leading axis."""
        inputs, weights, initial = operands[:3]
        across = functools.partial(row_offsets, axis=axis, rows=rows, places=places)
        lines = across(inputs)
        patch, vectors = self.patch(v, axis, channel, rows), self.vectors(v.lanes)
        needed = registers_for(self.product, rows, vectors, self.nibbles)
        if not self.careful and needed + _SPARE > v.registers:
            v.vacate()
        folds, (starts, stops) = self.product.fold > 1, self._taps(v, operands[self.operands - 1], across)

        def firsts() -> list[Value]:
            if not self.corrected:
                return patch.load(initial)
            row = self.patch(v, axis, channel, 1)
            with v.loops(stops[: len(starts)], row.load(initial), starts=starts) as tap:
                more = row.load(operands[self.operands - 2].at([*[0] * (channel + 1), *tap.index]))
                tap.values = [a + b for a, b in zip(tap.values, more, strict=True)]
            return tap.values * rows

        sums = [v.constant(0, self.product.sums, v.lanes)] * (rows * vectors) if folds else firsts()
        if not self.sparse:
            zeros = [NIBBLE_ZERO] * vectors * self.nibbles
            end = operands[-1].stops.get(len(inputs.shape) - 1) if operands[-1].inner_ends() else None
            with v.loops(stops, sums, starts=starts) as tap:
                x, w = (each.at([*[0] * (channel + 1), *tap.index]) for each in (inputs, weights))
                fetch = ahead and self.fetch(v, weights, channel, ahead, tap.index)
                sums = tap.values = self.along_run(v, x, w, lines, channel, tap.values, zeros, fetch, end)
        if folds:
            by_row = (sums[start : start + vectors] for start in range(0, len(sums), vectors))
            totals = [total for line in by_row for total in _unfolded(line, self.product.fold)]
            sums = [total + first for total, first in zip(totals, firsts(), strict=True)]
        if self.extras:
            more, offsets = operands[3], operands[4].pointer
            with v.loop(offsets[0].to(I64), sums) as loop:
                weight = self._reader(v, more.pointer.at([loop.index], more.strides[channel + 1 :]), 0, ())
                first_row = inputs.pointer + offsets[loop.index + 1]
                sums = loop.values = self._advance(v, first_row, lines, weight, loop.values, 1)
        if self.probes:

            def completed() -> list[Value]:
                zeros, listed = v.constant(0, F32), offsets[0].to(I64)
                with v.loop(math.prod(self.taps) * self.steps + 1, [zeros] * rows, listed) as loop:
                    x, skipped = inputs.pointer + offsets[loop.index], loop.index > listed
                    values = [v.where(skipped, x[line], 0) for line in lines]
                    loop.values = [v.multiply_add(a, 0, b) for a, b in zip(values, loop.values, strict=True)]
                return [total + loop.values[place // vectors] for place, total in enumerate(sums)]

            first, *others = (operands[5].pointer[line] for line in across(operands[5]))
            sums = v.amended(~(v.abs(sum(others, first)) < math.inf), sums, completed)
        if self.holes and not self.careful:
            again = functools.partial(
                replace(self, careful=True).accumulate, v, operands, axis, channel, rows, None, places
            )
            sums = v.amended(_any_nan(v, sums), sums, lambda: again()[1])
        return patch, sums

    def _taps(
        self, v: Vectors, bounds: Operand, across: Callable[[Operand], list[Index]]
    ) -> tuple[list[Index], list[Index]]:
        """Where each loop over the taps starts and stops. Along one axis, later rows need earlier taps."""
        starts: list[Index] = []
        stops: list[Index] = list(self.taps)
        lines = across(bounds) if self.bounds.axes else []
        for place in range(self.bounds.axes):
            rows = [bounds.pointer + line + 2 * place for line in lines]
            early, late = (rows[-1:], rows[:1]) if isinstance(lines[-1], int) else (rows, rows)
            starts.append(functools.reduce(v.minimum, (row[0].to(I64) for row in early)))
            stops[place] = functools.reduce(v.maximum, (row[1].to(I64) for row in late))
        return starts, stops

    def patch(self, v: Vectors, axis: int, channel: int, rows: int) -> Patch:
        """Where the sums lie, row by row."""
        vectors = cover(self.width, v.lanes, overlap=False)
        sites = [
            VectorSite(((axis, row), (channel, at)), used) for row in range(rows) for at, used in vectors
        ]
        return Patch(v, channel, sites)

    def fetch(self, v: Vectors, weights: Operand, channel: int, ahead: Pass, tap: Sequence[Index]) -> Fetch:
        step_bytes = weights.strides[channel + 1 + len(self.taps)] * weights.pointer.dtype.itemsize
        runs = sum(index * stride for index, stride in zip(tap, dense_strides(self.taps), strict=True))
        return ahead.fetch(v, weights.pointer.view(U8), step_bytes, self.depth, runs * self.steps)

    def along_run(
        self,
        v: Vectors,
        inputs: Operand,
        weights: Operand,
        lines: Sequence[Index],
        channel: int,
        sums: list[Value],
        zeros: Sequence[Value | int],
        fetch: Fetch | None = None,
        end: Index | None = None,
    ) -> list[Value]:
        """One tap's steps, to any `end`. Any `zeros`, one for each vector, come off the stored weights."""
        stride, turn = weights.strides[channel + 1 + len(self.taps)], self._turn(len(sums))
        full = self.steps - bool(self.missing)
        whole = full // turn * turn
        stop = whole if end is None else v.value(end) / turn * turn

        def advance(sums: list[Value], first: Index, count: int, missing: int = 0) -> list[Value]:
            x, w = inputs.pointer + first * self.product.group, weights.pointer + first * stride
            reader = self._reader(v, w, stride, zeros)
            return self._advance(v, x, lines, reader, sums, count, missing)

        with v.loop(stop, sums, step=turn, may_skip=True) as loop:
            if fetch:
                fetch.emit(v, loop.index, turn)
            loop.values = advance(loop.values, loop.index, turn)
        if end is None or turn == 1:
            sums = advance(loop.values, whole, full - whole)
            return advance(sums, full, self.steps - full, self.missing)
        with v.loop(end, loop.values, stop, may_skip=True) as rest:
            rest.values = advance(rest.values, rest.index, 1)
        return rest.values

    def widened(self, stored: Value) -> Value:
        """Unsigned bytes as integers of the product's width."""
        return stored.to({1: U8, 2: I16, 4: I32}[self.product.weights.itemsize])

    def _reader(self, v: Vectors, w: Pointer, stride: int, zeros: Sequence[Value | int]) -> Reader:
        channels, group = v.lanes // self.product.fold, self.product.group
        vectors = cover(self.width, channels, overlap=False)

        @functools.cache
        def stored(vector: int, step: int) -> Value:
            start, real = vectors[vector]
            loaded = (w + step * stride + start * group).load((channels if self.padded else real) * group)
            return self.widened(loaded) if zeros else loaded.padded(channels * group)

        @functools.cache
        def weight(vector: int, step: int) -> Value:
            if self.nibbles:
                value = stored(vector, step - 1) >> 4 if step % 2 else stored(vector, step) & 15
            else:
                value = stored(vector, step)
            return (value - zeros[vector] if zeros else value).to(self.product.weights)

        return weight

    def _advance(
        self,
        v: Vectors,
        x: Pointer,
        lines: Sequence[Index],
        weight: Reader,
        sums: list[Value],
        count: int,
        missing: int = 0,
    ) -> list[Value]:
        """So many steps, written out."""
        if not count:
            return sums
        sums, vectors, chain = list(sums), self.vectors(v.lanes), self.product.chain
        rows = len(sums) // vectors

        def inputs(start: Pointer) -> Callable[[int], Value]:
            if missing:
                # The load moves back to end with the run. LLVM aborts on some shuffles of three words.
                fold, zeros = self.product.fold, v.constant(0, F32, self.product.fold)
                order = [min(lane % fold + missing, fold) for lane in range(v.lanes)]
                return lambda _: (
                    (start.view(F32) + -missing).load(fold).shuffle(order, zeros).view(start.dtype)
                )
            return v.broadcasts(start, self.product, count)

        repeated = [functools.cache(inputs(x + line)) for line in lines]

        def factor(row: int, vector: int, step: int) -> tuple[Value, Value]:
            x, w = repeated[row](step), weight(vector, step)
            return v.where(w.view(I32) == np.float32(HOLE).view(I32), 0, x) if self.careful else x, w

        # The shorter side of the tile stays in registers while the other passes by, a line at a time.
        places = np.arange(len(sums)).reshape(rows, -1)
        order = places if rows >= vectors and not self.product.by_lane else places.T
        for first in range(0, count, chain):
            steps = range(first, min(first + chain, count))
            for line in order.tolist():
                cells = [divmod(place, vectors) for place in line]
                factors = [[factor(row, vector, step) for step in steps] for row, vector in cells]
                for place, total in zip(line, v.dots([sums[place] for place in line], factors), strict=True):
                    sums[place] = total
        return sums

    def _turn(self, products: int) -> int:
        """Steps in one turn of the inner loop."""
        chain = math.lcm(self.product.chain, 1 + self.nibbles)
        if self.careful:
            return 1
        if self.product.by_lane:
            return min(16 // (self.product.group * self.product.inputs.itemsize), self.steps)
        if self.steps * products <= 3 * _TURN or self.steps <= chain:
            return self.steps - bool(self.missing)
        turns = range(chain, max(min(ceiling(_TURN, products), 4), chain) + 1, chain)
        return max(
            (turn for turn in turns if self.steps % turn == 0 or turn < self.steps // 8), default=chain
        )


def _unfolded(line: Sequence[Value], fold: int) -> Sequence[Value]:
    """Vectors in which so many neighbouring lanes are added up."""
    lanes = line[0].lanes
    for _ in range(fold.bit_length() - 1):
        pairs = zip(line[::2], [*line[1::2], line[-1]], strict=False)
        line = [a.shuffle(range(0, 2 * lanes, 2), b) + a.shuffle(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return line


def _any_nan(v: Vectors, values: list[Value]) -> Value:
    """It may also hold for very large numbers. One multiply-add takes in three of the values."""
    while len(values) > 2:
        values = [*values[3:], v.multiply_add(*values[:3])]
    return v.any((values[0] != values[0]) | (values[-1] != values[-1]))


@functools.lru_cache(maxsize=4096)
def best_fold(target: type[Vectors], plain: Contraction, count: int) -> Contraction:
    """The quickest for so many rows, of a contraction and those that take several words a step.

    That fills the vectors of a block with few channels, and gives each load of inputs more to do.
    """
    product, depth, choices = plain.product, plain.steps, [plain]
    if product.by_lane or product.budget or plain.nibbles or plain.width > _WIDEST_FOLDED * target.lanes:
        return plain
    # An image's few colours lie close enough to load quickly, and then an odd step is only a loss.
    close = depth < _SHORT_RUN and plain.width % target.lanes == 0
    for fold in (1 << bits for bits in range(1, min(target.lanes, depth).bit_length())):
        if not (close and depth % fold):
            folded = product._replace(group=product.group * fold, fold=fold)
            choices.append(replace(plain, product=folded, steps=ceiling(depth, fold), missing=-depth % fold))
    return min(choices, key=lambda each: each.rows(target, count).cycles)
