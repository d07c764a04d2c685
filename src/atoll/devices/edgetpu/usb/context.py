"""libusb's contexts: a new one for each look at the buses, and none that a forked child may touch.

A context lists the devices when it is opened, and afterwards hears of changes only from udev. In a container
it hears nothing, so it would never see a stick come back from a reset, its firmware or a replug.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from atoll.errors import DeviceError

if TYPE_CHECKING:
    from usb1 import USBContext

T = TypeVar("T")

FORK_PATIENCE = 5.0

_gate = threading.RLock()
_inside: set[object] = set()  # A token for each thread that is opening, listing or closing.
_contexts: set[UsbContext] = set()


def import_usb1() -> ModuleType:
    try:
        import usb1
    except ImportError:
        raise DeviceError("USB needs the libusb1 package; `pip install libusb1`") from None
    return usb1


@contextlib.contextmanager
def between_forks() -> Iterator[None]:
    """Make a fork wait, since libusb holds locks of the whole process that a child could never take.

    Threads do not wait for each other here: the garbage collector may make one wait for another to close.
    """
    token = object()
    try:
        with _gate:
            _inside.add(token)
        yield
    finally:
        _inside.discard(token)


class UsbContext:
    """The buses as they are now. Closing it closes all that was opened through it."""

    def __init__(self) -> None:
        usb1 = import_usb1()
        self.libusb: USBContext = usb1.USBContext()
        self._owned: list[object] = [self.libusb]
        with between_forks():
            try:
                self.libusb.open()
            except OSError:
                raise DeviceError(
                    "USB needs the system's libusb; install it with `apt install libusb-1.0-0`"
                ) from None
            except usb1.USBError as error:
                raise DeviceError(
                    f"libusb cannot reach the USB buses ({error}); is /dev/bus/usb there?"
                ) from None
            _contexts.add(self)

    def own(self, thing: T) -> T:
        """Note a device or handle that lives on. Make it and note it `between_forks`."""
        self._owned.append(thing)
        return thing

    def close(self) -> None:
        with between_forks():
            if self in _contexts:  # A parent's is not.
                self.libusb.close()
                _contexts.discard(self)

    def disown(self) -> None:
        """Keep usb1 from closing the parent's devices, under locks and descriptors that a child shares.

        It has no call for this, but each of its objects holds the finalizer that would do so.
        """
        for thing in self._owned:
            for value in vars(thing).values():
                if isinstance(value, weakref.finalize):
                    value.detach()


def _before_fork() -> None:
    end = time.monotonic() + FORK_PATIENCE
    _gate.acquire()
    while _inside and time.monotonic() < end:
        _gate.release()
        try:
            time.sleep(0.001)
        finally:
            _gate.acquire()


def _in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # Another thread may have imported this after the fork began.
        _gate.release()


def _in_child() -> None:
    global _gate
    _gate = threading.RLock()
    _inside.clear()
    while _contexts:
        _contexts.pop().disown()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
