"""Real-time admission: work is refused if it would make a periodic net miss its next frame."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from atoll.devices.protocol import NEVER, Rhythm
from atoll.errors import DeadlineError


class Bookings:
    """The time that one unit has promised."""

    def __init__(self, pauses: bool) -> None:
        self._pauses = pauses  # Whether a frame can put less urgent work aside.
        self._until = 0
        self._frames: WeakKeyDictionary[Rhythm, tuple[int, int]] = WeakKeyDictionary()  # Arrival and level.

    def admit(self, rhythm: Rhythm | None, level: int, work: int, backlog: int, now: int) -> None:
        """Book a run that arrives `now` behind `backlog`, or refuse it. `work` is its estimate."""
        if rhythm and rhythm.frame:
            self._frames[rhythm] = now, level
        due, yields = NEVER, False
        for other, (arrival, its_level) in self._frames.items():
            latest_start = arrival + other.frame + other.tolerance
            # A net that has let two more frames go by has stopped.
            if other is rhythm or other.withdrawn or latest_start + 2 * other.frame < now:
                continue
            if self._pauses and its_level < level:
                yields = True
            else:
                due = min(due, latest_start)
        declared = rhythm.longest if rhythm else 0
        # With nobody to protect, earlier bookings are forgotten, or runs that end early would pile them up.
        end = max(self._until if due != NEVER else 0, now + backlog) + (declared or work)
        if end >= due:
            remedy = (
                ", or give it a lower priority than the frame's, so that it is paused instead" * self._pauses
            )
            raise DeadlineError(
                f"the request was refused: it would end in {(end - now) / 1e6:.3g} ms, and another net's "
                f"frame must start in {(due - now) / 1e6:.3g} ms; try again after that frame{remedy}"
            )
        if declared and (due != NEVER or not yields):
            self._until = end
