"""The process's Edge TPUs: which are attached, which are open, and which of them a name selects."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import threading
import weakref
from typing import NamedTuple

from atoll.devices.edgetpu import options, pcie
from atoll.devices.edgetpu.chip import Chip, ChipLease
from atoll.devices.edgetpu.transport import BusyError, Found
from atoll.devices.edgetpu.usb import link
from atoll.devices.shelter import sheltered
from atoll.errors import DeviceError, InputError

EXCLUSIVE = ":exclusive"  # Ends the name that an exclusive handle gives to the nets compiled for it.

_lock = threading.Lock()  # Over opening. Closing does without, since the garbage collector may do it.
_listing = threading.Lock()
_exiting = False
_chips: dict[str, Chip] = {}


class Selector(NamedTuple):
    type: str = ""
    number: int | None = None
    path: str = ""
    invited: bool = False

    @classmethod
    def parse(cls, text: str) -> Selector:
        if text.startswith("/"):
            return cls(path=text.removesuffix(EXCLUSIVE), invited=text.endswith(EXCLUSIVE))
        match = re.fullmatch(r"(usb|pci|)(?:(?<=pci)e)?(?::?([0-9]{1,9}))?|default", text.lower())
        if not match:
            raise InputError(f"{text[:80]!r} names no Edge TPU; write usb, pci, usb:N, pci:N, :N or a path")
        return cls(match[1] or "", None if match[2] is None else int(match[2]))

    @property
    def pinned(self) -> bool:
        return self.number is not None or bool(self.path)

    def select(self) -> list[Found]:
        if chip := _live(self.path):  # It may be off the bus, and healing.
            candidates = [Found(chip.type, chip.path)]
        else:
            candidates = [found for found in find(self.type) if self.path in ("", found.path)]
        candidates = [found for found in candidates if self.type in ("", found.type)]
        return candidates if self.number is None else candidates[self.number :][:1]

    def absence(self) -> DeviceError:
        where = self.path or (self.type + ("" if self.number is None else f":{self.number}"))
        return DeviceError(
            f"no Edge TPU was found{where and ' at ' + where}; `atoll doctor` looks for the cause"
        )


def find(bus: str = "") -> list[Found]:
    """PCIe cards, then USB sticks. A system without libusb has no sticks."""
    found = pcie.find() if bus != "usb" else []
    return found if bus == "pci" else found + sheltered(_find_sticks)


def _find_sticks() -> list[Found]:
    with _listing, contextlib.suppress(DeviceError):
        return [] if _exiting else link.find()
    return []


def opened() -> list[Chip]:
    return [chip for chip in list(_chips.values()) if not chip.closing]


def _live(path: str) -> Chip | None:
    chip = _chips.get(path)
    return chip if chip and not chip.closing else None


def acquire(
    found: Found,
    given: options.GivenOptions,
    exclusive: bool = False,
    descriptors: bool = False,
    invited: bool = False,
) -> ChipLease:
    """Open a chip or share it. If it is opened now, `descriptors` is a default."""
    return sheltered(lambda: _acquire(found, given, exclusive, descriptors, invited))


def _acquire(
    found: Found, given: options.GivenOptions, exclusive: bool, descriptors: bool, invited: bool
) -> ChipLease:
    with _lock:
        if chip := _chips.get(found.path):
            if not chip.closing and not invited:
                _check_shareable(chip, given, exclusive)
            if not chip.closing and (lease := chip.lease()):
                return lease
            chip.close()  # Waits until it is free.
        if _exiting:
            raise DeviceError("the process is exiting")
        wanted = {"descriptor_mode": True, **given} if descriptors else given
        lease = ChipLease()
        try:
            lease.chip = _chips[found.path] = Chip(
                found, options.complete(wanted, found.type), exclusive, lease
            )
        except DeviceError as error:
            raise type(error)(f"cannot open the Edge TPU at {found.path}: {error}") from None
        return lease


def acquire_first(selector: Selector, given: options.GivenOptions, exclusive: bool) -> ChipLease:
    """One that is open already if it can be shared, or else the first that opens."""
    failures = []
    for found in sorted(selector.select(), key=lambda found: not _live(found.path)):
        try:
            return acquire(found, given, exclusive)
        except DeviceError as error:
            failures.append(type(error)(str(error)))
    if not failures:
        raise selector.absence()
    raise type(failures[0])("; ".join(map(str, failures)))


def _check_shareable(chip: Chip, given: options.GivenOptions, exclusive: bool) -> None:
    if exclusive or chip.exclusive:
        how = "exclusively" if chip.exclusive else "and so cannot be had exclusively"
        raise BusyError(f"the Edge TPU at {chip.path} is busy: this process has it open {how}")
    # Ignoring these would run a chip hotter, or with less checking, than the caller asked for.
    if others := [
        name for name, value in given.items() if name != "verbosity" and value != getattr(chip.options, name)
    ]:
        raise BusyError(
            f"the Edge TPU at {chip.path} is already open with another {' and '.join(others)}; "
            "give options to the first open_device, before compiling"
        )


def _close_all() -> None:
    global _exiting
    _exiting = True
    with _lock, _listing:
        for chip in _chips.values():
            chip.close()


def _after_fork() -> None:
    global _lock, _listing
    _lock, _listing = threading.Lock(), threading.Lock()
    _chips.clear()


os.register_at_fork(after_in_child=_after_fork)
# At exit, finalizers free usb1's objects, and no thread may be using them then. Handlers run last to first,
# and the first finalizer to be made registers theirs.
weakref.finalize(_close_all, int).detach()
atexit.register(_close_all)
