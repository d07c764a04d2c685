"""Whole processes from start to first answer, with a warm cache, beside LiteRT.

python -m benchmarks.startup [MODEL]... [--all] [--cold] [--sharing] [--signed]
"""

from __future__ import annotations

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import atoll
from atoll.system import processor
from tests import corpus

# Each says when it has its answer, and then waits to be measured.
ATOLL = """
import sys, numpy as np, atoll
net = atoll.compile(sys.argv[1], threads=int(sys.argv[2]), public_key=(sys.argv[3:] or [None])[0])
net.run(*(np.zeros(port.shape, port.dtype) for port in net.inputs))
print(net.from_cache, flush=True)
sys.stdin.read()
"""
LITERT = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
net = Interpreter(sys.argv[1], num_threads=int(sys.argv[2]))
net.allocate_tensors()
for port in net.get_input_details():
    net.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
net.invoke()
[net.get_tensor(port["index"]) for port in net.get_output_details()]
print(True, flush=True)
sys.stdin.read()
"""
NUMPY = "import sys, numpy; print(True, flush=True); sys.stdin.read()"


def answered(stack: ExitStack, code: str, *arguments: object, warm: bool = True) -> int:
    """Start a process, wait for its answer, and give its id."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if (said := process.stdout.readline().strip()) != "True" and (warm or not said):
        raise RuntimeError(f"no answer from the cache for {arguments}: {process.communicate()[1]}")
    return process.pid


def megabytes(pid: int, file: str, field: str) -> float:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def measure(code: str, *arguments: object, warm: bool = True) -> tuple[float, float]:
    """Milliseconds to the answer, and peak megabytes."""
    with ExitStack() as stack:
        start = time.perf_counter()
        pid = answered(stack, code, *arguments, warm=warm)
        return (time.perf_counter() - start) * 1e3, megabytes(pid, "status", "VmHWM")


def compared(ours: tuple, theirs: tuple, rounds: int) -> list[str]:
    """Each side is the arguments of `measure`. Gives two times and their ratio, and so for memory."""
    pairs = []
    for number in range(rounds):
        order = -1 if number % 2 else 1  # Neither always follows the other's exit.
        pairs.append([measure(*each) for each in [ours, theirs][::order]][::order])
    cells = []
    for field in (0, 1):
        first, second = (median(pair[side][field] for pair in pairs) for side in (0, 1))
        cells += [f"{first:.1f}", f"{second:.1f}", f"{median(a[field] / b[field] for a, b in pairs):.2f}"]
    return cells


def share(name: str, ours: list[object], theirs: list[object]) -> None:
    """The memory of four processes at once, in which a page that they share counts once."""
    for label, code, arguments in (
        ("NumPy alone", NUMPY, []),
        ("atoll", ATOLL, ours),
        ("LiteRT", LITERT, theirs),
    ):
        with ExitStack() as stack:
            pids = [answered(stack, code, *arguments) for _ in range(4)]
            total = sum(megabytes(pid, "smaps_rollup", "Pss") for pid in pids)
            own = median(megabytes(pid, "smaps_rollup", "Anonymous") for pid in pids)
        print(
            f"{name}, {label}: four processes hold {total:.1f} MB, of which each has {own:.1f} MB to itself"
        )


def signed(path: Path, folder: str) -> list[str]:
    from atoll.compiler.signing import generate_keys

    private_key, public_key = generate_keys()
    atoll.compile(path).save(f"{folder}/model.atoll", private_key)
    Path(folder, "key.pem").write_bytes(public_key)
    return [f"{folder}/model.atoll", f"{folder}/key.pem"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mobilenet_v2_224_int8"], help="names in the corpus")
    parser.add_argument("--all", action="store_true", help="every model of the corpus that runs on a CPU")
    parser.add_argument("--cold", action="store_true", help="time the first start, which compiles")
    parser.add_argument("--sharing", action="store_true", help="measure four processes on one model")
    parser.add_argument("--signed", action="store_true", help="start from a signed package")
    parser.add_argument("--cache", help="a folder to keep compiled models in from one run to the next")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    compileall.compile_dir(Path(atoll.__file__).parent, quiet=1)  # As installing does.
    print(f"{processor.processor_name()}, {options.threads} thread(s)")
    if not options.cold and not options.sharing:
        print(
            "| model | atoll ms | LiteRT ms | ratio | atoll MB | LiteRT MB | ratio |\n|---" + "|--:" * 6 + "|"
        )
    for name in corpus.cpu_models() if options.all else options.models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ATOLL_CACHE_DIR"] = options.cache or folder
            path = corpus.ROOT / "models" / f"{name}.tflite"
            source, *key = signed(path, folder) if options.signed else [path]
            ours, theirs = [source, options.threads, *key], [path, options.threads]
            milliseconds, peak = measure(ATOLL, *ours, warm=False)
            if options.cold:
                print(f"{name}: {milliseconds / 1e3:.2f} s and {peak:.0f} MB with an empty cache", flush=True)
            elif options.sharing:
                share(name, ours, theirs)
            else:
                cells = compared((ATOLL, *ours), (LITERT, *theirs), options.rounds)
                print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
