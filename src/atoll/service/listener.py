"""Answers an endpoint's requests, many at once, whatever protocol they speak."""

from __future__ import annotations

import logging
import os
import select
import threading
from collections import Counter
from contextlib import suppress
from time import monotonic, monotonic_ns, sleep
from typing import Protocol

from atoll.devices.service import endpoints, messages
from atoll.devices.service.messages import Header
from atoll.devices.service.wire import OwnedSocket, Wire
from atoll.errors import DeadlineError, DeviceError, Error, InputError
from atoll.service.errands import Errand, Peer
from atoll.service.ledger import Charge, Ledger
from atoll.service.meters import Meter
from atoll.system import host

log = logging.getLogger("atoll.service")

MAX_CONNECTIONS = 512
MAX_FRAMES = 16  # A message has use for three. Whoever sends a few more is told so, and then hung up on.
SMALL_BYTES = 4096  # A frame up to this size is part of what any connection costs.
_PARSED_COPIES = 32  # JSON can take this many times its length as objects.
_MEDIUM = 1


class Handler(Protocol):
    """Called from many threads."""

    name: str
    shares_memory: bool

    def urgency(self, header: Header) -> tuple[int, float | None]:
        """A request's priority and timeout."""

    def meter(self, peer: Peer, header: Header) -> Meter | None:
        """That of the model which a request runs, if it is a run."""

    def answer(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        """A short reply, or None if there is none or it has been sent with `errand.reply`."""

    def refuse(self, errand: Errand, error: Error) -> bytes:
        """The reply to a request that failed."""

    def gave_up(self, errand: Errand) -> bool:
        """Whether a client that hung up during this run did so because its time had passed."""


class Listener:
    """Each connection has a thread, which reads a request, runs it and replies, so no other has to wake.

    One more thread takes new connections, and stops the request of any that ends.
    """

    def __init__(self, endpoint: str, handler: Handler, inbox: Ledger, mode: int) -> None:
        self._handler, self._inbox = handler, inbox
        # There may be two listeners, a connection may have one for its memory, and models need some too.
        self._most = host.usable_descriptors(4 * MAX_CONNECTIONS) // 4
        self._socket, self.endpoint = endpoints.listen(endpoint, mode)
        self._socket.setblocking(False)
        self._lock = threading.Lock()  # Guards the peers, and their descriptors against being closed.
        self._peers: dict[int, Peer] = {}
        self._closed = False
        self._events = select.epoll()
        self._events.register(self._socket, select.EPOLLIN)
        self._watcher = threading.Thread(target=self._watch, name="atoll-listener", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        """Stop listening. Requests in progress are stopped, and get no reply."""
        if path := endpoints.socket_file(self.endpoint):
            with suppress(FileNotFoundError):
                os.unlink(path)
        self._closed = True
        self._socket.shutdown(2)  # Both ways, which wakes the watcher.
        self._watcher.join()
        self._events.close()
        self._socket.close()
        with self._lock:
            for peer in self._peers.values():
                peer.dismiss()

    def peers(self) -> list[Peer]:
        with self._lock:
            return [peer for peer in self._peers.values() if not peer.gone]

    def is_alive(self) -> bool:
        with self._lock:
            return self._watcher.is_alive()

    def _watch(self) -> None:
        while not self._closed:
            ready = dict(self._events.poll())
            with self._lock:
                for descriptor in ready.keys() & self._peers.keys():
                    self._peers[descriptor].dismiss()
            # Last, since a new connection may get the number of one that these events are about.
            if self._socket.fileno() in ready and not self._closed:
                try:
                    self._accept()
                except (BlockingIOError, ConnectionError):
                    pass
                except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                    log.warning("cannot take a connection: %s", error)
                    with self._lock:
                        self._shed()
                    sleep(0.05)

    def _accept(self) -> None:
        link = OwnedSocket(fileno=self._socket.accept()[0].detach())
        try:
            peer = Peer(Wire(link, borrows=self._handler.shares_memory), host.origin(link))
        except OSError:
            return  # It has gone already.
        with self._lock:
            self._events.register(link, select.EPOLLRDHUP | select.EPOLLONESHOT)
            self._peers[link.fileno()] = peer
            if len(self._peers) > self._most:
                self._shed()
        try:
            threading.Thread(target=self._serve, args=[peer], name="atoll-service", daemon=True).start()
        except RuntimeError:
            self._part(peer)
            raise

    def _shed(self) -> None:
        """Hang up on the client that has most connections, on the one that it will miss least."""
        peers = [peer for peer in self._peers.values() if not peer.gone]
        counts = Counter(peer.client for peer in peers)

        def worth(peer: Peer) -> tuple[int, bool, bool, float]:
            return -counts[peer.client], peer.errand is not None, bool(peer.held), peer.active_at

        if peers:
            min(peers, key=worth).dismiss()

    def _serve(self, peer: Peer) -> None:
        try:
            identity = peer.wire.greet(b"ROUTER", b"", peer.pause)
            if isinstance(peer.client, str):
                peer.client = peer.client, identity
            while not peer.gone:
                peer.wire.await_message()
                if first := peer.wire.frame(peer.pause):
                    self._serve_one(_Incoming(peer, self._inbox, *first))
        except OSError:
            pass  # The client has gone, has stalled, or speaks something else.
        finally:
            self._part(peer)

    def _part(self, peer: Peer) -> None:
        for let_go in peer.held.values():
            let_go()
        peer.held.clear()
        with self._lock:
            del self._peers[peer.wire.socket.fileno()]
            peer.wire.socket.close()
        peer.wire.close()  # Outside the lock, since closing a client's file can take long.

    def _serve_one(self, message: _Incoming) -> None:
        if message.unread or not message.more:  # A request starts with an empty frame, and goes on.
            return message.skip()
        outcome = None
        try:
            outcome = self._respond(message)
        finally:
            if (errand := message.errand) and errand.meter:
                outcome = outcome or ("missed" if self._handler.gave_up(errand) else "cancelled")
                seconds = (monotonic_ns() - errand.request.created) / 1e9
                errand.meter.record("missed" if errand.lost else outcome, seconds, errand.on_fallback)

    def _respond(self, message: _Incoming) -> str | None:
        """How the request ended, or None if its client has gone."""
        peer, outcome = message.peer, "answered"
        try:
            header = messages.parse(message.header())
            errand = message.begin(*self._handler.urgency(header), self._handler.meter(peer, header))
            reply = self._handler.answer(errand, header, message.body(errand))
        except ConnectionError:
            raise
        except Exception as error:
            if peer.gone:
                return None
            if not isinstance(error, Error):
                log.exception("a request failed")
            outcome = "missed" if isinstance(error, DeadlineError) else "failed"
            known = error if isinstance(error, Error) else DeviceError(f"the service failed: {error!r}")
            reply = self._handler.refuse(message.errand or Errand(peer, _MEDIUM), known)
            del known  # Its traceback holds this frame, and the request's memory.
        finally:
            message.end()
        message.skip()
        if reply is not None:
            peer.wire.send(reply, None, peer.pause)
        return outcome


class _Incoming:
    """A message as it arrives. Until there is memory for a frame, it stays with the kernel or the client."""

    def __init__(self, peer: Peer, inbox: Ledger, size: int, more: bool) -> None:
        self.peer, self._inbox = peer, inbox
        self.unread, self.more = size, more
        self.errand: Errand | None = None
        self._frames = 1
        self._charges: list[Charge] = []

    def begin(self, level: int, timeout: float | None, meter: Meter | None = None) -> Errand:
        self.errand = self.peer.errand = errand = Errand(self.peer, level, timeout)
        errand.meter = meter
        for charge in self._charges:  # A long header was charged before its priority was known.
            with self._inbox.lock:
                charge.errands.clear()
                charge.join(errand)
        if self.peer.gone:  # Whoever dismissed it may have looked too soon to see this errand.
            raise ConnectionAbortedError
        return errand

    def header(self) -> bytes:
        self._advance()
        if self.unread > messages.MAX_HEADER_BYTES:
            return b""
        if self.unread > SMALL_BYTES:
            self._reserve(self.begin(_MEDIUM, None), _PARSED_COPIES * self.unread)
        size, self.unread = self.unread, 0
        return self.peer.wire.take(size, self.peer.pause)

    def body(self, errand: Errand) -> memoryview | None:
        if not self.more:
            return None
        self._advance()
        if self.more:
            raise InputError("a request has one frame of JSON, and at most one more")
        if self.unread > SMALL_BYTES:
            self._reserve(errand, self.unread)
        size, self.unread = self.unread, 0
        return self.peer.wire.read(size, self.peer.pause)

    def end(self) -> None:
        while self._charges:
            self._inbox.release(self._charges.pop())
        self.peer.errand, self.peer.active_at = None, monotonic()

    def skip(self) -> None:
        """Pass over whatever has not been read."""
        while self.unread or self.more:
            self.peer.wire.skip(self.unread, self.peer.pause)
            self.unread = 0
            if self.more:
                self._advance()

    def _advance(self) -> None:
        self._frames += 1
        if self._frames > MAX_FRAMES or not (frame := self.peer.wire.frame(self.peer.pause)):
            raise ConnectionAbortedError
        self.unread, self.more = frame

    def _reserve(self, errand: Errand, nbytes: int) -> None:
        self._inbox.check("the message", nbytes)
        self._charges.append(self._inbox.take(errand, nbytes))
