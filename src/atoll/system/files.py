"""Files that are written whole and mapped, and who may have touched them."""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from atoll.system.memory import map_over
from atoll.system.systemd import unit_folder

read_at, write_at = os.pread, os.pwrite
_WORTH_LETTING_GO = 1 << 16


class _FileMapping(mmap.mmap):
    """A whole file, read-only, in pages that all processes share."""


def mapped(descriptor: int, *, watched: bool = False) -> memoryview:
    """Only a `watched` mapping keeps a descriptor open, of which a process has few. `is_whole` needs that."""
    if watched:
        return memoryview(_FileMapping(descriptor, 0, access=mmap.ACCESS_READ))
    view = memoryview(_FileMapping(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    map_over(np.frombuffer(view, np.uint8), descriptor, mmap.PROT_READ, mmap.MAP_SHARED)
    return view


def is_whole(data: memoryview) -> bool:
    """Whether the file of a watched mapping is still as long. Reading past its end would be fatal."""
    return not isinstance(mapping := data.obj, _FileMapping) or mapping.size() >= len(mapping)


def let_go(data: memoryview) -> None:
    """Take the pages of a mapped file out of this process's memory. They come back when next read."""
    if isinstance(data.obj, _FileMapping):
        data.obj.madvise(mmap.MADV_DONTNEED)


def let_go_behind(array: np.ndarray | None) -> None:
    """As `let_go`, for the file that an array is a view of, if it is one and the array is not small."""
    owner: object = array if array is not None and array.nbytes >= _WORTH_LETTING_GO else None
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview):
        let_go(owner)


@contextmanager
def opened_private(path: str) -> Iterator[int]:
    """A descriptor of a plain file that nobody else could have written, or else OSError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode) or not is_private(facts):
            raise PermissionError(path)
        yield descriptor
    finally:
        os.close(descriptor)


def write_whole(path: str, pieces: Iterable[bytes | memoryview], mode: int, *, durable: bool = False) -> None:
    """Write a file so that no reader ever sees part of it, and a failure leaves the old one.

    A `durable` file is the user's own: it gets no permission that the old one lacked, and a pipe or a device
    is written to rather than replaced.
    """
    if durable and os.path.isfile(path):
        mode &= os.stat(path).st_mode
    elif durable and os.path.exists(path):
        with open(path, "wb") as file:
            return file.writelines(pieces)
    part = f"{path}.{os.urandom(8).hex()}.part"
    try:
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(part, path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(part)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, path) from None
        raise


def user_folder(variable: str, usual: str) -> str | None:
    """atoll's folder under one of XDG's, or None for a user with no home."""
    for base in (os.environ.get(variable, ""), os.path.expanduser(f"~/{usual}")):
        if os.path.isabs(base):
            return os.path.join(base, "atoll")
    return None


def cache_folder() -> str | None:
    """Where the compiled models of this unit go, or else those of this user."""
    return unit_folder("CACHE_DIRECTORY") or user_folder("XDG_CACHE_HOME", ".cache")


def is_private(facts: os.stat_result) -> bool:
    """Whether nobody may write to a file or folder but this user, or root, who could change atoll itself."""
    return facts.st_uid in (os.geteuid(), 0) and not facts.st_mode & 0o022
