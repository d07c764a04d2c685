"""The kernels behind branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.cpu.running.interface import Call
from atoll.devices.fusion.kernel import Kernel, Operand
from atoll.devices.fusion.language import U8
from atoll.devices.fusion.views import View


@dataclass(frozen=True)
class Jump(Kernel):
    """Tells the driver to take its launch's jump unless its first operand is true."""

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return 0.0

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        with v.when(operands[0].pointer.view(U8).load() == 0):
            v.finish(1)


@dataclass(frozen=True)
class Count(Jump):
    """Adds its first operand to its second, and jumps unless the last of those counters has reached zero."""

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        moves, counters = operands
        for place in range(counters.shape[0]):
            counters.pointer[place] = left = counters.pointer[place] + moves.pointer[place]
        with v.when(left != 0):
            v.finish(Call.COUNTED)
