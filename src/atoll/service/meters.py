"""Counts of what became of each model's requests, and of how long they took."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection
from time import monotonic

from atoll.logs import printable

OUTCOMES = ("answered", "missed", "cancelled", "failed")
# Seconds. Frigate's limit is one of them.
BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, float("inf"))
WINDOW_SECONDS, WINDOW_ANSWERS = 60.0, 2048  # Rates and percentiles are of the latest, within both of these.
MAX_NAMES, MAX_NAME_LENGTH = 64, 100  # For each endpoint. Clients choose the names.
OTHERS = "(others)"


class Meter:
    """Of all the models of one name. It outlasts them, so a model that is sent again keeps its counts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.fallbacks = 0
        self.buckets, self.seconds = [0] * len(BUCKETS), 0.0
        self.remind_at = 0.0  # When the log may next speak of its lost frames.
        self._latest: deque[tuple[float, float]] = deque(maxlen=WINDOW_ANSWERS)
        self._made_at = monotonic()
        self._lock = threading.Lock()

    def record(self, outcome: str, seconds: float, on_fallback: bool) -> None:
        with self._lock:
            self.outcomes[outcome] += 1
            if outcome == "answered":
                self.fallbacks += on_fallback
                self.buckets[bisect_left(BUCKETS, seconds)] += 1
                self.seconds += seconds
                self._latest.append((monotonic(), seconds))

    def latest(self) -> tuple[float, list[float]]:
        """Answers a second, and their latencies from the shortest up."""
        with self._lock:
            now, answers = monotonic(), list(self._latest)
        start = max(now - WINDOW_SECONDS, answers[0][0] if len(answers) == WINDOW_ANSWERS else self._made_at)
        latencies = sorted(seconds for at, seconds in answers if at >= start)
        return len(latencies) / max(now - start, 1e-3), latencies


class Meters(dict[str, Meter]):
    """One endpoint's, by name."""

    def named(self, name: str, in_use: Collection[Meter]) -> Meter:
        """When there are too many, the oldest that is not in use goes. Failing that, new names share one."""
        name = printable(name)[:MAX_NAME_LENGTH]
        if name not in self and len(self) >= MAX_NAMES:
            if spent := next((meter for meter in self.values() if meter not in in_use), None):
                del self[spent.name]
            else:
                name = OTHERS
        self[name] = meter = self.pop(name, None) or Meter(name)
        return meter
