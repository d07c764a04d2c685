"""Unchanged programs that import `onnxruntime`."""

import sys

import pytest

import atoll
from tests.onnx import models
from tests.tflite.test_old_names import EXEC, lines, run  # noqa: F401

# ruff: noqa: F811

PROGRAM = """
import sys
assert "numpy" not in sys.modules
if sys.argv[1] == "alone":
    from atoll.onnx import real
    real.PathFinder = type("Nowhere", (), {"find_spec": lambda name: None})
import numpy as np, onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert ort.capi.onnxruntime_pybind11_state.InvalidArgument is InvalidArgument and ort.__version__
session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
print(type(session).__module__, session.run(None, {"x": np.ones((2, 3), "f")})[0].sum())
heavy = {"google.protobuf", "onnx", "llvmlite", "atoll.graph", "onnxruntime.capi._pybind_state", "logging"}
print(sorted(heavy & set(sys.modules)))
"""


@pytest.mark.parametrize("company", ["alone", pytest.param("beside the real one", marks=pytest.mark.slow)])
def test_a_program_runs_on_atoll_and_starts_warm_without_parsing(run, tmp_path, company):
    (tmp_path / "model.onnx").write_bytes(models.FIXED)
    cold, warm = (lines(run(PROGRAM, *EXEC, "program.py", company)) for _ in range(2))
    assert warm == [cold[0], "[]"] == ["atoll.onnx.session -6.0", "[]"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import onnxruntime"])
def test_the_real_one_stays_within_reach(run, tmp_path, first):
    pytest.importorskip("onnxruntime")
    (tmp_path / "model.onnx").write_bytes(models.FOREIGN)
    source = f"""
{first}
import subprocess, sys, numpy as np, atoll.onnx
atoll.onnx.install()
import onnxruntime as ort
from onnxruntime.quantization import QuantType
print(ort.InferenceSession("model.onnx").run(None, {{"x": np.ones((2, 3), "f")}})[0].sum())
import onnxruntime.capi.onnxruntime_pybind11_state as state
print(sys.modules["onnxruntime"] is ort, state.Fail.__module__[:5], ort.OrtMemType.__name__, flush=True)
subprocess.run([sys.executable, "-c", "import onnxruntime as o; print(o.InferenceSession.__module__)"])
"""
    result = run(source, sys.executable, "program.py")
    assert lines(result) == ["6.0", "True atoll OrtMemType", "atoll.onnx.session"]
    assert result.stderr.count("runs on ONNX Runtime") == 1


def test_the_litert_drop_in_leaves_the_name_alone(run):
    source = "import atoll.tflite, importlib.util\natoll.tflite.install()\n"
    source += "spec = importlib.util.find_spec('onnxruntime')\n"
    source += "print(spec is None or 'interface' not in spec.origin)"
    assert lines(run(source, sys.executable, "program.py")) == ["True"]


@pytest.mark.slow
def test_a_signed_package_needs_no_parser(run, tmp_path, keys):
    atoll.compile(models.FIXED).save(tmp_path / "model.onnx", keys[0])
    source = "import sys\nsys.modules['onnx'] = sys.modules['llvmlite'] = None\n" + PROGRAM
    result = run(
        source, *EXEC, "program.py", "alone", ATOLL_PUBLIC_KEY=keys[1].decode(), ATOLL_CACHE_DIR="new"
    )
    assert lines(result)[0] == "atoll.onnx.session -6.0"
