"""From the classes of each window to events with a start and an end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from atoll.tasks.findings import Classification, SoundEvent

THRESHOLD = 0.25


class Events:
    """Joins the classes of neighbouring windows. An event has the best score of its windows."""

    def __init__(self) -> None:
        self._open: dict[int, SoundEvent] = {}
        self._end = 0.0  # Of the last window.

    def add(self, heard: Iterable[Classification], start: float, end: float) -> list[SoundEvent]:
        """Take the next window, and give the events that it shows to have ended."""
        going = {each.index: SoundEvent(each.index, each.label, each.score, start, end) for each in heard}
        ended = []
        for index, event in self._open.items():
            if index in going and (event.end >= start or event.end == self._end):
                going[index] = replace(event, score=max(event.score, going[index].score), end=end)
            elif event.end > start:  # A later window may still overlap it.
                going[index] = event
            else:
                ended.append(event)
        self._open, self._end = going, end
        return ended

    def finish(self) -> list[SoundEvent]:
        ended, self._open = list(self._open.values()), {}
        return ended
