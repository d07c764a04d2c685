"""What every kind of input becomes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

    from atoll.tasks.frames import AnyFrame
    from atoll.tasks.geometry import Framing


class Sample(NamedTuple):
    """The inputs of one run."""

    arrays: Sequence[np.ndarray]
    place: dict[str, float]  # Where in its file it lies: `start` and `end` in seconds, or `row`, or nothing.
    done: float = 1.0  # The share of the file that has been read.
    frame: AnyFrame | None = None  # Upright and at full size.
    framing: Framing | None = None
