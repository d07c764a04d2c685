"""Frames on a stream socket, in ZeroMQ's format (ZMTP 3.0, with no security), which Frigate speaks.

ZeroMQ's own library takes all of a message into memory before it shows any, however many frames there are,
and does not say whose connection has ended. The service needs a say in both.

atoll's own clients add one thing. A frame with the flag `_SHARED` has a size but no bytes: those lie in the
memory whose descriptor last came over the socket.
"""

from __future__ import annotations

import io
import os
import select
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

import numpy as np

from atoll.system import sharing

Piece = bytes | memoryview
# Told how many seconds have passed in silence, it gives the milliseconds to wait, or raises to give up.
Pause = Callable[[float], int]

_MORE, _LONG, _COMMAND, _SHARED = 1, 2, 4, 8
_LONG_PREFIX = struct.Struct(">BQ")
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_BUFFER_BYTES = 1 << 20  # Lets the kernel take a whole video frame without waiting for the reader.
_READ_AHEAD = 4096
_MAX_COMMAND_BYTES = 4096
_MAX_PIECES = 1024  # In one call to the kernel.
# Less goes faster through the socket. More is too much to keep for each idle connection.
LEAST_SHARED, MOST_SHARED = 16 << 10, 8 << 20
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)  # The kernel closes any more.
_CLOSE_ON_EXEC, _NO_SIGNAL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)


class OwnedSocket(socket.socket):
    """Closed with its last reference. No Python code runs for that, so an interrupt cannot skip it."""

    __del__ = socket.SocketType.close


class Wire:
    """One end of a connection, for one thread at a time. Whatever is wrong with it is an `OSError`."""

    def __init__(self, link: OwnedSocket, *, shares: bool = False, borrows: bool = False) -> None:
        """One that `shares` sends large bodies through memory. One that `borrows` must be closed."""
        self.socket = link
        self.shares, self._borrows = shares and link.family == socket.AF_UNIX, borrows
        self.memory: np.ndarray | None = None
        self._borrowed: int | None = None
        self._in_memory = False  # Of the frame that is to be read.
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
            self._ahead = self._receive()

    def frame(self, pause: Pause) -> tuple[int, bool] | None:
        """The next frame's size, and whether more follow it, or None if a command came. Read it next."""
        flags, size = self._prefix(pause)
        if not flags & _COMMAND:
            self._in_memory = bool(flags & _SHARED)
            return size, bool(flags & _MORE)
        if (command := self._command(size, pause)).startswith(b"\x04PING"):
            pong = b"\x04PONG" + command[7:23]
            self._write([bytes([_COMMAND, len(pong)]), pong], pause)
        return None

    def take(self, size: int, pause: Pause) -> bytes:
        if size > len(ahead := self._ahead):
            if size > len(ahead) + _READ_AHEAD:
                return bytes(self.read(size, pause))
            ahead = self._fill(size, pause)
        self._ahead = ahead[size:]
        return ahead[:size]

    def read(self, size: int, pause: Pause) -> memoryview:
        """As `take`, into new memory that is aligned for any type."""
        if self._in_memory:
            if self._borrowed is None or (copy := sharing.copied(self._borrowed, size)) is None:
                raise ConnectionError("the frame is not in the shared memory")
            return copy
        view = np.empty(size, np.uint8).data if size <= _READ_AHEAD else sharing.landing(size)
        have = min(size, len(self._ahead))
        view[:have], self._ahead = self._ahead[:have], self._ahead[have:]
        while have < size:
            _wait(self._readable, pause)
            if not (count := self.socket.recv_into(view[have:])):
                raise ConnectionResetError
            have += count
        return view

    def skip(self, size: int, pause: Pause) -> None:
        for start in range(0, 0 if self._in_memory else size, 1 << 16):
            self.read(min(size - start, 1 << 16), pause)

    def send(self, header: bytes, body: Sequence[Piece] | None, pause: Pause) -> None:
        """One message: the empty frame that ZeroMQ's requests and replies start with, and one or two more."""
        start = b"\x01\x00" + _announce(len(header), body is not None) + header
        if body is None:
            return self._write([start], pause)
        size = sum([memoryview(piece).nbytes for piece in body])
        if not (self.shares and LEAST_SHARED <= size <= MOST_SHARED):
            start += _announce(size, False)
            return self._write([start, *body], pause, len(start) + size)
        if self.memory is not None and size <= self.memory.size:
            return self._share(start, body, self.memory, pause)
        try:
            self.memory, file = sharing.create(size)
        except OSError as error:
            if error.errno is None:  # It comes from the program's own signal handler.
                raise
            self.shares = False
            return self.send(header, body, pause)
        with file:
            self._share(start, body, self.memory, pause, file)

    def close(self) -> None:
        self.socket.close()
        self._borrow(None)

    def hang_up(self) -> None:
        """End the connection, from any thread, even if a forked child has a copy of the descriptor."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _share(
        self,
        start: bytes,
        body: Sequence[Piece],
        memory: np.ndarray,
        pause: Pause,
        new: io.FileIO | None = None,
    ) -> None:
        place, size = memory.data, 0
        for piece in body:
            if (view := memoryview(piece)).nbytes:
                place[size : size + view.nbytes] = np.frombuffer(view, np.uint8).data
                size += view.nbytes
        message = start + _LONG_PREFIX.pack(_SHARED | _LONG, size)
        if new:
            _wait(self._writable, pause)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, new.fileno().to_bytes(4, sys.byteorder)
            message = message[self.socket.sendmsg([message], [rights], _NO_SIGNAL) :]
        if message:
            self._write([message], pause)

    def _receive(self) -> bytes:
        if self._borrows:
            data, extras, _, _ = self.socket.recvmsg(_READ_AHEAD, _ONE_DESCRIPTOR, _CLOSE_ON_EXEC)
            for level, kind, number in extras:
                if (level, kind, len(number)) == (socket.SOL_SOCKET, socket.SCM_RIGHTS, 4):
                    self._borrow(int.from_bytes(number, sys.byteorder))
        else:
            data = self.socket.recv(_READ_AHEAD)
        if not data:
            raise ConnectionResetError
        return data

    def _borrow(self, descriptor: int | None) -> None:
        old, self._borrowed = self._borrowed, descriptor
        if old is not None:
            os.close(old)
        if descriptor is not None and not sharing.is_memory(descriptor):
            raise ConnectionError("what was shared is not memory")

    def _fill(self, size: int, pause: Pause) -> bytes:
        while len(self._ahead) < size:
            _wait(self._readable, pause)
            self._ahead += self._receive()
        return self._ahead

    def _prefix(self, pause: Pause) -> tuple[int, int]:
        ahead = self._ahead if len(self._ahead) >= 2 else self._fill(2, pause)
        if not ahead[0] & _LONG:
            self._ahead = ahead[2:]
            return ahead[0], ahead[1]
        return _LONG_PREFIX.unpack(self.take(_LONG_PREFIX.size, pause))

    def _command(self, size: int, pause: Pause) -> bytes:
        if size > _MAX_COMMAND_BYTES:
            raise ConnectionError("a command is too long")
        return self.take(size, pause)

    def _write(self, pieces: list[Piece], pause: Pause, total: int = -1) -> None:
        """Their `total` size, if it is known, spares counting them when all go at once."""
        done = 0
        while True:
            try:
                sent = self.socket.sendmsg(pieces[done : done + _MAX_PIECES], (), _NO_SIGNAL)
            except BlockingIOError:
                sent = 0
            if sent == total:
                return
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
    return bytes([more, size]) if size < 256 else _LONG_PREFIX.pack(more | _LONG, size)


def _property(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + len(value).to_bytes(4, "big") + value
