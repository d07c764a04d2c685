"""The VNNI and AVX-512 targets on a processor that has only AVX2.

The stand-in for a target keeps its lanes, registers, products and primitives, so it gets the same tiles and
packing. Only the instructions that AVX2 lacks are replaced, each by what Intel's manual says that it does.
LLVM itself splits the wide vectors.
"""

import functools

import numpy as np

from atoll.devices.cpu.generating.targets import TARGETS
from atoll.devices.fusion.language import I8, I16, I32, U8, U32, Value, ir
from atoll.devices.fusion.language.mathematics import Mathematics

PREFIX = "llvm.x86.avx512."


def _field(vector, number, bits, signed):
    """One of the bytes or halves of each 32-bit lane."""
    raised = vector.view(I32 if signed else U32) << 32 - bits * (number + 1)
    return (raised >> 32 - bits).view(I32)


def vpdpbusd(v, sums, unsigned, signed):
    return sum((_field(unsigned, i, 8, False) * _field(signed, i, 8, True) for i in range(4)), sums)


def vpdpwssd(v, sums, a, b):
    return sum((_field(a, i, 16, True) * _field(b, i, 16, True) for i in range(2)), sums)


def _pack(source, result, v, a, b):
    """Each 128 bits of the result are those of `a`, saturated, and then those of `b`."""
    limits, block = np.iinfo(result), 16 // source.itemsize
    a, b = (v.minimum(v.maximum(x.view(source), limits.min), limits.max).to(result) for x in (a, b))
    return v.join([part for pair in zip(a.parts(block), b.parts(block), strict=True) for part in pair])


def cvtps2dq(v, x, *unmasked_in_the_current_mode):
    """NaN and whatever does not fit become the least integer."""
    fits = v.abs(x) < 2.0**31
    return v.where(fits, v.rint(v.where(fits, x, 0)).to(I32), -(2**31))


def _bytes_at(v, sources, place):
    """Byte `i` of the result is byte `place(i)` of the sources, which lie end to end."""
    table, result = (v.local(*[0] * words).view(U8) for words in (8 * len(sources), 8))
    for number, source in enumerate(sources):
        (table + 64 * number).store(source.view(U8))
    with v.loop(64) as loop:
        result[loop.index] = table[place(table, loop.index)]
    return result.load(64)


def pshufb(v, table, selectors):
    """Within each 128 bits, by the low four bits. A selector with its top bit set gives zero."""
    picked = _bytes_at(v, [table, selectors], lambda memory, i: (i.to(U8) & 48) | (memory[i + 64] & 15))
    return v.where(selectors.view(I8) < 0, 0, picked)


def vpermi2b(v, first, selectors, second):
    """Bit 6 chooses the table, and bit 7 is ignored."""
    return _bytes_at(v, [first, second, selectors], lambda memory, i: memory[i + 128] & 127)


# By the name of LLVM's intrinsic, less the prefix.
INSTRUCTIONS = {
    "vpdpbusd.256": vpdpbusd,
    "vpdpbusd.512": vpdpbusd,
    "vpdpwssd.256": vpdpwssd,
    "vpdpwssd.512": vpdpwssd,
    "packssdw.512": functools.partial(_pack, I32, I16),
    "packsswb.512": functools.partial(_pack, I16, I8),
    "packuswb.512": functools.partial(_pack, I16, U8),
    "mask.cvtps2dq.512": cvtps2dq,
    "pshuf.b.512": pshufb,
    "vpermi2var.qi.512": vpermi2b,
}


class _Instruction(Mathematics):
    """A function on vectors. Calling one compiles several times faster than repeating its body."""

    spend, _repeated = None, 0

    def __init__(self, module, name, result, arguments, meaning):
        self.function = ir.Function(module, name, result, [a.ir.type for a in arguments])
        self.function.linkage = "internal"
        self.function.attributes = "nounwind"
        pairs = zip(self.function.arguments, arguments, strict=True)
        self.finish(meaning(self, *(Value(self, own, a.dtype, a.lanes) for own, a in pairs)))


@functools.cache
def stand_in(name):
    class StandIn(TARGETS[name]):
        processor, features, register_class = TARGETS["avx2"].processor, TARGETS["avx2"].features, ""

        def _call_named(self, name, result, arguments):
            if name.startswith(PREFIX):
                name, module = name.removeprefix(PREFIX), self.function.module
                if name not in module.globals:
                    _Instruction(module, name, result, arguments, INSTRUCTIONS[name])
            return super()._call_named(name, result, arguments)

    return StandIn
