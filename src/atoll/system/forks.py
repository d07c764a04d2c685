"""What keeps atoll usable in a forked child, which has the parent's locks but not its threads."""

from __future__ import annotations

import _imp
import os
import sys
import time
from _thread import LockType, get_ident
from types import FrameType
from typing import Protocol
from weakref import WeakValueDictionary

IMPORT_PATIENCE = 30.0  # Seconds, after which an import is taken to be waiting for the fork itself.
LOOK_SECONDS = 0.05  # How often a waiting thread looks for itself, in case its wake-up was lost.


class Threaded(Protocol):
    def forget_threads(self) -> None:
        """Make new locks, and drop whatever other threads were doing."""


_threaded: WeakValueDictionary[int, Threaded] = WeakValueDictionary()
_guards: list[LockType] = []
_taken: dict[int, list[LockType]] = {}  # The guards that each forking thread holds.


def survive_fork(owner: Threaded) -> None:
    """Have an object forget the parent's threads in each child."""
    _threaded[id(owner)] = owner


def hold_over_fork(lock: LockType) -> None:
    """Make each fork wait for whoever has this lock, which guards something that cannot be made anew."""
    _guards.append(lock)


class _MainThread:
    """The one that signals interrupt."""

    ident = sys.modules["threading"].main_thread().ident if "threading" in sys.modules else get_ident()

    def forget_threads(self) -> None:
        self.ident = get_ident()


MAIN_THREAD = _MainThread()
survive_fork(MAIN_THREAD)


def _imports_for_atoll(frame: FrameType | None) -> bool:
    """Whether this stack is within the import of a module of atoll's, or of one that atoll asked for."""
    importing = False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            importing, module = True, frame.f_locals.get("name")
        if importing and isinstance(module, str) and module.partition(".")[0] == "atoll":
            return True
        frame = frame.f_back
    return False


def _before() -> None:
    """Take the guards, and let imports end. A module that is half imported would stay so in the child.

    Python has no public way to see such imports or to hold new ones back. Its own `fork` takes this lock.
    """
    here, end = get_ident(), time.monotonic() + IMPORT_PATIENCE
    taken = _taken[here] = []
    _imp.acquire_lock()
    # An import that ends meanwhile may add a guard.
    while len(taken) < len(_guards) or (
        time.monotonic() < end
        and any(
            _imports_for_atoll(frame) for thread, frame in sys._current_frames().items() if thread != here
        )
    ):
        # `logging` may have taken its lock for this fork already, and many imports make a logger.
        logs = getattr(sys.modules.get("logging"), "_lock", None)
        held = [logs] if logs is not None and logs._is_owned() else []
        _imp.release_lock()
        try:
            for lock in held:
                lock.release()
            if len(taken) < len(_guards):
                (guard := _guards[len(taken)]).acquire()
                taken.append(guard)
            else:
                time.sleep(0.002)
        finally:
            for lock in held:
                lock.acquire()
            _imp.acquire_lock()


def _after() -> None:
    for guard in _taken.pop(get_ident(), ()):
        guard.release()
    _imp.release_lock()


def _in_child() -> None:
    _after()
    for reference in _threaded.valuerefs():
        if (owner := reference()) is not None:
            owner.forget_threads()


if hasattr(os, "register_at_fork"):  # On Windows, atoll must get as far as saying that it needs Linux.
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
