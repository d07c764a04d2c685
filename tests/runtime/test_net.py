"""What `Net` accepts, refuses and gives back."""

import gc
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import atoll
from atoll import InputError, logs
from tests.runtime import graphs
from tests.runtime.fakes import until
from tests.runtime.graphs import floats

X, Y = floats(2, 3, seed=1), floats(2, 3, seed=2)


@pytest.fixture(params=[None, ["reference"]], ids=["default", "reference"])
def compile_(request):
    return lambda graph, **options: atoll.compile(graph, devices=request.param, **options)


@pytest.fixture(params=[0, 20], ids=["cold", "warm"])
def net(request, compile_):
    """A warm net takes the short way round the checks."""
    net = compile_(graphs.sum_and_difference())
    for _ in range(request.param):
        net.run(X, Y)
    return net


def check(results, x=X, y=Y):
    assert type(results) is list
    for result, wanted in zip(results, (x + y, x - y), strict=True):
        assert_array_equal(result, wanted, strict=True)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    moved[...] = array
    return moved


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def test_inputs_go_in_order_or_by_name(net):
    check(net.run(X, Y))
    check(net.run({"y": Y, "x": X}))
    check(net.submit({"y": Y, "x": X}).result())


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        strided,
        swapped,
        misaligned,
        read_only,
        memoryview,
        np.ndarray.tolist,
        np.ma.array,
        list,
    ],
)
def test_any_layout_gives_the_same_result(net, form):
    check(net.run(form(X), Y))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((X,), r"takes 2 inputs \('x', 'y'\), but got 1"),
        (([X, Y],), r"run\(\*arrays\)"),
        ((X, Y, Y), "but got 3"),
        (({"x": X},), "no array is given for 'y'"),
        (({"x": X, "y": Y, "z": Y},), "no input named 'z'; it has 'x', 'y'"),
        ((X, Y.astype(np.float64)), "'y' needs float32, but got float64.*astype"),
        ((X, Y.view(np.int32)), "'y' needs float32, but got int32"),
        ((X.T, Y), r"needs shape \(2, 3\), but got \(3, 2\); transpose"),
        ((X.ravel(), Y), r"but got \(6,\)"),
        ((X, None), "but got NoneType"),
        ((X, "y.npy"), "but got str"),
        ((X, [[1.0], [1.0, 2.0]]), "needs a NumPy array"),
    ],
)
def test_a_wrong_input_is_one_clear_error(net, inputs, words):
    for call in (net.run, net.submit, net.stream().run):
        with pytest.raises(InputError, match=words):
            call(*inputs)
    check(net.run(X, Y))


def test_a_float_image_is_never_cast_to_a_quantized_input(compile_):
    net = compile_(graphs.quantized_relu())
    image = np.full((1, 4, 4, 3), 3.0, np.float32)
    for given in (image, image.tolist()):
        with pytest.raises(InputError, match=r"quantize\(x\)"):
            net.run(given)
    with pytest.raises(InputError, match="needs uint8"):
        net.run(np.full((1, 4, 4, 3), 256).tolist())
    stored = net.inputs[0].quantize(image)
    with pytest.raises(InputError, match=r"x\[None\]"):
        net.run(stored[0])
    with pytest.raises(InputError, match="list of one"):
        net.run([stored])
    assert_array_equal(net.outputs[0].dequantize(net.run(stored)[0]), image, strict=True)


def test_quantize_rounds_and_clamps():
    [port] = atoll.compile(graphs.quantized_relu()).inputs
    stored = port.quantize([-1e9, -0.3, 0.2, 1, np.inf, np.nan])
    assert_array_equal(stored, np.array([0, 127, 128, 130, 255, 0], np.uint8), strict=True)
    assert_array_equal(port.dequantize(stored), [-64, -0.5, 0, 1, 63.5, -64])


def test_options_are_heeded_however_warm_the_net(net):
    check(net.run({"x": X, "y": Y}, priority="low", timeout=100))
    with pytest.raises(atoll.DeadlineError):
        net.run(X, Y, timeout=0)
    with pytest.raises(InputError, match="priority"):
        net.run(X, Y, priority="first")


def test_no_run_changes_an_input_or_an_earlier_result(net):
    x, y = X.copy(), Y.copy()
    first = net.run(x, y)
    net.run(y, x)[0][...] = 0
    check(first, x, y)
    check(first)


def test_many_threads_get_their_own_answers(net):
    def client(seed):
        x = floats(2, 3, seed=seed)
        for _ in range(50):
            check(net.run(x, Y), x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))


def test_out_is_filled_and_returned(net):
    out = [net.allocate("sum"), net.allocate(net.outputs[1])]
    assert all(array.ctypes.data % 64 == 0 for array in out)
    results = net.run(X, Y, out=out)
    assert results[0] is out[0] and results[1] is out[1]
    check(out)
    check(net.run(Y, X, out=[None, out[1]]), Y, X)
    assert net.run(X, Y, out={"sum": out[0]})[0] is out[0]


@pytest.mark.parametrize("form", [np.asfortranarray, strided, misaligned])
def test_out_may_have_any_layout(net, form):
    out = [form(np.zeros_like(X)), np.zeros_like(X)]
    net.run(X, Y, out=out)
    check(out)


def test_out_may_be_an_input(net):
    x, y = X.copy(), Y.copy()
    net.run(x, y, out=[x, y])
    check([x, y])


def test_a_dict_of_dicts_is_refused(compile_):
    net = compile_(graphs.quantized_relu())
    image = net.allocate("image")
    for _ in range(20):
        net.run(image)
    with pytest.raises(InputError, match="but got dict"):
        net.run({"image": {"image": image}})


def test_a_wrong_out_is_refused_and_left_alone(net):
    good = np.zeros((3, 3), np.float32)
    for out, words in [
        ([good[:1], None], r"too small.*needs shape \(2, 3\)"),
        ([good, None], "does not fit"),
        ([good[:2], good[1:]], "overlaps"),
        ([good[:2], read_only(X)], "read-only"),
        ([good[:2], X.astype(np.float64)], "must be an array of float32"),
        ([good[:2]], "for each output"),
        (good[:2], "list of arrays"),
    ]:
        with pytest.raises(InputError, match=words):
            net.run(X, Y, out=out)
    assert not good.any()


def test_ports_name_the_steps_that_touch_them(net):
    [step] = net.plan
    assert step.operators == ("ADD", "SUB") and not net.plan.dynamic
    assert str(net.plan) == f"0. {step.device}: ADD, SUB ({step.reason})"
    assert net.inputs[1].roles == ((0, step.device, "input", 1),)
    assert net.outputs[0].steps == (0,) and net.outputs[0].alignment % 64 == 0


def test_programs_for_new_shapes_are_kept_in_a_bounded_cache(compile_, monkeypatch):
    net = compile_(graphs.sum_and_difference((None, 3), maximum=(8, 3)), max_shapes=2)
    compiled, original = [], net._load

    def load(*given):
        instance = original(*given)
        compiled.append(instance.shapes[0][0])
        return instance

    monkeypatch.setattr(net, "_load", load)
    for rows in (1, 1, 1, 2, 8, 1, 0, 1, 2):
        x = floats(rows, 3)
        check(net.run(x, x + 1), x, x + 1)
    # On the cpu, the second shape brings a program with room for all.
    assert compiled == ([1, 2, 0, 2] if net.plan[0].device == "reference" else [1, 8, 0, 8])
    with pytest.raises(InputError, match=r"at most shape \(8, 3\)"):
        net.run(floats(9, 3), floats(9, 3))
    with pytest.raises(InputError, match=r"needs shape \(any, 3\)"):
        net.run(floats(2, 4), floats(2, 4))
    with pytest.raises(InputError):
        net.run(floats(2, 3), floats(3, 3))


def test_a_buffer_for_the_largest_shape_serves_smaller_ones(compile_):
    net = compile_(graphs.sum_and_difference((None, 3), maximum=(8, 3)))
    room = net.allocate("sum")
    check(net.run(X, Y, out=[room, None]))
    assert_array_equal(room[:2], X + Y)


def test_an_output_whose_size_depends_on_the_data(compile_):
    net = compile_(graphs.positions_of_positives())
    assert net.plan.dynamic and net.outputs[0].dynamic
    for values, wanted in [([1, 0, 0, 1, 0, 1], [0, 3, 5]), ([0] * 6, []), ([0, 1, 0, 0, 0, 0], [1])] * 3:
        [found] = net.run(np.array(values, np.float32))
        assert found.shape == (len(wanted), 1) and found.ravel().tolist() == wanted
    with pytest.raises(InputError, match="shape="):
        net.allocate("positions")
    room = net.allocate("positions", (4, 1))
    [found] = net.run([0, 1, 1, 0, 0, 0], out=[room])
    assert found.tolist() == [[1], [2]] and np.shares_memory(found, room)
    with pytest.raises(InputError, match=r"too small.*\(6, 1\)"):
        net.run([1] * 6, out=[room])


def test_a_net_pickles_with_its_state(compile_):
    net = compile_(graphs.running_sum())
    ones = np.ones((1, 3), np.float32)
    net.run(ones)
    twin = pickle.loads(pickle.dumps(net))
    assert twin.run(ones)[0][0, 0] == net.run(ones)[0][0, 0] == 2


def test_a_saved_net_runs(net, tmp_path):
    net.save(tmp_path / "net.atoll")
    check(atoll.compile(tmp_path / "net.atoll").run(X, Y))


def test_a_closed_net_says_so(net):
    stream = net.stream()
    for _ in range(20):
        results = stream.run(X, Y)
    with net:
        pass
    for call in (net.run, net.submit, net.profile, stream.run):
        with pytest.raises(InputError, match="closed"):
            call(X, Y)
    check(results)


def test_closing_under_running_threads_gives_no_wrong_answer(compile_):
    net, x = compile_(graphs.convolutions(4, 32)), floats(1, 32, 32, 32)
    [wanted], answers = net.run(x), []

    def client():
        with pytest.raises(InputError, match="closed"):
            while True:
                answers.append(np.array_equal(net.run(x)[0], wanted))

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        until(lambda: len(answers) > 6)
        net.close()
    assert [future.result() for future in clients] == [None] * 3 and all(answers)


@pytest.mark.parametrize("graph", [graphs.sum_and_difference, graphs.running_sum])
def test_dropping_a_net_needs_no_collector(compile_, graph):
    net = compile_(graph())
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            net.run(*(net.allocate(port) for port in net.inputs))
        net.profile()
        alive = [weakref.ref(item) for item in (net._source, net._first.programs[0])]
        del net
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_the_profile_counts_each_of_the_models_nodes(compile_):
    b = atoll.Builder()
    folded = b.relu(b.constant(floats(8, 8)), name="folded\x1b[2J")
    net = compile_(b.build(b.relu(b.add(b.matmul(b.input("x", (8, 8)), folded), 1.0))))
    profile = net.profile(floats(8, 8), runs=3)
    assert [(counter.node, counter.operator, counter.executions) for counter in profile] == [
        (0, "RELU", 0),
        (1, "BATCH_MATMUL", 3),
        (2, "ADD", 3),
        (3, "RELU", 3),
    ]
    assert 0 < sum(counter.seconds for counter in profile) <= 3 * profile.seconds * 1.001
    assert all(counter.seconds == 0 for counter in profile if 1 in counter.fused_with)
    assert "BATCH_MATMUL" in str(profile) and "\x1b" not in str(profile)


def test_profiling_leaves_the_state_alone(compile_):
    net = compile_(graphs.running_sum())
    net.profile([[1, 1, 1]])
    assert net.run([[1, 2, 3]])[0].tolist() == [[1, 2, 3]]


def test_verbosity_is_for_one_net_or_the_process(caplog, monkeypatch):
    monkeypatch.setattr(logs, "_verbosity", None)
    graph = graphs.sum_and_difference()

    def logged(**options):
        caplog.clear()
        atoll.compile(graph, **options).run(X, Y)
        return [record.getMessage().split()[0] for record in caplog.records if record.name == "atoll.runtime"]

    try:
        assert logged(verbosity=2) == ["plan", "request:"]
        assert logged() == []
        atoll.set_verbosity(1)
        assert logged() == ["plan"]
        assert logged(verbosity=0) == []
    finally:
        logging.getLogger("atoll").setLevel(logging.NOTSET)
