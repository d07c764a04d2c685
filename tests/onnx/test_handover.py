"""What atoll does not run goes to the real ONNX Runtime, if that is installed."""

import numpy as np
import pytest

import atoll.onnx as ort
from atoll.onnx import providers
from atoll.onnx.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf
from tests.onnx import models

pytest.importorskip("onnxruntime")

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "atoll.onnx"]


def test_a_refused_model_goes_there_with_one_notice(caplog):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(models.FOREIGN, options)
    assert session._real._real.get_session_options().graph_optimization_level.name == "ORT_DISABLE_ALL"
    assert session.get_inputs()[0].shape == [2, 3]
    assert np.array_equal(session.run(None, {"x": X}, ort.RunOptions())[0], X > 0)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert np.array_equal(binding.get_outputs()[0].numpy(), X > 0)
    with pytest.raises(InvalidArgument):
        session.run(None, {"x": X.T})
    [notice] = notices(caplog)
    assert "runs on ONNX Runtime" in notice and "Binarizer" in notice


def test_without_it_the_refusal_is_the_error(alone):
    with pytest.raises(Fail, match="Binarizer"):
        ort.InferenceSession(models.FOREIGN)
    assert ort.get_available_providers() == [providers.CPU]


def test_a_run_that_overrides_a_weight_goes_there(caplog):
    session, x = ort.InferenceSession(models.WITH_DEFAULT), np.ones(2, np.float32)
    assert session.run(None, {"x": x})[0].tolist() == [2, 3] and not notices(caplog)
    for _ in range(2):
        assert session.run(None, {"x": x, "w": x})[0].tolist() == [2, 2]
    assert len(notices(caplog)) == 1


def test_what_both_refuse_changes_nothing(caplog):
    with pytest.raises(InvalidProtobuf):
        ort.InferenceSession(b"<html>")
    session = ort.InferenceSession(models.FIXED)
    with pytest.raises(InvalidArgument):
        session.run(None, {"x": X, "z": X})
    assert session._net is not None and not notices(caplog)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_only_it_has_goes_there(caplog, monkeypatch):
    names = ["CUDAExecutionProvider", providers.CPU]
    assert ort.InferenceSession(models.FIXED, providers=ort.get_available_providers())._net is not None
    monkeypatch.setattr(providers, "get_available_providers", lambda: names)
    assert ort.InferenceSession(models.FIXED, providers=names[::-1])._net is not None
    assert np.array_equal(ort.InferenceSession(models.FIXED, providers=names).run(None, {"x": X})[0], -X)
    [notice] = notices(caplog)
    assert "CUDAExecutionProvider" in notice
