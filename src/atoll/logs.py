"""One verbosity setting over `logging`, which is imported only when there is something to say."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from atoll.errors import InputError

if TYPE_CHECKING:
    import logging

DUMPS = 3  # From this verbosity on, graphs and generated code are logged, so the cache is not read.

_verbosity: int | None = None


def logger(part: str) -> logging.Logger:
    import logging

    return logging.getLogger(f"atoll.{part}")


def printable(text: str) -> str:
    """Text from a model, safe to show in a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def checked_verbosity(level: object) -> int:
    if not isinstance(level, int) or level < 0:
        raise InputError(f"verbosity must be a whole number from 0 up, not {level!r}")
    return level


def verbosity() -> int:
    """The process's setting, which nets take unless they are compiled with their own."""
    if _verbosity is not None:
        return _verbosity
    text = os.environ.get("ATOLL_VERBOSITY") or "0"
    if not text.isdecimal():
        raise InputError(f"ATOLL_VERBOSITY must be a whole number from 0 up, not {text!r}")
    return int(text)


def set_verbosity(level: int) -> None:
    """0 logs warnings, 1 adds plans, 2 requests and kernels, 3 each pass's graph and IR, and 4 assembly."""
    global _verbosity
    import logging

    _verbosity = checked_verbosity(level)
    logging.getLogger("atoll").setLevel(logging.NOTSET)
    show(level)


def show(level: int) -> None:
    """Let the messages of this verbosity through, to standard error unless the program has handlers."""
    if level > 0:
        import logging

        root = logging.getLogger("atoll")
        root.setLevel(min(root.getEffectiveLevel(), logging.INFO if level == 1 else logging.DEBUG))
        if not root.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
            root.addHandler(handler)
