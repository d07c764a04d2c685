"""The chips that one program may run on, which follow what is plugged in."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref

from atoll.devices.edgetpu import chips
from atoll.devices.edgetpu.chip import Chip
from atoll.devices.edgetpu.options import raw_key
from atoll.errors import DeviceError, Error, PackageError

SEARCH_PAUSES = (0.1, 2.0)  # The first and the longest, while no chip is ready.
REFRESH = 5.0  # How often a program in use looks for further chips.


class ChipPool:
    def __init__(self, selector: chips.Selector, signer: bytes | None, descriptors: bool) -> None:
        self.selector, self.signer, self.descriptors = selector, signer, descriptors
        self._held: list[Chip] = []
        self._failures: list[Error] = []
        self._searcher: threading.Thread | None = None
        self._due = time.monotonic() + REFRESH
        self.close = weakref.finalize(self, _release, self._held)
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
        if wanting and self.close.alive and not (self._searcher and self._searcher.is_alive()):
            self._due = time.monotonic() + REFRESH
            self._searcher = threading.Thread(target=_search, args=(weakref.ref(self),), daemon=True)
            self._searcher.start()
        return held

    def check(self) -> None:
        problems = [str(failure) for failure in self._failures]
        for chip in self.chips():
            try:
                return chip.check()
            except DeviceError as error:
                problems.append(str(error))
        raise DeviceError("; ".join(problems)) if problems else self.selector.absence()

    def _keep(self, chip: Chip) -> None:
        key = chip.options.public_key
        if key and raw_key(key) != self.signer:
            chip.release()
            raise PackageError(
                f"the Edge TPU at {chip.path} was opened with a public_key, so it takes only packages "
                "signed with that key; make one with `atoll compile --sign`, and load it with public_key="
            )
        self._held.append(chip)
        if not self.close.alive:
            _release(self._held)

    def _scan(self) -> None:
        failures = []
        for chip in [chip for chip in self._held if chip.closing]:  # As after a fork.
            with contextlib.suppress(ValueError):
                self._held.remove(chip)
        for found in self.selector.select():
            if self.close.alive and all(chip.path != found.path for chip in self._held):
                try:
                    self._keep(
                        chips.acquire(found, {}, descriptors=self.descriptors, invited=self.selector.invited)
                    )
                except Error as error:
                    failures.append(type(error)(str(error)))  # Its frames would keep this pool alive.
        self._failures = failures

    def look(self) -> bool:
        """Look once for more chips. True if there is no need to go on."""
        self._scan()
        return any(self.selector.pinned or chip.ready for chip in self._held) or not self.close.alive


def _search(reference: weakref.ref[ChipPool]) -> None:
    pause, longest = SEARCH_PAUSES
    while True:
        time.sleep(pause)
        pool = reference()
        if pool is None or not pool.close.alive or pool.look():
            return
        del pool  # So that dropping the net still releases it.
        pause = min(1.5 * pause, longest)


def _release(held: list[Chip]) -> None:
    with contextlib.suppress(IndexError):  # A search may be emptying it too.
        while True:
            held.pop().release()
