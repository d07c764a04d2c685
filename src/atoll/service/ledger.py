"""Who has how many bytes of the service's memory, and who makes way when there are too few."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from time import monotonic

from atoll.errors import DeviceError, ModelError
from atoll.service.errands import Errand

WARM_SECONDS = 10.0  # What a request has used is kept from less urgent ones for this long.


class Charge:
    """Memory that some errands are using, or that lies idle for the next."""

    def __init__(self, errand: Errand, nbytes: int) -> None:
        self.nbytes = nbytes
        self.errands: set[Errand] = set()
        self.drop: Callable[[], None] | None = None  # Frees and releases it while it is idle.
        self.dear = False  # It takes long to make again.
        self.join(errand)

    def join(self, errand: Errand) -> None:
        self.errands.add(errand)
        self.client: Hashable = errand.client  # None once no client holds it.
        self.level, self.used_at = errand.level, monotonic()


class Ledger:
    """Grants memory before it is allocated, by priority and then to the client that has least.

    What is idle is dropped to make room. A request in progress makes way for a more urgent one, and for one
    as urgent whose client would still have less than its own.
    """

    def __init__(self, bound: int, share: float) -> None:
        self._bound, self._share = bound, share
        self.capacity = int(bound * share)
        self.used = 0
        self.fixed = 0  # The part of that which is never released.
        self.lock = threading.RLock()  # Also guards the charges, and whatever their `drop` changes.
        self._charges: set[Charge] = set()
        self._waiting: dict[Errand, int] = {}

    def check(self, what: str, nbytes: int) -> None:
        """Refuse what could not fit even alone."""
        if nbytes > (room := self.capacity - self.fixed):
            raise ModelError(
                f"{what} needs {nbytes / 1e6:,.1f} MB, and the service has {room / 1e6:,.1f} MB for "
                f"that; {self._remedy(nbytes + self.fixed)}"
            )

    def take(self, errand: Errand, nbytes: int) -> Charge:
        """Wait for memory, which `check` has allowed."""
        with self.lock:
            if not self._waiting and self.used + nbytes <= self.capacity:
                return self._add(errand, nbytes)
            self._waiting[errand] = nbytes
        hopeless_at = monotonic() + 2 * WARM_SECONDS
        try:
            while True:
                with self.lock:
                    first, victims = self._next()
                    if first is errand:
                        self._clear(victims)
                        if self.used + nbytes <= self.capacity:
                            return self._add(errand, nbytes)
                    elif first:
                        first.wake()
                    if first is not errand and monotonic() > hopeless_at:
                        self._check_beside_urgent(errand, nbytes)
                errand.wait(WARM_SECONDS)
        finally:
            with self.lock:
                del self._waiting[errand]
                self.changed()

    def resize(self, charge: Charge, nbytes: int) -> None:
        """Record memory whose size was not known until it was in use."""
        with self.lock:
            self.used += nbytes - charge.nbytes
            charge.nbytes = nbytes
            self.changed()

    def release(self, charge: Charge) -> None:
        with self.lock:
            if charge in self._charges:
                self._charges.remove(charge)
                self.used -= charge.nbytes
                charge.drop = None
                self.changed()

    def changed(self) -> None:
        """With the lock held: let whoever is next try again."""
        if self._waiting and (first := self._next()[0]):
            first.wake()

    def usage(self) -> Counter[Hashable]:
        """With the lock held: the bytes of each client."""
        usage: Counter[Hashable] = Counter()
        for charge in self._charges:
            usage[charge.client] += charge.nbytes
        return usage

    def _check_beside_urgent(self, errand: Errand, nbytes: int) -> None:
        """A camera never lets go, so what cannot fit beside it would wait for ever."""
        kept = sum(c.nbytes for c in self._charges if c.level < errand.level or errand in c.errands)
        if kept + nbytes > self.capacity:
            raise DeviceError(
                f"the request needs {nbytes / 1e6:,.1f} MB, which more urgent work does not leave it; "
                f"{self._remedy(kept + nbytes)}"
            )

    def _remedy(self, nbytes: int) -> str:
        needed = math.ceil(nbytes / self._share / 1e6)
        return f"raise `atoll serve --max-memory` from {self._bound / 1e6:g} to {needed} or more"

    def _add(self, errand: Errand, nbytes: int) -> Charge:
        self._charges.add(charge := Charge(errand, nbytes))
        self.used += nbytes
        return charge

    def _clear(self, victims: list[Charge]) -> None:
        for charge in victims:
            for errand in charge.errands:
                errand.displace()
            if charge.drop and not charge.errands:
                charge.drop()

    def _next(self) -> tuple[Errand | None, list[Charge]]:
        """The first of those that wait for whom room can be made, and what must go for that."""
        usage, tried = self.usage(), set()
        for errand, nbytes in sorted(self._waiting.items(), key=lambda pair: _rank(pair[0], pair[1], usage)):
            if errand.client not in tried and not errand.displaced_at:
                tried.add(errand.client)
                if (victims := self._victims(errand, nbytes, usage.copy())) is not None:
                    return errand, victims
        return None, []

    def _victims(self, errand: Errand, nbytes: int, usage: Counter[Hashable]) -> list[Charge] | None:
        def cost(charge: Charge) -> tuple[bool, bool, bool, int, bool, float]:
            leaving = bool(charge.errands) and all(other.displaced_at for other in charge.errands)
            busy = bool(charge.errands)
            age = -charge.used_at if busy else charge.used_at  # The least work is lost with the latest.
            return not leaving, busy, charge.client is not None, -usage[charge.client], charge.dear, age

        def yields(other: Errand, richer: bool) -> bool:
            if other is errand or other.level < errand.level:
                return bool(other.displaced_at)
            # Two that both wait might each hold what the other needs.
            stuck = other in self._waiting and not at_work
            return bool(other.displaced_at) or other.level > errand.level or richer or stuck

        short, victims, now = self.used + nbytes - self.capacity, [], monotonic()
        at_work = any(
            other.client == errand.client and other not in self._waiting
            for charge in self._charges
            for other in charge.errands
        )
        for charge in sorted(self._charges, key=cost) if short > 0 else ():
            own = charge.client == errand.client
            richer = not own and usage[charge.client] > usage[errand.client] + nbytes
            if charge.errands:
                goes = all(yields(other, richer) for other in charge.errands)
            elif charge.drop is None:
                goes = False
            elif own or charge.client is None or now - charge.used_at > WARM_SECONDS:
                goes = True
            else:  # A client that has other work in progress can wait for that to end.
                goes = charge.level > errand.level or (
                    charge.level == errand.level and (richer or not at_work)
                )
            if goes:
                victims.append(charge)
                short -= charge.nbytes
                usage[charge.client] -= 0 if own else charge.nbytes
                if short <= 0:
                    break
        return victims if short <= 0 else None


def _rank(errand: Errand, nbytes: int, usage: Counter[Hashable]) -> tuple[int, int]:
    return errand.level, usage[errand.client] + nbytes
