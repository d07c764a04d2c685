"""Small constant matrices applied down and then across each tile of an image: Winograd's two transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atoll.devices.cpu.kernels.elementwise import PER_CYCLE
from atoll.devices.cpu.kernels.patch import Patch, Site
from atoll.devices.cpu.targets import Vectors
from atoll.devices.fusion import levels
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.kernel import Kernel, Operand, ceiling
from atoll.devices.fusion.language import I16, Value
from atoll.devices.fusion.recipes import instructions
from atoll.devices.fusion.views import View

# A matrix as a product of sparse ones, first to last, which is how it shares its sums.
Stages = tuple[tuple[tuple[float, ...], ...], ...]


def operations(stages: Stages) -> int:
    return sum(int(np.count_nonzero(stage)) - len(stage) for stage in stages)


def _applied(v: Vectors, stages: Stages, values: Sequence[Value]) -> Sequence[Value]:
    for stage in stages:
        results = []
        for row in stage:
            terms = sorted(
                ((factor, value) for factor, value in zip(row, values, strict=True) if factor),
                key=lambda term: term[0] != 1,
            )
            total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
            for factor, value in terms[1:]:
                total = (
                    total + value
                    if factor == 1
                    else total - value
                    if factor == -1
                    else v.multiply_add(value, factor, total)
                )
            results.append(total)
        values = results
    return values


@dataclass(frozen=True)
class Transform(Kernel):
    """After the free axes come a tile's rows, its columns and the channels.

    Operands: the tiles, then those of `last`. The output may be fewer rows or columns than the matrices give.
    """

    down: Stages
    across: Stages
    last: Recipe

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        *tiles, rows, columns, channels = views[-1].shape
        (height, width), lanes = views[0].shape[-3:-1], target.lanes * (2 if views[0].zero is not None else 1)
        each = width * (operations(self.down) + height) + rows * (operations(self.across) + width)
        each += rows * columns * (instructions(self.last) + 1)
        return math.prod(tiles) * ceiling(channels, lanes) * each / PER_CYCLE

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        *tiles, rows, columns, channels = operands[-1].shape
        (height, width), quantized, axis = operands[0].shape[-3:-1], operands[0].zero is not None, self.free
        lanes = v.lanes * (2 if quantized else 1)  # Levels are transformed as int16.

        def patch(places: Sequence[tuple[int, int]], count: int) -> Patch:
            return Patch(v, axis + 2, [Site(((axis, y), (axis + 1, x)), count) for y, x in places], lanes)

        with v.loops(tiles) as loop:
            for start, count in v.tiles(channels, lanes, overlap=True):
                source, *here = (operand.at((*loop.index, 0, 0, start)) for operand in operands)
                down = []
                for x in range(width):
                    values: Any = patch([(y, x) for y in range(height)], count).load(source)
                    down.append(
                        _applied(v, self.down, levels.stored(v, values, I16, 0) if quantized else values)
                    )
                    v.pin(down[-1][:rows])
                for y in range(rows):
                    values = _applied(v, self.across, [column[y] for column in down])[:columns]
                    values = [levels.Stored(value, 0) for value in values] if quantized else values
                    patch([(y, x) for x in range(columns)], count).finish(self.last, here, values)
