"""After Ctrl-C in any call of the drop-ins, the next call is right."""

import itertools
import threading

import numpy as np
import pytest

from atoll.coral.pipeline.pipelined_model_runner import PipelinedModelRunner
from atoll.tflite import Interpreter
from tests.coral.test_coral import segments
from tests.ctrl_c import ROUNDS, interruptions
from tests.edgetpu.simulator import eventually
from tests.tflite import models

pytestmark = pytest.mark.parametrize("rounds", ROUNDS)


def test_resizing_allocating_setting_and_invoking(rounds):
    def answer(interpreter, rows, value):
        x, offset = (details["index"] for details in interpreter.get_input_details())
        interpreter.resize_tensor_input(x, [rows, 4])
        interpreter.allocate_tensors()
        interpreter.set_tensor(x, np.full((rows, 4), value, np.float32))
        interpreter.tensor(offset)()[...] = value
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist()

    interpreter = Interpreter(model_content=models.dense())
    right = {case: answer(interpreter, *case) for case in itertools.product((1, 2), (0.25, 0.5, 0.75))}
    cases = itertools.cycle(sorted(right, key=lambda case: case[1]))

    def work():
        case = next(cases)
        assert answer(interpreter, *case) == right[case]

    for _ in interruptions(work, rounds):
        work()


def test_signatures_that_share_a_variable(rounds):
    interpreter, values = Interpreter(model_content=models.counter()), itertools.cycle(range(100))
    add, store, read = map(interpreter.get_signature_runner, ("add", "store", "read"))

    def work():
        x = np.full(2, value := next(values), np.float32)
        store(x=x)
        add(x=x)
        rows = 1 + value % 2
        assert read(x=np.ones((rows, 2), np.float32))["y"].tolist() == [[value * value + value] * 2] * rows

    work()
    for _ in interruptions(work, rounds):
        work()


def test_the_first_read_of_an_inner_tensor(rounds):
    model, made = models.dense(), []
    details = Interpreter(model_content=model).get_tensor_details()
    [inner] = [each["index"] for each in details if each["name"] == "hidden0"]

    def invoked():
        interpreter = Interpreter(model_content=model)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.ones((1, 4), np.float32))
        interpreter.invoke()
        return interpreter

    right = invoked().get_tensor(inner).tolist()
    assert np.any(right)

    def work():
        made[:] = [invoked()]
        assert made[0].get_tensor(inner).tolist() == right

    for _ in interruptions(work, rounds):
        assert made[0].get_tensor(inner).tolist() == right


def test_a_pipeline(rounds):
    runner, values = PipelinedModelRunner(segments()), itertools.cycle(range(50))
    runner.set_input_queue_size(2)

    def work():
        runner.push({"x": np.int32([x := next(values)])})
        while (y := runner.pop()["y"][0]) != 21 * x:  # Those of interrupted calls come first.
            assert y % 21 == 0

    for _ in interruptions(work, rounds):
        work()
    runner.push({})
    assert runner.pop() is None


def test_making_pipelines_leaves_no_threads(rounds):
    interpreters, before = segments(), set(threading.enumerate())
    assert len(list(interruptions(lambda: PipelinedModelRunner(interpreters), rounds))) == rounds
    eventually(lambda: all(thread.name != "atoll-pipeline" for thread in set(threading.enumerate()) - before))
