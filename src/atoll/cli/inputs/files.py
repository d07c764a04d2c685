"""Finding the input files, and keeping outputs away from them."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO, Literal, overload

from atoll.cli.terminal import complain, explain, note, plural
from atoll.errors import InputError

DRAWN = ".drawn"  # Marks atoll's own drawings, so that a second run over a folder leaves them out.


@dataclass(frozen=True)
class Address:
    """An input that is no file: a URL, a camera's device, or `-` for standard input."""

    text: str

    @property
    def is_pipe(self) -> bool:
        return self.text == "-"

    def __str__(self) -> str:
        from atoll.tasks.videos import redacted

        return redacted(self.text)


Input = Path | Address


def parsed(text: str) -> Input:
    streamed = text == "-" or re.match(r"[A-Za-z]\w+://|/dev/(video\d|v4l/)", text)
    return Address(text) if streamed else Path(text)


def opened(source: Input) -> BinaryIO:
    return open(
        source if isinstance(source, Path) else sys.stdin.fileno(), "rb", closefd=isinstance(source, Path)
    )


def find(paths: Sequence[Input], suffixes: Collection[str]) -> tuple[list[Input], int]:
    """Each named file, and those with one of `suffixes` under each folder; and how many folders failed."""
    found: list[Input] = []
    failures: list[OSError] = []
    for path in paths:
        if isinstance(path, Address) or not path.is_dir():
            found.append(path)
            continue
        files = []
        for folder, folders, names in os.walk(path, onerror=failures.append):
            folders[:] = [name for name in folders if not name.startswith(".")]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
        wanted = [file for file in files if file.suffix.lower() in suffixes and not file.stem.endswith(DRAWN)]
        wanted = [file for file in wanted if not file.is_fifo()]  # Opening one would wait for ever.
        if not wanted:
            failures.append(OSError(f"{path} holds no file ending in {', '.join(sorted(suffixes))}"))
        elif left := len(files) - len(wanted):
            kinds = sorted({file.suffix or file.name for file in set(files).difference(wanted)})
            note(f"{path}: leaving out {plural(left, 'other file')} ({', '.join(kinds[:8])})")
        found += sorted(wanted, key=_natural_order)
    for failure in failures:
        complain(explain(failure))
    return found, len(failures)


def protect(inputs: Iterable[Input | None], outputs: Iterable[Path | None]) -> None:
    """Refuse to write over an input, by whatever link or spelling it is reached."""
    existing = {_identity(path): path for path in outputs if path and path.exists()}
    for path in inputs if existing else ():
        if isinstance(path, Path) and path.exists() and _identity(path) in existing:
            raise InputError(f"{existing[_identity(path)]} is also an input; write to another file")


@overload
def replacing(path: Path, mode: Literal["w"]) -> AbstractContextManager[IO[str]]: ...
@overload
def replacing(path: Path, mode: Literal["wb"]) -> AbstractContextManager[IO[bytes]]: ...
def replacing(path: Path, mode: str) -> AbstractContextManager[IO[str] | IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    return _replacing(path, mode)


@contextmanager
def _replacing(path: Path, mode: str) -> Iterator[IO[str] | IO[bytes]]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder, pipe or device; name a file to write")
    final = Path(os.path.realpath(path))
    final.parent.mkdir(parents=True, exist_ok=True)
    partial = final.with_name(f".atoll-{os.urandom(6).hex()}")
    try:
        with partial.open(mode, encoding=None if "b" in mode else "utf-8") as file:
            yield file
        partial.replace(final)
    except OSError as error:
        error.filename = path if error.filename == str(partial) else error.filename
        raise
    finally:
        partial.unlink(missing_ok=True)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _natural_order(path: Path) -> list[str | int]:
    """Puts frame2 before frame10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", str(path)))]
