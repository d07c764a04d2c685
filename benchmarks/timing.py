"""Timing calls against each other on a noisy machine."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

Call = Callable[[], object]
MOST = 4  # No model counts for more than this in a mean.


def seconds(call: Call, count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def alternate(calls: Sequence[Call], rounds: int = 7, turn: float = 0.02, rest: float = 0.0) -> np.ndarray:
    """Seconds a call, by round and by call. In each round every call has a turn of about `turn` seconds.

    A turn starts with `rest`, for the last runtime's threads to stop spinning, and a call to warm up.
    """
    counts = [max(round(turn / min(seconds(call) for _ in range(3))), 1) for call in calls]
    times = np.empty((rounds, len(calls)))
    for row in times:
        for place, (call, count) in enumerate(zip(calls, counts, strict=True)):
            time.sleep(rest)
            call()
            row[place] = seconds(call, count)
    return times


def summary(ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(min(ratio, MOST) for ratio in ratios)
    return f"Geometric mean over {len(ratios)} models: {mean:.2f}. Least: {min(ratios):.2f}."
