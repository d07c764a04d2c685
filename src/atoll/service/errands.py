"""The service's view of a client's connection and of its request, and how requests take turns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from time import monotonic, monotonic_ns

from atoll.devices.service.wire import Piece, Wire
from atoll.errors import DeadlineError
from atoll.runtime.request import Request
from atoll.service.meters import Meter

STALL_SECONDS = 10.0  # A client may be silent for this long within a message, its own or the reply.
GRACE_SECONDS = 0.2  # A message may go on for this long once another request needs its memory.


class Peer:
    """One connection. A client, which is a process, may have many, with one request in progress on each."""

    def __init__(self, wire: Wire, client: Hashable) -> None:
        self.wire, self.client = wire, client
        self.errand: Errand | None = None
        self.gone = False
        self.observes = False  # It has asked for the status.
        self.active_at = monotonic()
        self.held: dict[Hashable, Callable[[], None]] = {}  # How to let go of each thing that it holds.

    def hold(self, role: Hashable, let_go: Callable[[], None]) -> None:
        """Keep something until the connection ends, or until another thing takes its role."""
        before, self.held[role] = self.held.get(role), let_go
        if before:
            before()

    def dismiss(self) -> None:
        """End the connection and stop its request, from any thread."""
        self.gone = True
        self.wire.hang_up()
        if (errand := self.errand) and not errand.outlives_peer:
            errand.stop("the client has gone")

    def pause(self, silence: float) -> int:
        errand = self.errand
        displaced = errand and errand.displaced_at and monotonic() > errand.displaced_at + GRACE_SECONDS
        if displaced or silence > STALL_SECONDS:
            raise ConnectionAbortedError
        return 50


class Errand:
    """One request, from its header to the end of its reply. Only its own thread waits; others wake it."""

    meter: Meter | None = None  # Of the model that it runs, if it is a run.
    has_workspace = on_fallback = False
    lost = False  # It gets no answer, so its client will time out.
    outlives_peer = False

    def __init__(self, peer: Peer | None, level: int, timeout: float | None = None) -> None:
        self.peer, self.client, self.level = peer, peer and peer.client, level
        self.request = Request(level, timeout)
        self.displaced_at = 0.0
        self._gate = threading.Lock()

    def reply(self, header: bytes, body: Sequence[Piece] | None = None) -> None:
        if self.peer:
            self.peer.wire.send(header, body, self.peer.pause)

    def wait(self, seconds: float = 3600) -> None:
        """Sleep until woken, or raise if the request has been stopped or is past its deadline."""
        self.request.attend()
        self._gate.acquire(timeout=max(0, min((self.request.deadline - monotonic_ns()) / 1e9, seconds)))
        self.request.attend()

    def wake(self) -> None:
        with suppress(RuntimeError):  # It is open already.
            self._gate.release()

    def stop(self, reason: str) -> None:
        # A `DeviceError` would send the work on to another device.
        self.request.stop(DeadlineError, reason)
        self.wake()

    def displace(self) -> None:
        """Stop the request because another needs its memory. atoll's own clients send it again."""
        self.displaced_at = self.displaced_at or monotonic()
        self.stop("the request made way for another that needed its memory; raise `atoll serve --max-memory`")


class Turns:
    """Of the errands in each line, only the first few go on at a time."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._lines: dict[Hashable, list[Errand]] = {}
        self._lock = threading.Lock()

    def enter(self, key: Hashable, errand: Errand) -> None:
        """Wait for a turn. `leave` must follow, even if this raises."""
        with self._lock:
            line = self._lines.setdefault(key, [])
            line.append(errand)
        while errand not in line[: self._count]:
            errand.wait()

    def leave(self, key: Hashable, errand: Errand) -> None:
        with self._lock:
            line = self._lines.get(key, [])
            if errand in line:
                line.remove(errand)
            if not line:
                self._lines.pop(key, None)
            elif len(line) >= self._count:
                line[self._count - 1].wake()
