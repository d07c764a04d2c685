"""What the service adds to a 300x300 frame: the target is under 0.2 ms.

python -m benchmarks.service [--seconds 3]

Each frame goes in turn to a net in this process, to one in the service, to Frigate's endpoint, and to the
least that a ZeroMQ server could be, for comparison.
"""

from __future__ import annotations

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import zmq

import atoll
from atoll.formats.tflite import write
from atoll.system import processor
from benchmarks.timing import Call, alternate
from tests import corpus
from tests.service.camera import Camera

SHAPE = (1, 300, 300, 3)
TURN = 0.02


def trivial() -> bytes:
    """A detector that reads one pixel, so that nearly all of its time is the service's."""
    b = atoll.Builder()
    pixel = b.node("SLICE", b.input("image", SHAPE, "uint8"), [0, 0, 0, 0], [1, 1, 1, 1])
    zero = b.multiply(b.reshape(b.cast(pixel, "float32"), [1]), 0.0)
    parts = (np.full((1, 10, 4), 0.5), np.ones((1, 10)), np.full((1, 10), 0.5), [10])
    return write(b.build([b.add(zero, np.float32(part)) for part in parts]))


def bare_server(model: bytes, endpoint: str) -> None:
    net, socket = atoll.compile(model, threads=1), zmq.Context().socket(zmq.REP)
    socket.bind(endpoint)
    while True:
        socket.send(net.run(np.ndarray(SHAPE, np.uint8, socket.recv(copy=False).buffer))[0])


def measure(name: str, model: bytes, folder: str, seconds: float) -> None:
    frame = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    local = atoll.compile(model, threads=1)
    # As urgent as Frigate's frames, or it would be offering its core to them.
    remote = atoll.compile(model, threads=1, devices=[f"service:ipc://{folder}/atoll"], priority="high")
    camera = Camera(f"ipc://{folder}/frigate", name, model)
    server = multiprocessing.get_context("spawn").Process(
        target=bare_server, args=(model, f"ipc://{folder}/{name}"), daemon=True
    )
    server.start()
    bare = Camera(f"ipc://{folder}/{name}", name, None).socket
    calls: list[Call] = [partial(way, frame) for way in (local.run, remote.run, camera.detect)]
    calls.append(lambda: (bare.send(frame), bare.recv()))
    once = alternate(calls, rounds=1, turn=0)[0]
    rounds = round(seconds / (once + np.maximum(once, TURN)).sum())
    times = alternate(calls, rounds=max(1, rounds), turn=TURN) * 1e3
    server.terminate()
    added = np.median(times[:, 1:] - times[:, :1], axis=0)
    print(f"{name:<28}{np.median(times[:, 0]):>10.3f}" + "".join(f"{each:>+10.3f}" for each in added))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="About how long to time each model.")
    seconds = parser.parse_args().seconds
    print(f"{processor.processor_name()}, one thread, median milliseconds")
    print(f"{'model':<28}" + "".join(f"{way:>10}" for way in ("alone", "service", "Frigate", "bare")))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "from atoll.cli import main; main()", "serve", "--threads", "1"]
        command += ["--endpoint", f"ipc://{folder}/atoll", "--frigate", f"ipc://{folder}/frigate"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
            try:
                next(line for line in service.stderr or () if line.startswith("atoll: listening"))
                measure("trivial", trivial(), folder, seconds)
                name = "ssd_mobilenet_v1_300_uint8"
                measure(name, corpus.model(name).read_bytes(), folder, seconds)
            finally:
                service.terminate()


if __name__ == "__main__":
    main()
