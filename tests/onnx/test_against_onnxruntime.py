"""The drop-in and ONNX Runtime get the same calls, and must give the same results or types of exception."""

import importlib
import queue
import warnings
from functools import partial

import numpy as np
import pytest

import atoll.onnx
from tests.onnx import models

onnxruntime = pytest.importorskip("onnxruntime")

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FEED = {"x": X, "picks": np.array([1, 0, 1]), "gain": np.array(2, np.float32)}
CPU = "CPUExecutionProvider"


def described(ports):
    return [(port.name, port.type, port.shape) for port in ports]


def bound(ort, session):
    binding, place = session.io_binding(), np.zeros((2, 3), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_cpu_input("picks", FEED["picks"])
    binding.bind_ortvalue_input("gain", ort.OrtValue.ortvalue_from_numpy(FEED["gain"]))
    binding.bind_output("rows", "cpu", 0)
    binding.bind_output("y", "cpu", 0, np.float32, place.shape, place.ctypes.data)
    session.run_with_iobinding(binding)
    return (
        place,
        binding.copy_outputs_to_cpu(),
        [(v.shape(), v.numpy().copy()) for v in binding.get_outputs()],
    )


def value_facts(ort):
    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    value.update_inplace(X)
    names = "shape", "data_type", "element_type", "device_name", "is_tensor", "tensor_size_in_bytes"
    return [getattr(value, name)() for name in names], value.numpy().copy()


def option_facts(ort):
    options, run = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("key", "value")
    run.add_run_config_entry("key", "other")
    names = [name for name, value in vars(atoll.onnx.SessionOptions).items() if isinstance(value, int | str)]
    values = [getattr(options, name) for name in names if not name.startswith("_")]
    entries = options.get_session_config_entry("key"), run.get_run_config_entry("key")
    return [getattr(value, "name", value) for value in values], entries, run.terminate


def with_batch(ort, size):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", size)
    options.intra_op_num_threads, options.execution_mode = 1, ort.ExecutionMode.ORT_SEQUENTIAL
    return ort.InferenceSession(models.FREE, options, [CPU], [{"enable_cpu_mem_arena": False}])


def terminated(ort, session):
    options = ort.RunOptions()
    options.terminate = True
    return session.run(None, FEED, options)


def later(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(models.FIXED, options)
    session.run_async(None, {"x": X}, lambda *given: answers.put(given), "mine")
    return answers.get(timeout=60)


def without_provider(ort):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ort.InferenceSession(models.FIXED, providers=["CUDAExecutionProvider", (CPU, {})])
    return session.get_providers(), session.get_provider_options(), [each.category for each in caught]


def saved(ort, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    ort.InferenceSession(models.FIXED, options)
    return ort.InferenceSession(folder / "optimized.onnx").run(None, {"x": X})


def calls(ort, folder):
    (path := folder / "free.onnx").write_bytes(models.FREE)
    session, fixed = ort.InferenceSession(path, providers=[CPU]), ort.InferenceSession(models.FIXED)
    meta, run, wrapped = session.get_modelmeta(), session.run, ort.OrtValue.ortvalue_from_numpy
    changes = {
        "longer": {"x": np.tile(X, (3, 1))},
        "strided": {"x": np.asfortranarray(X)[::-1]},
        "lists": {"x": X.astype(int).tolist(), "picks": [0]},
        "no picks": {"picks": np.zeros(0, np.int64)},
        "negative picks": {"picks": np.array([-1])},
        "a value": {"x": wrapped(X)},
        "a scalar with an axis": {"gain": np.ones(1, np.float32)},
        "wrong type": {"x": X.astype(np.float64)},
        "wrong rank": {"x": X[None]},
        "wrong size": {"x": X.T},
        "no array": {"x": "text"},
        "pick out of range": {"picks": np.array([7])},
        "extra input": {"other": X},
    }
    return {
        "ports": lambda: described([*session.get_inputs(), *session.get_outputs()[:1], *fixed.get_outputs()]),
        "metadata": lambda: (meta.custom_metadata_map, meta.producer_name, meta.graph_name, meta.version),
        "path": lambda: (session._model_path == str(path), fixed._model_path, session.end_profiling()),
        "all outputs": lambda: [run(None, FEED), run([], FEED), run(None, FEED, ort.RunOptions())],
        "some outputs": lambda: [run(["rows"], FEED), run(("rows", "y"), FEED)],
        "new arrays": lambda: [
            (y.flags.writeable, np.shares_memory(y, run(None, FEED)[0])) for y in run(None, FEED)
        ],
        **{name: partial(run, None, FEED | change) for name, change in changes.items()},
        "missing input": lambda: run(None, {"x": X}),
        "misnamed input": lambda: fixed.run(None, {"z": X}),
        "unknown output": lambda: run(["z"], FEED),
        "one name as text": lambda: run("rows", FEED),
        "values": lambda: [v.numpy() for v in fixed.run_with_ort_values(["y"], {"x": wrapped(X)})],
        "terminated": lambda: terminated(ort, session),
        "later": lambda: later(ort),
        "bound": lambda: bound(ort, session),
        "nothing bound": lambda: session.run_with_iobinding(session.io_binding()),
        "another's binding": lambda: session.run_with_iobinding(fixed.io_binding()),
        "unknown binding": lambda: session.io_binding().bind_cpu_input("z", X),
        "value": lambda: value_facts(ort),
        "options": lambda: option_facts(ort),
        "unknown entry": lambda: ort.RunOptions().get_run_config_entry("key"),
        "fixed by name": lambda: (
            described(with_batch(ort, 2).get_inputs()),
            with_batch(ort, 2).run(None, FEED),
        ),
        "fixed otherwise": lambda: with_batch(ort, 5).run(None, FEED),
        "missing provider": lambda: without_provider(ort),
        "new providers": lambda: (
            fixed.set_providers([CPU]),
            fixed.get_providers(),
            fixed.run(None, {"x": X}),
        ),
        "saved": lambda: saved(ort, folder),
        "missing file": lambda: ort.InferenceSession(str(folder / "missing.onnx")),
        "no model": lambda: ort.InferenceSession(b"<html>"),
        "cut model": lambda: ort.InferenceSession(models.FREE[:60]),
        "no path": lambda: ort.InferenceSession(3),
        "module": lambda: (ort.get_device(), [part.isdigit() for part in ort.__version__.split(".")]),
    }


def outcomes(ort, folder):
    errors = importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")
    for name, call in calls(ort, folder).items():
        try:
            yield name, plain(call())
        except Exception as error:
            kind = type(error)
            yield name, (kind.__name__, kind.__base__, getattr(errors, kind.__name__, None) is kind)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def test_the_same_calls_have_the_same_outcomes(alone, tmp_path):
    assert dict(outcomes(atoll.onnx, tmp_path)) == dict(outcomes(onnxruntime, tmp_path))
