"""Frames go through shared memory, and what a client does to its own harms nobody else."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import atoll
from atoll.devices.service import connection, messages
from atoll.system import sharing
from tests.service.clients import bare, key_of, patiently, until

SIZE = 300 * 300 * 3
FRAME = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


@pytest.fixture
def net(service):
    b = atoll.Builder()
    x, y = b.input("x", (None,), "uint8"), b.input("y", (3,), "int32")
    graph = b.build([b.cast(x, "int16"), b.add(y, y)])
    with atoll.compile(graph, devices=service.devices, input_shapes=[[SIZE], [3]]) as compiled:
        yield compiled


def check(net, frame=FRAME):
    first, second = net.run(frame, np.int32([1, 2, 3]))
    assert (np.array_equal(first, frame), second.tolist()) == (True, [2, 4, 6])


def borrowed(service):
    count = 0
    for path in Path(f"/proc/{service.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # It has just been closed.
            count += "atoll-frames" in os.readlink(path)
    return count


def test_frames_of_changing_sizes_arrive_whole_and_the_memory_goes_with_the_connection(service, net):
    for frame in (FRAME, FRAME[::-1].copy(), np.tile(FRAME, 2), FRAME):
        check(net, frame)
    assert borrowed(service) >= 1
    net.close()
    connection._idle.clear()
    until(lambda: not borrowed(service))


@pytest.mark.parametrize("spoiled", ["truncated", "pipe", "absent", "vast"])
def test_memory_that_is_not_what_it_claims(service, net, spoiled):
    check(net)
    before, wire = borrowed(service), bare(service.endpoint)
    descriptors = os.pipe() if spoiled == "pipe" else [os.memfd_create("atoll-frames")]
    header = messages.run_request(key_of(net), None, 1, None)
    size = 1 << 60 if spoiled == "vast" else SIZE + 16
    message = b"\x01\x00" + bytes([1, len(header)]) + header + b"\x0a" + size.to_bytes(8, "big")
    socket.send_fds(wire.socket, [message], [] if spoiled == "absent" else descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    if spoiled == "vast":
        wire.frame(patiently)
        assert b"--max-memory" in wire.take(wire.frame(patiently)[0], patiently)
    else:
        with pytest.raises(ConnectionError):
            wire.frame(patiently)
    wire.close()
    until(lambda: borrowed(service) <= before)
    check(net)
    assert "Traceback" not in service.log.read_text()


@pytest.mark.parametrize("lacking", ["memory", "descriptors"])
def test_the_socket_serves_where_memory_cannot_be_shared(net, monkeypatch, lacking):
    def refuse(nbytes):
        raise OSError(38, "not implemented")

    def as_a_proxy(link, pieces, extras, flags):
        return socket.socket.sendmsg(link, pieces, (), flags)

    if lacking == "memory":
        monkeypatch.setattr(sharing, "create", refuse)
    else:
        monkeypatch.setattr(connection.OwnedSocket, "sendmsg", as_a_proxy)
    connection._idle.clear()
    check(net)
    check(net)
    connection._idle.clear()
