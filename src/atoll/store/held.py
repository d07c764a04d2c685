"""One file as it was when it was opened.

Its bytes are needed again for each new shape, and to save or pickle. The caller's file may have changed by
then, and memory is dear, so the cache holds a copy. Comparing the file with that copy also tells exactly
which content this is, and sooner than a cryptographic hash would.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from atoll.devices.protocol import Artifact
from atoll.errors import InputError, ModelError
from atoll.store.cache import Cache
from atoll.store.sections import CHUNK, MAGIC, as_bytes, checksum, chunks, joined, read_chunks
from atoll.store.shelves import limit
from atoll.system import files

Origin = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO

SAMPLES = 4
LARGE = 64 << 20


class HeldFile:
    def __init__(self, origin: Origin, cache: Cache, token: object = None, *, is_model: bool = True) -> None:
        """A `token` stands for the content, which then is not read if the cache has it."""
        self.cache, self.token = cache, token
        self.path = None
        if isinstance(origin, str | os.PathLike):
            with suppress(OSError):  # The working folder may be gone.
                self.path = os.path.abspath(origin)
        self.notes: Mapping[str, object] = {}  # Kept with the copy, for whoever would have to parse the file.
        self._digest: str | None = None
        self._mark: str | None = None  # The checksum of the cache's copy, while `data` lies in that.
        self._key: object = None if token is None else ["token", token]
        if token is not None and cache.shelf.shares and self._adopt(None):
            return
        with _opened(origin) as (size, read):
            if token is None and cache.shelf.shares and 2 * size <= limit():  # Its plan needs room too.
                # A sample of the content names the copy, unless another model has that name already.
                for step in (max(size // SAMPLES, CHUNK), CHUNK):
                    self._key = ["copy", size, checksum(read(step))]
                    if self._adopt(read(CHUNK)):
                        return
                    if cache.get(self._key) is None:
                        break
            if size > LARGE:
                _refuse_early(next(read(CHUNK))[:8], size, is_model)
            self.data = joined(read(CHUNK), size)

    @property
    def digest(self) -> str:
        if self._digest is None:
            import hashlib

            self._digest = hashlib.sha256(self.data).hexdigest()
        return self._digest

    def read(self) -> memoryview:
        """`data`, checked anew if it lies in the cache."""
        if self._mark and not (files.is_whole(self.data) and checksum(chunks(self.data)).hex() == self._mark):
            again = HeldFile(self.path, Cache(False)) if self.path and os.path.isfile(self.path) else None
            if again is None or again.digest != self.digest:
                raise ModelError("the cache's copy of the model was damaged while in use; compile it again")
            self.data, self._mark = again.data, None
        return self.data

    def settle(self) -> bool:
        """Move the bytes from memory to the cache, once they have proved to be of use. Say if they moved."""
        before = self.data
        if self._mark is None and self.cache.shelf.shares and self._key:
            facts = {"digest": self.digest, "checksum": checksum([before]).hex(), "notes": self.notes}
            self.cache.put(self._key, Artifact(facts, {"data": as_bytes(before)}))
            self._adopt(map(bytes, chunks(before)))
        files.let_go(self.data)
        return self.data is not before

    def _adopt(self, pieces: Iterator[bytes] | None) -> bool:
        """Take the cache's copy in place of bytes in memory, if it equals these pieces or else is sound."""
        if (copy := self.cache.get(self._key, unchecked=True)) is None:
            return False
        facts, data = copy.description, copy.sections["data"].base
        assert isinstance(data, memoryview)
        if not (
            checksum(chunks(data)).hex() == facts["checksum"] if pieces is None else _equal(pieces, data)
        ):
            return False
        self.data, self._mark, self._digest, self.notes = (
            data,
            facts["checksum"],
            facts["digest"],
            facts["notes"],
        )
        return True


@contextmanager
def _opened(origin: Origin) -> Iterator[tuple[int, Callable[[int], Iterator[bytes]]]]:
    """The size of what the caller gave, and a function that reads a chunk at every so many bytes."""
    if isinstance(origin, str | os.PathLike):
        try:
            with open(origin, "rb", buffering=0) as file:
                facts = os.fstat(file.fileno())
                if not stat.S_ISFIFO(facts.st_mode):
                    yield facts.st_size, partial(read_chunks, file.fileno(), 0, facts.st_size)
                    return
                origin = file.read()
        except OSError as error:
            raise ModelError(f"cannot read the model {str(origin)!r}: {error.strerror}") from None
    try:
        view = memoryview(origin.read() if hasattr(origin, "readinto") else origin).cast("B")  # type: ignore
    except TypeError:
        kind = type(origin).__name__
        raise InputError(f"a model is a path, bytes, an open binary file or a Graph, not {kind}") from None
    yield len(view), lambda step: (bytes(view[at : at + CHUNK]) for at in range(0, len(view), step))


def is_package(head: bytes | memoryview) -> bool:
    # One damaged byte of the mark still leaves a package, which is then refused as one.
    return sum(a == b for a, b in zip(head, MAGIC, strict=False)) >= len(MAGIC) - 1


def _refuse_early(head: bytes, size: int, is_model: bool) -> None:
    """Refuse what is plainly no model before all of it is taken into memory."""
    from atoll import formats

    formats.check_size(size)
    if is_model and not is_package(head):
        formats.format_of(head)


def _equal(pieces: Iterator[bytes], data: memoryview) -> bool:
    # `startswith` compares at the speed of memory, which `==` on a memoryview does not.
    try:
        return all(len(a) == len(b) and a.startswith(b) for a, b in zip(pieces, chunks(data), strict=True))
    except ValueError:
        return False
