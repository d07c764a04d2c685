"""What the drop-in promises beyond LiteRT's behaviour: when it compiles, and what it leaves alone."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import atoll
from atoll.tflite import Interpreter, OpResolverType, experimental, subgraph
from tests.tflite import models


@pytest.fixture
def compiles(monkeypatch):
    """The settings of each call to `atoll.compile`."""
    calls, real = [], atoll.compile

    def counted(source, **settings):
        calls.append(settings)
        return real(source, **settings)

    monkeypatch.setattr(atoll, "compile", counted)
    return calls


def invoke(interpreter, rows):
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, [rows, 4])
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, np.ones((rows, 4), np.float32))
    interpreter.invoke()


def test_only_allocation_compiles_and_one_net_serves_every_shape(compiles):
    interpreter = Interpreter(model_content=models.dense())
    interpreter.get_tensor_details()
    assert not compiles
    interpreter.allocate_tensors()
    assert len(compiles) == 1
    for rows in (1, 2, 1, 2, 3, 1):
        invoke(interpreter, rows)
    assert len(compiles) == 1


def test_reading_every_inner_tensor_costs_few_compilations(compiles):
    interpreter = Interpreter(model_content=models.dense(depth=10))
    for _ in range(2):
        invoke(interpreter, 1)
        values = [interpreter.get_tensor(details["index"]) for details in interpreter.get_tensor_details()]
    assert len(values) > 40
    assert len(compiles) == 2 + subgraph.MAX_WATCHED


def test_the_constructor_takes_its_arguments_in_order_and_any_experimental_flag(compiles, monkeypatch):
    monkeypatch.setenv("ATOLL_PRIORITY", "low")
    resolver = experimental.OpResolverType(3)
    assert resolver is OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    invoke(Interpreter(None, models.dense(), None, 2, resolver, True, False, experimental_next=True), 1)
    assert compiles == [{"threads": 2, "priority": "low"}]


def test_a_big_endian_value_keeps_its_meaning():
    interpreter = Interpreter(model_content=models.echo())
    interpreter.allocate_tensors()
    interpreter.set_tensor(index := interpreter.get_input_details()[0]["index"], np.array([1, 2], ">f4"))
    assert interpreter.get_tensor(index).tolist() == [1, 2]


def test_dropping_an_interpreter_releases_it_at_once():
    gc.disable()
    try:
        interpreter = Interpreter(model_content=models.dense())
        invoke(interpreter, 1)
        source = weakref.ref(interpreter._model.source)
        del interpreter
        assert source() is None
    finally:
        gc.enable()


def test_a_loop_has_no_time_limit(compiles):
    Interpreter(model_content=models.loop()).allocate_tensors()
    assert compiles[0].get("loop_timeout") is None


def test_a_warm_start_imports_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE_DIR", str(tmp_path / "cache"))
    (path := tmp_path / "model.tflite").write_bytes(models.recurrent())
    program = f"""
import sys
from atoll.tflite import Interpreter
interpreter = Interpreter({str(path)!r})
interpreter.allocate_tensors()
interpreter.invoke()
interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
interpreter.get_input_details(), interpreter.get_signature_list(), interpreter.reset_all_variables()
heavy = "atoll.graph atoll.formats atoll.operators llvmlite flatbuffers zmq logging".split()
print([name for name in heavy if name in sys.modules])
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2))
    assert "llvmlite" in cold
    assert warm.strip() == "[]"
