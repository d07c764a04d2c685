"""The chips that one program may run on, which follow what is plugged in."""

from __future__ import annotations

import os
import threading
import time
import weakref
from _thread import LockType, allocate_lock, start_new_thread

from atoll.devices.edgetpu import chips
from atoll.devices.edgetpu.chip import Chip, ChipLease
from atoll.devices.edgetpu.options import raw_key
from atoll.devices.edgetpu.transport import Found
from atoll.errors import DeviceError, Error, PackageError

SEARCH_PAUSES = (0.1, 2.0)  # The first and the longest, while no chip is ready.
REFRESH = 5.0  # How often a program in use looks for further chips.


class ChipPool:
    _closed = False
    _held: dict[Chip, ChipLease] = {}  # noqa: RUF012 (it is only ever replaced)

    def __init__(self, selector: chips.Selector, signer: bytes | None, descriptors: bool) -> None:
        self.selector, self.signer, self.descriptors = selector, signer, descriptors
        self._failures: list[Error] = []
        self._searches: dict[int, LockType] = {}  # By process. A search holds its lock.
        self._due = time.monotonic() + REFRESH
        self._scan()
        if not self._held:
            for failure in self._failures:
                if isinstance(failure, PackageError):
                    raise PackageError(str(failure))
            self.chips()

    def chips(self) -> tuple[Chip, ...]:
        held = tuple(self._held)
        if held and self.selector.pinned and not held[0].closing:
            return held
        wanting = time.monotonic() > self._due or not [chip for chip in held if chip.ready]
        if wanting and not self._closed:
            searching = self._searches.setdefault(os.getpid(), allocate_lock())
            if not searching.locked():
                self._due = time.monotonic() + REFRESH
                searcher = threading.Thread(target=_search, args=(weakref.ref(self), searching), daemon=True)
                start_new_thread(searcher.start, ())  # `start` takes locks that Ctrl-C could leave taken.
        return held

    def check(self) -> None:
        problems = [str(failure) for failure in self._failures]
        for chip in self.chips():
            try:
                return chip.check()
            except DeviceError as error:
                problems.append(str(error))
        raise DeviceError("; ".join(problems)) if problems else self.selector.absence()

    def close(self) -> None:
        self._closed = True
        held = tuple(self._held)
        self._held = {}
        for chip in held:
            chip.settle()

    __del__ = close

    def _keep(self, found: Found) -> None:
        lease = chips.acquire(found, {}, descriptors=self.descriptors, invited=self.selector.invited)
        chip = lease.chip
        key = chip.options.public_key
        if key and raw_key(key) != self.signer:
            del lease
            chip.settle()
            raise PackageError(
                f"the Edge TPU at {chip.path} was opened with a public_key, so it takes only packages "
                "signed with that key; make one with `atoll compile --sign`, and load it with public_key="
            )
        self._held = {**self._held, chip: lease}

    def _scan(self) -> None:
        failures = []
        # They are closing after a fork.
        self._held = {chip: lease for chip, lease in self._held.items() if not chip.closing}
        for found in self.selector.select():
            if not self._closed and all(chip.path != found.path for chip in self._held):
                try:
                    self._keep(found)
                except Error as error:
                    failures.append(type(error)(str(error)))  # Its frames would keep this pool alive.
        self._failures = failures
        if self._closed:  # While this was adding to it.
            self.close()

    def look(self) -> bool:
        """Look once for more chips. True if there is no need to go on."""
        self._scan()
        return any(self.selector.pinned or chip.ready for chip in self._held) or self._closed


def _search(reference: weakref.ref[ChipPool], searching: LockType) -> None:
    if not searching.acquire(blocking=False):
        return
    pause, longest = SEARCH_PAUSES
    try:
        while True:
            time.sleep(pause)
            pool = reference()
            if pool is None or pool._closed or pool.look():
                return
            del pool  # So that dropping the net still releases it.
            pause = min(1.5 * pause, longest)
    finally:
        searching.release()
