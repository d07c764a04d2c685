"""Recurrent layers as Keras exports them: a loop that picks a row, and gives a row."""

import numpy as np
import pytest

import atoll
from atoll.passes.order import specialise
from tests.formats.onnx.support import assert_as_peer, floats, parsed
from tests.passes.varying import open_instances
from tests.running import operators_of


def recurrent(length, batch=1):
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
