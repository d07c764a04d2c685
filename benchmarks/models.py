"""atoll beside the fastest peer on each model: `python -m benchmarks.models [PART_OF_A_NAME ...]`.

Each time is a whole call from Python. The runtimes take turns over several rounds, the peer is whichever has
the least median time, and the ratio is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import atoll
from atoll import operators
from atoll.devices.cpu import TARGET_NAMES, targets_here
from atoll.operators.products import Product
from atoll.passes.order import specialise
from atoll.system.processor import processor_name
from benchmarks import networks
from benchmarks.peak import peak
from benchmarks.peers import peers
from benchmarks.timing import alternate
from tests import agreement, corpus

MOST = 10  # No model counts for more than this in the mean.


class Case(NamedTuple):
    name: str
    path: Path
    inputs: list[np.ndarray]
    macs: int
    integer: bool


def corpus_cases(wanted: Callable[[str], bool]) -> Iterator[Case]:
    for name in filter(wanted, corpus.cpu_models()):
        macs = corpus.manifest()[name]["macs"]
        yield Case(
            name, corpus.model(name), agreement.realistic_inputs(name), macs, agreement.is_quantized(name)
        )


def built_cases(wanted: Callable[[str], bool]) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        for network, dtype in itertools.product(networks.NETWORKS, ("float32", "int8")):
            if wanted(name := f"{network}_{dtype}"):
                graph, path = networks.build(network, dtype), Path(folder, f"{name}.tflite")
                graph.save(path)
                noise = np.random.default_rng(0).normal(
                    0, 1 if dtype == "float32" else 30, graph.inputs[0].shape
                )
                macs = sum(
                    operators.work(node)
                    for node in specialise(graph).nodes
                    if isinstance(operators.lookup(node.operator), Product)
                )
                yield Case(name, path, [noise.astype(dtype)], macs, dtype == "int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--target", choices=TARGET_NAMES, default=targets_here()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--built", action="store_true", help="made-up networks in place of the corpus")
    options = parser.parse_args()
    if not options.built and not corpus.manifest():
        parser.error(f"the corpus is not at {corpus.ROOT}; set ATOLL_SHARED to its folder")
    peaks = {integer: peak(options.target, integer) for integer in (True, False)}
    print(f"{processor_name()}, {options.target}, threads: {options.threads}")
    print(f"Peak of a core: {peaks[True] / 1e9:.0f} GMAC/s in int8, {peaks[False] / 1e9:.0f} in float32\n")
    print(
        "| Model | atoll, ms | Fastest peer | Peer, ms | Ratio | Share of peak |\n|---|--:|---|--:|--:|--:|"
    )
    ratios = []
    cases = built_cases if options.built else corpus_cases
    for name, path, inputs, macs, integer in cases(lambda name: any(part in name for part in options.names)):
        others = peers(path, inputs, options.threads)
        with atoll.compile(path, threads=options.threads, target=options.target) as net:
            calls = [lambda: net.run(*inputs), *others.values()]  # noqa: B023
            times = alternate(calls, options.rounds, rest=0.02 * (options.threads > 1))
        medians = np.median(times, axis=0)
        best = 1 + int(medians[1:].argmin())
        ratios.append(float(np.median(times[:, best] / times[:, 0])))
        share = macs / medians[0] / peaks[integer] / options.threads
        cells = name, f"{medians[0] * 1e3:.3g}", list(others)[best - 1], f"{medians[best] * 1e3:.3g}"
        print(f"| {' | '.join(cells)} | {ratios[-1]:.2f} | {share:.0%} |", flush=True)
    mean = statistics.geometric_mean(min(ratio, MOST) for ratio in ratios)
    print(f"\nGeometric mean over {len(ratios)} models: {mean:.2f}. Least: {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
