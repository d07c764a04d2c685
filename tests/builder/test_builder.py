import numpy as np
import pytest
from flatbuffers.flexbuffers import Loads
from hypothesis import given
from hypothesis import strategies as st

import atoll
from atoll.builder.quantization import from_range
from atoll.operators import OPERATORS
from atoll.operators.custom import UserOperator
from tests.formats.support import in_atoll, in_both, interpreter, noise


def classifier(dtype):
    b = atoll.Builder()
    span = (lambda low, high: {"range": (low, high)}) if dtype != "float32" else (lambda *_: {})
    x = b.input("x", (1, 8, 8, 3))
    y = b.quantize(x, dtype, **span(-4, 4)) if dtype != "float32" else x
    y = b.conv2d(y, noise((8, 3, 3, 3)) / 5, noise(8), padding=1, stride=2, activation="relu6", **span(0, 6))
    z = b.depthwise_conv2d(y, noise((1, 2, 2, 8)) / 4, noise(8), padding="SAME_CAFFE", **span(-6, 6))
    y = b.concatenate([b.add(y, z, **span(-6, 12)), b.multiply(z, -0.5, **span(-3, 3))], **span(-6, 12))
    y = b.fully_connected(b.mean(y, (1, 2)), noise((5, 16)) / 8, noise(5), **span(-6, 6))
    outputs = [y, b.softmax(y), b.tanh(y), b.sigmoid(y)]
    return b.build([b.dequantize(each) for each in outputs] if dtype != "float32" else outputs)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_real_weights_are_quantized_to_suit_the_input(dtype):
    x = noise((1, 8, 8, 3))
    wanted, graph = in_both(classifier("float32"), x), classifier(dtype)
    runner = interpreter(graph).get_signature_runner()
    theirs = runner(x=x)
    for tensor, ours, real in zip(graph.outputs, in_atoll(graph, x), wanted, strict=True):
        np.testing.assert_allclose(ours, real, atol=0.1)
        np.testing.assert_allclose(ours, theirs[tensor.name], atol=12 / 255 + 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_tiny_weights_leave_room_for_their_bias(dtype):
    b = atoll.Builder()
    x = b.input("x", (1, 2), dtype, range=(0, 1))
    y = b.fully_connected(x, [[1e-12, 0], [0, 0]], [0.5, 0.25], range=(0, 1))
    [result] = in_atoll(b.build(b.dequantize(y)), noise((1, 2), dtype))
    np.testing.assert_allclose(result, [[0.5, 0.25]], atol=1 / 255)


def test_several_inputs_and_named_outputs(tmp_path):
    b = atoll.Builder()
    left, right = b.input("left", (2, 3)), b.input("right", (3, 4))
    product = b.matmul(left, right)
    values, places = b.several("TOPK_V2", product, 2)
    halves = b.split(b.subtract(1, b.divide(product, 2)), 2)
    b.relu(product)  # Nothing reads this, so it is left out.
    graph = b.build({"values": values, "places": places, "half": halves[1], "same": left})
    graph.save(tmp_path / "model.tflite")
    assert "RELU" not in [node.operator for node in graph.nodes]

    x, y = noise((2, 3)), noise((3, 4))
    named = interpreter((tmp_path / "model.tflite").read_bytes()).get_signature_runner()(left=x, right=y)
    np.testing.assert_array_equal(named["places"], np.argsort(-(x @ y))[:, :2])
    np.testing.assert_allclose(named["half"], 1 - (x @ y)[:, 2:] / 2, atol=1e-6)
    np.testing.assert_array_equal(named["same"], x)
    in_both(graph, x, y)


CASES = {
    "comparison": lambda b, x: b.node("SELECT_V2", b.node("LESS", x, 0.0), x, 2.0),
    "broadcast": lambda b, x: b.node("BROADCAST_TO", x, [2, 4, 6, 3]),
    "argmax": lambda b, x: b.argmax(x, 1),
    "wide argmax": lambda b, x: b.argmax(x, dtype="int64"),
    "one hot": lambda b, x: b.node("ONE_HOT", b.argmax(x), 3, 1.0, 0.0, axis=-1),
    "cast": lambda b, x: b.cast(x, "int32"),
    "where": lambda b, x: b.node("WHERE", b.node("GREATER", x, 0.0)),
    "unpack": lambda b, x: b.several("UNPACK", x, num=3, axis=3)[2],
    "pack": lambda b, x: b.node("PACK", x, x, axis=1),
    "moves": lambda b, x: b.gather(b.reshape(b.transpose(x, (0, 3, 1, 2)), (3, -1)), [2, 0]),
    "sum": lambda b, x: b.sum(b.relu6(x), keep_dims=True),
    "bilinear": lambda b, x: b.resize(x, (8, 9)),
    "nearest": lambda b, x: b.resize(x, 5, "nearest", align_corners=True),
    "groups": lambda b, x: b.conv2d(x, noise((6, 3, 3, 1))),
    "multiplier": lambda b, x: b.depthwise_conv2d(x, noise((1, 3, 3, 6))),
    "last axis": lambda b, x: b.fully_connected(x, noise((5, 3))),
    "attribute": lambda b, x: b.node("LEAKY_RELU", x, alpha=0.25),
    "defaults": lambda b, x: b.node("SOFTMAX", x),
    "computed shape": lambda b, x: b.reshape(b.node("FILL", b.node("SHAPE", x), 2.0), [-1]),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_have_the_type_and_shape_that_a_run_gives(case):
    b = atoll.Builder()
    y = CASES[case](b, b.input("x", (1, 4, 6, 3)))
    [result] = in_both(b.build(y), noise((1, 4, 6, 3)))
    assert result.dtype == y.dtype
    assert y.dynamic if case == "where" else result.shape == y.shape


def test_a_loop_takes_built_graphs():
    def part(make):
        b = atoll.Builder()
        return b.build(make(b, b.input("n", [], "int32"), b.input("x", [2])))

    condition = part(lambda b, n, x: b.node("GREATER", n, 0))
    body = part(lambda b, n, x: [b.subtract(n, 1), b.multiply(x, 2)])
    graph = part(lambda b, n, x: b.several("WHILE", n, x, cond_subgraph=condition, body_subgraph=body)[1])
    assert in_both(graph, np.array(3, np.int32), np.float32([1, 5]))[0].tolist() == [8, 40]


def test_a_variable_keeps_state_between_runs():
    b = atoll.Builder()
    x = b.input("x", (1, 1))
    y = b.node("RNN", x, [[1.0]], [[1.0]], [0.0], b.variable((1, 1)), fused_activation_function="NONE")
    net = atoll.compile(b.build(y), devices=["reference"], cache=False)
    assert [net.run(np.float32([[2]]))[0].item() for _ in range(3)] == [2, 4, 6]


def test_resource_variables_are_kept_though_no_output_needs_them():
    b = atoll.Builder()
    x, handle = b.input("x", [2]), b.node("VAR_HANDLE", shared_name="last")
    start = atoll.Builder()
    start.several("ASSIGN_VARIABLE", start.node("VAR_HANDLE", shared_name="last"), [7.0, 8.0])
    b.several("CALL_ONCE", init_subgraph=start.build([]))
    last = b.node("READ_VARIABLE", handle, shape=[2])
    b.several("ASSIGN_VARIABLE", handle, x)
    graph = b.build(last)
    assert in_both(graph, np.float32([1, 2]))[0].tolist() == [7, 8]
    net = atoll.compile(graph, devices=["reference"], cache=False)
    assert [net.run(np.float32([1, 2]))[0].tolist() for _ in range(2)] == [[7, 8], [1, 2]]


def test_a_custom_operator_gets_its_attributes_as_options(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Gain", UserOperator(lambda x, options: x * Loads(options)["gain"], None))
    b = atoll.Builder()
    graph = b.build(b.node("Gain", b.input("x", [2]), gain=3))
    assert in_atoll(graph, np.float32([1, 2]))[0].tolist() == [3, 6]


def test_a_dynamic_dimension_takes_any_size_up_to_its_maximum(tmp_path):
    b = atoll.Builder()
    y = b.fully_connected(b.input("x", (None, 4), maximum=(8, 4)), np.ones((2, 4)))
    assert y.signature == (-1, 2)
    b.build(y).save(tmp_path / "model.tflite")
    for source in (b.build(y), tmp_path / "model.tflite"):
        net = atoll.compile(source, devices=["reference"])
        for rows in (1, 5, 8):
            assert net.run(np.ones((rows, 4), np.float32))[0].tolist() == [[4, 4]] * rows
        with pytest.raises(atoll.InputError, match="8"):
            net.run(np.ones((9, 4), np.float32))


def test_constants_are_copied_and_graphs_are_independent():
    b, offset = atoll.Builder(), np.float32([1, 2])
    y = b.add(b.input("x", [2]), offset)
    offset[:] = 0
    first, second = b.build({"first": y}), b.build({"second": b.relu(y)})
    assert (first.outputs[0].name, len(first.nodes), len(second.nodes)) == ("first", 1, 2)
    assert in_atoll(first, np.float32([0, 0]))[0].tolist() == [1, 2]


def test_constants_are_quantized_unless_they_are_integers():
    b = atoll.Builder()
    assert b.constant([0.5, -1.0, 99.0], "int8", scale=0.5, zero_point=3).data.tolist() == [4, 1, 127]
    assert b.constant([1, -1], "int8", scale=0.5, zero_point=3).data.tolist() == [1, -1]
    assert b.constant([[1.0, 1.0]], "int8", scale=[0.5, 0.25], axis=-1).data.tolist() == [[2, 4]]


@given(st.floats(-100, 100, width=16), st.floats(-100, 100, width=16), st.sampled_from(["int8", "uint8"]))
def test_a_range_grows_as_little_as_makes_zero_exact(a, b, dtype):
    low, high = min(a, b, 0), max(a, b, 0)
    quantization = from_range(min(a, b), max(a, b), np.dtype(dtype))
    scale, below = quantization.scales[0] * (1 + 1e-6), quantization.zero_points[0] - np.iinfo(dtype).min
    assert -below * scale <= low and high <= (255 - below) * scale
    finer = scale * (1 - 1e-5)
    assert low == high or not any(-n * finer <= low and high <= (255 - n) * finer for n in range(256))


MISTAKES = [
    (lambda b, x, q: b.node("CONV2D", x), "no operator 'CONV2D'"),
    (lambda b, x, q: b.node("SOFTMAX", x, betta=1), "no attribute 'betta'; it has beta"),
    (lambda b, x, q: b.node("SOFTMAX", x, beta="one"), "beta must be of type float"),
    (lambda b, x, q: b.node("ADD", x), "at least 2 inputs"),
    (lambda b, x, q: b.node("ADD", x, q), "ADD"),
    (lambda b, x, q: b.node("TOPK_V2", x, 1), "2 outputs"),
    (lambda b, x, q: b.node("ARG_MAX", x, 0, output_type="long-ish"), "'long-ish' is not a tensor type"),
    (lambda b, x, q: b.node("IF", True, x), "then_subgraph"),
    (lambda b, x, q: b.add(x, np.ones(5)), "ADD"),
    (lambda b, x, q: b.add(x, x, activation="swish"), "must be NONE or RELU"),
    (lambda b, x, q: b.add(q, q), "needs its result's range"),
    (lambda b, x, q: b.add(x, atoll.Builder().input("x", x.shape)), "another builder"),
    (lambda b, x, q: b.add(x, "one"), "array of numbers"),
    (lambda b, x, q: b.relu(x, shape=[3]), r"not the shape \[3\]"),
    (lambda b, x, q: b.several("RELU", x, outputs=[{"type": "int8"}]), "no option 'type'"),
    (lambda b, x, q: b.relu(x, name="x"), "no other tensor has"),
    (lambda b, x, q: b.relu(x, range=(0, 1)), "only integers are quantized"),
    (lambda b, x, q: b.quantize(x), "needs its result's range"),
    (lambda b, x, q: b.quantize(x, scale=0.0), "scale"),
    (lambda b, x, q: b.quantize(x, scale=1, zero_point=200), "zero point"),
    (lambda b, x, q: b.quantize(x, range=(1, -1)), "the lower first"),
    (lambda b, x, q: b.quantize(x, scale=1, range=(0, 1)), "either"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 3, 3, 2))), "CONV_2D"),
    (lambda b, x, q: b.conv2d(x, np.ones((3, 3))), "4 dimensions"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 3, 3, 3)), [1.0]), r"bias must have shape \[2\]"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 5, 5, 3)), padding="VALID"), "no window of 5"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 1, 1, 3)), stride=5, padding="NA"), "no window"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 3, 3, 3)), stride=0), "at least 1"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 3, 3, 3)), padding="MIRROR_REFLECT"), "call that first"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 3, 3, 3)), padding="FULL"), "one of SAME, VALID"),
    (lambda b, x, q: b.conv2d(x, np.ones((2, 3, 3, 3)), padding=(1, 2, 3)), "top, bottom"),
    (lambda b, x, q: b.conv2d(q, np.full((1, 1, 1, 3), np.nan), range=(0, 1)), "finite"),
    (
        lambda b, x, q: b.fully_connected(q, b.constant([[1] * 3], "int8", scale=1), [1e12]),
        "bias does not fit",
    ),
    (lambda b, x, q: b.max_pool2d(x, 2, padding=2), "less than the window"),
    (lambda b, x, q: b.fully_connected(x, np.ones((2, 4))), "take 4 inputs"),
    (lambda b, x, q: b.concatenate([q, b.softmax(q)]), "quantized differently"),
    (lambda b, x, q: b.pad(x, [(0, 0), (4, 0), (0, 0), (0, 0)], "MIRROR_REFLECT"), "MIRROR_PAD"),
    (lambda b, x, q: b.pad(x, [(0, 0)] * 4, "SAME"), "the mode must be"),
    (lambda b, x, q: b.reshape(x, (5, -1)), "RESHAPE"),
    (lambda b, x, q: b.constant([300], "int8"), "not all int8"),
    (lambda b, x, q: b.constant([1.0, 2.0], "int8", scale=[1, 1, 1]), "3 scales"),
    (lambda b, x, q: b.input("y", (2, 1.5)), "whole numbers"),
    (lambda b, x, q: b.input("y", [2], "float99"), "not a tensor type"),
    (lambda b, x, q: b.input("y", (None, 4), maximum=(8, 5)), "fixed sizes"),
    (lambda b, x, q: b.input("y", (1 << 20, 1 << 20)), "limit"),
    (lambda b, x, q: b.build({"x": b.relu(x)}), "is taken"),
    (lambda b, x, q: b.build([]), "at least one output"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_is_reported_at_its_call_and_leaves_no_trace(mistake, message):
    b = atoll.Builder()
    x, q = b.input("x", (1, 4, 4, 3)), b.input("q", (1, 4, 4, 3), "int8", range=(-1, 1))
    with pytest.raises(atoll.ModelError, match=message):
        mistake(b, x, q)
    assert [node.operator for node in b.build(b.relu(x)).nodes] == ["RELU"]
