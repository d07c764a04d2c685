"""Priorities, threads, processor time and deadlines, beside LiteRT.

python -m benchmarks.scheduling [PART]...
"""

from __future__ import annotations

import argparse
import threading
import time
from statistics import median

import numpy as np

import atoll
from atoll.system.processor import processor_name, usable_cores
from benchmarks import peers
from benchmarks.timing import Call, alternate
from tests import agreement, corpus

URGENT, BATCH = "mobilenet_v2_224_int8", "resnet50_224_int8"
LARGE = (URGENT, BATCH, "mobilenet_v2_224_uint8", "movenet_lightning_192_int8", "resnet18_224_fp16")
SMALL = ("mlperf_ad_int8", "microwakeword_okay_nabu_int8", "mlperf_kws_int8")
CORES = usable_cores()


def compiled(name: str, **options: object) -> tuple[atoll.Net, np.ndarray]:
    net, [x] = atoll.compile(corpus.model(name), **options), agreement.realistic_inputs(name)
    for _ in range(3):
        net.run(x)
    return net, x


def ours(name: str, **options: object) -> Call:
    net, x = compiled(name, **options)
    return lambda: net.run(x)


def litert(name: str, threads: int = CORES) -> Call:
    call = peers.litert(corpus.model(name), agreement.realistic_inputs(name), threads)
    call()
    return call


def paced(call: Call, period: float, count: int) -> np.ndarray:
    """The time of each call, when one begins every period."""
    times, due = np.empty(count), time.perf_counter()
    for position in range(count):
        due = max(due + period, time.perf_counter())
        time.sleep(max(0.0, due - time.perf_counter()))
        start = time.perf_counter()
        call()
        times[position] = time.perf_counter() - start
    return times


def under_load(urgent: Call, batch: Call, count: int) -> tuple[np.ndarray, float]:
    """The urgent call's times while the batch call runs without a break, and that one's rate."""
    done, runs = threading.Event(), []

    def saturate() -> None:
        while not done.is_set():
            batch()
            runs.append(None)

    thread, start = threading.Thread(target=saturate), time.perf_counter()
    thread.start()
    times = paced(urgent, 0.010, count)
    done.set()
    thread.join()
    return times, len(runs) / (time.perf_counter() - start)


def priority() -> None:
    """An urgent model every 10 ms, under a batch job on all cores. Target: 99th percentile / idle <= 2."""
    for label, urgent, batch, count in (
        ("atoll", ours(URGENT, priority="high"), ours(BATCH, priority="low"), 1000),
        ("LiteRT", litert(URGENT), litert(BATCH), 300),
    ):
        idle = paced(urgent, 0.010, 200)
        times, rate = under_load(urgent, batch, count)
        middle, tail = np.percentile(times, [50, 99])
        print(
            f"  {label:7} idle {median(idle) * 1e3:.2f} ms; loaded {middle * 1e3:.2f} ms, "
            f"99th percentile {tail * 1e3:.2f} ms = {tail / median(idle):.2f}x; batch {rate:.1f} runs/s"
        )


def threads() -> None:
    """Two threads against one. Target: at least 1.75x, with the same bits."""
    for name in LARGE:
        one, two = (ours(name, threads=count) for count in (1, 2))
        same = all(map(np.array_equal, one(), two()))  # type: ignore[call-overload]
        times = alternate([one, two], 9, 0.06)
        theirs = alternate([litert(name, 1), litert(name, 2)], 3, 0.06, rest=0.02)
        print(
            f"  {name:28} atoll {median(times[:, 0] / times[:, 1]):.2f}x, "
            f"{'same' if same else 'OTHER'} bits; LiteRT {median(theirs[:, 0] / theirs[:, 1]):.2f}x"
        )


def processor() -> None:
    """Processor time at 10 frames a second. Target: at most half of LiteRT's, and none when idle."""

    def spent(call: Call) -> tuple[float, float]:
        start = time.process_time()
        paced(call, 0.1, 30)
        time.sleep(0.1)
        middle = time.process_time()
        time.sleep(0.5)
        return (middle - start) / 30, (time.process_time() - middle) / 0.5

    for count in dict.fromkeys((1, CORES)):
        theirs, _ = spent(litert(URGENT, count))
        for preference in ("latency", "low_power")[: 1 + (count > 1)]:
            frame, idle = spent(ours(URGENT, threads=count, preference=preference))
            print(
                f"  {count} threads, {preference:9} {frame * 1e3:.2f} ms a frame, "
                f"LiteRT {theirs * 1e3:.2f} ms = {frame / theirs:.2f}x; idle {idle:.3%} of a core"
            )


def deadline() -> None:
    """How late a deadline stops a run, and what the checks cost. Targets: 1 ms, and 2%."""
    for count in dict.fromkeys((1, CORES)):
        net, x = compiled(BATCH, threads=count)
        late = []
        for timeout in np.linspace(0.02, 0.8, 200) * min(net.run_timed(x)[1].total for _ in range(5)):
            start = time.perf_counter()
            try:
                net.run(x, timeout=timeout)
            except atoll.DeadlineError:
                late.append((time.perf_counter() - start - timeout) * 1e3)
        # With no control, the device's own runner never looks at the clock.
        bare = net._first.programs[0].runner()
        calls = [lambda: net.run(x, timeout=60), lambda: bare([x], None, None)]  # noqa: B023
        times = alternate(calls, 31)
        print(
            f"  {count} threads: stopped {median(late):.2f} ms late, 99th percentile "
            f"{np.percentile(late, 99):.2f} ms, worst {max(late):.2f} ms; "
            f"scheduling and checks cost {median(times[:, 0] / times[:, 1]) - 1:+.2%}"
        )


def call() -> None:
    """A whole call on the smallest models, by each route."""
    for name in SMALL:
        net, x = compiled(name, threads=1)
        stream, out = net.stream(), [net.allocate(port) for port in net.outputs]
        routes: dict[str, Call] = {
            "LiteRT": litert(name, 1),
            "run": lambda: net.run(x),  # noqa: B023
            "bound": stream.bind([x], out),
            "out=": lambda: net.run(x, out=out),  # noqa: B023
            "timeout=": lambda: net.run(x, timeout=1),  # noqa: B023
            "submit": lambda: net.submit(x).result(),  # noqa: B023
        }
        times = np.median(alternate(list(routes.values()), 15), axis=0)
        print(f"  {name:28}", ", ".join(f"{r} {t * 1e6:.1f} us" for r, t in zip(routes, times, strict=True)))


def throughput() -> None:
    """Submitted requests a second, by preference."""
    for preference in ("latency", "throughput"):
        net, x = compiled(URGENT, preference=preference)
        start = time.perf_counter()
        for future in [net.submit(x) for _ in range(500)]:
            future.result()
        print(f"  {preference:10} {500 / (time.perf_counter() - start):.0f} a second")


PARTS = {part.__name__: part for part in (priority, threads, processor, deadline, call, throughput)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    names = parser.parse_args().parts or PARTS
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    print(f"{processor_name()}, {CORES} cores")
    for name in names:
        print(PARTS[name].__doc__)
        PARTS[name]()


if __name__ == "__main__":
    main()
