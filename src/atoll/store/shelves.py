"""Where the cache's files lie: in a folder, or one after another in a file that the caller opened."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from atoll import logs
from atoll.store.sections import Bytes, joined, read_chunks
from atoll.system import files

DEFAULT_LIMIT = 2048 << 20
MAX_FILES = 4000  # Each write lists them all.
ABANDONED_AFTER = 600  # Seconds after which a half-written file's writer is taken to be dead.
# Earlier releases' files match too, so that they make room in their turn.
_OURS = r"[0-9a-f]{8,}(-[0-9a-f]{8})?\.(pack|entry|model)(\.[0-9a-f]{16}\.part)?"
_NAME_BYTES, _LABEL_BYTES = 56, 64

_reported: set[str] = set()


class Shelf:
    """Files by name. This one keeps nothing."""

    setting: str | bool = False  # What stands for it as `cache` in another process.
    keeps = False
    shares = False  # What it gives is mapped, and so costs no memory until it is read.

    def names(self) -> list[str]:
        return []

    def head(self, name: str, nbytes: int) -> bytes:
        """The start of a file, or less. This does not count as a use of it."""
        return b""

    def read(self, name: str, *, watched: bool = False) -> memoryview | None:
        """A file that nobody else can have written, aligned. `files.is_whole` can judge a `watched` one."""
        return None

    def write(self, name: str, pieces: Sequence[Bytes]) -> None:
        """Raises OSError if it cannot."""


class Folder(Shelf):
    """Files are replaced whole, and are read-only, so the mappings of live nets stay good."""

    keeps = shares = True

    def __init__(self, path: str | None = None) -> None:
        self.path = path or os.environ.get("ATOLL_CACHE_DIR") or files.cache_folder() or ""
        with suppress(OSError, ValueError):  # The working folder may be gone, which `problem` then says.
            self.path = self.path and os.path.abspath(self.path)
        self.setting = self.path if path else True

    def problem(self) -> str | None:
        """Why the folder cannot be used, if it cannot. It is made if it is missing."""
        if not self.path:
            return "this user has no home folder"
        try:
            if not os.path.isdir(self.path):
                os.makedirs(self.path, 0o700, exist_ok=True)
            if not files.is_private(os.stat(self.path)):
                return "it belongs to another user, or others can write to it (mend that with chmod go-w)"
        except (OSError, ValueError) as error:
            return getattr(error, "strerror", None) or str(error)
        return None

    def names(self) -> list[str]:
        import re

        return [name for name in os.listdir(self.path) if re.fullmatch(_OURS, name)]

    def head(self, name: str, nbytes: int) -> bytes:
        with suppress(OSError), files.opened_private(f"{self.path}/{name}") as descriptor:
            return os.read(descriptor, nbytes)
        return b""

    def read(self, name: str, *, watched: bool = False) -> memoryview | None:
        with (
            suppress(OSError, ValueError, OverflowError),
            files.opened_private(f"{self.path}/{name}") as file,
        ):
            with suppress(OSError):
                os.utime(file)  # The files used longest ago are the first to go.
            return files.mapped(file, watched=watched)
        return None

    def write(self, name: str, pieces: Sequence[Bytes]) -> None:
        if problem := self.problem():
            raise OSError(0, problem)
        self._trim(limit() - sum(map(len, pieces)))
        files.write_whole(f"{self.path}/{name}", pieces, 0o400)

    def contents(self) -> list[tuple[float, int, str]]:
        """The time of last use, size and path of each of the cache's own files, oldest first."""
        found = []
        for name in self.names():
            with suppress(FileNotFoundError):
                facts = os.lstat(path := f"{self.path}/{name}")
                found.append((facts.st_mtime, facts.st_size, path))
        return sorted(found)

    def _trim(self, room: int) -> None:
        contents = self.contents()
        total = sum(size for _, size, _ in contents)
        for number, (used, size, path) in enumerate(contents):
            crowded = total > room or len(contents) - number >= MAX_FILES
            if used < time.time() - ABANDONED_AFTER if path.endswith(".part") else crowded:
                total -= size
                with suppress(OSError):
                    os.unlink(path)


class OpenFile(Shelf):
    """Each file follows a label with its name and size.

    They are copied out before they are checked, so writers that collide, or die, can only lose entries.
    """

    keeps = True

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._descriptor)

    def names(self) -> list[str]:
        return list(self._index()[0])

    def head(self, name: str, nbytes: int) -> bytes:
        start, size = self._index()[0].get(name, (0, 0))
        return files.read_at(self._descriptor, min(nbytes, size), start)

    def read(self, name: str, *, watched: bool = False) -> memoryview | None:
        with suppress(OSError, KeyError):
            start, size = self._index()[0][name]
            return joined(read_chunks(self._descriptor, start, start + size), size)
        return None

    def write(self, name: str, pieces: Sequence[Bytes]) -> None:
        size, (_, end) = sum(map(len, pieces)), self._index()
        end = end if end + _LABEL_BYTES + size <= limit() else 0
        os.ftruncate(self._descriptor, end)
        for piece in (name.encode().ljust(_NAME_BYTES) + size.to_bytes(8, "little"), *pieces):
            while piece:
                written = files.write_at(self._descriptor, piece, end)
                piece, end = piece[written:], end + written

    def _index(self) -> tuple[dict[str, tuple[int, int]], int]:
        """The offset and size of the newest file of each name, and where the whole ones end."""
        places: dict[str, tuple[int, int]] = {}
        end, file_bytes = 0, os.fstat(self._descriptor).st_size
        while True:
            label, start = files.read_at(self._descriptor, _LABEL_BYTES, end), end + _LABEL_BYTES
            size = int.from_bytes(label[_NAME_BYTES:], "little")
            if not size or start + size > file_bytes:
                return places, end
            places[label[:_NAME_BYTES].decode("latin-1").rstrip()], end = (start, size), start + size


def limit() -> int:
    """The most bytes that a cache holds."""
    text = os.environ.get("ATOLL_CACHE_MB")
    try:
        return int(float(text) * 2**20) if text else DEFAULT_LIMIT
    except (ValueError, OverflowError):
        report(f"ATOLL_CACHE_MB is ignored, since {text!r} is not a number of megabytes")
        return DEFAULT_LIMIT


def report(problem: str, remedy: str = "ATOLL_CACHE_DIR names a better folder") -> None:
    if problem not in _reported:
        _reported.add(problem)
        logs.logger("store").warning("%s; models will be compiled each time, unless %s", problem, remedy)


def status() -> tuple[str, str | None, list[int]]:
    """The default folder, the problem with it if there is any, and the size of each file that it holds."""
    folder = Folder()
    problem = folder.problem()
    if problem is None and not os.access(folder.path, os.R_OK | os.X_OK):
        problem = "it cannot be read"
    return folder.path, problem, [] if problem else [size for _, size, _ in folder.contents()]
