"""How soon a deadline, a priority and Ctrl-C get through, inside every operator. The target is 1 ms.

python -m benchmarks.interruption [PATTERN]

All three wait for the same thing, a run's next look at its request. So this finds the longest stretch of
processor time between two looks in each operator, at a million values. Then it interrupts the worst in each
way. PATTERN is as for `benchmarks.operators`.
"""

from __future__ import annotations

import argparse
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np

import atoll
from atoll.runtime.request import Request
from benchmarks.operator_models import models

Run = Callable[..., object]


def longest_stretch(run: Run) -> float:
    """The least of a few runs, which leaves out the machine's own hiccups."""
    looks: list[float] = []

    def attend(request: Request) -> None:
        request.attend_at = 0  # So that it is always due.
        looks.append(time.thread_time())

    def once() -> float:
        looks[:] = [time.thread_time()]
        results = run(priority="low")  # They are kept, since freeing them is the caller's time.
        return float(np.diff([*looks, time.thread_time()]).max()) if results else 0.0

    with mock.patch.object(Request, "attend", attend):
        return min(once() for _ in range(3))


def by_deadline(run: Run, after: float) -> float:
    start = time.perf_counter()
    with suppress(atoll.DeadlineError):
        run(timeout=after)
    return time.perf_counter() - start - after


def by_signal(run: Run, after: float) -> float:
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # It raises what Ctrl-C does.
    start = time.perf_counter()
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, after)
        run()
        time.sleep(1)
    return time.perf_counter() - start - after


def by_priority(run: Run, after: float) -> float:
    """Until the run has paused for a more urgent request, which asks for that as the scheduler does."""
    asked, seen, attend = [], [], Request.attend

    def noting(request: Request) -> None:
        if not seen:
            seen.append(request)
            threading.Timer(after, lambda: (asked.append(time.perf_counter()), request.wake())).start()
        elif asked:
            asked.append(time.perf_counter())
        attend(request)

    with mock.patch.object(Request, "attend", noting):
        run(priority="low")
    end = time.perf_counter()
    for thread in threading.enumerate()[1:]:
        if isinstance(thread, threading.Timer):
            thread.join()
    return max([*asked, end][1] - asked[0], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--rows", type=int, default=12, help="how many of the worst to list")
    options = parser.parse_args()
    worst: list[tuple[float, str, Run]] = []
    stretches = []
    for name, model, inputs in models(256, partial(re.search, options.pattern)):
        with suppress(atoll.InputError):  # Some random inputs are divided by zero, for one.
            (run := partial(atoll.compile(model, threads=1).run, *inputs))()
            stretches.append(longest_stretch(run))
            worst = sorted([*worst, (stretches[-1], name, run)], reverse=True)[: options.rows]
    print(f"{sum(each > 1e-3 for each in stretches)} of {len(stretches)} go over 1 ms without a look.\n")
    print(
        "| Operator | Run, ms | Longest stretch | Deadline | Priority | Ctrl-C |\n|---|--:|--:|--:|--:|--:|"
    )
    for stretch, name, run in worst:
        whole = min(by_deadline(run, 60) + 60 for _ in range(3))
        moments = np.linspace(0.05, 0.9, 10) * whole
        ways = by_deadline, by_priority, by_signal
        late = [max(min(way(run, after) for _ in range(2)) for after in moments) for way in ways]
        print(f"| {name} |", " | ".join(f"{each * 1e3:.2f}" for each in (whole, stretch, *late)), "|")


if __name__ == "__main__":
    main()
