"""The drop-in against LiteRT's `Interpreter`: `python -m benchmarks.dropin [MODEL ...]`.

A call is set_tensor, invoke and get_tensor, for every input and output. `resized` adds a resize and an
allocation before each. The target is a ratio of at least 1 everywhere.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import atoll.tflite
from atoll.devices.delegate import litert
from atoll.system import processor
from benchmarks.timing import Call, alternate
from tests import corpus


def calls(runtime: Any, path: Path) -> dict[str, Call]:
    interpreter = runtime.Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    inputs = [(d["index"], np.ones(d["shape"], d["dtype"])) for d in interpreter.get_input_details()]
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def plain() -> object:
        for index, value in inputs:
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    def resized() -> object:
        for index, value in inputs:
            interpreter.resize_tensor_input(index, [*value.shape])
        interpreter.allocate_tensors()
        return plain()

    return {"plain": plain, "resized": resized}


def compare(theirs: Call, ours: Call) -> tuple[float, float, float]:
    """The median times, and the median of their ratios."""
    times = alternate([theirs, ours], turn=0.01)
    first, second = np.median(times, axis=0)
    return first, second, np.median(times[:, 0] / times[:, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names in the corpus or paths; by default the whole corpus")
    names = parser.parse_args().models or corpus.cpu_models()
    print(f"{processor.processor_name()}, one thread, microseconds a call")
    print(f"{'model':<40}" + f"{'LiteRT':>10}{'atoll':>10}{'ratio':>7}" * 2 + "  (plain, then resized)")
    ratios = {}
    for name in names:
        path = Path(name) if name.endswith(".tflite") else corpus.model(name)
        theirs, ours = calls(litert(), path), calls(atoll.tflite, path)
        results = [compare(theirs[kind], ours[kind]) for kind in ours]
        ratios[path.stem] = min(ratio for *_, ratio in results)
        cells = (f"{a * 1e6:>10.1f}{b * 1e6:>10.1f}{ratio:>7.2f}" for a, b, ratio in results)
        print(f"{path.stem:<40}{''.join(cells)}", flush=True)
    print("slower than LiteRT:", ", ".join(name for name in ratios if ratios[name] < 1) or "none")


if __name__ == "__main__":
    main()
