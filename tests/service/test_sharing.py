"""No client can take the threads, turns or memory that another needs."""

import json
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import zmq

import atoll
from atoll.devices.service import messages
from atoll.formats.tflite import read, write
from atoll.service import listener
from tests.service.camera import Camera
from tests.service.clients import FOR_EVER, bare, elsewhere, endless, key_of, ones, patiently, roomy, until
from tests.tflite import models

SLACK = 25  # Megabytes of threads' stacks and the allocator's own.
OWN_CACHE = "import os; os.environ['ATOLL_CACHE_DIR'] = os.path.abspath('cache')"


def warmed(start_service, *options):
    """A service that has loaded its compiler, and its memory at that point."""
    service = start_service(*options, prelude=OWN_CACHE)
    with atoll.compile(roomy(1), devices=service.devices) as net:
        net.run(*ones(net))
    return service, service.megabytes()


@pytest.mark.parametrize("priority", [pytest.param("low", marks=pytest.mark.slow), "medium"])
def test_a_flood_leaves_room_for_another_client(start_service, priority):
    def flood(ready):
        def run():
            with suppress(atoll.Error):
                net.run(FOR_EVER)

        net = endless(service, priority=priority)
        for _ in range(listener.MAX_CONNECTIONS + 20):
            threading.Thread(target=run, daemon=True).start()
        ready()

    service = start_service()
    early = endless(service)
    client = elsewhere(flood)
    until(lambda: service.descriptors() >= listener.MAX_CONNECTIONS)
    assert early.run(np.int64(3), timeout=120) == [3]
    assert endless(service, timeout=120).run(np.int64(4), timeout=120) == [4]
    client.kill()
    until(lambda: service.descriptors() < 30 and service.resting())


def test_what_a_closed_or_dead_client_held_is_let_go(start_service):
    def work(ready):
        net = atoll.compile(roomy(100, 1), devices=service.devices)
        net.run(*ones(net))
        ready()
        time.sleep(600)

    service, idle = warmed(start_service)
    client = elsewhere(work)
    with atoll.compile(roomy(100), devices=service.devices) as net:
        net.run(*ones(net))
        assert service.megabytes() > idle + 150
    client.kill()
    until(lambda: service.megabytes() < idle + SLACK)


def test_open_models_and_runs_at_once_keep_to_the_bound(start_service):
    service, idle = warmed(start_service, "--max-memory", 150)
    nets = [atoll.compile(roomy(50, mark), devices=service.devices) for mark in range(4)]

    def run(net):
        return net.run(*ones(net), timeout=120)[0][0]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(run, nets * 6)) == pytest.approx([1000 * np.tanh(2)] * 24, rel=1e-3)
    assert service.megabytes("VmHWM") < idle + 150


def test_what_cannot_fit_is_refused_before_it_is_allocated(start_service, tmp_path):
    def folded():
        b = atoll.Builder()
        table = b.add(b.constant(np.ones((6000, 1), "f")), np.ones((1, 6000), "f"))
        return b.build(b.matmul(b.input("x", (1, 6000)), table))

    def through(given, made):
        b = atoll.Builder()
        return b.build(b.node("BROADCAST_TO", b.sum(b.input("x", (given,))), [made]))

    service, idle = warmed(start_service, "--max-memory", 100)
    padded = models.dense() + bytes(30_000_000)
    for model in (
        write(roomy(400)),
        write(folded()),
        write(through(1, 10**8)),
        write(through(10**7, 1)),
        padded,
    ):
        (path := tmp_path / "large.tflite").write_bytes(model)
        with pytest.raises(
            atoll.ModelError, match=r"'large.tflite' needs .* `atoll serve --max-memory` from 100"
        ):
            atoll.compile(path, devices=service.devices, cache=False)
    camera = Camera(service.frigate, "large", padded)
    assert "--max-memory" in camera.status["message"]
    camera.close()
    assert service.megabytes("VmHWM") < idle + SLACK


def test_sizes_that_come_from_the_data_are_counted(start_service):
    service, idle = warmed(start_service, "--max-memory", 100)
    b = atoll.Builder()
    model = b.build(b.node("FILL", b.input("size", (1,), "int32"), np.float32(1)))
    net = atoll.compile(model, devices=service.devices)
    with pytest.raises(atoll.ModelError, match=r"on these inputs needs .* --max-memory"):
        net.run(np.int32([200_000_000]))
    assert net.run(np.int32([1000]))[0].sum() == 1000
    assert service.megabytes("VmHWM") < idle + SLACK


def test_work_in_numpy_is_counted(start_service):
    service = start_service("--max-memory", 100, "--device", "reference")
    with pytest.raises(atoll.ModelError, match="--max-memory"):
        atoll.compile(roomy(100), devices=service.devices)


def test_urgent_work_takes_the_memory_of_less_urgent_work(start_service):
    def spacious_loop():
        b = atoll.Builder()
        y = b.tanh(b.add(b.input("x", (1000, 1)), b.input("y", (1, 12_500))))
        loop = read(models.loop()).nodes[0].attributes
        steps = b.several("WHILE", np.int64(0), b.input("n", (), "int64"), **loop)[0]
        return b.build([b.sum(y, 0), b.sum(y, 1), steps])

    service = start_service("--max-memory", 100)
    net = atoll.compile(spacious_loop(), devices=service.devices, loop_timeout=None)
    arrays = ones(net)[:2]
    slow = net.submit(*arrays, FOR_EVER, priority="low")
    until(service.running)
    assert net.run(*arrays, np.int64(3), priority="high", timeout=120)[2] == 3
    until(lambda: service.status()["queues"][2]["running"])  # It has started again.
    assert not slow.done()
    slow.cancel()


def test_unread_replies_are_bounded_and_give_way(start_service):
    service, idle = warmed(start_service, "--max-memory", 100)
    b = atoll.Builder()
    model = b.build(b.node("BROADCAST_TO", b.input("x", (1,)), [6_000_000]))
    net = atoll.compile(model, devices=service.devices)

    def work(ready):
        wires = [bare(service.endpoint) for _ in range(20)]
        for wire in wires * 5:
            wire.send(messages.run_request(key_of(net), None, 1, None), [bytes(16)], patiently)
        ready()
        time.sleep(600)

    client = elsewhere(work)
    until(lambda: service.megabytes() > idle + 40)
    assert net.run(np.ones(1, "f"), timeout=120)[0].all()
    assert service.megabytes("VmHWM") < idle + 100
    client.kill()


@pytest.mark.parametrize("side", ["endpoint", "frigate"])
def test_frames_and_unfinished_uploads_are_bounded(start_service, side):
    service, idle = warmed(start_service, "--max-memory", 100)
    endpoint, header = getattr(service, side), messages.encode({"model_data": True, "model_name": "x"})
    with zmq.Context() as context, context.socket(zmq.REQ) as asker, context.socket(zmq.DEALER) as rude:
        for socket in (asker, rude):
            socket.linger, socket.rcvtimeo = 0, 60_000
            socket.connect(endpoint)
        block = bytes(10_000_000)
        with rude.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hanging_up:
            rude.send_multipart([b"", header, *[block] * 100], copy=False)
            asker.send_multipart([header, *[block] * 10], copy=False)
            assert "at most one more" in json.loads(asker.recv())["message"]
            assert hanging_up.poll(60_000)  # libzmq may abort if this meets the closing of its socket.
            rude.disable_monitor()

    def work(ready):
        def impatiently(silence):
            if silence:
                raise TimeoutError
            return 50

        wires = [bare(endpoint) for _ in range(20)]
        for wire in wires:
            start = (
                b"\x01\x00\x01"
                + bytes([len(header)])
                + header
                + b"\x02"
                + (len(block) + 1).to_bytes(8, "big")
            )
            with suppress(OSError):
                wire._write([start, block], impatiently)
        ready()
        time.sleep(600)

    client = elsewhere(work)
    net = atoll.compile(models.echo() + bytes(1_000_000), devices=service.devices, timeout=120)
    assert net.run(np.ones(2, "f"))[0].tolist() == [-1, -1]
    assert service.megabytes("VmHWM") < idle + 30 + SLACK
    client.kill()


def test_a_client_with_many_models_pushes_out_only_its_own(start_service):
    def work(ready):
        nets = [endless(service, threads=threads) for threads in range(1, 6)]
        ready()
        time.sleep(120 * len(nets))

    service = start_service("--max-models", 3)
    net = atoll.compile(models.echo(), devices=service.devices)
    client = elsewhere(work)
    wire = bare(service.endpoint)
    wire.send(messages.run_request(key_of(net), None, 1, None), [bytes(16)], patiently)
    wire.frame(patiently)
    assert "shapes" in json.loads(wire.take(wire.frame(patiently)[0], patiently))
    client.kill()


@pytest.mark.slow
def test_a_crowd_that_is_short_of_memory_gets_its_answers(start_service):
    def client(seed):
        chance = random.Random(seed)
        priority = chance.choice(["high", "medium", "medium", "low"])

        def work(number):
            mark = chance.randrange(3)
            with atoll.compile(roomy(10 + 20 * mark), devices=service.devices, priority=priority) as net:
                for _ in range(4):
                    if chance.random() < 0.3:
                        future = net.submit(*ones(net))
                        time.sleep(chance.random() / 100)
                        future.cancel()
                    columns = net.run(*ones(net), timeout=120)[0]
                    assert np.allclose(columns, 1000 * np.tanh(2), rtol=1e-3)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(12)))

    service, idle = warmed(start_service, "--max-memory", 100, "--max-models", 2)
    crowd = [multiprocessing.get_context("fork").Process(target=client, args=[seed]) for seed in range(6)]
    for process in crowd:
        process.start()
    time.sleep(1)
    crowd.pop().kill()
    for process in crowd:
        process.join(600)
    assert [process.exitcode for process in crowd] == [0] * 5
    assert service.megabytes("VmHWM") < idle + 100 + SLACK
    until(lambda: service.megabytes() < idle + SLACK)
    assert "Traceback" not in service.log.read_text()
