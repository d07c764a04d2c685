"""After Ctrl-C at any moment the next call is right, and nothing is left open."""

import gc
import itertools
import os
import signal
import threading
import time

import pytest

import atoll
from atoll.devices.edgetpu import EdgeTpuDevice
from atoll.devices.protocol import HOST, Control, Options
from tests.ctrl_c import FEWER_ROUNDS, ROUNDS, interruptions
from tests.edgetpu import models
from tests.edgetpu.simulator import eventually
from tests.edgetpu.test_faults import talkative


def loader(graph):
    device = EdgeTpuDevice()
    artifact = device.compile(graph, Options())
    return lambda: device.load(artifact, Options(), lambda: graph)


def ask(program, graph, seed):
    [x], [unit] = models.noise(graph, seed), program.units()
    assert program.runner_on(unit)([x], None, Control())[0].tobytes() == models.expected(x)


@pytest.fixture
def tidy(coral):
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    yield
    eventually(lambda: not coral.owned and not atoll.opened_devices())
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("complete", [True, False])
def test_runs(coral, tidy, complete, rounds):
    graphs = talkative(complete), models.small(token=8, seed=1)  # Each evicts the other's parameters.
    programs, seeds = [loader(graph)() for graph in graphs], itertools.count()

    def work():
        for program, graph in zip(programs, graphs, strict=True):
            ask(program, graph, next(seeds))

    for _ in interruptions(work, rounds):
        work()
        coral.log.clear()
    for program in programs:
        program.close()


@pytest.mark.parametrize("rounds", FEWER_ROUNDS)
def test_opening_listing_and_closing(coral, tidy, rounds):
    def work():
        assert len(atoll.list_devices("edgetpu")) == 1
        with atoll.open_device() as handle:
            assert handle.ready
            handle.temperature  # noqa: B018
            atoll.open_device()

    for _ in interruptions(work, rounds):
        work()
        coral.log.clear()


def test_an_open_that_was_given_up_does_not_bar_the_next(coral, tidy):
    write = coral.write

    def interrupt_once(*arguments):
        coral.write = write
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        write(*arguments)

    coral.write = interrupt_once
    with pytest.raises(KeyboardInterrupt) as caught:
        atoll.open_device(exclusive=True)
    with atoll.open_device(Performance="Low") as handle:
        assert handle.ready and caught.traceback


@pytest.mark.parametrize("rounds", FEWER_ROUNDS)
def test_compiling_and_loading(coral, tidy, rounds):
    graph = models.small()

    def work():
        program = loader(graph)()
        ask(program, graph, 0)
        program.close()

    for _ in interruptions(work, rounds):
        work()
        coral.log.clear()


@pytest.mark.parametrize("rounds", ROUNDS)
def test_handles_on_the_cpu(rounds):
    def work():
        with atoll.open_device("cpu", watchdog_timeout_ns=10**9):
            atoll.open_device("reference")
            assert HOST.watchdog == 1

    for _ in interruptions(work, rounds):
        work()
    assert (HOST.watchdog, atoll.opened_devices()) == (None, [])
