"""What all the service's endpoints share: its memory, its turns and the cores."""

from __future__ import annotations

import gc
from time import monotonic

from atoll.service.errands import Turns
from atoll.service.ledger import Ledger
from atoll.service.residents import Residence
from atoll.service.settings import ServiceSettings
from atoll.system import processor
from atoll.system.memory import return_freed_memory

INBOX_SHARE = 0.2  # Requests have memory of their own, or those that wait could leave none to run in.
IDLE_BYTES = 256_000_000  # Workspaces beyond this are kept only while they are in constant use.
IDLE_SECONDS = 1.0
MAX_COMPILES = 2  # Of one client at a time.
PRESSING_SECONDS = 10.0  # For so long after a request, another like it is expected.


class Resources:
    def __init__(self, settings: ServiceSettings, max_bytes: int) -> None:
        self.settings, self.max_bytes = settings, max_bytes
        self.inbox, self.ledger = Ledger(max_bytes, INBOX_SHARE), Ledger(max_bytes, 1 - INBOX_SHARE)
        # The scheduler runs all requests of one priority at once, so a flood would take the cores by number.
        self.runs = Turns(max(4, processor.usable_cores()))
        self.compiles, self.loads = Turns(MAX_COMPILES), Turns(1)
        self.residences: list[Residence] = []
        self.littered = False  # A compile that failed has left cycles, which hold copies of its weights.
        self._most_pressing, self._pressing_until = (0, False), 0.0

    def is_outranked(self, level: int, long: bool) -> bool:
        """Note a request, and say whether more urgent ones are expected, or brief ones as urgent.

        The scheduler cannot help those until their thread and their client's have had a core.
        """
        now = monotonic()
        if (level, long) > self._most_pressing and now < self._pressing_until:
            return True
        self._most_pressing, self._pressing_until = (level, long), now + PRESSING_SECONDS
        return False

    def trim(self, unused_for: float = 0.0) -> None:
        """Drop the largest idle workspaces, until the rest are within `IDLE_BYTES`."""
        with self.ledger.lock:
            idle = [charge for each in self.residences for model in each.residents() for charge in model.idle]
            excess, now = sum(charge.nbytes for charge in idle) - IDLE_BYTES, monotonic()
            for charge in sorted(idle, key=lambda charge: -charge.nbytes):
                if excess > 0 and charge.drop and now - charge.used_at >= unused_for:
                    excess -= charge.nbytes
                    charge.drop()

    def sweep(self) -> None:
        """Let go of what has lain idle for too long. Call it about once a second."""
        self.trim(IDLE_SECONDS)
        with self.ledger.lock:
            for residence in self.residences:
                residence.expire()
            self.ledger.changed()
        if self.littered:
            self.littered = False
            gc.collect()
        for residence in self.residences:
            if residence.freed:
                residence.freed = False
                return_freed_memory()
