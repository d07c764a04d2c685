"""Runs of bytes, which may be large and mapped: reading them in pieces, hashing and copying them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_128

from atoll.system import files
from atoll.system.memory import private_memory

Bytes = bytes | memoryview

MAGIC = b"\x89ATOLL\r\n"  # How a package starts.
ALIGNMENT = 64
CHECKSUM_BYTES = 16
CHUNK = 1 << 16
_STRIDE = 32 * CHUNK  # How much of a mapping is read before its pages are let go.


def as_bytes(value: np.ndarray | Bytes) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return np.frombuffer(value, np.uint8)


def chunks(data: memoryview) -> Iterator[memoryview]:
    """A mapping's pages are let go behind, so that memory does not grow."""
    for offset in range(0, len(data), CHUNK):
        yield data[offset : offset + CHUNK]
        if (offset + CHUNK) % _STRIDE == 0 or offset + CHUNK >= len(data):
            files.let_go(data)


def checksum(pieces: Iterable[Bytes]) -> bytes:
    """XXH3, which finds accidents as fast as memory can be read. It is no defence against an attacker."""
    total = xxh3_128()
    for piece in pieces:
        total.update(piece)
    return total.digest()


def joined(pieces: Iterable[Bytes], size: int) -> memoryview:
    """A private, aligned, read-only copy of at most `size` bytes."""
    memory, offset = private_memory(size).data, 0
    for piece in pieces:
        memory[offset : offset + len(piece)] = piece
        offset += len(piece)
    return memory[:offset].toreadonly()


def read_chunks(descriptor: int, start: int, end: int, step: int = CHUNK) -> Iterator[bytes]:
    return (files.read_at(descriptor, min(CHUNK, end - offset), offset) for offset in range(start, end, step))
