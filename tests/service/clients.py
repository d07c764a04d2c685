"""Models and clients that lean on the service."""

import multiprocessing
import time

import numpy as np

import atoll
from atoll.devices.service import endpoints
from atoll.devices.service.wire import OwnedSocket, Wire
from tests.tflite import models

FOR_EVER = np.int64(2**62)


def key_of(net):
    return net._first.programs[0].net.description["net"]


def until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def elsewhere(work):
    """Another client, which stays until it is killed. It calls `ready` when the test may go on."""
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    process = context.Process(target=lambda: (work(ready.set), time.sleep(600)), daemon=True)
    process.start()
    assert ready.wait(120)
    return process


def roomy(megabytes, mark=0):
    """A tiny file whose workspace takes about so much."""
    b = atoll.Builder()
    y = b.tanh(b.add(b.input("x", (1000, 1)), b.input("y", (1, 250 * megabytes + mark))))
    return b.build([b.sum(y, 0), b.sum(y, 1)])


def ones(net):
    return [np.ones(port.shape, port.dtype) for port in net.inputs]


def endless(service, **settings):
    return atoll.compile(models.loop(), devices=service.devices, loop_timeout=None, **settings)


def bare(endpoint):
    """A connection on which a test sends what it likes, and reads only if it likes."""
    family, place = endpoints.address(endpoint)
    link = OwnedSocket(family)
    link.connect(place)
    wire = Wire(link)
    wire.greet(b"DEALER", b"", patiently)
    return wire


def patiently(silence):
    assert silence < 120
    return 100
