"""The other runtimes, each set up as fast as it goes, as one whole call from Python."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.timing import Call, seconds

_HOPELESS = 2  # Times the fastest peer's time.


def litert(path: Path, inputs: list[np.ndarray], threads: int, latest: bool = False) -> Call:
    interpreter = Interpreter(
        str(path), num_threads=threads, experimental_default_delegate_latest_features=latest
    )
    interpreter.allocate_tensors()
    given = [
        (details["index"], x) for details, x in zip(interpreter.get_input_details(), inputs, strict=True)
    ]
    wanted = [details["index"] for details in interpreter.get_output_details()]

    def call() -> object:
        for index, x in given:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in wanted]

    return call


def openvino(path: Path, inputs: list[np.ndarray] | dict[str, np.ndarray], threads: int) -> Call:
    """Compiled for just these shapes."""
    sys.modules.setdefault("openvino_telemetry", None)  # Otherwise importing it reports to its maker.
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # Or it rounds floats to bytes where the model does not.
    }
    model = core.read_model(path)
    if isinstance(inputs, dict):
        model.reshape({name: list(x.shape) for name, x in inputs.items() if x.ndim})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    request.infer(inputs)
    return lambda: request.infer(inputs, share_inputs=True)


def peers(path: Path, inputs: list[np.ndarray], threads: int) -> dict[str, Call]:
    """All that take the model."""
    found = {
        "LiteRT": litert(path, inputs, threads),
        "LiteRT, latest": litert(path, inputs, threads, latest=True),
    }
    with contextlib.suppress(RuntimeError):
        found["OpenVINO"] = openvino(path, inputs, threads)
    return found


def contenders(calls: dict[str, Call]) -> dict[str, Call]:
    """Less those that a few calls show to be far from the fastest, which would take most of the timing."""
    times = {name: min(seconds(call) for _ in range(4)) for name, call in calls.items()}
    return {name: calls[name] for name, time in times.items() if time < _HOPELESS * min(times.values())}
