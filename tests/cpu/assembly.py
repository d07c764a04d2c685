"""The assembly of typical layers for any target, and its inner loops. The estimates use this too."""

import re

import numpy as np

import atoll
from atoll.devices.cpu.generating import generator
from atoll.devices.fusion import llvm
from atoll.devices.fusion.language import ir
from atoll.devices.protocol import NEVER, Control, Options
from atoll.passes.order import specialise

# The input's shape, then each convolution's filter. One that starts with 1 is depthwise.
LAYERS = {
    "1x1 convolution": ((1, 28, 28, 192), (64, 1, 1, 192)),
    "3x3 convolution": ((1, 28, 28, 64), (128, 3, 3, 64)),
    "inverted residual": ((1, 14, 14, 64), (384, 1, 1, 64), (1, 3, 3, 384)),
    "3x3 depthwise": ((1, 56, 56, 128), (1, 3, 3, 128)),
    "classifier": ((1, 1, 1, 1280), (1024, 1, 1, 1280)),
}
MULTIPLIES = r"vpdp(?:busd|wssd)|v?pmadd(?:wd|ubsw)|vfmadd\w+|mulps|sdot|sm(?:ul|la)l2?|fmla|mla"
_LOOP = re.compile(
    r"^(\.LBB\d+_\d+):.*\n((?:(?!\.LBB).*\n)*?\s+(?:j\w+|b\.\w+|cbnz\s+\w+,)\s+\1)$", re.MULTILINE
)
_SPILL = re.compile(r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d|\b[qd]\d+, \[(?:sp|x29)")


def layer(name, kind):
    (shape, *filters), random, b = LAYERS[name], np.random.default_rng(0), atoll.Builder()
    form = {} if kind == "float32" else {"range": (0, 6)}
    x = b.input("x", shape, kind, **form)
    for each in filters:
        convolve = b.depthwise_conv2d if each[0] == 1 else b.conv2d
        x = convolve(x, random.standard_normal(each), activation="RELU6", **form)
    return b.build(x)


def kernels(graph, target):
    """Each distinct kernel of a graph, with its assembly."""
    batches, *_ = generator.schedule(specialise(graph), target, Options(), Control(attend_at=NEVER))
    for key in dict.fromkeys(generator.key_of(launch) for batch in batches for launch in batch.launches):
        module = ir.Module()
        generator.emit(module, "kernel", key, target)
        yield key[0], llvm.assembly(module, target)


def instructions(assembly):
    lines = (" ".join(line.split()) for line in assembly.splitlines() if line.startswith("\t"))
    return [line for line in lines if not line.startswith((".", "#", "//"))]


def count(pattern, lines):
    return sum(bool(re.match(rf"(?:{{vex}} )?(?:{pattern}) ", line)) for line in lines)


def inner_loop(assembly):
    """The instructions of the innermost loop that multiplies most."""
    loops = [instructions(body) for _, body in _LOOP.findall(assembly)]
    return max(loops, key=lambda lines: count(MULTIPLIES, lines), default=[])


def spills(lines):
    return [line for line in lines if _SPILL.search(line)]
