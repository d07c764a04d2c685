"""This machine's processor: its instructions, the targets that it can run, and its cores."""

from __future__ import annotations

import ctypes
import functools
import os
from contextlib import suppress

from atoll.errors import InputError
from atoll.system.memory import process
from atoll.system.support import obstacle

# Bits of AT_HWCAP, from the kernel's arch/arm64/include/uapi/asm/hwcap.h.
_AT_HWCAP = 16
_ARM_FEATURES = {"asimd": 1 << 1, "asimddp": 1 << 20}

X86_TRIPLE, ARM_TRIPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi1", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")

# Each target's architecture and the features that it needs, as the kernel names them. The best come first.
NEEDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "avx512-vbmi": ("x86_64", (*_AVX512, "avx512vbmi", "avx512_vbmi2")),
    "avx512-vnni": ("x86_64", _AVX512),
    "avx-vnni": ("x86_64", (*_AVX2, "avx_vnni")),
    "avx2": ("x86_64", _AVX2),
    "x86-64": ("x86_64", ()),
    "neon-dot": ("aarch64", ("asimd", "asimddp")),
    "neon": ("aarch64", ("asimd",)),
}
TARGET_NAMES = tuple(NEEDS)
BOARDS = {
    **dict.fromkeys(("pi3", "pi4", "pi400", "cm4", "pi-zero2", "jetson-nano", "rk3399"), "neon"),
    **dict.fromkeys(("pi5", "pi500", "cm5", "jetson-orin", "rk3566", "rk3568", "rk3588"), "neon-dot"),
    "n100": "avx-vnni",
}


def targets_here() -> list[str]:
    """The targets whose every instruction this processor has, best first."""
    if obstacle():
        return []
    here, features = architecture(), processor_features()
    return [name for name, (kind, needed) in NEEDS.items() if kind == here and features.issuperset(needed)]


def resolve_target(target: str | None) -> str:
    """The target of that name or board, or else the best here, which on an unknown processor is ""."""
    if target is None:
        return next(iter(targets_here()), "")
    if target not in NEEDS and target not in BOARDS:
        raise InputError(
            f"unknown target {target!r}; choose from {', '.join(NEEDS)}, or a board: {', '.join(BOARDS)}"
        )
    return BOARDS.get(target, target)


def architecture() -> str:
    return os.uname().machine


def _first_processor() -> dict[str, str]:
    """Nothing if the file is hidden, as it is by systemd's ProcSubset=pid."""
    fields = {}
    with suppress(FileNotFoundError, PermissionError), open("/proc/cpuinfo", "rb") as lines:
        for line in lines:
            name, colon, value = line.decode(errors="replace").partition(":")
            if not colon:
                break
            fields[name.strip()] = value.strip()
    return fields


@functools.cache
def processor_features() -> frozenset[str]:
    """The kernel's names for the instructions that both it and the processor support."""
    if architecture() == "aarch64":
        process.getauxval.restype = ctypes.c_ulong
        bits = process.getauxval(ctypes.c_ulong(_AT_HWCAP))
        return frozenset(name for name, bit in _ARM_FEATURES.items() if bits & bit)
    flags = _first_processor().get("flags", "")
    if not flags and architecture() == "x86_64" and not obstacle():
        from atoll.system import cpuid

        with suppress(OSError):  # No generated code can run either, which loading it will say.
            return cpuid.features()
    return frozenset(flags.split())


def processor_name() -> str:
    fields = _first_processor()
    if "cpu family" in fields:
        return f"{fields.get('model name')} (family {fields['cpu family']}, model {fields.get('model')})"
    if "CPU part" not in fields:
        return architecture()
    return f"{architecture()} (implementer {fields.get('CPU implementer')}, part {fields.get('CPU part')})"


def _words(*paths: str) -> list[str]:
    words: list[str] = []
    try:
        for path in paths:
            with open(path, "rb") as file:
                words += os.fsdecode(file.read()).split()
    except OSError:
        return []
    return words


def usable_cores(groups: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> int:
    """How many cores this process can keep busy, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0))
    folders = {"/"}
    for line in _words(groups):
        folder = line.split(":", 2)[-1]
        while folder not in folders and folder.startswith("/"):  # A parent's quota binds too.
            folders.add(folder)
            folder = os.path.dirname(folder)
    for folder in folders:
        old = f"{root}/cpu{folder}/cpu.cfs"
        quota = _words(f"{root}{folder}/cpu.max") or _words(f"{old}_quota_us", f"{old}_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(int(quota[0]) // int(quota[1]), 1))
    return cores
