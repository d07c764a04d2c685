"""Ctrl-C at random moments, by real signals, so that it lands only where Python really lets it."""

import random
import signal
import sys
import time

import pytest

ROUNDS = [40, pytest.param(10_000, marks=pytest.mark.slow)]
FEWER_ROUNDS = [40, pytest.param(500, marks=pytest.mark.slow)]  # For what is no run, and takes far longer.


def _is_simulator(frame):
    return frame.f_globals.get("__name__", "").startswith("tests.edgetpu.simulator")


def _interrupt(number, frame):
    """The simulator stands for C and the kernel. A signal that comes in there takes effect as it returns."""
    outermost = None
    while frame is not None:
        outermost, frame = frame if _is_simulator(frame) else outermost, frame.f_back
    if outermost is None:
        raise KeyboardInterrupt

    def watch(frame, event, argument):
        if frame is outermost and event == "return":
            raise KeyboardInterrupt

    sys.setprofile(watch)


def interruptions(work, rounds):
    """Call `work` over and over, and yield each time that Ctrl-C has ended it.

    The traceback is still alive then, as it is in an `except` block or at a prompt.
    """
    work()
    started = time.perf_counter()
    work()
    span, chance = min(2 * (time.perf_counter() - started) + 1e-4, 0.05), random.Random(0)
    handler, hook = signal.signal(signal.SIGALRM, _interrupt), sys.unraisablehook
    swallowed = []  # Python ignores what a finalizer raises, and the user presses the keys again.
    sys.unraisablehook = lambda what: (
        swallowed.append(1) if what.exc_type is KeyboardInterrupt else hook(what)
    )
    try:
        while rounds:
            try:
                swallowed.clear()
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, span))
                end = time.monotonic() + 20
                while not swallowed:
                    work()
                    assert time.monotonic() < end, "the interrupt was lost"
            except KeyboardInterrupt:
                rounds -= 1
                yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        sys.unraisablehook = hook
