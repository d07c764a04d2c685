"""Every operator and type beside LiteRT, at a small and a large size. The worst come first.

python -m benchmarks.operators [PATTERN]

PATTERN is a regular expression, which is sought in names such as "SUM along, quantized int8". A ratio is
atoll's time over LiteRT's, each for a whole call from Python. At the large size none should be above 1.

Most of a first run is compiling, which the cache keeps. With `--record FILE`, a run measures only what the
file lacks, and its ratios above `--above`. So a sweep can be resumed, and its worst rows checked again.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import re
import tempfile
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import atoll
from benchmarks import peers
from benchmarks.operator_models import models
from benchmarks.timing import alternate

SIDES = {"small": 4, "large": 128}  # An image has 16 channels, so these are 256 and 262,144 values.
_PATIENCE = 20  # Seconds for one model.


class Row(NamedTuple):
    name: str
    ours: float
    theirs: float
    device: str  # The last that it needs, which is `reference` if some of it runs in NumPy.


def _measure(path: Path, inputs: list[np.ndarray], threads: int, answer: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # LiteRT announces its delegate for each model.
    try:
        (theirs := peers.litert(path, inputs, threads))()
    except (RuntimeError, ValueError):
        return
    answer.send(None)
    try:
        net = atoll.compile(path, threads=threads)
        times = alternate([partial(net.run, *inputs), theirs], rounds=3, turn=0.001).min(axis=0)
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
    parser.add_argument("--record", type=Path, help="a file that keeps each row, as a line of JSON")
    parser.add_argument(
        "--above", type=float, default=math.inf, help="measure recorded ratios above this again"
    )
    options = parser.parse_args()
    _, warming, _ = next(models(2, lambda name: name == "ADD, float32"))
    atoll.compile(warming, threads=1, cache=False).close()  # So that each child finds LLVM loaded.
    with tempfile.TemporaryDirectory() as folder:
        for size in [options.size] if options.size else SIDES:
            report(size, rows_of(size, options, Path(folder)), options.rows)


def rows_of(size: str, options: argparse.Namespace, folder: Path) -> list[Row]:
    record, path = options.record or folder / "record", folder / "model.tflite"
    record.touch()
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    refused = {name for _, name, result in lines if result is None}  # By LiteRT, at either size.
    rows = {name: Row(name, *result) for at, name, result in lines if at == size and result}

    def wanted(name: str) -> bool:
        due = name not in rows or rows[name].ours > options.above * rows[name].theirs
        return due and name not in refused and bool(re.search(options.pattern, name))

    for name, model, inputs in models(SIDES[size], wanted):
        path.write_bytes(model)
        result = measured(path, inputs, options.threads)
        if isinstance(result, str):
            print(f"{name} failed: {result}", flush=True)
            continue
        if result:
            rows[name] = Row(name, *result)
        with record.open("a") as file:
            print(json.dumps([size, name, result]), file=file)
    return [row for name, row in rows.items() if re.search(options.pattern, name)]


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
