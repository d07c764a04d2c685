"""The most multiply-adds that one core does in a second: a loop of independent ones and nothing else."""

from __future__ import annotations

import ctypes

import numpy as np

from atoll.devices.cpu.generating import machine
from atoll.devices.cpu.generating.targets import TARGETS
from atoll.devices.fusion.language import ir
from atoll.system.memory import executable_memory
from benchmarks.timing import seconds

TURNS = 2_000_000


def peak(name: str, integer: bool) -> float:
    """With the target's best instruction that is exact for 8-bit values, or for float32."""
    target, module = TARGETS[name], ir.Module()
    product = (target.bytes or target.shorts) if integer else target.floats
    v, count = target(module, "loop", 1), target.registers - 4
    memory, lanes = v.parameters[0].pointer(product.sums), target.lanes
    weights = memory.view(product.weights).load(lanes * product.group)
    with v.loop(TURNS, [(memory + lanes * place).load(lanes) for place in range(count)]) as loop:
        # Multiplying the sums themselves keeps the products in the loop. Their values do not matter.
        inputs = [sums.view(product.inputs).part(0, weights.lanes) for sums in loop.values]
        factors = [[(x, weights)] for x in inputs]
        lines = [slice(start, start + 2) for start in range(0, count, 2)]
        loop.values = [sums for line in lines for sums in v.dots(loop.values[line], factors[line])]
    for place, sums in enumerate(loop.values):
        (memory + lanes * place).store(sums)
    v.finish()
    [image] = machine.build([module], target)
    code, zeros = executable_memory(image.code), np.zeros(count * lanes, np.int32)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.ctypes.data + image.symbols["loop"])
    best = min(seconds(lambda: function(zeros.ctypes.data)) for _ in range(10))
    return TURNS * count * weights.lanes / best
