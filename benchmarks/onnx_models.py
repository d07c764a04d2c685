"""ONNX models beside the fastest peer: `python -m benchmarks.onnx_models FOLDER [PART_OF_A_NAME ...]`.

atoll and ONNX Runtime run through `InferenceSession`, with default options but for the threads. A call's time
is the median of rounds in which the runtimes take turns, and a ratio is the median of the rounds' ratios. The
distance is the RMS of the difference between those two's results, as a share of the result's.

With `--starts`, it also times whole processes up to their first answer: the first, with an empty cache, and
then so many with a warm one, beside ONNX Runtime's.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import json
import os
import pickle
import runpy
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

import atoll
from atoll.onnx.values import type_name
from atoll.system import processor
from benchmarks import peers
from benchmarks.startup import compared, measure
from benchmarks.timing import alternate, summary
from tests import corpus

RUNTIMES = ("atoll.onnx", "onnxruntime")
START = """
import importlib, pickle, sys, numpy
ort = importlib.import_module(sys.argv[1])
options = ort.SessionOptions()
options.intra_op_num_threads = int(sys.argv[4])
session = ort.InferenceSession(sys.argv[2], options, ["CPUExecutionProvider"])
session.run(None, pickle.load(open(sys.argv[3], "rb")))
print(True, flush=True)
sys.stdin.read()
"""
COLUMNS = "Model", "atoll, ms", "Over ONNX Runtime", "Fastest peer", "Ratio", "Distance"
START_COLUMNS = "First start, s", "Start, ms", "Its", "Ratio", "Peak MB", "Its", "Ratio"


def session_of(runtime: str, path: Path, threads: int):
    ort = import_module(runtime)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def feed_for(path: Path, session, size: int) -> dict[str, np.ndarray]:
    """The corpus's own inputs for one of its models. For another, noise, with `size` along each free axis."""
    if (listing := corpus.ROOT / "onnx" / "models.json").exists():
        for entry in json.loads(listing.read_text()):
            if entry["name"] == path.stem:
                return runpy.run_path(str(listing.with_name("get_models.py")))["feed"](entry)
    dtypes, random = {type_name(np.dtype(code)): code for code in "?bBhHiIlLefd"}, np.random.default_rng(0)
    feed = {}
    for port in session.get_inputs():
        shape = [n if isinstance(n, int) else size if axis else 1 for axis, n in enumerate(port.shape)]
        feed[port.name] = np.asarray(random.uniform(0, 2, shape), dtypes[port.type])
    return feed


def distance(ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return "other shapes"
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(ours, theirs, strict=True)]
    return f"{max(np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30) for a, b in pairs):.0e}"


def row(path: Path, options: argparse.Namespace, scratch: Path) -> tuple[float, list[str]]:
    theirs = session_of("onnxruntime", path, options.threads)
    feed = feed_for(path, theirs, options.size)
    (scratch / "feed").write_bytes(pickle.dumps(feed))
    starts = [(START, runtime, path, scratch / "feed", options.threads) for runtime in RUNTIMES]
    first = [f"{measure(*starts[0])[0] / 1e3:.1f}"] if options.starts else []
    ours = session_of("atoll.onnx", path, options.threads)
    call, others = partial(ours.run, None, feed), {"ONNX Runtime": partial(theirs.run, None, feed)}
    apart = distance(call(), others["ONNX Runtime"]())
    if ours._real:
        raise RuntimeError("atoll handed it to ONNX Runtime")
    with contextlib.suppress(RuntimeError):
        others["OpenVINO"] = peers.openvino(path, feed, options.threads)
    times = alternate([call, *others.values()], options.rounds, rest=0.02 * (options.threads > 1))
    medians, ratios = np.median(times, axis=0), np.median(times[:, 1:] / times[:, :1], axis=0)
    best = int(medians[1:].argmin())
    cells = [f"{medians[0] * 1e3:.3g}", f"{ratios[0]:.2f}", list(others)[best], f"{ratios[best]:.2f}", apart]
    del ours, theirs, call, others
    return float(ratios[best]), [*cells, *first, *(compared(*starts, options.starts) if first else ())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .onnx files")
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--starts", type=int, default=0, help="how many warm starts to take the median of")
    parser.add_argument("--size", type=int, default=64, help="of free axes, for models outside the corpus")
    parser.add_argument("--cache", help="a folder to keep compiled models in from one run to the next")
    options = parser.parse_args()
    paths = [
        p for p in sorted(options.folder.glob("*.onnx")) if any(part in p.stem for part in options.names)
    ]
    if not paths:
        parser.error(f"no .onnx file in {options.folder} has such a name")

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    compileall.compile_dir(Path(atoll.__file__).parent, quiet=1)  # As installing does.
    version = import_module("onnxruntime").__version__
    print(f"{processor.processor_name()}, {options.threads} thread(s), ONNX Runtime {version}\n")
    columns = COLUMNS + START_COLUMNS * bool(options.starts)
    print(f"| {' | '.join(columns)} |\n|---" + "|--:" * (len(columns) - 1) + "|")
    speeds = []
    for path in paths:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ATOLL_CACHE_DIR"] = options.cache or f"{scratch}/cache"
            try:
                speed, cells = row(path, options, Path(scratch))
                speeds.append(speed)
            except Exception as error:
                cells = [f"failed: {str(error).strip().splitlines()[-1][:200]}"]
        print("|", " | ".join([path.stem, *cells]), "|", flush=True)
    if speeds:
        print(f"\n{summary(speeds)}")


if __name__ == "__main__":
    main()
