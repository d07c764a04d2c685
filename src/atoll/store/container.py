"""The file that holds a package. docs/package-format.md describes it.

A container holds a manifest: anything that JSON holds, with buffers of bytes anywhere in it. Those are stored
apart, aligned, and come back as views of the file.
"""

from __future__ import annotations

import json
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from atoll.errors import PackageError
from atoll.store.sections import ALIGNMENT, CHECKSUM_BYTES, MAGIC, Bytes, as_bytes, checksum, chunks

Manifest = Mapping[str, Any]

VERSION = 2
PAGE = 65536  # The largest page of any supported system.
PAGED_SECTION = 1 << 20  # A section of this size starts on a page, at a cost of a sixteenth at most.
MAX_MANIFEST_BYTES = 256 << 20
SIGNATURE_BYTES = 64

# Magic, version, alignment, byte order of the sections, length of the signature, the manifest's place.
HEADER = struct.Struct("<8sII4sIQQ24x")
_BYTE_ORDER = b"LE\0\0" if sys.byteorder == "little" else b"BE\0\0"
_SECTION = "$bytes"


def pack(manifest: Manifest, sign: Callable[[Iterable[Bytes]], bytes] | None = None) -> list[Bytes]:
    """The file, as buffers to write one after another. `sign` is given all that precedes the signature."""
    pieces: list[Bytes] = []
    placed: dict[bytes, tuple[np.ndarray, int]] = {}
    end = HEADER.size

    def place(value: np.generic | np.ndarray | Bytes) -> object:
        nonlocal end
        if isinstance(value, np.generic):
            return value.item()
        section = as_bytes(value)
        # Targets often pack their weights alike, and those are stored once.
        twin, offset = placed.get(mark := checksum([section.data]), (None, 0))
        if twin is None or not np.array_equal(twin, section):
            offset = end + -end % (PAGE if section.size >= PAGED_SECTION else ALIGNMENT)
            pieces.extend((bytes(offset - end), section.data))
            placed[mark], end = (section, offset), offset + section.size
        return {_SECTION: [offset, section.size]}

    text = json.dumps(manifest, default=place, separators=(",", ":")).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise PackageError(f"the manifest takes {len(text):,} bytes; the limit is {MAX_MANIFEST_BYTES:,}")
    signature_bytes = SIGNATURE_BYTES if sign else 0
    pieces = [HEADER.pack(MAGIC, VERSION, PAGE, _BYTE_ORDER, signature_bytes, end, len(text)), *pieces, text]
    pieces.append(checksum(pieces))
    return [*pieces, sign(pieces)] if sign else pieces


def _version_1_checksum(pieces: Iterable[Bytes]) -> bytes:
    """The CRC-32 of the sum of each 4 KB block, and then of the bytes left over."""
    import zlib

    value = 0
    for piece in pieces:
        blocks = len(piece) // 4096
        sums = np.frombuffer(piece, "<u8", blocks * 512).reshape(blocks, 512).sum(axis=1).astype("<u8")
        value = zlib.crc32(piece[blocks * 4096 :], zlib.crc32(sums.data, value))
    return value.to_bytes(4, "little")


_CHECKSUMS = {1: (_version_1_checksum, 4), 2: (checksum, CHECKSUM_BYTES)}


class Container:
    """A file in memory, read-only and aligned, of which only the header has been checked so far."""

    def __init__(self, data: memoryview) -> None:
        if len(data) < HEADER.size or data[: len(MAGIC)] != MAGIC:
            raise PackageError("this is not an atoll package, or its header is damaged")
        _, self.version, alignment, order, signature_bytes, start, size = HEADER.unpack_from(data)
        if self.version not in _CHECKSUMS:
            raise PackageError(f"the package has format version {self.version}, not {VERSION}; upgrade atoll")
        if alignment != PAGE:
            raise PackageError(f"the package is aligned to {alignment} bytes, not {PAGE}")
        if order != _BYTE_ORDER:
            raise PackageError("the package was not made for this processor's byte order")
        if signature_bytes not in (0, SIGNATURE_BYTES) or start < HEADER.size or size > MAX_MANIFEST_BYTES:
            raise PackageError("the package's header is damaged")
        self.data, self._manifest_start, self._manifest_end = data, start, start + size
        self.signed_bytes = self._manifest_end + _CHECKSUMS[self.version][1]
        if len(data) != (expected := self.signed_bytes + signature_bytes):
            raise PackageError(f"the package has {len(data):,} bytes, not {expected:,}; copy it again")
        self.signature = bytes(data[self.signed_bytes :])

    def check(self) -> None:
        """Find accidental damage."""
        end = self._manifest_end
        if _CHECKSUMS[self.version][0](chunks(self.data[:end])) != self.data[end : self.signed_bytes]:
            raise PackageError("the package is damaged: its checksum is wrong; copy it again")

    def manifest(self) -> Manifest:
        def section(value: Manifest) -> object:
            if not isinstance(place := value.get(_SECTION), list) or len(place) != 2:
                return value
            offset, size = place
            if not HEADER.size <= offset <= offset + size <= self._manifest_start:
                raise ValueError("a section lies outside the file")
            if offset % ALIGNMENT:
                raise ValueError("a section is not aligned")
            return self.data[offset : offset + size]

        try:
            text = str(self.data[self._manifest_start : self._manifest_end], "utf-8")
            manifest = json.loads(text, object_hook=section)
        except (ValueError, TypeError, RecursionError) as error:
            raise PackageError(f"the package's manifest is damaged: {error}") from None
        if not isinstance(manifest, dict):
            raise PackageError("the package's manifest is damaged: it is not an object")
        return manifest
