"""When a net compiles for shapes that vary, and what it keeps."""

import threading
from unittest import mock

import numpy as np
import pytest

import atoll
from atoll.compiler import steps
from atoll.devices.cpu.generating import generator
from atoll.formats.tflite import write
from atoll.tflite import Interpreter
from tests.passes.varying import weights

WEIGHTS = weights(96, 64)


def dense(shape=(1, None, 64)):
    b = atoll.Builder()
    return b.build(b.fully_connected(b.input("x", shape), WEIGHTS))


def counting():
    b = atoll.Builder()
    return b.build(b.multiply(b.node("RANGE", 0, b.input("count", (), "int32"), 1), 2))


@pytest.fixture
def compiles():
    with mock.patch.object(steps, "compile_steps", side_effect=steps.compile_steps) as spy:
        yield spy


def check(result, x):
    np.testing.assert_allclose(result, x @ WEIGHTS.T, atol=1e-5)


def test_a_hundred_lengths_compile_three_times_and_share_their_weights(compiles, tmp_path):
    lengths = np.random.default_rng(0).integers(4, 65, 100)
    for _ in ("cold", "warm"):
        net = atoll.compile(dense(), cache=tmp_path / "cache")
        for length in lengths:
            check(net.run(x := weights(1, length, 64))[0], x)
        assert compiles.call_count == 3
    plans = [net._opened().plan, *(each.plan for _, each in net._variants()._kept)]
    assert len({plan[0].artifact.sections["weights0"].tobytes() for plan in plans}) == 1


def test_the_drop_in_packs_a_sequence_models_weights_one_way():
    interpreter = Interpreter(model_content=bytes(write(dense())))
    for length in (2, 50):
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], (1, length, 64))
        interpreter.allocate_tensors()
        interpreter.invoke()
    net = interpreter._latest.net
    first, second = net._opened().plan, net._variants()._kept[0][1].plan
    assert (
        first[0].artifact.sections["weights0"].tobytes() == second[0].artifact.sections["weights0"].tobytes()
    )


def test_a_length_past_the_capacity_at_least_doubles_it(compiles):
    net = atoll.compile(dense(), cache=False)
    for length in (5, 6, 65, 128, 7):
        check(net.run(x := weights(1, length, 64))[0], x)
    assert compiles.call_count == 4


def test_the_drop_in_resizes_even_a_fixed_size_without_compiling(compiles):
    interpreter = Interpreter(model_content=bytes(write(dense((1, 64)))))
    [given], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    for rows in (3, 9, 1, 30, 2, 9):
        interpreter.resize_tensor_input(given["index"], (rows, 64))
        interpreter.allocate_tensors()
        assert interpreter.get_output_details()[0]["shape"].tolist() == [rows, 96]
        interpreter.set_tensor(given["index"], x := weights(rows, 64))
        interpreter.invoke()
        check(interpreter.get_tensor(result["index"]), x)
    assert compiles.call_count <= 2


def test_every_way_to_run_takes_a_live_size():
    net = atoll.compile(dense(), cache=False)
    net.run(weights(1, 1, 64))
    x, out = weights(1, 7, 64), np.zeros(1000, np.float32)
    [result] = net.run(x, out=[out])
    assert np.shares_memory(result, out)
    for [each] in ([result], net.submit(x).result(), net.stream().run(x)):
        check(each, x)
    assert net.profile(x, runs=1)[0].executions == 1


def test_compiling_goes_on_after_a_deadline_and_only_once(compiles):
    net, go, x = atoll.compile(dense(), cache=False), threading.Event(), weights(1, 5, 64)

    def slowly(*arguments, generate=generator.generate):
        assert go.wait(60)
        return generate(*arguments)

    with mock.patch.object(generator, "generate", slowly):
        for _ in range(3):
            with pytest.raises(atoll.DeadlineError):
                net.run(x, timeout=0.01)
        go.set()
        check(net.run(x, timeout=60)[0], x)
    assert compiles.call_count == 2


def test_the_error_of_a_compile_reaches_a_caller_with_a_deadline():
    b = atoll.Builder()
    net = atoll.compile(b.build(b.add(b.input("x", (None,)), np.float32([1, 2, 3]))), cache=False)
    with pytest.raises(atoll.InputError, match="broadcast"):
        net.run(np.zeros(2, np.float32), timeout=60)


def test_room_for_a_size_from_the_data_grows_and_is_charged_first(compiles):
    net, charges = atoll.compile(counting(), devices=["cpu"], cache=False), []
    for count in (5, 0, 64, 5000, 3):
        request = net._request(None, None)
        request.reserve = lambda nbytes: charges.append((nbytes, compiles.call_count))
        [result] = net._serve(net._seat, [np.array(count, np.int32)], None, request)
        np.testing.assert_array_equal(result, np.arange(count) * 2)
    assert compiles.call_count == 2
    assert charges[0][0] >= 4 * 5000
    assert charges[0][1] == 1


@pytest.mark.parametrize(("count", "message"), [(2**31 - 1, "the limit is"), (-1, "do not lead")])
def test_a_size_from_the_data_that_cannot_be_is_refused(count, message):
    net = atoll.compile(counting(), cache=False)
    with pytest.raises(atoll.InputError, match=message):
        net.run(count)
    assert net.run(2)[0].tolist() == [0, 2]
