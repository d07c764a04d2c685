"""Each target overrides the few primitives of `Vectors` for which its processors have something better."""

from atoll.devices.cpu.generating.targets.arm import Neon, NeonDot
from atoll.devices.cpu.generating.targets.x86 import Avx2, Avx512Vbmi, Avx512Vnni, AvxVnni, Sse2
from atoll.devices.fusion.vectors import Multiplier, Vectors

TARGETS: dict[str, type[Vectors]] = {
    "avx512-vbmi": Avx512Vbmi,
    "avx512-vnni": Avx512Vnni,
    "avx-vnni": AvxVnni,
    "avx2": Avx2,
    "x86-64": Sse2,
    "neon-dot": NeonDot,
    "neon": Neon,
}

BASELINES: dict[str, type[Vectors]] = {target.triple: target for target in (Sse2, Neon)}

CACHE_LINE = 64  # Bytes.

__all__ = ["BASELINES", "CACHE_LINE", "TARGETS", "Multiplier", "Vectors"]
