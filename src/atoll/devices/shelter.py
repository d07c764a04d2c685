"""Work that Ctrl-C must not leave half done. Signals interrupt only the main thread, so another does it."""

from __future__ import annotations

import os
import threading
import weakref
from _thread import start_new_thread
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NoReturn, TypeVar

from atoll.errors import DeviceError

Result = TypeVar("Result")

_turn = threading.Lock()  # What an interrupted caller asked for is over, and dropped, before the next begins.


def sheltered(work: Callable[[], Result]) -> Result:
    """Do work to its end. If the caller is interrupted as it waits, the result is dropped."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    outcomes: SimpleQueue[Callable[[], Result]] = SimpleQueue()
    try:
        # `Thread.start` takes locks in Python, so it needs shelter too.
        start_new_thread(_start, (work, weakref.ref(outcomes)))
        return outcomes.get()()
    finally:
        del outcomes  # A traceback would keep the result.


def _start(work: Callable[[], Result], caller: weakref.ref[SimpleQueue[Callable[[], Result]]]) -> None:
    def answer(outcome: Callable[[], Result]) -> None:
        if outcomes := caller():
            outcomes.put(outcome)

    def serve() -> None:
        try:
            answer([work()].pop)  # The caller takes the only reference.
        except BaseException as error:
            answer(partial(_raise, [error]))
        finally:
            _turn.release()

    _turn.acquire()
    try:
        threading.Thread(target=serve, name="atoll-shelter", daemon=True).start()
    except RuntimeError as error:
        _turn.release()
        answer(partial(_raise, [DeviceError(f"no thread can be started ({error})")]))


def _raise(errors: list[BaseException]) -> NoReturn:
    raise errors.pop()


def _renew_turn() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_renew_turn)
