"""`atoll status` and `atoll serve --metrics`."""

import json
import os
import re
import signal
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import atoll
from atoll.cli import main
from atoll.devices.protocol import Deadline
from atoll.devices.service import connection, messages
from atoll.service import meters
from tests.service.camera import Camera
from tests.service.clients import FOR_EVER, key_of, until
from tests.service.conftest import services
from tests.service.test_frigate import frame, ssd
from tests.tflite import models


@pytest.fixture(scope="module")
def watched():
    for start in services():
        yield start("--metrics", "127.0.0.1:0")


def status(capsys, *arguments):
    with pytest.raises(SystemExit) as exited:
        main(["status", *arguments])
    return exited.value.code, "".join(capsys.readouterr())


def scrape(service):
    url = re.search(r"metrics: at (\S+)", service.log.read_text())[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    [found] = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return found


def test_runs_are_counted_by_how_they_end(watched, tmp_path, capsys):
    (path := tmp_path / "loop.tflite").write_bytes(models.loop())
    with atoll.compile(path, devices=watched.devices, priority="low") as net:
        for _ in range(3):
            net.run(np.int64(5))
        with pytest.raises(atoll.DeadlineError):
            # Only the service minds this timeout, so it is sure to have had the request.
            header = messages.run_request(key_of(net), None, 2, 0.05)
            connection.exchange(
                watched.endpoint, header, messages.pack([np.array([FOR_EVER])]), Deadline(120), 0
            )
        until(lambda: watched.counts(path.name)["missed"])
        future = net.submit(FOR_EVER)
        until(lambda: watched.status()["queues"][2] == {"priority": "low", "running": 1, "waiting": 0})
        future.cancel()
        until(lambda: watched.counts(path.name)["cancelled"])
        code, text = status(capsys, "--endpoint", watched.endpoint, "--json")
        samples = scrape(watched)
    report = json.loads(text)
    [model] = [each for each in report["models"] if each["name"] == path.name]
    assert [code, *(model[outcome] for outcome in meters.OUTCOMES)] == [0, 3, 1, 1, 0]
    assert 0 < model["latency_seconds"]["p50"] <= model["latency_seconds"]["p99"]
    assert (model["devices"], model["rate"] > 0) == (["cpu"], True)
    assert os.getpid() in [client["pid"] for client in report["clients"]]
    assert 0 < report["memory"]["used_bytes"] < report["memory"]["resident_bytes"]
    assert [each.name for each in samples if not each.name.startswith("atoll_")] == []
    assert value(samples, "atoll_requests_total", model=path.name, outcome="answered") == 3
    assert value(samples, "atoll_missed_deadlines_total", model=path.name) == 1
    assert value(samples, "atoll_request_seconds_bucket", model=path.name, le="+Inf") == 3
    assert value(samples, "atoll_device_models", device="cpu") >= 1


def test_a_clients_names_stay_text(watched, capsys):
    camera = Camera(watched.frigate, 'a"} 1\nforged 2\x1b[2J\ud800', ssd(1))
    camera.detect(frame(0))
    camera.detect(frame(0, np.int64))
    name = r'a"} 1\nforged 2\x1b[2J\ud800'
    until(lambda: watched.counts(name)["failed"])
    code, text = status(capsys, "--endpoint", watched.endpoint)
    assert (code, name in text, "\x1b" in text) == (0, True, False)
    assert value(scrape(watched), "atoll_requests_total", model=name, outcome="answered") == 1
    camera.close()


def test_names_are_bounded_and_those_in_use_keep_their_counts():
    table = meters.Meters()
    camera = table.named("camera", ())
    for number in range(500):
        table.named(str(number) * 200, {camera})
    assert (len(table), table["camera"]) == (meters.MAX_NAMES, camera)
    assert max(map(len, table)) == meters.MAX_NAME_LENGTH
    assert table.named("one more", set(table.values())).name == meters.OTHERS


def test_the_exit_status_is_a_health_check(watched, capsys):
    code, text = status(capsys, "--endpoint", str(watched.folder / "nothing"))
    assert (code, "no service answers" in text) == (1, True)
    watched.freeze()
    try:
        code, text = status(capsys, "--endpoint", watched.endpoint, "--timeout", "0.2")
    finally:
        watched.process.send_signal(signal.SIGCONT)
    assert (code, "did not answer" in text) == (1, True)
