import numpy as np
import pytest

import atoll
from atoll.formats.tflite import write
from atoll.graph import Signature
from atoll.passes import tracer
from atoll.passes.order import specialise
from tests import corpus
from tests.passes.support import checked_passes
from tests.running import assert_same, in_litert, on_defaults, on_reference, operators_of

X = np.float32([1, 2])


def function(body, *likes):
    """A subgraph from `body(builder, *inputs)`, with inputs like these tensors."""
    b = atoll.Builder("inner")
    inputs = [b.input(f"in{i}", like.shape, like.dtype) for i, like in enumerate(likes)]
    return b.build(body(b, *inputs))


def handle(b, name="total"):
    return b.node("VAR_HANDLE", shared_name=name)


def read(b, variable=None):
    value = b.node("READ_VARIABLE", variable or handle(b))
    value.shape = X.shape
    return value


def assign(b, value, variable=None):
    b.several("ASSIGN_VARIABLE", variable or handle(b), value)
    return value


def accumulate(b, x, variable=None):
    return assign(b, b.add(read(b, variable), x), variable)


def with_variable(first=(10.0, 20.0)):
    def initialise(b):
        assign(b, b.multiply(b.constant(list(first)), 1.0))
        return []

    b = atoll.Builder()
    b.several("CALL_ONCE", init_subgraph=function(initialise))
    return b, b.input("x", X.shape)


def loop(b, count, body, *values):
    """`count` times, `body(builder, i, *values)` gives the next values."""
    start = b.constant(0), b.tensor(count), *values
    condition = function(lambda c, i, n, *rest: c.node("LESS", i, n), *start)
    step = function(lambda c, i, n, *rest: [c.add(i, 1), n, *body(c, i, *rest)], *start)
    return b.several("WHILE", *start, cond_subgraph=condition, body_subgraph=step)[2:]


def branch(b, condition, then, otherwise, *values):
    graphs = {"then_subgraph": function(then, *values), "else_subgraph": function(otherwise, *values)}
    return b.several("IF", condition, *values, **graphs)


def check(graph, *runs):
    """Consecutive runs agree with LiteRT, from the graph and from its file."""
    litert, nets = in_litert(graph), (on_reference(graph), on_defaults(write(graph)))
    for inputs in runs:
        arrays = [np.asarray(value, tensor.dtype) for value, tensor in zip(inputs, graph.inputs, strict=True)]
        wanted = litert.run(*arrays)
        for net in nets:
            assert_same(net.run(*arrays), wanted, 1e-5)


def test_a_resource_variable_becomes_state_with_its_first_value():
    b, x = with_variable()
    graph = b.build(accumulate(b, x))
    result = specialise(graph)
    assert operators_of(result) == ["ADD"]
    assert [(state.name, state.initial.tolist()) for state in result.states] == [("total", [10, 20])]
    check(graph, [X], [X], [-X])


def test_reset_and_streams_start_from_the_first_value():
    b, x = with_variable()
    net = on_defaults(b.build(accumulate(b, x)))
    assert [net.run(X)[0][0] for _ in range(2)] == [11, 12]
    assert net.stream().run(X)[0][0] == 11
    net.reset()
    assert net.run(X)[0][0] == 11


def test_a_read_keeps_its_value_past_a_later_assignment():
    b, x = with_variable()
    old = read(b)
    assign(b, x)
    check(b.build([old, read(b)]), [X], [2 * X], [3 * X])


def test_a_variable_that_nothing_assigns_is_a_constant():
    b, x = with_variable()
    result = specialise(b.build(b.add(x, read(b))))
    assert not result.states
    assert result.nodes[0].input(1).data.tolist() == [10, 20]


def test_signatures_name_a_shared_variable_alike():
    b, x = with_variable()
    writer = b.build(accumulate(b, x))
    b, x = with_variable()
    reader = b.build(read(b))
    reader.signatures["write"] = Signature(writer, {"x": writer.inputs[0]}, {"y": writer.outputs[0]})
    model = atoll.load(write(reader))
    assert [
        [state.name for state in specialise(model, signature=key).states] for key in model.signatures
    ] == [["total"]] * 2


def test_variable_tensors_start_at_real_zero_and_have_distinct_names():
    b = atoll.Builder()
    graph = b.build([b.variable((2,), "int8", scale=1.0, zero_point=point) for point in (-3, 4)])
    for tensor in graph.outputs:
        tensor.name = "state"
    states = specialise(graph).states
    assert [(state.name, state.initial.tolist()) for state in states] == [
        ("state", [-3, -3]),
        ("state#2", [4, 4]),
    ]


def test_outputs_before_any_state_leave_it_out():
    b, x = with_variable()
    graph = b.build(accumulate(b, b.relu(x, name="early")))
    assert not specialise(graph, outputs=["early"]).states
    assert specialise(graph, outputs=[*graph.outputs, "early"]).states


def test_a_variable_that_changes_shape_is_refused():
    b, x = with_variable()
    with pytest.raises(atoll.ModelError, match=r"'total' must keep its shape \[2\]"):
        specialise(b.build(assign(b, b.concatenate([read(b), x]))))


def test_a_variable_may_be_given_a_value_whose_shape_only_the_run_shows():
    b, x = with_variable()
    old = read(b)
    assign(b, b.node("SLICE", x, [0], b.input("size", (1,), "int32")))
    graph = b.build(old)
    check(graph, [X, [2]], [-X, [2]])
    with pytest.raises(atoll.InputError):
        on_defaults(graph).run(X, np.int32([1]))


@pytest.mark.parametrize(("condition", "operator"), [(True, "NEG"), (False, "ABS")])
def test_a_constant_branch_is_inlined(condition, operator):
    b = atoll.Builder()
    results = branch(
        b, [condition], lambda c, x: c.node("NEG", x), lambda c, x: c.node("ABS", x), b.input("x", (2,))
    )
    assert operators_of(specialise(b.build(results))) == [operator]


def test_branches_with_other_shapes():
    b = atoll.Builder()
    inputs = b.input("which", (1,), "bool"), b.input("x", (2,))
    [y] = branch(b, inputs[0], lambda c, x: c.concatenate([x, x]), lambda c, x: c.relu(x), inputs[1])
    check(b.build(b.add(y, 1.0)), [[True], X], [[False], X])


@pytest.mark.parametrize("passed", [False, True], ids=["named inside", "handle passed in"])
def test_a_variable_in_one_branch(passed):
    b, x = with_variable()
    values = [x, handle(b)] if passed else [x]
    [y] = branch(b, b.input("which", (1,), "bool"), accumulate, lambda c, x, *_: c.relu(x), *values)
    check(b.build([y, read(b)]), [X, [True]], [X, [False]], [X, [True]])


def test_a_loop_with_a_known_count_is_unrolled():
    b = atoll.Builder()
    graph = b.build(
        loop(b, 3, lambda c, i, x: [c.multiply(x, c.cast(c.add(i, 2), "float32"))], b.input("x", (2,)))
    )
    assert operators_of(specialise(graph)) == ["MUL"] * 3
    check(graph, [X])


def test_a_recurrent_loop_becomes_static_nodes_without_its_tensor_array():
    graph = specialise(atoll.load(corpus.model("precise_gru_while_fp32")))
    assert not {"WHILE", "CONCATENATION", "GATHER", "SHAPE", "FILL"} & set(operators_of(graph))
    assert not any(tensor.dynamic for tensor in graph.tensors())


@pytest.mark.parametrize("count", [50, 3000])
@pytest.mark.parametrize("backward", [False, True])
def test_a_tensor_array_is_put_together_once_or_updated_in_place(backward, count):
    def step(c, i, array, x):
        at = c.reshape(c.node("SUB", count - 1, i) if backward else i, [1])
        before = c.node("SLICE", array, [0, 0], c.concatenate([at, [-1]]))
        after = c.node("SLICE", array, c.concatenate([c.add(at, 1), [0]]), [-1, -1])
        x = c.tanh(x)
        return c.concatenate([before, x, after], 0), x

    b = atoll.Builder()
    graph = b.build(loop(b, count, step, b.constant(np.zeros((count, 2))), b.input("x", (1, 2)))[0])
    assert operators_of(specialise(graph)) == (
        ["TANH"] * 50 + ["CONCATENATION"] if count == 50 else ["WHILE"]
    )
    rows = [np.tanh(X)]
    while len(rows) < count:
        rows.append(np.tanh(rows[-1]))
    net = atoll.compile(graph, devices=["cpu"], cache=False)
    assert_same(net.run(X[None]), [np.stack(rows[::-1] if backward else rows)], 1e-4)
    assert net.workspace_bytes < 1.5 * count * X.nbytes + 2048


def test_a_long_loop_is_unrolled_if_a_shape_depends_on_its_result():
    b = atoll.Builder()
    x, size = loop(
        b,
        70,
        lambda c, i, x, size: [c.tanh(x), c.add(size, 1)],
        b.input("x", (2,)),
        b.constant(np.int32([0, -68])),
    )
    assert specialise(b.build(b.node("BROADCAST_TO", x, size))).outputs[0].shape == (70, 2)


def test_a_loop_whose_count_is_an_input_and_whose_value_grows():
    b = atoll.Builder()
    x, count = b.input("x", (2,)), b.input("count", (), "int32")
    results = loop(b, count, lambda c, i, grown, x: [c.concatenate([grown, x]), c.add(x, x)], x, x)
    graph = b.build(results)
    assert [tensor.dynamic for tensor in specialise(graph).outputs] == [True, False]
    check(graph, [X, 3], [X, 0], [X, 1])


@pytest.mark.parametrize("count", [4, None])
def test_a_variable_in_nested_loops(count):
    def outer(c, i, x):
        return loop(c, i, lambda d, j, x: [d.multiply(accumulate(d, x), 0.25)], x)

    b, x = with_variable()
    given = b.input("count", (), "int32")
    check(b.build([*loop(b, count or given, outer, x), read(b)]), [X, 3], [X, 0], [X, 4])


def test_a_loop_too_long_to_unroll_stays_one(monkeypatch):
    monkeypatch.setattr(tracer, "UNROLLED_STEPS", 50)
    b, x = with_variable()
    graph = b.build([*loop(b, 40, lambda c, i, x: [c.multiply(accumulate(c, x), 0.01)], x), read(b)])
    assert operators_of(specialise(graph)) == ["WHILE"]
    check(graph, [X], [X])


def endless():
    b = atoll.Builder()
    x, count = b.input("x", (2,)), b.input("count", (), "int32")
    return b.build(loop(b, count, lambda c, i, x: [c.relu(x)], x))


def test_an_endless_loop_times_out_and_the_net_stays_usable():
    net = on_defaults(endless(), loop_timeout=0.05)
    with pytest.raises(atoll.DeadlineError, match="loop_timeout"):
        net.run(X, np.array(2**31 - 1, np.int32))
    assert on_defaults(endless(), loop_timeout=None).run(X, np.array(2, np.int32))[0].tolist() == [1, 2]


def test_a_runs_own_timeout_ends_a_loop():
    with pytest.raises(atoll.DeadlineError):
        on_defaults(endless(), loop_timeout=None).run(X, np.array(2**31 - 1, np.int32), timeout=0.05)


def test_a_composite_is_inlined():
    b = atoll.Builder()
    x = b.input("x", (2,))
    definition = function(lambda c, x: c.relu(c.node("NEG", x)), x)
    results = b.several("STABLEHLO_COMPOSITE", x, decomposition_subgraph=definition)
    assert operators_of(specialise(b.build(results))) == ["NEG", "RELU"]


@pytest.mark.parametrize(
    ("body", "message"),
    [(lambda c, i, x: [c.cast(x, "int32")], "must have float32"), (lambda c, i, x: [x, x], "tensors")],
)
def test_a_body_that_does_not_fit_its_loop_is_refused(body, message):
    graph = endless()
    source = graph.nodes[0].attributes["body_subgraph"]
    graph.nodes[0].attributes["body_subgraph"] = function(
        lambda c, i, n, x: [i, n, *body(c, i, x)], *source.inputs
    )
    with pytest.raises(atoll.ModelError, match=f"WHILE.*{message}"):
        specialise(graph)


def test_a_loop_with_too_few_outputs_is_refused():
    graph = endless()
    [node] = (node for node in graph.nodes if node.operator == "WHILE")
    graph.outputs = node.outputs = node.outputs[:1]
    graph.signatures = {}
    with pytest.raises(atoll.ModelError, match="the outputs must be"):
        specialise(graph)


@pytest.mark.parametrize("count", [3, 70])
@pytest.mark.parametrize("form", [{}, {"dtype": "int8", "scale": 0.1, "zero_point": 3}])
def test_a_product_of_each_turns_row_is_taken_before_the_loop(count, form):
    random, b = np.random.default_rng(0), atoll.Builder()
    weights, results = random.normal(size=(4, 6)) / 4, {key: form[key] for key in form if key != "dtype"}

    def part(make):
        c = atoll.Builder("inner")
        i, x, total = c.input("i", (), "int32"), c.input("x", (count, 2, 6), **form), c.input("total", (2, 4))
        return c.build(make(c, i, x, total))

    def step(c, i, x, total):
        y = c.fully_connected(c.node("GATHER", x, i), weights, np.ones(4), activation="RELU", **results)
        return [c.add(i, 1), x, c.add(c.multiply(total, 0.5), c.dequantize(y) if form else y)]

    graphs = {"cond_subgraph": part(lambda c, i, *_: c.node("LESS", i, count)), "body_subgraph": part(step)}
    start = b.constant(0), b.input("x", (count, 2, 6), **form), b.input("total", (2, 4))
    result = checked_passes(b.build(b.several("WHILE", *start, **graphs)[2]))
    products = [n for graph in result.graphs() for n in graph.nodes if n.operator == "FULLY_CONNECTED"]
    assert [node.output.shape for node in products] == [(count, 2, 4)]
