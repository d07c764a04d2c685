"""Memory for data and for generated code."""

from __future__ import annotations

import ctypes
import mmap
import os
from contextlib import suppress

import numpy as np

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10

process = ctypes.CDLL(None, use_errno=True)
process.mmap.restype = ctypes.c_void_p


def function_address(name: str) -> int:
    """Where a function of the C library or of Python itself lies."""
    return ctypes.c_void_p.from_buffer(process[name]).value or 0


def private_memory(nbytes: int) -> np.ndarray:
    """Page-aligned zeros, which cost nothing until touched and which a forked child gets its own copy of."""
    if nbytes < _HUGE_PAGE // 2:
        return np.frombuffer(mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE), np.uint8)
    # Huge pages come ten times as fast as the small ones that they replace, and spare the TLB.
    mapping = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # A kernel without them.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, round(nbytes / _HUGE_PAGE) * _HUGE_PAGE)
    return memory[start : start + nbytes]


def return_freed_memory() -> None:
    if trim := getattr(process, "malloc_trim", None):  # Only glibc has it, or needs it.
        trim(ctypes.c_size_t(0))


def executable_memory(code: np.ndarray | bytes) -> np.ndarray:
    """A private copy of machine code, which is never writable and executable at once."""
    memory = private_memory(len(code))
    memory[: len(code)] = np.frombuffer(code, np.uint8)
    memory.flags.writeable = False
    # On Arm the kernel also brings the instruction cache up to date when a page first becomes executable.
    rights = mmap.PROT_READ | mmap.PROT_EXEC
    if process.mprotect(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size), rights):
        # Under systemd's MemoryDenyWriteExecute no page may become executable, but a file may be mapped so.
        with open(os.memfd_create("atoll-code"), "wb") as file:
            file.write(memory.data)
            file.flush()
            map_over(memory, file.fileno(), rights, mmap.MAP_PRIVATE)
    return memory


def map_over(memory: np.ndarray, descriptor: int, rights: int, flags: int) -> None:
    """Put a file in the place of mapped memory, whose owner then unmaps it. The descriptor may be closed."""
    address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
    if process.mmap(address, size, rights, flags | _MAP_FIXED, descriptor, ctypes.c_long(0)) != address.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
