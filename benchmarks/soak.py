"""Eight cameras, a wake word and a batch job on one service, with clients killed at random.

python -m benchmarks.soak [--minutes 30]

It passes with no wrong answer, with memory and descriptors that stay flat, and with the wake word's 99th
percentile under twice its median on an idle service. Half of the cameras speak as Frigate does.
Nothing else should be running. Ctrl-C ends it early, with its figures.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import numpy as np

import atoll
from atoll.system import processor
from tests import agreement, corpus
from tests.service.camera import Camera
from tests.service.conftest import Service

DETECTOR, WAKE_WORD, BATCH = "ssd_mobilenet_v1_300_uint8", "mlperf_kws_int8", "mobilenet_v2_224_int8"
SAMPLES = 4
SECONDS_A_KILL = 3.0
MOST_GROWTH_MB, MOST_NEW_DESCRIPTORS = 10, 4


class Role(NamedTuple):
    name: str
    model: str
    period: float  # Seconds from one request to the next.
    priority: str | None  # None for Frigate, which has no say.


WAKE = Role("wake word", WAKE_WORD, 0.02, "high")
ROLES = [
    WAKE,
    *[Role("Frigate", DETECTOR, 0.2, None)] * 4,
    *[Role("camera", DETECTOR, 0.2, "medium")] * 4,
    Role("batch", BATCH, 0, "low"),
]
Cases = list[tuple[np.ndarray, list[np.ndarray]]]
RECORD = np.dtype([("seconds", np.float32), ("outcome", np.int32)])
RIGHT, WRONG, LATE = range(3)


def cases_of(role: Role, frigate: str) -> Cases:
    """Inputs with their right answers: from a net in this process, or for Frigate from the idle service."""
    [sample] = agreement.realistic_inputs(role.model)
    inputs = [np.roll(sample, 7 * number, 1) for number in range(SAMPLES)]
    if role.priority:
        with atoll.compile(corpus.model(role.model)) as net:
            return [(x, net.run(x)) for x in inputs]
    camera = Camera(frigate, role.model, corpus.model(role.model).read_bytes())
    cases = [(x, [camera.detect(x)]) for x in inputs]
    camera.close()
    return cases


def connected(
    role: Role, devices: list[str], frigate: str
) -> Callable[[np.ndarray], list[np.ndarray] | None]:
    path = corpus.model(role.model)
    if role.priority:
        return atoll.compile(path, devices=devices, priority=role.priority).run
    camera = Camera(frigate, path.name, path.read_bytes(), timeout=0.2)
    return lambda frame: None if (rows := camera.detect(frame)) is None else [rows]


def client(role: Role, devices: list[str], frigate: str, cases: Cases, log: Path) -> None:
    """Each request is written down at once, since the process may be killed at any moment."""
    run = connected(role, devices, frigate)
    run(cases[0][0])
    with log.open("ab", buffering=0) as records:
        due = time.perf_counter() + random.random() * role.period
        for x, expected in itertools.cycle(cases):
            time.sleep(max(0.0, due - time.perf_counter()))
            start = time.perf_counter()
            answer = run(x)
            seconds, due = time.perf_counter() - start, max(due + role.period, start)
            right = answer is not None and all(map(np.array_equal, answer, expected))
            outcome = LATE if answer is None else RIGHT if right else WRONG
            records.write(np.array((seconds, outcome), RECORD).tobytes())


class Crowd:
    """The clients, and what they have written down."""

    def __init__(self, service: Service) -> None:
        # Clients fork from a process that has done its imports, so that starting one takes little time.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            [
                "tests.agreement",
                "tests.service.conftest",
                "zmq",
                "atoll.runtime.compile",
                "atoll.devices.service",
            ]
        )
        self._service = service
        self._cases = {role: cases_of(role, service.frigate) for role in dict.fromkeys(ROLES)}

    def start(self, role: Role, log: str | None = None) -> BaseProcess:
        service = self._service
        path = service.folder / (log or role.name)
        arguments = role, service.devices, service.frigate, self._cases[role], path
        process = self._context.Process(target=client, args=arguments, daemon=True)
        process.start()
        return process

    def records(self, log: str) -> np.ndarray:
        path = self._service.folder / log
        return np.fromfile(path, RECORD) if path.exists() else np.zeros(0, RECORD)

    def run_alone(self, role: Role, log: str, count: int) -> None:
        process = self.start(role, log)
        while process.is_alive() and len(self.records(log)) < count:
            time.sleep(0.1)
        end(process)


def end(process: BaseProcess) -> None:
    process.kill()
    process.join()


def soak(service: Service, crowd: Crowd, seconds: float) -> tuple[list[tuple[float, int]], int]:
    """The service's megabytes and descriptors at each kill, and how many clients ended unbidden."""
    usage: list[tuple[float, int]] = []
    chance, crashes, start = random.Random(0), 0, time.monotonic()
    clients = [crowd.start(role) for role in ROLES]
    try:
        while (left := start + seconds - time.monotonic()) > 0:
            time.sleep(min(left, chance.expovariate(1 / SECONDS_A_KILL)))
            if service.process.poll() is not None:
                break
            usage.append((service.megabytes(), service.descriptors()))
            if len(usage) % 20 == 0:
                minutes = (time.monotonic() - start) / 60
                print(
                    f"{minutes:4.1f} minutes: {usage[-1][0]:.0f} MB, {usage[-1][1]} descriptors", flush=True
                )
            victim = chance.randrange(len(ROLES))
            for number, role in enumerate(ROLES):
                crashed = not clients[number].is_alive()
                if crashed or number == victim:
                    crashes += crashed
                    end(clients[number])
                    clients[number] = crowd.start(role)
    except KeyboardInterrupt:
        print("Interrupted, so these figures are of a shorter run.")
    for process in clients:
        end(process)
    return usage, crashes


def judged(logs: dict[str, np.ndarray], usage: list[tuple[float, int]]) -> dict[str, bool]:
    print(f"\n{'':<12}{'requests':>10}{'wrong':>8}{'late':>8}{'p50 ms':>10}{'p99 ms':>10}")
    times = {}
    for name, log in logs.items():
        _, wrong, late = np.bincount(log["outcome"], minlength=3)
        times[name] = p50, p99 = np.percentile(log["seconds"] if len(log) else np.nan, [50, 99]) * 1e3
        print(f"{name:<12}{len(log):>10}{wrong:>8}{late:>8}{p50:>10.3f}{p99:>10.3f}")
    # The first quarter is for warming up.
    quarters = np.array_split(np.repeat(usage or [(np.nan, np.nan)], 4, axis=0), 4)
    early, late = np.median(quarters[1], axis=0), np.median(quarters[3], axis=0)
    ratio = times[WAKE.name][1] / times["idle"][0]
    print(f"\n{len(usage)} clients were killed. The wake word's p99 is {ratio:.2f} times its idle median.")
    print(f"From the second quarter to the last: {early[0]:.0f} to {late[0]:.0f} MB, ", end="")
    print(f"{early[1]:.0f} to {late[1]:.0f} descriptors\n")
    return {
        "every role was answered": all((log["outcome"] == RIGHT).any() for log in logs.values()),
        "no wrong answer": not any((log["outcome"] == WRONG).any() for log in logs.values()),
        "flat memory": late[0] - early[0] <= MOST_GROWTH_MB,
        "flat descriptors": late[1] - early[1] <= MOST_NEW_DESCRIPTORS,
        "the wake word's p99 is under twice its idle median": ratio < 2,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = 60 * parser.parse_args().minutes
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    print(f"{processor.processor_name()}, {processor.usable_cores()} cores")
    with tempfile.TemporaryDirectory() as folder:
        service = Service(folder)
        try:
            crowd = Crowd(service)
            for role in dict.fromkeys(ROLES):  # So that the cache has every model before the clock starts.
                crowd.run_alone(role, f"warming {role.name}", 1)
            crowd.run_alone(WAKE, "idle", min(500, 50 + round(seconds)))
            usage, crashes = soak(service, crowd, seconds)
            names = dict.fromkeys(["idle", *(role.name for role in ROLES)])
            checks = judged({name: crowd.records(name) for name in names}, usage)
            log = service.log.read_text()
            checks["no client failed"] = not crashes
            checks["the service did not fail"] = service.process.poll() is None and "Traceback" not in log
            if not checks["the service did not fail"]:
                print(log[-4000:])
        finally:
            service.kill()
    for check, passed in checks.items():
        print(f"{'passed' if passed else 'FAILED'}: {check}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
