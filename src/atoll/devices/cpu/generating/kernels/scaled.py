"""The tile of dot products, for weights with a scale and a zero point for each run of the depth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from atoll.devices.cpu.generating.kernels.fetching import Pass
from atoll.devices.cpu.generating.kernels.patch import Patch
from atoll.devices.cpu.generating.kernels.tile import Contraction
from atoll.devices.cpu.generating.kernels.wrapping import Places, row_offsets
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Operand, ceiling
from atoll.devices.fusion.language import F32, I32, Value


@dataclass(frozen=True)
class ScaledContraction(Contraction):
    """Each of its `taps` is one run, whose sums are scaled and added to float32 totals.

    A weight is stored as an unsigned `q`, and loses its zero point `z` in a register. A dynamic-range input
    is stored as `x`, where real zero is `x0`, so a run's sum is

        sum((x - x0) * (q - z)) = sum(x * (q - z)) - x0 * sum(q - z).

    The last sum is known beforehand, which makes the last term the run's first value. All of that is exact in
    int32. After those of a `Contraction` the operands are, each as [run, channel]:

    - the scales;
    - unless one `zero` serves all, the zero points;
    - for integer inputs, `-sum(q - z)`, and then, with no further axes, each row's zero point as a level.
      If they are `blockwise`, they have none, and that operand is each row's scale for each run.
    """

    zero: int | None = None
    blockwise: bool = False

    @property
    def operands(self) -> int:
        return 4 + (self.zero is None) + 2 * (self.product.sums == I32)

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
        inputs, weights, initial, scales, *others = operands[: self.operands]
        patch, vectors = self.patch(v, axis, channel, rows), range(ceiling(self.width, v.lanes))
        across = partial(row_offsets, axis=axis, rows=rows, places=places)
        repeats = [lane for lane in range(v.lanes) for _ in range(self.product.group)]
        with v.loop(self.taps[0], patch.load(initial)) as run:

            def of_run(operand: Operand) -> list[Value]:
                start = operand.pointer + run.index * operand.strides[channel + 1]
                return [(start + vector * v.lanes).load(v.lanes) for vector in vectors]

            if self.blockwise:
                sums = [total.to(I32) * (inputs.zero or 0) for total in of_run(others[-2])] * rows
            elif self.product.sums == I32:
                totals, levels = of_run(others[-2]), others[-1]
                origins = [levels.pointer[line] + inputs.zero for line in across(levels)]
                sums = [total.to(I32) * origin for origin in origins for total in totals]
            else:
                sums = [v.constant(0, F32, v.lanes)] * len(run.values)
            if self.zero is None:
                zeros: list[Value | int] = [self.widened(each).shuffle(repeats) for each in of_run(others[0])]
            else:
                zeros = [self.zero for _ in vectors]
            here = [operand.at([*[0] * (channel + 1), run.index]) for operand in (inputs, weights)]
            fetch = ahead and self.fetch(v, weights, channel, ahead, [run.index])
            sums = self.along_run(v, here[0], here[1], across(inputs), channel, sums, zeros, fetch)
            factors = [scale.to(F32) for scale in of_run(scales)] * rows
            if self.blockwise:
                first = others[-1].at([*[0] * (channel + 1), run.index]).pointer
                by_row = [first[line].splat(v.lanes) for line in across(others[-1])]
                sums = [part.to(F32) * by_row[place // len(vectors)] for place, part in enumerate(sums)]
            run.values = [
                v.multiply_add(part.to(F32), factor, total)
                for part, factor, total in zip(sums, factors, run.values, strict=True)
            ]
        return patch, run.values
