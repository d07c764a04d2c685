"""atoll beside the fastest peer on each model: `python -m benchmarks.models [PART_OF_A_NAME ...]`.

Each time is a whole call from Python. The runtimes take turns over several rounds, the peer is whichever has
the least median time, and the ratio is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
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
from benchmarks.peers import contenders, peers
from benchmarks.timing import alternate, summary
from tests import agreement, corpus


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


def file_case(path: Path) -> Case:
    """Any model, on seeded noise."""
    model, random = atoll.load(path), np.random.default_rng(0)
    inputs = [(random.random(x.shape) * (100 if x.quantized else 1)).astype(x.dtype) for x in model.inputs]
    products = [
        node for node in specialise(model).nodes if isinstance(operators.lookup(node.operator), Product)
    ]
    integer = any(node.input(1).quantized for node in products)
    return Case(path.stem, path, inputs, sum(map(operators.work, products)), integer)


def folder_cases(folder: Path, wanted: Callable[[str], bool]) -> Iterator[Case]:
    return (file_case(path) for path in sorted(folder.glob("*.tflite")) if wanted(path.stem))


def built_cases(wanted: Callable[[str], bool]) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        for network, dtype in itertools.product(networks.NETWORKS, ("float32", "int8")):
            if wanted(name := f"{network}_{dtype}"):
                networks.build(network, dtype).save(path := Path(folder, f"{name}.tflite"))
                yield file_case(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--target", choices=TARGET_NAMES, default=targets_here()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--built", action="store_true", help="made-up networks in place of the corpus")
    parser.add_argument("--folder", type=Path, help="of .tflite files, in place of the corpus")
    options = parser.parse_args()
    if not (options.built or options.folder) and not corpus.manifest():
        parser.error(f"the corpus is not at {corpus.ROOT}; set ATOLL_SHARED to its folder")
    peaks = {integer: peak(options.target, integer) for integer in (True, False)}
    print(f"{processor_name()}, {options.target}, threads: {options.threads}")
    print(f"Peak of a core: {peaks[True] / 1e9:.0f} GMAC/s in int8, {peaks[False] / 1e9:.0f} in float32\n")
    print(
        "| Model | atoll, ms | Fastest peer | Peer, ms | Ratio | Share of peak |\n|---|--:|---|--:|--:|--:|"
    )
    ratios = []
    cases = built_cases if options.built else corpus_cases
    if options.folder:
        cases = partial(folder_cases, options.folder)
    for name, path, inputs, macs, integer in cases(lambda name: any(part in name for part in options.names)):
        others = contenders(peers(path, inputs, options.threads))
        with atoll.compile(path, threads=options.threads, target=options.target) as net:
            calls = [lambda: net.run(*inputs), *others.values()]  # noqa: B023
            times = alternate(calls, options.rounds, rest=0.02 * (options.threads > 1))
        medians = np.median(times, axis=0)
        best = 1 + int(medians[1:].argmin())
        ratios.append(float(np.median(times[:, best] / times[:, 0])))
        share = macs / medians[0] / peaks[integer] / options.threads
        cells = name, f"{medians[0] * 1e3:.3g}", list(others)[best - 1], f"{medians[best] * 1e3:.3g}"
        print(f"| {' | '.join(cells)} | {ratios[-1]:.2f} | {share:.0%} |", flush=True)
    if not ratios:
        parser.error("no model has such a name")
    print(f"\n{summary(ratios)}")


if __name__ == "__main__":
    main()
