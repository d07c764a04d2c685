"""Recurrent operators against LiteRT, over consecutive runs so that their state counts too."""

import numpy as np
import pytest

import atoll
from atoll.graph import Quantization, Tensor
from atoll.operators import lookup, scans
from atoll.operators.arithmetic import NUMPY
from atoll.passes.order import specialise
from tests.running import assert_same, in_litert, noise, on_defaults, on_reference, operators_of

BATCH, STEPS, DEPTH, UNITS = 2, 4, 5, 6

# LiteRT's recurrent kernels quantize activations by other roundings than its matrix products, which atoll
# follows. So with dynamic-range weights a few 1/255ths of the activations' range separate the two.
TOLERANCES = {"float": 2e-5, "hybrid": 0.03, "integer": 0}


class Model(atoll.Builder):
    def __init__(self, kind, steps=None, time_major=False, depth=DEPTH):
        super().__init__()
        self.kind, self.random = kind, np.random.default_rng(1)
        leading = (BATCH,) if steps is None else (steps, BATCH) if time_major else (BATCH, steps)
        types = {"dtype": "int8", "scale": 1 / 64, "zero_point": 3} if kind == "integer" else {}
        self.x = self.input("x", (*leading, depth), **types)

    def floats(self, *shape):
        return self.random.uniform(-0.5, 0.5, shape).astype(np.float32)

    def weights(self, *shape, dtype="int8"):
        values = self.floats(*shape) * self.random.uniform(0.5, 1)
        if self.kind == "float":
            return self.constant(values)
        return self.constant(values, dtype, scale=np.abs(values).max() / np.iinfo(dtype).max)

    def bias(self, count, size=4000):
        values = self.floats(count)
        return self.constant((values * size).astype(np.int32) if self.kind == "integer" else values)

    def gates(self, cifg, make, *shape, count=4, **options):
        return [None if cifg and not gate else make(*shape, **options) for gate in range(count)]

    def lstm_inputs(self, cifg=False, peephole=False, projection=False, norm=False, diagonal=False):
        """The 17 parameters, the 2 states and the 4 layer norms."""
        integer, width = self.kind == "integer", 3 if projection else UNITS
        wide = {"dtype": "int16"} if integer else {}
        parameters = [
            *self.gates(cifg, self.weights, UNITS, self.x.shape[-1]),
            *self.gates(cifg, self.weights, *((UNITS,) if diagonal else (UNITS, width))),
            *(self.gates(cifg, self.weights, UNITS, count=3, **wide) if peephole else [None] * 3),
            *self.gates(cifg, self.bias, UNITS, size=2**24 if norm else 4000),
            *([self.weights(width, UNITS), self.bias(width)] if projection else [None] * 2),
        ]
        states = [
            self.variable((BATCH, width), **self.result()),
            self.variable((BATCH, UNITS), **({"dtype": "int16", "scale": 2**-11} if integer else {})),
        ]
        make = (lambda n: self.weights(n, **wide)) if integer else (lambda n: self.floats(n) + 1)
        return parameters, states, self.gates(cifg, make, UNITS) if norm else [None] * 4

    def result(self):
        return {"dtype": "int8", "scale": 1 / 150, "zero_point": -7} if self.kind == "integer" else {}


def lstm(kind, steps=None, time_major=False, depth=DEPTH, clips=(0.0, 0.0), activation="TANH", **features):
    m = Model(kind, steps, time_major, depth)
    parameters, states, norms = m.lstm_inputs(**features)
    options = {"cell_clip": clips[0], "proj_clip": clips[1], "fused_activation_function": activation}
    if steps is not None:
        options |= {"time_major": time_major, "diagonal_recurrent_tensors": features.get("diagonal", False)}
    if kind == "integer":
        inner = Quantization.single(1 / 140, 5) if features.get("projection") else states[0].quantization
        gates = [Tensor("gate", (0,), np.dtype("int16"), Quantization.single(n * 1e-4)) for n in (2, 3, 4, 5)]
        options["intermediates"] = (*gates, Tensor("hidden", (0,), np.dtype("int8"), inner))
    name = "LSTM" if steps is None else "UNIDIRECTIONAL_SEQUENCE_LSTM"
    inputs = m.x, *parameters, *states, *norms
    return m.build(m.node(name, *inputs, asymmetric_quantize_inputs=True, **options, **m.result()))


def bidirectional(cell, kind, time_major, merge, auxiliary, steps=STEPS):
    m = Model(kind, steps, time_major)
    second = m.input("second", m.x.shape) if auxiliary else None
    if cell == "LSTM":
        forward, backward = m.lstm_inputs(peephole=True), m.lstm_inputs(peephole=True)
        inputs, count = [*forward[0], *backward[0], *forward[1], *backward[1]], 8
    else:
        inputs, count = [*rnn_inputs(m), *rnn_inputs(m)], 2
    links = [m.weights(UNITS, DEPTH) if auxiliary == "linked" else None for _ in range(count)]
    options = {"time_major": time_major, "merge_outputs": merge, "fused_activation_function": "TANH"}
    outputs = [{}] * (1 if merge else 2)
    return m.build(
        m.several(f"BIDIRECTIONAL_SEQUENCE_{cell}", m.x, *inputs, second, *links, outputs=outputs, **options)
    )


def rnn_inputs(m):
    return m.weights(UNITS, m.x.shape[-1]), m.weights(UNITS, UNITS), m.bias(UNITS), m.variable((BATCH, UNITS))


def check(graph, tolerance, runs=4):
    litert, reference, default = in_litert(graph), on_reference(graph), on_defaults(graph)
    for seed in range(runs):
        inputs = noise(graph, seed)
        wanted, got = litert.run(*inputs), reference.run(*inputs)
        assert wanted[0].any()
        assert_same(got, wanted, tolerance)
        assert_same(default.run(*inputs), got, tolerance if got[0].dtype.kind == "f" else 0)


# With both peepholes and a projection, LiteRT's integer cell gives the peepholes the wrong width.
FEATURES = {
    "plain": {},
    "coupled": {"cifg": True, "peephole": True},
    "projected": {"projection": True, "clips": (0.3, 0.06)},
    "normalised": {"norm": True, "peephole": True},
    "all": {"norm": True, "cifg": True, "projection": True},
}


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("kind", TOLERANCES)
def test_lstm_step(kind, features):
    check(lstm(kind, **FEATURES[features]), TOLERANCES[kind])


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("kind", TOLERANCES)
def test_lstm_sequence(kind, time_major):
    check(lstm(kind, STEPS, time_major, **FEATURES["projected"]), TOLERANCES[kind])


def test_integer_lstm_stays_exact_over_many_steps():
    check(lstm("integer", 20, True), 0, runs=10)


def test_integer_lstm_sums_deep_inputs_exactly():
    check(lstm("integer", depth=1300), 0)


@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1"])
def test_lstm_activations(activation):
    check(lstm("float", activation=activation), 2e-5)


def test_lstm_with_diagonal_recurrent_weights():
    check(lstm("float", STEPS, diagonal=True), 2e-5)


@pytest.mark.parametrize("kind", ["float", "uint8"])
def test_basic_lstm(kind):
    m = Model("float")
    weights, bias = m.floats(4 * UNITS, DEPTH + UNITS), m.floats(4 * UNITS)
    x, byte, state, gate = m.x, {}, {}, {}
    if kind == "uint8":
        byte = {"dtype": "uint8", "scale": 2**-7, "zero_point": 128}
        state, gate = ({"dtype": "int16", "scale": scale} for scale in (2**-11, 2**-12))
        x = m.quantize(x, **byte)
        weights = m.constant(weights, "uint8", scale=2**-8, zero_point=120)
        bias = m.constant(bias, "int32", scale=2**-15)
    inputs = x, m.variable((BATCH, UNITS), **byte), weights, bias, m.variable((BATCH, UNITS), **state)
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    graph = m.build(m.several("LSTM", *inputs, outputs=[byte, state, byte, gate], **options)[0])
    if kind == "uint8":  # LiteRT starts a uint8 state at stored zero, so this one is given to both.
        graph.inputs.append(graph.nodes[-1].input(1))
        graph.inputs[-1].variable = False
    check(graph, 2e-5 if kind == "float" else 1)


# LiteRT misplaces rows, or crashes, with several of the other combinations.
@pytest.mark.parametrize("cell", ["RNN", "LSTM"])
@pytest.mark.parametrize(
    ("kind", "time_major", "merge", "auxiliary"),
    [
        ("float", False, False, None),
        ("float", True, True, "linked"),
        ("float", True, False, "previous"),
        ("hybrid", False, False, "linked"),
    ],
)
def test_bidirectional(cell, kind, time_major, merge, auxiliary):
    check(bidirectional(cell, kind, time_major, merge, auxiliary), TOLERANCES[kind])


@pytest.mark.parametrize("cell", ["RNN", "LSTM"])
def test_batch_major_is_time_major_transposed(cell):
    graph, twin = (bidirectional(cell, "float", time_major, True, "previous") for time_major in (False, True))
    [wanted] = on_reference(twin).run(*(x.swapaxes(0, 1) for x in noise(graph)))
    assert_same(on_defaults(graph).run(*noise(graph)), [wanted.swapaxes(0, 1)], 2e-5)


def rnn(kind, steps, depth=DEPTH):
    m = Model(kind, steps, depth=depth)
    name = "RNN" if steps is None else "UNIDIRECTIONAL_SEQUENCE_RNN"
    return m.build(m.node(name, m.x, *rnn_inputs(m), fused_activation_function="RELU"))


@pytest.mark.parametrize("steps", [None, STEPS, 30])
@pytest.mark.parametrize("kind", ["float", "hybrid"])
def test_rnn(kind, steps):
    check(rnn(kind, steps), TOLERANCES[kind])


@pytest.mark.parametrize(("rank", "memory"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("kind", TOLERANCES)
def test_svdf(kind, rank, memory):
    m, filters, integer = Model(kind), UNITS * rank, kind == "integer"
    time = m.weights(filters, memory, dtype="int16" if integer else "int8")
    state = m.variable((BATCH, filters * memory), **({"dtype": "int16", "scale": 2**-12} if integer else {}))
    result = {"dtype": "int8", "scale": 0.01, "zero_point": -128} if integer else {}
    inputs = m.x, m.weights(filters, DEPTH), time, m.bias(UNITS, 2**27), state
    graph = m.build(m.node("SVDF", *inputs, rank=rank, fused_activation_function="RELU", **result))
    check(graph, 1 if integer else TOLERANCES[kind])


@pytest.mark.parametrize(
    "make",
    [
        lambda: lstm("integer", STEPS, **FEATURES["all"]),
        lambda: lstm("hybrid", STEPS, True, **FEATURES["coupled"]),
        lambda: bidirectional("LSTM", "float", False, True, "linked"),
    ],
)
def test_a_sequence_too_long_to_unroll_gives_the_same_in_a_loop(make, monkeypatch):
    graph = make()
    unrolled = on_reference(graph)
    monkeypatch.setattr(scans, "UNROLLED_STEPS", 0)
    assert "SCAN" in operators_of(specialise(graph))
    looped = on_reference(graph), atoll.compile(graph, devices=["cpu"], cache=False)
    for seed in range(3):
        wanted = unrolled.run(*noise(graph, seed))
        for net in looped:
            assert_same(net.run(*noise(graph, seed)), wanted, 1e-6)


@pytest.mark.parametrize("kind", TOLERANCES)
def test_a_sequence_that_takes_several_steps_in_a_turn(kind):
    check(lstm(kind, 29), TOLERANCES[kind])


def test_the_nodes_do_not_grow_with_the_steps():
    assert operators_of(specialise(lstm("float", 100_000))) == operators_of(specialise(lstm("float", 20)))


def test_inputs_are_projected_once_and_each_step_has_one_product():
    nodes = specialise(lstm("float", STEPS)).nodes
    shapes = [node.output.shape for node in nodes if node.operator == "FULLY_CONNECTED"]
    assert shapes == [(STEPS * BATCH, 4 * UNITS)] + [(BATCH, 4 * UNITS)] * STEPS


def test_the_state_follows_a_resized_batch():
    graph = lstm("float", STEPS)
    [x] = noise(graph)
    [both] = on_reference(graph).run(x)
    assert_same(on_reference(graph, input_shapes=[(1, STEPS, DEPTH)]).run(x[1:]), [both[1:]], 1e-6)


def test_a_sequence_whose_length_depends_on_the_data():
    m = Model("float", STEPS)
    length = m.input("length", (3,), "int32")
    x = m.node("SLICE", m.x, [0, 0, 0], length)
    x.shape, x.signature = m.x.shape, (BATCH, -1, DEPTH)
    graph = m.build(
        m.node("UNIDIRECTIONAL_SEQUENCE_RNN", x, *rnn_inputs(m), fused_activation_function="TANH")
    )
    litert, net = in_litert(graph), on_defaults(graph)
    for steps in (2, 4, 1):
        inputs = noise(graph)[0], np.array([BATCH, steps, DEPTH], np.int32)
        assert_same(net.run(*inputs), litert.run(*inputs), 2e-5)


@pytest.mark.parametrize("kind", ["float", "integer"])
@pytest.mark.parametrize("position", range(1, 24))
def test_each_tensor_of_the_wrong_shape_is_refused(kind, position):
    graph = lstm(kind, norm=True, peephole=True, projection=True)
    tensor = graph.nodes[0].input(position)
    tensor.shape, tensor.variable = (*tensor.shape[:-1], 7), False
    tensor.data = np.zeros(tensor.shape, tensor.dtype)
    with pytest.raises(atoll.ModelError, match=r"LSTM.*must have the shape"):
        specialise(graph)


def test_fixed_multiply_equals_the_64_bit_product():
    random = np.random.default_rng(0)
    a = np.append(random.integers(-(2**30), 2**30, 5000), [0, -1, 2**15, -(2**15), 2**30, -(2**31)])[:, None]
    b = np.append(random.integers(2**30, 2**31, 50), [0, 2**30, 2**31 - 1])
    got = lookup("FIXED_MULTIPLY").formula(NUMPY, a.astype(np.int32), b.astype(np.int32))
    np.testing.assert_array_equal(got, (a * b + 2**30) >> 31)
