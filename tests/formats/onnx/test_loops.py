"""Recurrent layers and decoders, as exporters write them in loops."""

import numpy as np
import pytest

import atoll
from atoll.passes.bounding import Bounder
from atoll.passes.order import specialise
from atoll.sizing import Room
from tests.formats.onnx.support import assert_as_peer, floats, parsed
from tests.passes.varying import open_instances
from tests.running import operators_of


def recurrent(length, batch=1):
    """As Keras writes it: a loop that picks a row, and gives a row."""
    text = f"""g (float[{length}, {batch}, 6] x) => (float[?, ?, 4] rows, float[?, 4] last) {{
        shape = Shape (x)
        steps = Gather (shape, zero)
        go = Less (zero, steps)
        head = Slice (x, start, end, start)
        row = Squeeze (head, start)
        like = MatMul (row, w)
        sizes = Shape (like)
        first = ConstantOfShape (sizes)
        time, state, kept, rows = Loop ("", go, zero, first, w) <body = b (
            int64 i, bool c, int64 t, float[{batch}, 4] h, float[6, 4] k
        ) => (bool d, int64 u, float[{batch}, 4] n, float[6, 4] same, float[{batch}, 4] r) {{
            picked = Gather (x, t)
            fed = MatMul (picked, k)
            recalled = MatMul (h, v)
            total = Add (fed, recalled)
            n = Tanh (total)
            r = Identity (n)
            same = Identity (k)
            u = Add (t, one)
            d = Less (u, steps)
        }}>
        top = Slice (rows, start, end, start)
        early = Squeeze (top, start)
        last = Add (state, early)
    }}"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "start": np.int64([0]), "end": np.int64([1])}
    return parsed(text, w=floats(6, 4) / 3, v=floats(4, 4) / 3, **numbers)


@pytest.mark.parametrize("length", [1, 5, 65, 300])
def test_a_fixed_length_gives_fixed_shapes(length):
    net = assert_as_peer(recurrent(length), {"x": floats(length, 1, 6)}, devices=["cpu"])
    assert [port.shape for port in net.outputs if not port.dynamic] == [(length, 1, 4), (1, 4)]


def test_the_graph_does_not_grow_with_the_turns_and_takes_all_rows_in_one_product():
    short, long = (specialise(atoll.load(recurrent(length).SerializeToString())) for length in (65, 900))
    assert operators_of(short) == operators_of(long)
    [loop] = [node for node in long.nodes if node.operator == "WHILE"]
    assert operators_of(loop.attributes["body_subgraph"]).count("BATCH_MATMUL") == 1
    assert (900, 1, 4) in [node.output.shape for node in long.nodes if node.operator == "BATCH_MATMUL"]


@pytest.mark.parametrize("batch", [1, "batch"])
def test_one_program_serves_every_length(batch):
    sizes = [(5, 1), (9, 2), (40, 1), (1, 3), (64, 2)]
    feeds = [{"x": floats(length, 1 if batch == 1 else count, 6)} for length, count in sizes]
    net = assert_as_peer(recurrent("length", batch), *feeds, devices=["cpu"], cache=False)
    assert open_instances(net)
    assert len(net._variants()._kept) <= 3


def attending(turns, rows=5, layer="g = Identity (n)"):
    """A decoder as Paddle writes it. It attends to all rows, and assigns its result to a slice."""
    text = f"""g (float[{rows}, 6] x) => (float[?, ?] table) {{
        start = ConstantOfShape (state_shape)
        empty = ConstantOfShape (table_shape)
        go = Less (zero, turns)
        count, kept, last, table = Loop ("", go, zero, x, start, empty) <body = b (
            int64 i, bool[1] c, int64[1] t, float[?, 6] seen, float[1, 4] h, float[?, 4] filled
        ) => (bool[1] d, int64[1] u, float[?, 6] same, float[1, 4] g, float[?, 4] more) {{
            keys = MatMul (seen, w)
            mixed = Add (keys, h)
            scores = Tanh (mixed)
            total = ReduceMean (scores, zero)
            n = MatMul (total, v)
            {layer}
            real = Cast <to = 1> (t)
            next = Add (real, unit)
            u = Cast <to = 7> (next)
            stop = Min (u, turns)
            old = Slice (filled, t, stop, zero)
            shape = Shape (old)
            new = Expand (g, shape)
            first = Squeeze (t)
            after = Squeeze (stop)
            places = Range (first, after, step)
            column = Unsqueeze (places, one)
            indices = Expand (column, shape)
            more = ScatterElements (filled, indices, new)
            d = Less (u, turns)
            wider = Unsqueeze (seen, zero)
            added = Add (wider, nothing)
            same = Squeeze (added, zero)
        }}>
    }}"""
    lists = {"zero": [0], "one": [1], "turns": [turns], "state_shape": [1, 4], "table_shape": [turns, 4]}
    numbers = {name: np.int64(values) for name, values in lists.items()}
    reals = {"unit": np.float32([1]), "nothing": np.float32([0]), "w": floats(6, 4), "v": floats(4, 4) / 3}
    return parsed(text, step=np.int64(1), **numbers, **reals)


def bounded(model):
    return specialise(atoll.load(model.SerializeToString()), bounder=Bounder(Room()))


@pytest.mark.parametrize(("turns", "rows"), [(3, 5), (400, 5), (400, "rows")])
def test_a_decoder_that_assigns_to_slices_has_generated_code(turns, rows):
    feeds = [{"x": floats(count if rows == "rows" else rows, 6)} for count in (9, 4, 7)]
    net = assert_as_peer(attending(turns, rows), *feeds, devices=["cpu"], cache=False)
    assert len(net._variants()._kept) <= 2 * (rows == "rows")


def test_a_heavy_loop_does_not_grow_with_its_turns_and_multiplies_its_keys_once():
    short, long = (bounded(attending(turns)) for turns in (400, 1500))
    assert operators_of(short) == operators_of(long)
    [loop] = [node for node in long.nodes if node.operator == "WHILE"]
    assert [operators_of(each).count("BATCH_MATMUL") for each in (long, *loop.subgraphs)] == [1, 0, 1]
    assert not long.outputs[0].dynamic


@pytest.mark.slow
def test_a_heavy_loop_is_unrolled_if_nothing_else_settles_its_shapes():
    """A running product's recipe needs its length as a number."""
    layer = """least = Min (t, one) height = Add (least, one)
        repeats = Concat <axis = 0> (height, one) tall = Tile (n, repeats) axis = Squeeze (zero)
        products = CumProd (tall, axis) g = ReduceMean (products, zero)"""
    model = attending(200, layer=layer)
    model.opset_import[0].version = 26
    assert "WHILE" not in operators_of(bounded(model))
    assert_as_peer(model, {"x": floats(5, 6)}, devices=["cpu"], cache=False)
