"""The host's time for one Edge TPU inference, through `net.run`, with transfers that cost nothing.

The device is the tests' simulated one, and the time that it spends being a device is taken off. All of the
`usb1` package's own work stays in. Run as `python -m benchmarks.edgetpu`.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import pytest

import atoll
from atoll.system.processor import processor_name
from tests.edgetpu import models
from tests.edgetpu.simulator import Machine

TARGETS = {"mobilenet_v1_025_128_uint8": 0.15e-3, "deeplabv3_mnv2_dm05_513_uint8": 1e-3}
RUNS = 300


def host_seconds(machine: Machine, name: str) -> float:
    """For the compiled operator alone, without the operators that follow it on the CPU."""
    [options] = models.options_in(models.compiled(name))
    with atoll.compile(models.bare_graph(options), cache=False) as net:
        inputs, times = models.noise(net), []
        for _ in range(RUNS):
            start = time.perf_counter() - machine.device_seconds
            net.run(*inputs)
            times.append(time.perf_counter() - machine.device_seconds - start)
            machine.corals[0].log.clear()
    return statistics.median(times)


def main() -> int:
    print(processor_name())
    missed = False
    for bus in ("usb", "pci"):
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            machine = Machine(patch, Path(folder), idle_poll=0.1)
            machine.plug(bus, answer=lambda coral, buffer, size: bytes(size))
            start = time.perf_counter()
            with atoll.open_device():
                print(f"{bus}  {'open':32}{(time.perf_counter() - start) * 1e3:7.3f} ms")
                for name, target in TARGETS.items():
                    seconds = host_seconds(machine, name)
                    missed |= seconds >= target
                    print(f"{bus}  {name:32}{seconds * 1e3:7.3f} ms, target {target * 1e3:g}")
            machine.close()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
