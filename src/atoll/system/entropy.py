"""Where a random operator with no seed starts."""

from __future__ import annotations

import os

UNSEEDED = "unseeded/"  # How the name of such an operator's state begins.


def first_counter(name: str, stated: int) -> int:
    """The first value of a state that is one uint64."""
    return int.from_bytes(os.urandom(8), "little") if name.startswith(UNSEEDED) else stated
