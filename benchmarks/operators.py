"""Every operator and type beside LiteRT, at a small and a large size. The worst come first.

python -m benchmarks.operators [PATTERN]

PATTERN is a regular expression, which is sought in names such as "SUM along, quantized int8". A ratio is
atoll's time over LiteRT's, each for a whole call from Python. At the large size none should be above 1.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import tempfile
from collections.abc import Container, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import atoll
from atoll.formats.tflite import write
from benchmarks import peers
from benchmarks.timing import alternate
from tests.operators import test_recurrent
from tests.operators.sweep import sweep
from tests.running import noise

SIDES = {"small": 4, "large": 128}  # An image has 16 channels, so these are 256 and 262,144 values.
_PATIENCE = 20  # Seconds for one model.


class Row(NamedTuple):
    name: str
    ours: float
    theirs: float
    device: str  # The last that it needs, which is `reference` if some of it runs in NumPy.


def models(
    side: int, pattern: str, unwanted: Container[str] = ()
) -> Iterator[tuple[str, bytes, list[np.ndarray]]]:
    for name, case in sweep(side, lambda name: re.search(pattern, name) and name not in unwanted):
        yield name, case.model(), case.feeds
    for kind in test_recurrent.TOLERANCES:
        makers = {"UNIDIRECTIONAL_SEQUENCE_LSTM": partial(test_recurrent.lstm, kind, 4 * side)}
        if kind != "integer":
            makers["UNIDIRECTIONAL_SEQUENCE_RNN"] = partial(test_recurrent.rnn, kind, 4 * side)
        for operator, make in makers.items():
            if re.search(pattern, name := f"{operator}, {kind}"):
                yield name, write(graph := make()), noise(graph)


def _measure(path: Path, inputs: list[np.ndarray], threads: int, answer: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # LiteRT announces its delegate for each model.
    try:
        (theirs := peers.litert(path, inputs, threads))()
    except (RuntimeError, ValueError):
        return
    answer.send(None)
    try:
        net = atoll.compile(path, threads=threads, cache=False)
        times = alternate([partial(net.run, *inputs), theirs], rounds=3, turn=0.002).min(axis=0)
        answer.send((*times, max(step.device for step in net.plan)))
    except atoll.Error as error:
        answer.send(str(error))


def measured(path: Path, inputs: list[np.ndarray], threads: int) -> tuple[float, float, str] | str | None:
    """In a process of its own, since LiteRT aborts on some types. None if LiteRT does not run the model."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=_measure, args=(path, inputs, threads, theirs))).start()
    theirs.close()
    result = None
    try:
        if ours.poll(_PATIENCE):
            ours.recv()
            result = "it ended or hung"
            result = ours.recv() if ours.poll(_PATIENCE) else result
    except EOFError:
        pass
    child.kill()
    child.join()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--size", choices=SIDES, help="only this one")
    parser.add_argument("--rows", type=int, default=40, help="how many of the worst to list for each size")
    options = parser.parse_args()
    _, warming, _ = next(models(2, "^ADD, float32"))
    atoll.compile(warming, threads=1, cache=False).close()  # So that each child finds LLVM loaded.

    refused = set[str]()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        for size in [options.size] if options.size else SIDES:
            rows = []
            for name, model, inputs in models(SIDES[size], options.pattern, refused):
                path.write_bytes(model)
                result = measured(path, inputs, options.threads)
                if result is None:
                    refused.add(name)
                elif isinstance(result, str):
                    print(f"{name} failed: {result}")
                else:
                    rows.append(Row(name, *result))
            report(size, rows, options.rows)
    print(f"LiteRT does not run {len(refused)} more.")


def report(size: str, rows: list[Row], count: int) -> None:
    if not rows:
        return
    rows = sorted(rows, key=lambda row: -row.ours / row.theirs)
    ratios = np.array([row.ours / row.theirs for row in rows])
    slower, median = (ratios > 1).sum(), np.median(ratios)
    print(f"At the {size} size, {slower} of {len(rows)} are slower. The median ratio is {median:.2f}.\n")
    print("| Operator | Ratio | atoll, µs | LiteRT, µs | Device |\n|---|---|---|---|---|")
    for row, ratio in zip(rows[:count], ratios, strict=False):
        print(f"| {row.name} | {ratio:.2f} | {row.ours * 1e6:.1f} | {row.theirs * 1e6:.1f} | {row.device} |")
    print(flush=True)


if __name__ == "__main__":
    main()
