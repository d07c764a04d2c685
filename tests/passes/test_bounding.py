"""One program for every size, held against the reference, which compiles each size apart."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import atoll
from atoll.graph.sizes import Size, larger, smaller
from tests.cpu.harness import assert_identical
from tests.cpu.test_control import branch, while_loop
from tests.operators.harness import Fed, Form, case, fixed
from tests.passes.varying import MODELS, MOST, SIZES, compare, open_instances, random_model, size_of, weights
from tests.running import on_defaults, on_reference

QUICK = ("moves",)
FIRST_SEED = int(os.environ.get("ATOLL_FUZZ_SEED", 0))


def check(name, **settings):
    build, shapes, least = MODELS[name]
    net, apart = compare(build(), shapes, [size for size in SIZES if size >= least], **settings)
    assert len(open_instances(net)) == 1
    assert set(apart) <= {SIZES[0], 0}  # The first shape has code of its own, and an empty one needs none.


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_one_program_serves_every_size(name):
    check(name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + int(os.environ.get("ATOLL_FUZZ_MODELS", 6))))
def test_random_models(seed):
    graph, shapes = random_model(seed)
    compare(graph, shapes, [MOST - 1, MOST, 17, 8, 5, 1], threads=1 + seed % 2)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9), st.integers(0, 9)), max_size=6), st.data())
def test_sizes_follow_whole_numbers_and_keep_within_their_bounds(steps, data):
    values = [data.draw(st.integers(1, 12)) for _ in range(2)]
    pairs = [(Size.symbol(n, 1, 12), value) for n, value in enumerate(values)] + [
        (Size(k), k) for k in (2, -3)
    ]
    operations = {"+": int.__add__, "*": int.__mul__, "//": int.__floordiv__, "min": min, "max": max}
    for kind, i, j in steps:
        (a, x), (b, y) = pairs[i % len(pairs)], pairs[j % len(pairs)]
        b, y = (larger(b, 1), max(y, 1)) if kind > 3 else (b, y)
        function = (Size.__add__, Size.__sub__, Size.__mul__, smaller, Size.__floordiv__, Size.__mod__)[kind]
        size, value = function(a, b), (x + y, x - y, x * y, min(x, y), x // (y or 1), x % (y or 1))[kind]
        assert size.computed(int, values.__getitem__, lambda name, *both: operations[name](*both)) == value
        assert size.bounds[0] <= value <= size.bounds[1]
        pairs.append((size, value))


def test_a_size_that_an_operator_needs_fixed_is_fixed_and_the_others_stay_open():
    b = atoll.Builder()
    x = b.input("x", (None, None, 4, 2), maximum=(8, 8, 4, 2))
    rows = b.node("DILATE", b.sum(x, (0, 2, 3)), [2], 0.0)
    graph = b.build([b.add(x, x), rows])
    net, reference = on_defaults(graph), on_reference(graph)
    for shape in [(1, 3), (2, 4), (3, 4), (4, 4), (2, 5)]:
        x = weights(*shape, 4, 2)
        assert_identical(net.run(x), reference.run(x))
    assert {tuple(each.plan.bounds.free) for each in open_instances(net)} == {((0, 0, 0),)}


def test_what_the_model_refuses_at_a_fixed_size_is_refused_at_a_live_one():
    b = atoll.Builder()
    x, places = b.input("x", (None, 2)), b.input("places", (None,), "int32")
    net = on_defaults(b.build(b.add(b.gather(x, places), x)))
    for size in (2, 3, 5):
        net.run(weights(size, 2), np.zeros(size, np.int32))
    with pytest.raises(atoll.InputError, match=r"an index is out of range$"):
        net.run(weights(4, 2), np.int32([0, 1, 4, 2]))
    with pytest.raises(atoll.InputError, match="broadcast"):
        net.run(weights(4, 2), np.int32([0, 1, 2]))
    x = weights(4, 2)
    assert_identical(net.run(x, np.int32([3])), [x[3] + x])


@pytest.mark.slow
def test_segment_ids_that_fall_are_refused():
    b = atoll.Builder()
    net = on_defaults(b.build(b.node("SEGMENT_SUM", b.input("x", (3,)), b.input("ids", (3,), "int32"))))
    assert [step.device for step in net.plan] == ["cpu"]
    x = np.float32([1, 2, 4])
    assert net.run(x, np.int32([0, 2, 2]))[0].tolist() == [1, 0, 6]
    for ids in ([0, 2, 1], [-1, 0, 0]):
        with pytest.raises(atoll.InputError, match="sorted"):
            net.run(x, np.int32(ids))


@pytest.fixture
def doubler():
    b = atoll.Builder()
    x, count = b.input("x", (None, 2)), b.input("count", (), "int32")
    net = on_defaults(b.build([b.add(x, x), b.node("RANGE", 0, count, 1)]), input_shapes=[(3, 2), ()])
    for size in (3, 4):
        net.run(weights(size, 2), np.array(2, np.int32))
    return net


def test_the_fast_path_of_open_sizes_takes_only_what_fits(doubler):
    [instance] = open_instances(doubler)
    run, x, three = instance.workspace(), weights(4, 2), np.array(3, np.int32)
    assert_identical(run((x, three), None, None), [x + x, np.arange(3, dtype=np.int32)])
    out = np.zeros_like(x)
    assert run((x, three), [out, None], None)[0] is out
    assert_identical([out], [x + x])
    unfit = [(x,), (x.tolist(), three), (x.astype(float), three), (x, three.astype(int)), (x[:3], three)]
    for inputs in (*unfit, (x, np.array(999, np.int32))):
        assert run(inputs, None, None) is None
    for outputs in ([out], [out[:3], None], [out.astype(float), None], [None, np.zeros(64, np.int32)]):
        assert run((x, three), outputs, None) is None


def test_a_later_run_leaves_a_large_result_alone(doubler):
    x = weights(4, 2)
    first, second, few = (doubler.run(x, np.array(n, np.int32))[1] for n in (200_000, 200_001, 9))
    assert not np.shares_memory(first, second) and few.base is None
    assert_identical([first, second], [np.arange(n, dtype=np.int32) for n in (200_000, 200_001)])


def test_a_profile_is_of_the_program_that_runs(doubler):
    assert doubler.profile(weights(9, 2), np.array(5, np.int32), runs=1).kernels
    assert len(doubler._variants()._kept) == 1


def decoder():
    """It attends to all of its rows so far, and appends one."""
    b = atoll.Builder()
    first, count = b.input("first", (1, 8)), b.input("count", (), "int32")

    def turn(b, step, count, rows):
        last = b.node("SLICE", rows, b.node("PACK", b.subtract(size_of(b, rows, 0), 1), 0), [1, 8])
        mixed = b.node("BATCH_MATMUL", b.softmax(b.node("BATCH_MATMUL", last, rows, adj_y=True)), rows)
        new = b.tanh(b.node("FULLY_CONNECTED", mixed, 3 * weights(8, 8)))
        new = branch(b, b.node("GREATER", step, 2), new, lambda b, x: b.node("NEG", x), lambda b, x: x)
        return [b.add(step, 1), count, b.node("CONCATENATION", rows, new, axis=0)]

    values = [b.constant(np.int32(0)), count, first]
    return b.build(while_loop(b, values, lambda b, step, count, _: b.node("LESS", step, count), turn)[2])


def test_a_loop_whose_value_grows_stays_in_generated_code():
    graph = decoder()
    net, reference = atoll.compile(graph, devices=["cpu"], cache=False), on_reference(graph)
    for count in (9, 0, 255, 256, 1):
        inputs = weights(1, 8), np.int32(count)
        assert_identical(net.run(*inputs), reference.run(*inputs), 1e-3)
    assert net.outputs[0].dynamic
    assert net._opened().latest().plan.bounds.capacities == [1, 1024]


def test_a_value_may_grow_along_two_axes_in_a_loop():
    b = atoll.Builder()
    first, count = b.input("first", (1, 2)), b.input("count", (), "int32")

    def turn(b, step, count, grid):
        return [b.add(step, 1), count, b.add(b.node("PAD", grid, [(1, 0), (0, 2)]), 1.0)]

    values = [b.constant(np.int32(0)), count, first]
    graph = b.build(while_loop(b, values, lambda b, step, count, _: b.node("LESS", step, count), turn)[2])
    net, reference = atoll.compile(graph, devices=["cpu"], cache=False), on_reference(graph)
    for count in (9, 0, 2):
        inputs = weights(1, 2), np.int32(count)
        assert_identical(net.run(*inputs), reference.run(*inputs))


@pytest.mark.slow
def test_a_count_of_inputs_grows_with_them_after_another_size_has_grown():
    b = atoll.Builder()
    x, count = b.input("x", (None,), "bool"), b.input("count", (), "int32")
    graph = b.build([b.node("WHERE", x), b.node("RANGE", 0, count, 1)])
    net = on_defaults(graph, input_shapes=[(5,), ()])
    for size in (5, 9):
        assert [len(y) for y in net.run(np.ones(size, bool), np.array(3000, np.int32))] == [size, 3000]
    [instance] = open_instances(net)
    assert instance.latest() is instance


@pytest.mark.parametrize(
    "form",
    [
        Form("float32"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (Form("float16"), Form("int64"), Form("uint8"), Form("int8", 0.1, 3))
        ),
    ],
    ids=str,
)
def test_unique_of_many_values(form):
    x = fixed((5000,), form).data
    if x.dtype.kind == "f":
        x = np.round(x, 1)
        x[[7, 70, 700, 701]] = np.nan, -np.nan, -0.0, np.inf
    each = case("UNIQUE", Fed(form.tensor(x)), out=[form, Form("int32")])
    assert_identical(each.run(["cpu"]), each.evaluate())
