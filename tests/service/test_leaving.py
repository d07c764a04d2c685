"""A client that dies, cancels, times out or is interrupted leaves no work and no claim behind."""

import gc
import os
import random
import signal
import time

import numpy as np
import pytest

import atoll
from atoll.formats.tflite import read, write
from tests.service.camera import Camera
from tests.service.clients import FOR_EVER, elsewhere, endless, until
from tests.tflite import models


def test_a_dead_clients_request_stops_though_its_child_lives(service):
    def work(ready):
        net = endless(service, priority="high")
        net.submit(FOR_EVER)
        until(service.running)
        if not os.fork():
            os.read(hold, 1)
            os._exit(0)
        ready()

    hold, release = os.pipe()
    client = elsewhere(work)
    try:
        client.kill()
        until(service.resting)
    finally:
        os.write(release, b"x")
        os.close(hold), os.close(release)


@pytest.mark.parametrize("way", ["cancel", "close", "timeout"])
def test_giving_up_stops_running_and_waiting_requests(service, way):
    nets = [endless(service) for _ in range(12)]
    futures = [net.submit(FOR_EVER, timeout=0.5 if way == "timeout" else None) for net in nets]
    if way != "timeout":
        until(lambda: service.running() >= 4)
    for net, future in zip(nets, futures, strict=True):
        {"cancel": future.cancel, "close": net.close, "timeout": future.exception}[way]()
    until(service.resting)


def test_an_interrupt_stops_the_request_though_its_traceback_is_kept(service):
    net = endless(service)
    with interrupts(), pytest.raises(KeyboardInterrupt) as kept:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        net.run(FOR_EVER)
    until(service.resting)
    assert kept.traceback
    assert net.run(np.int64(3)) == [3]


def test_a_compile_stops(start_service, tmp_path):
    prelude = """
import time
from atoll.service import nets
def once_stopped(request, *rest, compile_net=nets.compile_net):
    open("compiling", "w").close()
    while not request.stopped:
        time.sleep(0.01)
    try:
        return compile_net(request, *rest)
    finally:
        open("ended", "w").close()
nets.compile_net = once_stopped
"""
    service = start_service(prelude=prelude, ATOLL_CACHE_DIR=str(tmp_path))
    client = elsewhere(
        lambda ready: (ready(), atoll.compile(models.dense(), devices=service.devices, cache=False))
    )
    until((service.folder / "compiling").exists)
    client.kill()
    until((service.folder / "ended").exists)
    assert not list(tmp_path.rglob("*.entry"))


def test_a_frame_that_frigate_gave_up_on_stops(service):
    b = atoll.Builder()
    light = b.cast(b.sum(b.cast(b.input("image", (1, 32, 32, 3), "uint8"), "float32")), "int64")
    loop = read(models.loop()).nodes[0].attributes
    steps = b.several("WHILE", np.int64(0), b.multiply(light, np.int64(2**40)), **loop)[0]
    zero = b.multiply(b.reshape(b.cast(steps, "float32"), [1]), 0.0)
    parts = (np.full((1, 10, 4), 0.5), np.ones((1, 10)), np.full((1, 10), 0.5), [10])
    model = write(b.build([b.add(zero, np.float32(part)) for part in parts]))
    camera = Camera(service.frigate, "slow", model)
    for _ in range(3):
        camera.abandon(np.ones((1, 32, 32, 3), np.uint8), lambda: until(service.running))
        until(lambda: not service.running())
    until(service.resting)
    assert camera.detect(np.zeros((1, 32, 32, 3), np.uint8)).shape == (20, 6)
    camera.close()


def is_refused(net):
    try:
        net.run(np.int64(3))
    except atoll.DeadlineError:
        return True
    return False


@pytest.mark.parametrize("ending", ["close", "drop", "no rate"])
def test_timing_claims_time_for_one_net_until_it_ends(service, ending):
    camera, other = endless(service), endless(service)  # The service holds one net for both.
    other.set_timing(longest=200)
    assert not is_refused(other)
    camera.set_timing(fps=0.01, longest=1)
    assert not is_refused(camera)
    assert not is_refused(camera)
    assert is_refused(other)
    if ending == "close":
        camera.close()
    elif ending == "drop":
        del camera
        gc.collect()
    else:
        camera.set_timing(fps=0)
    until(lambda: not is_refused(other))


def test_a_claim_ends_with_its_client_and_outlasts_a_restart(start_service):
    def work(ready):
        camera = endless(service)
        camera.set_timing(fps=0.01, longest=1)
        camera.run(np.int64(3))
        ready()
        while True:
            time.sleep(0.1)
            is_refused(camera)

    service = start_service()
    client, other = elsewhere(work), endless(service)
    other.set_timing(longest=200)
    assert is_refused(other)
    service.kill()
    service.start()
    until(lambda: is_refused(other))
    client.kill()
    until(lambda: not is_refused(other))


class interrupts:
    def __enter__(self):
        self.before = signal.signal(signal.SIGALRM, signal.default_int_handler)

    def __exit__(self, *exception):
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self.before)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_everything_works_after_random_interrupts(start_service, count):
    service, chance = start_service(), random.Random(0)
    model = models.echo()
    net, timed = (atoll.compile(model, devices=service.devices) for _ in range(2))
    wrong, before = [], (service.descriptors(), len(os.listdir("/proc/self/fd")))

    def check(net):
        given = np.float32([chance.random(), 1])
        if not np.array_equal(net.run(given)[0], -given):
            wrong.append(given)

    def use_a_new_net():
        check(atoll.compile(model, devices=service.devices, cache=False))

    timed.set_timing(longest=0.001)
    with interrupts():
        for number in range(count):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 2e-3))
                for _ in range(200):  # Python drops an interrupt that lands in a finalizer.
                    check((net, timed)[number % 2]) if number % 5 else use_a_new_net()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
    check(net), check(timed), use_a_new_net()
    assert not wrong
    gc.collect()
    until(lambda: service.descriptors() <= before[0] + 4)
    assert len(os.listdir("/proc/self/fd")) <= before[1] + 4
    assert "Traceback" not in service.log.read_text()
