"""Mutate packages, and check that each is either run or refused at once.

python -m tests.store.fuzz_packages [SECONDS] [FIRST_SEED]
"""

import copy
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from io import BytesIO

import numpy as np

import atoll
from atoll.compiler.signing import generate_keys
from atoll.store import container, package
from tests.deployment import dense

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**63,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    "\x1b[2J",
    [],
    {},
    b"",
    b"TFL3",
]


def original(private_key):
    file = BytesIO()
    model = dense(units=8)
    atoll.compile(model, fallback=model, input_shapes={"x": (2, 64)}, cache=False).save(file, private_key)
    return file.getvalue()


def mutate_bytes(data, draw):
    data = bytearray(data)
    manifest_start = container.HEADER.unpack_from(data)[5]
    for _ in range(draw.choice([1, 1, 2, 8])):
        at = draw.randrange(*draw.choice([(0, 64), (64, 4096), (manifest_start, len(data)), (0, len(data))]))
        data[at] = draw.choice(
            [0, 0xFF, data[at] ^ 1 << draw.randrange(8), draw.choice(b'0123456789-"[]{},')]
        )
    if draw.random() < 0.8:  # A checksum that is right lets the damage reach the code behind it.
        end = len(data) - container.SIGNATURE_BYTES - 16
        data[end : end + 16] = container.checksum([data[:end]])
    if draw.random() < 0.1:
        return bytes(data[: draw.randrange(len(data))]) + bytes(draw.choice([0, 1, 64]))
    return bytes(data)


def mutate_manifest(data, draw):
    def odd():
        value = copy.copy(draw.choice(ODD))
        return draw.choice(
            [value, value, [value], [[value, 64]], {"x": [value, 64]}, {"$bytes": [64, value]}]
        )

    manifest = container.Container(memoryview(data)).manifest()
    place = manifest
    while True:
        key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if not (isinstance(place[key], dict | list) and place[key] and draw.random() < 0.6):
            break
        place = place[key]
    if draw.random() < 0.2:
        del place[key]
    else:
        place[key] = odd()
    return b"".join(container.pack(manifest, lambda _: data[-container.SIGNATURE_BYTES :]))


def attempt(seed, data, public_key):
    """How one mutant ended. Anything but an `atoll.Error` comes out."""
    draw = random.Random(seed)
    mutant = draw.choice([mutate_bytes, mutate_manifest])(data, draw)
    if mutant == data:
        return "unchanged"
    try:
        atoll.compile(mutant, public_key=public_key, cache=False)
    except atoll.PackageError:
        pass
    else:
        raise AssertionError(f"mutant {seed} was verified")
    try:
        package.describe(memoryview(mutant))
        assert not package.read(memoryview(mutant)).plans
        with atoll.compile(mutant, devices=["reference"]) as net:
            net.run(*(np.zeros(port.shape, port.dtype) for port in net.inputs))
    except atoll.Error as error:
        return type(error).__name__
    return "ran"


def main(seconds=600, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    private_key, public_key = generate_keys()
    data, endings = original(private_key), Counter()
    while time.process_time() < seconds:
        signal.setitimer(signal.ITIMER_PROF, 20)  # A hang kills the process.
        try:
            endings[attempt(seed, data, public_key)] += 1
        except Exception as error:
            print(f"seed {seed}: {error!r}", flush=True)
            endings["FAILED"] += 1
        seed += 1
    print(dict(endings))
    return bool(endings["FAILED"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ATOLL_CACHE_DIR=folder, ATOLL_CACHE_MB="2")
        sys.exit(main(*map(int, sys.argv[1:])))
