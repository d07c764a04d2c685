"""Frames on a stream socket, in ZeroMQ's format (ZMTP 3.0, with no security), which Frigate speaks.

ZeroMQ's own library takes all of a message into memory before it shows any, however many frames there are,
and does not say whose connection has ended. The service needs a say in both.
"""

from __future__ import annotations

import select
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

import numpy as np

Piece = bytes | memoryview
# Told how many seconds have passed in silence, it gives the milliseconds to wait, or raises to give up.
Pause = Callable[[float], int]

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_BUFFER_BYTES = 1 << 20  # Lets the kernel take a whole video frame without waiting for the reader.
_READ_AHEAD = 4096
_MAX_COMMAND_BYTES = 4096
_MAX_PIECES = 1024  # In one call to the kernel.


class OwnedSocket(socket.socket):
    """Closed with its last reference. No Python code runs for that, so an interrupt cannot skip it."""

    __del__ = socket.SocketType.close


class Wire:
    """One end of a connection, for one thread at a time. Whatever is wrong with it is an `OSError`."""

    def __init__(self, link: OwnedSocket) -> None:
        self.socket = link
        link.setblocking(False)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A machine that loses its power says no goodbye.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (socket.TCP_KEEPIDLE, 4), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 4):
                link.setsockopt(socket.IPPROTO_TCP, option, value)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(link, select.POLLIN)
        self._writable.register(link, select.POLLOUT)
        self._ahead = b""

    def greet(self, role: bytes, identity: bytes, pause: Pause) -> bytes:
        """Shake hands, and give the identity that the other end goes by, which may be empty."""
        ready = b"\x05READY" + _property(b"Socket-Type", role) + _property(b"Identity", identity)
        self._write([_GREETING, bytes([_COMMAND, len(ready)]), ready], pause)
        theirs = self.take(len(_GREETING), pause)
        if theirs[0] != 0xFF or theirs[10] < 3 or theirs[12:32] != _GREETING[12:32]:
            raise ConnectionError("the other end does not speak ZMTP 3")
        flags, size = self._prefix(pause)
        if not flags & _COMMAND or not (ready := self._command(size, pause)).startswith(b"\x05READY"):
            raise ConnectionError("the other end is not ready")
        at = 6
        while at < len(ready):
            start = at + 1 + ready[at] + 4
            end = start + int.from_bytes(ready[start - 4 : start], "big")
            if ready[at + 1 : start - 4].lower() == b"identity":
                return ready[start:end]
            at = end
        return b""

    def await_message(self) -> None:
        if not self._ahead:
            self._readable.poll()

    def frame(self, pause: Pause) -> tuple[int, bool] | None:
        """The next frame's size, and whether more follow it, or None if a command came. Read it next."""
        flags, size = self._prefix(pause)
        if not flags & _COMMAND:
            return size, bool(flags & _MORE)
        if (command := self._command(size, pause)).startswith(b"\x04PING"):
            pong = b"\x04PONG" + command[7:23]
            self._write([bytes([_COMMAND, len(pong)]), pong], pause)
        return None

    def take(self, size: int, pause: Pause) -> bytes:
        ahead = self._ahead
        if size > len(ahead) + _READ_AHEAD:
            return bytes(self.read(size, pause))
        while len(ahead) < size:
            _wait(self._readable, pause)
            if not (more := self.socket.recv(_READ_AHEAD)):
                raise ConnectionResetError
            ahead += more
        self._ahead = ahead[size:]
        return ahead[:size]

    def read(self, size: int, pause: Pause) -> memoryview:
        """As `take`, into new memory that is aligned for any type."""
        view = np.empty(size, np.uint8).data
        have = min(size, len(self._ahead))
        view[:have], self._ahead = self._ahead[:have], self._ahead[have:]
        while have < size:
            _wait(self._readable, pause)
            if not (count := self.socket.recv_into(view[have:])):
                raise ConnectionResetError
            have += count
        return view

    def skip(self, size: int, pause: Pause) -> None:
        for start in range(0, size, 1 << 16):
            self.read(min(size - start, 1 << 16), pause)

    def send(self, header: bytes, body: Sequence[Piece] | None, pause: Pause) -> None:
        """One message: the empty frame that ZeroMQ's requests and replies start with, and one or two more."""
        start = b"\x01\x00" + _announce(len(header), body is not None) + header
        if body is None:
            return self._write([start], pause)
        size = sum([memoryview(piece).nbytes for piece in body])
        self._write([start + _announce(size, False), *body], pause)

    def hang_up(self) -> None:
        """End the connection, from any thread, even if a forked child has a copy of the descriptor."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _prefix(self, pause: Pause) -> tuple[int, int]:
        flags, size = self.take(2, pause)
        if flags & _LONG:
            size = size << 56 | int.from_bytes(self.take(7, pause), "big")
        return flags, size

    def _command(self, size: int, pause: Pause) -> bytes:
        if size > _MAX_COMMAND_BYTES:
            raise ConnectionError("a command is too long")
        return self.take(size, pause)

    def _write(self, pieces: list[Piece], pause: Pause) -> None:
        done = 0
        while True:
            try:
                sent = self.socket.sendmsg(pieces[done : done + _MAX_PIECES], (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            while sent >= (size := memoryview(pieces[done]).nbytes):
                sent, done = sent - size, done + 1
                if done == len(pieces):
                    return
            pieces[done] = np.frombuffer(pieces[done], np.uint8)[sent:].data
            _wait(self._writable, pause)


def _wait(event: select.poll, pause: Pause) -> None:
    start, silence = monotonic(), 0.0
    while not event.poll(pause(silence)):
        silence = monotonic() - start


def _announce(size: int, more: bool) -> bytes:
    return bytes([more, size]) if size < 256 else bytes([more | _LONG]) + size.to_bytes(8, "big")


def _property(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + len(value).to_bytes(4, "big") + value
