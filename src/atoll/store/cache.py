"""Where artifacts are kept between processes. No problem here ever fails a compile.

An *entry* holds an artifact's description, and for each section its checksum and its place in a *pack*. A new
section is stored only if no pack has it yet, so weights and kernels are kept once, whichever shape or model
needs them. A file for each section would do that too, but a start would then open and map hundreds.
"""

from __future__ import annotations

import marshal
import os
import struct
import sys
from collections.abc import Iterator, Mapping

import numpy as np
from xxhash import xxh3_128_digest

from atoll.devices.protocol import Artifact
from atoll.errors import InputError
from atoll.store.sections import ALIGNMENT, CHECKSUM_BYTES, Bytes, as_bytes, checksum, chunks
from atoll.store.shelves import Folder, OpenFile, Shelf, limit, report
from atoll.version import source_stamp

MOST_OLD_PACKS = 6  # That one entry draws on.
WORTH_A_PACK = 4096  # Bytes that an old pack must save.
# Smaller sections, such as kernels, get a pack of their own. Many models use the same kernel, and would
# otherwise keep the weights of the first one in the cache for ever.
LARGE_SECTION = 16 << 10
RESIDENT_SECTION = 8 << 20  # A larger one may be a table that a run hardly reads, so its pages are let go.
MAX_ENTRY_BYTES = 256 << 20

# A pack starts with a count, and the checksum and offset of that many of its sections.
_COUNT, _LISTED = struct.Struct("<Q"), struct.Struct(f"<{CHECKSUM_BYTES}sQ")
_MOST_LISTED = 2048

Place = tuple[str, int]  # A pack's name and an offset.

_listings: dict[str, bytes] = {}  # No name of a pack is used twice, so its listing never changes.


class Cache:
    """Artifacts by key. A key is anything whose `ascii` tells it from all others."""

    def __init__(self, wanted: object) -> None:
        """`wanted` is what `atoll.compile` takes as `cache`."""
        self.shelf = _shelf(wanted)

    def get(self, key: object, *, unchecked: bool = False, lean: bool = False) -> Artifact | None:
        """What was kept, if all of it is still sound. With `unchecked`, the caller checks the sections."""
        name, text = _named(key)
        entry = self.shelf.read(name)
        if entry is None or len(entry) > MAX_ENTRY_BYTES:
            return None
        if checksum([text, entry[CHECKSUM_BYTES:]]) != entry[:CHECKSUM_BYTES]:
            return None
        # `marshal` is built in. Importing `json` would add 2 ms to a start.
        description, packs = marshal.loads(entry[CHECKSUM_BYTES:])
        sections = {}
        for pack, places in packs.items():
            if (data := self.shelf.read(pack, watched=unchecked)) is None:
                return None
            for section, offset, size, mark in places:
                content = data[offset : offset + size]
                if len(content) != size or not (unchecked or _checksum(content, lean) == mark):
                    return None
                sections[section] = np.frombuffer(content, np.uint8)
        return Artifact(description, sections)

    def put(self, key: object, artifact: Artifact) -> None:
        """Keep an artifact, if that can be done."""
        import json

        sections = {name: as_bytes(data).data for name, data in artifact.sections.items()}
        marks = {name: _checksum(data) for name, data in sections.items()}
        contents = {marks[name]: data for name, data in sections.items()}
        if not self.shelf.keeps:
            return
        if (size := sum(map(len, contents.values()))) > limit():
            return report(f"a model of {size >> 20} MB does not fit the cache", "ATOLL_CACHE_MB is raised")
        if any(not _same(contents[marks[name]], data) for name, data in sections.items()):
            return  # Somebody has made two sections with one checksum.
        # Whoever reads it gets what JSON would give, as from a package.
        description = json.loads(json.dumps(artifact.description, default=np.generic.item))
        name, text = _named(key)
        try:
            places = self._old_places(contents)
            for large in (True, False):
                new = {
                    m: c
                    for m, c in contents.items()
                    if m not in places and (len(c) >= LARGE_SECTION) == large
                }
                places |= self._new_pack(new) if new else {}
            packs: dict[str, list[tuple[str, int, int, bytes]]] = {}
            for section, mark in marks.items():
                pack, offset = places[mark]
                packs.setdefault(pack, []).append((section, offset, len(contents[mark]), mark))
            entry = marshal.dumps((description, packs))
            self.shelf.write(name, [checksum([text, entry]), entry])
        except OSError as error:
            where = repr(self.shelf.path) if isinstance(self.shelf, Folder) else "file"
            report(f"the cache {where} cannot be written: {error.strerror}")

    def _old_places(self, contents: Mapping[bytes, memoryview]) -> dict[bytes, Place]:
        """Where the packs that hold most of these sections have them. Each is compared, not just named."""

        def saving(offer: tuple[str, dict[bytes, int]]) -> int:
            return sum(len(contents[mark]) for mark in offer[1] if mark not in places)

        places: dict[bytes, Place] = {}
        offers = [(name, {m: at for m, at in listing if m in contents}) for name, listing in self._listings()]
        for _ in range(MOST_OLD_PACKS):
            if not (offers := [offer for offer in offers if saving(offer) >= WORTH_A_PACK]):
                break
            offers.remove(best := max(offers, key=saving))
            if (data := self.shelf.read(best[0])) is not None:
                for mark, offset in best[1].items():
                    if offset % ALIGNMENT == 0 and _same(
                        data[offset:][: len(contents[mark])], contents[mark]
                    ):
                        places.setdefault(mark, (best[0], offset))
        return places

    def _listings(self) -> Iterator[tuple[str, Iterator[tuple[bytes, int]]]]:
        global _listings
        known = {name: _listings.get(name) for name in self.shelf.names() if name.endswith(".pack")}
        _listings = {name: listing or self._read_listing(name) for name, listing in known.items()}
        return ((name, _LISTED.iter_unpack(listing)) for name, listing in _listings.items())

    def _read_listing(self, name: str) -> bytes:
        head = self.shelf.head(name, _COUNT.size + _MOST_LISTED * _LISTED.size)
        count = int.from_bytes(head[: _COUNT.size], "little")
        listing = head[_COUNT.size :][: count * _LISTED.size]
        return listing if len(listing) == count * _LISTED.size else b""

    def _new_pack(self, contents: Mapping[bytes, memoryview]) -> dict[bytes, Place]:
        """The sections stay in their order, which is that of their use."""
        name, count = f"{os.urandom(16).hex()}.pack", min(len(contents), _MOST_LISTED)
        end, offsets, pieces = _COUNT.size + count * _LISTED.size, {}, list[Bytes]()
        for mark, data in contents.items():
            offsets[mark] = end + -end % ALIGNMENT
            pieces += (bytes(offsets[mark] - end), data)
            end = offsets[mark] + len(data)
        listing = b"".join(_LISTED.pack(*pair) for pair in list(offsets.items())[:count])
        self.shelf.write(name, [_COUNT.pack(count), listing, *pieces])
        return {mark: (name, offset) for mark, offset in offsets.items()}


def _shelf(wanted: object) -> Shelf:
    if wanted is False or wanted is None:
        return Shelf()
    if wanted is True or isinstance(wanted, str | bytes | os.PathLike):
        folder = Folder(None if wanted is True else os.fsdecode(wanted))
        if (problem := folder.problem()) is None:
            return folder
        report(f"the cache {folder.path!r} is not used: {problem}" if folder.path else problem)
        return Shelf()
    if not hasattr(wanted, "fileno"):
        raise InputError(f"cache must be True, False, a folder or an open file, not {wanted!r}")
    try:
        return OpenFile(os.dup(wanted.fileno()))
    except (OSError, ValueError) as error:
        report(f"the cache file is not used, since it is not an open file of the system: {error}")
        return Shelf()


def _named(key: object) -> tuple[str, bytes]:
    """An entry's name, and the whole key. That is under its checksum, so it serves under no other name."""
    text = ascii([source_stamp(), sys.hexversion, key]).encode()
    return f"{checksum([text]).hex()}.entry", text


def _checksum(data: memoryview, lean: bool = False) -> bytes:
    """If `lean`, no large section stays in memory, since the caller still holds a copy."""
    resident = len(data) < (LARGE_SECTION if lean else RESIDENT_SECTION)
    return xxh3_128_digest(data) if resident else checksum(chunks(data))


def _same(one: memoryview, other: memoryview) -> bool:
    # `startswith` compares at the speed of memory, which `==` on a memoryview does not.
    pairs = zip(chunks(one), chunks(other), strict=True)
    return one is other or (len(one) == len(other) and all(bytes(a).startswith(b) for a, b in pairs))
