"""Memory that one process fills and another reads, and that the reader need not trust."""

from __future__ import annotations

import ctypes
import fcntl
import io
import mmap
import os

import numpy as np

from atoll.system.memory import map_over

_LINE = 64


def create(nbytes: int) -> tuple[np.ndarray, io.FileIO]:
    """The memory, and the file to hand over. Closing that leaves the memory mapped."""
    file = io.FileIO(os.memfd_create("atoll-frames", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+")
    try:
        file.truncate(nbytes)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        memory = np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
        map_over(memory, file.fileno(), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
    except BaseException:
        file.close()
        raise
    return memory, file


def is_memory(descriptor: int) -> bool:
    """Reading any other kind of file could block, or do something."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
    except OSError:
        return False
    return True


def landing(nbytes: int) -> memoryview:
    """New memory for the kernel to fill. On Zen 3 that takes five times as long just past a page's start."""
    room = np.empty(nbytes + _LINE, np.uint8).data
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % _LINE
    return room[start : start + nbytes]


def copied(descriptor: int, nbytes: int) -> memoryview | None:
    """A private copy of the start of the memory, if there is that much.

    It is never mapped or used where it lies. Truncating a mapping would kill the reader, touching its holes
    would be charged to the reader, and an index could change between its check and its use.
    """
    place = landing(nbytes)
    try:
        return place if os.preadv(descriptor, [place], 0) == nbytes else None
    except OSError:
        return None
