"""State that carries from run to run."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import atoll
from atoll import DeadlineError, InputError
from tests import corpus
from tests.runtime import graphs

ONES = np.ones((1, 3), np.float32)
STEPS = np.arange(120, dtype=np.float32).reshape(40, 1, 3)


@pytest.fixture(params=[None, ["reference"]], ids=["default", "reference"])
def net(request):
    return atoll.compile(graphs.running_sum(), devices=request.param)


def total(runner):
    return runner.run(ONES)[0][0, 0]


def test_the_net_carries_state_until_it_is_reset(net):
    results = [net.run(ONES)[0] for _ in range(30)]
    assert [y[0, 0] for y in results] == list(range(1, 31))
    net.reset()
    assert total(net) == 1


def test_streams_start_fresh_and_are_independent(net):
    assert total(net) == 1
    one, other = net.stream(), net.stream()
    assert [total(one), total(one), total(other), total(net)] == [1, 2, 1, 2]
    one.reset()
    assert [total(one), total(other)] == [1, 2]


def test_state_is_copied_saved_and_restored(net):
    stream = net.stream()
    total(stream)
    saved, twin = stream.state, copy.copy(stream)
    assert [total(stream), total(stream), total(twin)] == [2, 3, 2]
    assert [value.ravel().tolist() for value in stream.previous_state.values()] == [[2, 2, 2]]
    stream.state = saved
    assert total(stream) == 2
    for wrong in ({"other": ONES}, dict.fromkeys(saved, ONES.astype(int))):
        with pytest.raises(InputError, match="state"):
            stream.state = wrong
    assert total(stream) == 3


def test_out_is_filled_even_where_it_is_the_input(net):
    x, y = ONES.copy(), net.allocate("y")
    for count in range(1, 20):
        assert net.run(x, out=[y])[0] is y and y[0, 0] == count
    assert net.run(x, out=[x])[0] is x and x[0, 0] == 20
    with pytest.raises(InputError, match="for each output"):
        net.run(ONES, out=[])
    assert total(net) == 21


def test_a_refused_run_leaves_the_state(net):
    for _ in range(10):
        total(net)
    with pytest.raises(InputError):
        net.run(ONES, ONES)
    with pytest.raises(DeadlineError):
        net.run(ONES, timeout=0)
    assert total(net) == 11


@pytest.mark.parametrize("reserve", [0, 3, 50])
@pytest.mark.parametrize("form", [np.asarray, list, lambda steps: (step for step in steps)])
def test_a_sequence_equals_its_steps_whatever_is_reserved(net, reserve, form):
    stream = net.stream(reserve)
    [first] = stream.run_sequence(form(STEPS[:25]))
    [second] = stream.run_sequence({"x": form(STEPS[25:])})
    assert_array_equal(np.concatenate([first, second]), np.cumsum(STEPS, axis=0), strict=True)
    assert stream.run_sequence(form(STEPS[:0]))[0].shape == (0, 1, 3)


def test_a_sequence_that_fails_leaves_the_state(net):
    stream = net.stream()
    total(stream)
    with pytest.raises(InputError, match="needs shape"):
        stream.run_sequence([*STEPS, ONES[0]])
    with pytest.raises(InputError, match="added first axis"):
        stream.run_sequence(ONES)
    with pytest.raises(DeadlineError):
        stream.run_sequence(iter(lambda: [[1, 1, 1]], None), timeout=0.02)
    assert total(stream) == 2


def test_sequences_must_be_equally_long():
    stream = atoll.compile(graphs.sum_and_difference((1, 3))).stream()
    with pytest.raises(InputError, match="differ in length"):
        stream.run_sequence(STEPS, STEPS[1:])


def test_outputs_of_varying_size_come_as_a_list():
    stream = atoll.compile(graphs.positions_of_positives()).stream()
    [found] = stream.run_sequence(np.tri(3, 6, dtype=np.float32))
    assert [rows.ravel().tolist() for rows in found] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_bound_call_reads_and_fills_the_same_arrays(net, stride):
    stream = net.stream()
    x, y = np.zeros((1, 3 * stride), np.float32)[:, ::stride], net.allocate("y")
    call = stream.bind([x], [y])
    for step, wanted in zip(STEPS, np.cumsum(STEPS, axis=0), strict=True):
        x[...] = step
        assert call()[0] is y
        assert_array_equal(y, wanted)
    stream.reset()
    assert_array_equal(call()[0], x)


@pytest.mark.parametrize("idle", [0, 16])
def test_a_wake_word_model_gives_the_same_by_every_route(idle):
    net = atoll.compile(corpus.model("microwakeword_okay_nabu_int8"), max_idle_workspaces=idle)
    frames = np.random.default_rng(0).integers(-128, 128, (30, *net.inputs[0].shape), np.int8)
    stream, other = net.stream(), net.stream()
    wanted = stream.run_sequence(frames)[0]
    assert_array_equal([other.run(frame, priority="low")[0] for frame in frames], wanted)
    assert_array_equal([future.result()[0] for future in [net.submit(frame) for frame in frames]], wanted)
    assert any(value.any() for value in stream.state.values())
    for name, value in stream.state.items():
        assert_array_equal(other.state[name], value)


def test_a_new_shape_never_loses_state():
    b = atoll.Builder()
    identity, zeros = np.eye(3, dtype=np.float32), np.zeros(3, np.float32)
    x, state = b.input("x", (None, 3)), b.variable((1, 3), name="total")
    net = atoll.compile(b.build(b.node("RNN", x, identity, identity, zeros, state)))
    two = np.ones((2, 3), np.float32)
    assert [net.run(two)[0][1, 0] for _ in range(2)] == [1, 2]  # Fresh state takes any shape.
    for call in (net.run, lambda x: net.submit(x).result()):
        with pytest.raises(InputError, match=r"'total'.*reset\(\)"):
            call(ONES)
    assert pickle.loads(pickle.dumps(net)).run(two)[0][1, 0] == net.run(two)[0][1, 0] == 3
    net.reset()
    assert total(net) == 1
