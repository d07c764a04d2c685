"""`devices=["service"]`, against a real service in another process."""

import json
import multiprocessing
import os
import pickle
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

import atoll
from atoll.cli.options import DEMO
from atoll.devices.service import connection, endpoints, messages, remote
from atoll.service import nets
from atoll.service.listener import Listener
from atoll.service.native import NativeHandler
from atoll.service.resources import Resources
from atoll.service.settings import ServiceSettings
from atoll.tflite import Interpreter, load_delegate
from tests.service.clients import FOR_EVER, endless, key_of, until
from tests.tflite import models


def inputs(rows=1, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, 4)).astype("f"), random.normal(size=3).astype("f")


def assert_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.fixture(scope="module")
def local():
    return atoll.compile(models.dense())


def test_a_remote_net_is_like_a_local_one(service, local):
    net = atoll.compile(models.dense(), devices=service.devices)
    assert (net.inputs, net.outputs) == (local.inputs, local.outputs)
    assert [step.device for step in net.plan] == ["service"]
    for rows in (1, 5, 0, 1):
        assert_equal(net.run(*inputs(rows)), local.run(*inputs(rows)))
    out = net.allocate("y")
    assert net.submit(*inputs(), out=[out]).result()[0] is out
    assert_equal([out], local.run(*inputs()))
    assert_equal(pickle.loads(pickle.dumps(net)).run(*inputs()), local.run(*inputs()))
    assert len(net.profile(runs=1)) == len(local.profile(runs=1))
    with pytest.raises(atoll.InputError, match="needs float32"):
        net.run(np.zeros((1, 4), int), np.zeros(3, "f"))


@pytest.mark.parametrize(
    ("model", "settings", "given"),
    [
        (models.dense, {"outputs": ["hidden0"], "input_shapes": {"x": [2, 4]}}, inputs(2)),
        (models.counter, {"signature": "read"}, [np.ones((1, 2), "f")]),
        (models.data_dependent, {}, [np.float32([1, -1, 1, 0, 2])]),
    ],
)
def test_settings_reach_the_service(service, model, settings, given):
    served = atoll.compile(model(), devices=service.devices, **settings)
    assert_equal(served.run(*given), atoll.compile(model(), **settings).run(*given))


def test_errors_keep_their_types(service):
    with pytest.raises(atoll.ModelError):
        atoll.compile(b"not a model at all", devices=service.devices)
    with pytest.raises(atoll.InputError, match="no signature 'other'"):
        atoll.compile(models.dense(), devices=service.devices, signature="other")


def test_a_package_is_verified_by_the_client(service, local, tmp_path):
    from atoll.compiler.signing import generate_keys

    (private, public), (_, other) = generate_keys(), generate_keys()
    local.save(path := tmp_path / "model.atoll", private)
    assert_equal(
        atoll.compile(path, devices=service.devices, public_key=public).run(*inputs()), local.run(*inputs())
    )
    with pytest.raises(atoll.PackageError):
        atoll.compile(path, devices=service.devices, public_key=other)


def test_threads_and_forked_workers_share_a_net(service, local):
    net = atoll.compile(models.dense(), devices=service.devices)

    def check(seed):
        assert_equal(net.run(*inputs(seed=seed)), local.run(*inputs(seed=seed)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(400)))
    worker = multiprocessing.get_context("fork").Process(target=check, args=[1])
    worker.start()
    check(2)
    worker.join(60)
    assert worker.exitcode == 0


def test_a_deadline_holds_and_a_slow_client_blocks_no_other(service, local):
    slow, quick = endless(service), atoll.compile(models.dense(), devices=service.devices)
    running = slow.submit(FOR_EVER, priority="low")
    until(service.running)
    assert_equal(quick.run(*inputs(), priority="high"), local.run(*inputs()))
    assert running.cancel()
    with pytest.raises(atoll.DeadlineError):
        slow.run(FOR_EVER, timeout=0.1)
    assert slow.run(np.int64(3)) == [3]


@pytest.fixture
def here():
    """The devices of a service in this process, over TCP."""
    resources = Resources(ServiceSettings(), 500_000_000)
    listener = Listener("tcp://127.0.0.1:*", NativeHandler(resources, dict), resources.inbox, 0o600)
    yield [f"service:{listener.endpoint}"]
    listener.close()


def test_priority_and_deadline_reach_the_scheduler(here, monkeypatch):
    seen, run = [], nets.run_stream
    monkeypatch.setattr(nets, "run_stream", lambda *given: seen.append(given[2]) or run(*given))
    net = atoll.compile(models.dense(), devices=here, priority="low")
    net.run(*inputs())
    net.run(*inputs(), priority="high", timeout=1000)
    assert [request.level for request in seen] == [2, 0]
    first, second = ((request.deadline - request.created) / 1e9 for request in seen)
    assert first > 1e6
    assert 800 < second <= 1000


@pytest.mark.parametrize(("asked", "given"), [(None, 60), (1000, 60), (3, 3)])
def test_the_service_caps_loops(here, monkeypatch, asked, given):
    seen, build = [], nets.compile_net
    monkeypatch.setattr(nets, "compile_net", lambda *given: seen.append(given[3]) or build(*given))
    assert atoll.compile(models.loop(), devices=here, loop_timeout=asked).run(np.int64(3)) == [3]
    assert [settings["loop_timeout"] for settings in seen] == [given]


def test_a_model_is_compiled_once_however_many_ask(here, monkeypatch):
    made, build, all_asking = [], nets.compile_net, threading.Barrier(4)
    monkeypatch.setattr(nets, "compile_net", lambda *a, **k: made.append(time.sleep(0.05)) or build(*a, **k))

    def ask(_):
        all_asking.wait()
        return atoll.compile(models.dense(), devices=here)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(ask, range(4)))) == 4
    assert len(made) == 1


def test_a_short_timeout_does_not_keep_a_model_from_coming_back(start_service, local, tmp_path):
    service = start_service()
    net = atoll.compile(models.dense(), devices=service.devices)
    service.kill()
    service.variables = {"ATOLL_CACHE_DIR": str(tmp_path)}  # So compiling takes far longer than a frame.
    service.start()
    give_up = time.monotonic() + 60
    while isinstance((frame := net.submit(*inputs(), timeout=0.05)).exception(), atoll.DeadlineError):
        assert time.monotonic() < give_up
    assert_equal(frame.result(), local.run(*inputs()))


def test_a_service_that_hangs_counts_as_gone_but_a_busy_one_does_not(start_service, monkeypatch):
    service = start_service()
    net = atoll.compile(models.loop(), devices=service.devices, loop_timeout=None)
    monkeypatch.setattr(connection, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(connection, "HUNG_SECONDS", 600)
    probes, dial = [], connection._Inquiry._dial
    monkeypatch.setattr(connection._Inquiry, "_dial", lambda self: probes.append(1) or dial(self))
    running = net.submit(FOR_EVER)
    until(lambda: len(probes) > 4)  # Each follows an answer to the last.
    assert not running.done()
    service.freeze()
    monkeypatch.setattr(connection, "HUNG_SECONDS", 0.1)
    assert "no service answers" in str(running.exception(120))


def test_clients_and_their_state_survive_restarts(start_service):
    service = start_service()
    served, local = (atoll.compile(models.counter(), devices=devices) for devices in (service.devices, None))
    one = np.ones(2, "f")
    assert_equal(served.run(one), local.run(one))
    service.kill()
    service.start()
    assert_equal(served.run(one), local.run(one))

    service.freeze()  # So that it dies with a request unanswered.
    waiting = served.submit(one)
    until(waiting.running)
    service.kill()
    service.start()
    assert_equal(waiting.result(60), local.run(one))
    assert served.stream().run(one)[0].tolist() == [-11, -21]


def test_no_service_is_an_error_that_says_what_to_do(start_service, monkeypatch):
    monkeypatch.setattr(remote, "RESTART_PATIENCE", 0.3)
    service = start_service()
    net = atoll.compile(models.dense(), devices=service.devices)
    service.process.terminate()
    assert service.process.wait(60) == 0
    assert [path.name for path in service.folder.iterdir()] == ["log"]
    with pytest.raises(atoll.DeadlineError):
        net.run(*inputs(), timeout=0.05)
    monkeypatch.setattr(remote, "FIRST_PATIENCE", 0.1)
    for attempt in (
        lambda: net.run(*inputs()),
        lambda: atoll.compile(models.dense(), devices=service.devices),
    ):
        with pytest.raises(atoll.DeviceError, match="start one with `atoll serve`"):
            attempt()


def test_limits(start_service, local):
    service = start_service("--max-model-size", 0.005, "--max-models", 1, "--mode", 660)
    assert stat.S_IMODE((service.folder / "atoll").stat().st_mode) == 0o660
    with pytest.raises(atoll.ModelError, match="at most 5,000"):
        atoll.compile(models.dense() + bytes(5000), devices=service.devices)
    first, second = (atoll.compile(model(), devices=service.devices) for model in (models.dense, models.echo))
    for _ in range(2):  # Each pushes the other out.
        assert_equal(first.run(*inputs()), local.run(*inputs()))
        assert second.run(np.ones(2, "f"))[0].tolist() == [-1, -1]


def test_malformed_messages_harm_no_one(service, local):
    net = atoll.compile(models.dense(), devices=service.devices)
    key = key_of(net)
    compiling = {"version": messages.VERSION, "open": [["0" * 64, 4]], "name": "", "settings": {}}
    running = {"net": key, "priority": 1}
    requests = [[b""], [b"\xff"], [b"[]"], [b"[" * 100_000], [b" " * (2 << 20)]]
    for header, *frames in [
        [{}],
        [{**compiling, "version": 0}],
        [{**compiling, "open": ["../x"]}],
        [{**compiling, "open": []}],
        [compiling, b"else"],
        [{"claim": [1, 2, "3"]}],
        *([{**compiling, "settings": {name: "/tmp"}}] for name in ("cache", "fallback", "devices")),
        [{"net": 5}],
        [running],
        [running, bytes(33)],
        [running, bytes(16), bytes(16)],
        [{**running, "priority": -1}, bytes(32)],
        [{**running, "timeout": float("nan")}, bytes(32)],
    ]:
        requests.append([messages.encode(header), *frames])
    with zmq.Context() as context, context.socket(zmq.REQ) as asker, context.socket(zmq.DEALER) as rude:
        for socket in (asker, rude):
            socket.linger, socket.rcvtimeo = 0, 60_000
            socket.connect(service.endpoint)
        rude.send(b"no empty frame")
        for _ in range(500):  # It never reads a reply, and then it is gone.
            rude.send_multipart([b"", messages.encode(running), bytes(32)])
        for request in requests:
            asker.send_multipart(request)
            assert json.loads(asker.recv())["error"] in ("InputError", "DeviceError")
    assert_equal(net.run(*inputs()), local.run(*inputs()))
    assert "Traceback" not in service.log.read_text()


def test_one_variable_sends_the_drop_in_to_the_service(start_service, monkeypatch):
    service = start_service()
    monkeypatch.setenv("ATOLL_SERVICE", service.endpoint)
    monkeypatch.setattr(remote, "RESTART_PATIENCE", 0.1)
    delegates = [load_delegate("libedgetpu.so.1", {"device": "usb:0"})]  # The service has the Coral.
    interpreter = Interpreter(model_content=models.counter(), experimental_delegates=delegates)
    add, read = map(interpreter.get_signature_runner, ("add", "read"))
    add(x=np.ones(2, "f"))
    assert read(x=np.ones((1, 2), "f"))["y"].tolist() == [[11, 21]]
    service.kill()
    with pytest.raises(RuntimeError, match="no service answers"):
        interpreter.invoke()


def test_the_sockets_are_private_and_never_taken_over(service):
    for name in ("atoll", "frigate"):
        assert stat.S_IMODE((service.folder / name).stat().st_mode) == 0o600
    second = subprocess.run(service.command, capture_output=True, text=True, timeout=120)
    assert second.returncode == 1
    assert "already listening" in second.stderr
    with pytest.raises(atoll.DeviceError, match="is not a socket"):
        Listener(f"ipc://{service.log}", None, None, 0o600)
    assert service.log.is_file()


def test_endpoints(tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("ATOLL_SERVICE", "1")
    assert endpoints.resolve(None) == f"ipc://{tmp_path}/atoll/service"
    assert stat.S_IMODE((tmp_path / "atoll").stat().st_mode) == 0o700
    assert endpoints.resolve("./socket") == f"ipc://{os.getcwd()}/socket"
    with pytest.raises(atoll.InputError, match="not an endpoint"):
        endpoints.resolve("localhost:5555")
    (tmp_path / "atoll").chmod(0o777)
    with pytest.raises(atoll.DeviceError, match="others can write"):
        endpoints.resolve(None)


def test_a_task_runs_its_model_in_the_service(service):
    with atoll.tasks.Classifier(DEMO / "model.tflite", devices=service.devices) as classifier:
        assert [step.device for step in classifier.net.plan] == ["service"]
        assert classifier.submit(DEMO / "sample.png").result()[0].index == 2


def test_a_clients_later_lengths_share_one_program(start_service):
    counting = """
from atoll.compiler import steps
compile_steps = steps.compile_steps
steps.compile_steps = lambda *given: open("compiles", "a", 1).write(".\\n") and compile_steps(*given)
"""
    service, b = start_service(prelude=counting), atoll.Builder()
    x = b.input("x", (1, None, 3))
    net = atoll.compile(b.build([b.add(x, x), b.sum(x, 1)]), devices=service.devices)
    for length in (5, 9, 30, 1, 17, 64, 5):
        values = np.arange(3 * length, dtype=np.float32).reshape(1, -1, 3)
        doubled, total = net.run(values)
        np.testing.assert_array_equal(doubled, 2 * values)
        np.testing.assert_array_equal(total, values.sum(1))
    assert (service.folder / "compiles").read_text().count(".") == 3


@pytest.mark.parametrize("kind", ["plain", "with state", "sizes from the data", "a size that stays fixed"])
def test_a_length_with_room_opens_nothing_in_the_service(here, monkeypatch, kind):
    made, build, b = [], nets.compile_net, atoll.Builder()
    monkeypatch.setattr(nets, "compile_net", lambda *given: made.append(1) or build(*given))
    x = b.input("x", (None if kind.endswith("fixed") else 1, None, 3))
    y = b.add(x, x)
    if kind == "with state":
        y = b.node("RNN", b.sum(x, 1), np.eye(3), np.eye(3), np.zeros(3), b.variable((1, 3)))
    elif kind == "sizes from the data":
        y = b.node("WHERE", b.node("GREATER", x, 0.1))
    elif kind.endswith("fixed"):
        y = b.node("DILATE", b.sum(x, (1, 2)), [2], 0.0)
    served, own = (atoll.compile(b.build(y), devices=devices) for devices in (here, None))
    for length in (5, 9, *range(1, 65, 3)):
        values = np.arange(3 * length, dtype=np.float32).reshape(1, -1, 3) % 5
        assert_equal(served.run(values), own.run(values))
    assert len(made) == 3
    if kind.endswith("fixed"):
        assert_equal(served.run(twice := values.repeat(2, 0)), own.run(twice))


@pytest.mark.parametrize(
    ("room", "shapes"),
    [
        ([[[0, 5, 0]]], None),
        ([[[0, 1, 1]]], None),
        ([[[0, -2, 0]]], None),
        ([[[0, 1, 0], [0, 2, 0]]], None),
        ("all", None),
        ([[[0, 1, 0]]], ((1, 9, 3),)),
        ([[[0, 1, 0]]], ((1, -1, 3),)),
        ([[[0, 1, 0]]], (("1", 2, 3),)),
    ],
)
def test_sizes_that_a_client_makes_up_are_refused(here, monkeypatch, room, shapes):
    b, encode, request = atoll.Builder(), messages.encode, messages.run_request
    x = b.input("x", (1, None, 3))

    def altered(header):
        if isinstance(header, dict) and "settings" in header:
            header["settings"]["room"] = room
        return encode(header)

    monkeypatch.setattr(messages, "encode", altered)
    monkeypatch.setattr(messages, "run_request", lambda *given: request(*given[:4], shapes))
    with pytest.raises(atoll.InputError, match="no room" if shapes else "a room lists"):
        atoll.compile(b.build(b.add(x, x)), devices=here, input_shapes=[(1, 8, 3)]).run(
            np.ones((1, 8, 3), "f")
        )
