"""An x86 processor's features, from the processor itself, for where /proc/cpuinfo is hidden."""

from __future__ import annotations

import ctypes

from atoll.system.memory import executable_memory

# ask(leaf, subleaf, registers): push rbx; mov eax, edi; mov ecx, esi; mov r8, rdx; cpuid;
# store eax, ebx, ecx and edx at r8; pop rbx; ret
_ASK = bytes.fromhex("53 89f8 89f1 4989d0 0fa2 418900 41895804 41894808 4189500c 5b c3")
_SAVED = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_EAX, _EBX, _ECX = range(3)
_OSXSAVE = 27
_YMM, _ZMM = 0x06, 0xE6  # The state that the kernel must save for those registers to be of use.

# The leaf, subleaf, register and bit of each, as in Intel's manual, and the state that it needs.
_FEATURES = {
    "fma": (1, 0, _ECX, 12, _YMM),
    "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "bmi1": (7, 0, _EBX, 3, 0),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "bmi2": (7, 0, _EBX, 8, 0),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vbmi": (7, 0, _ECX, 1, _ZMM),
    "avx512_vbmi2": (7, 0, _ECX, 6, _ZMM),
    "avx512_vnni": (7, 0, _ECX, 11, _ZMM),
    "avx_vnni": (7, 1, _EAX, 4, _YMM),
}


def features() -> frozenset[str]:
    """Those that a target needs, by the kernel's names."""
    code, word = executable_memory(_ASK + _SAVED), ctypes.c_uint32
    cpuid = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(code.ctypes.data)
    xgetbv = ctypes.CFUNCTYPE(word)(code.ctypes.data + len(_ASK))

    def ask(leaf: int, subleaf: int) -> list[int]:
        cpuid(leaf, subleaf, registers := (word * 4)())
        return list(registers)

    last, saved = ask(0, 0)[_EAX], xgetbv() if ask(1, 0)[_ECX] >> _OSXSAVE & 1 else 0
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in _FEATURES.items()
        if leaf <= last and saved & state == state and ask(leaf, subleaf)[register] >> bit & 1
    )
