"""A client's connections to the service, which outlast the service's restarts.

Each has one owner: the pool, or the call that took it out. Only a call that has read its whole reply hands
it on. However else the call ends, the connection ends too, and the service takes that as the order to stop.
So an interrupt has no state to leave half changed, and a late reply is never taken for another request's.
"""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic, monotonic_ns, sleep

from atoll.devices.protocol import Control
from atoll.devices.service import endpoints, messages
from atoll.devices.service.messages import Header
from atoll.devices.service.wire import OwnedSocket, Piece, Wire
from atoll.errors import DeviceError

LOOK_SECONDS = 0.02  # Between looks at the control, while the service is awaited.
PROBE_SECONDS = 2.0  # After this long a silence, a second connection asks whether the service lives.
HUNG_SECONDS = 10.0  # If that is not greeted for this long, it does not.
_ATTEMPTS = 3  # More would let a request that kills the service go on killing it.
_MAX_IDLE = 32
_NO_LINGER = struct.pack("ii", 1, 0)
_MARK = os.urandom(8).hex()  # With the process's number, it tells clients apart where the kernel cannot.

_idle: dict[str, deque[Wire]] = {}
_sockets: set[weakref.ref[OwnedSocket]] = set()


def _leave_to_parent() -> None:
    """A child's copies would mix its replies with its parent's, and hide the parent's death."""
    for reference in _sockets.copy():
        if link := reference():
            link.close()
    _idle.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


def exchange(
    endpoint: str, header: bytes, body: Sequence[Piece] | None, control: Control, patience: float
) -> tuple[Header, memoryview]:
    """Send a request and give the reply. An absent service is awaited for `patience` seconds."""
    wire, reply, data = _Inquiry(endpoint, control, patience).ask(header, body)
    _idle[endpoint].append(wire)
    return messages.reply_header(reply), data


def acquire(
    endpoint: str, header: bytes, body: Sequence[Piece] | None, control: Control, patience: float
) -> tuple[Wire, Header, memoryview]:
    """As `exchange`, for what lasts as long as its connection. That becomes the caller's."""
    wire, reply, data = _Inquiry(endpoint, control, patience).ask(header, body)
    wire.memory = None  # It will carry no more frames.
    return wire, messages.reply_header(reply), data


def _is_loss(error: BaseException) -> bool:
    """Whether the connection failed. A bare `TimeoutError` comes from the program's own signal handler."""
    return isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno is not None)


class _Inquiry:
    """One request's wait for its reply."""

    def __init__(self, endpoint: str, control: Control, patience: float) -> None:
        self._endpoint, self._control, self._patience = endpoint, control, patience
        self._probe: OwnedSocket | None = None
        self._probed_at = 0.0

    def ask(self, header: bytes, body: Sequence[Piece] | None) -> tuple[Wire, bytes, memoryview]:
        idle = _idle.get(self._endpoint)
        if idle is None:
            idle = _idle.setdefault(self._endpoint, deque(maxlen=_MAX_IDLE))
        losses, shares = 0, True
        while losses < _ATTEMPTS:
            try:
                wire, fresh = idle.pop(), False
            except IndexError:
                wire, fresh = None, True
            wire = wire or self._connect(shares)
            try:
                reply, data = self._converse(wire, header, body)
                return wire, reply, data
            except BaseException as error:
                wire.hang_up()  # Now, since the error's traceback may keep it for long.
                wire.socket.close()
                if not _is_loss(error):
                    raise
                losses += fresh
                if fresh and shares and wire.memory is not None:  # A proxy passes on no descriptor.
                    losses, shares = losses - 1, False
        raise DeviceError(
            f"the service at {self._endpoint} stopped or hung up {_ATTEMPTS} times during one request; "
            "see its log"
        )

    def _converse(self, wire: Wire, header: bytes, body: Sequence[Piece] | None) -> tuple[bytes, memoryview]:
        pause = self._pause
        while True:
            wire.send(header, body, pause)
            wire.frame(pause)  # The empty one.
            size, more = wire.frame(pause) or (0, False)
            reply = wire.take(size, pause)
            size, _ = (more and wire.frame(pause)) or (0, False)
            data = wire.read(size, pause)
            if reply != messages.AGAIN:
                return reply, data

    def _connect(self, shares: bool) -> Wire:
        give_up = monotonic() + self._patience

        def pause(silence: float) -> int:
            # A service that has taken the connection is there, though it may be slow.
            if monotonic() > give_up and not 0 <= silence < HUNG_SECONDS:
                raise self._absent()
            return self._look()

        while True:
            if link := self._dial():
                wire = Wire(link, shares=shares)
                try:
                    wire.greet(b"REQ", f"{_MARK}-{os.getpid()}".encode(), pause)
                    return wire
                except OSError as error:
                    if not _is_loss(error):
                        raise
            sleep(pause(-1) / 1000)

    def _dial(self) -> OwnedSocket | None:
        """A socket that is connected or connecting, or None if nothing listens."""
        family, place = endpoints.address(self._endpoint)
        try:
            link = OwnedSocket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            _sockets.add(weakref.ref(link, _sockets.discard))
            # Or the end of a TCP connection would wait behind a request that the service has yet to read.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            return link if link.connect_ex(place) in (0, errno.EINPROGRESS) else None
        except socket.gaierror:
            return None  # A container's name is known only while it runs.
        except OSError as error:
            if isinstance(error, TimeoutError):
                raise
            raise DeviceError(f"cannot connect to {self._endpoint}: {error.strerror or error}") from None

    def _look(self) -> int:
        control = self._control
        control.check()
        return max(1, int(min((control.attend_at - monotonic_ns()) / 1e6 + 1, LOOK_SECONDS * 1000)))

    def _pause(self, silence: float) -> int:
        if silence > PROBE_SECONDS:
            self._check_alive()
        return self._look()

    def _check_alive(self) -> None:
        since = monotonic() - self._probed_at
        if self._probe is None:
            if since > PROBE_SECONDS:
                self._probe, self._probed_at = self._dial(), monotonic()
            return
        greeted = select.poll()
        greeted.register(self._probe, select.POLLIN)
        if greeted.poll(0):
            self._probe = None
        elif since > HUNG_SECONDS:
            raise self._absent()

    def _absent(self) -> DeviceError:
        return DeviceError(
            f"no service answers at {self._endpoint}; start one with `atoll serve`, "
            "as this user or with a --mode that admits this user"
        )
