"""One program serves a recurrent operator at every length."""

import numpy as np
import pytest

import atoll
from tests.cpu.harness import NATIVE, Trial
from tests.operators.test_recurrent import BATCH, DEPTH, STEPS, bidirectional, lstm
from tests.passes.varying import open_instances
from tests.running import assert_same, on_defaults, on_reference

LENGTHS = (30, 31, 17, 9, 2, 1, 32)


def with_open_length(graph):
    for x in graph.inputs:
        x.signature = tuple(-1 if size == STEPS else size for size in x.shape)
    return graph


def check(source, shapes, tolerance):
    """The state goes on from each length to the next."""
    net, reference, random = Trial(source, NATIVE[0]).net, on_reference(source), np.random.default_rng(0)
    for length in LENGTHS:
        inputs = [
            (random.normal(size=shape) * (1 if port.dtype.kind == "f" else 30)).astype(port.dtype)
            for shape, port in zip(shapes(length), net.inputs, strict=True)
        ]
        assert_same(net.run(*inputs), reference.run(*inputs), tolerance)
    assert len(open_instances(net)) == 1
    assert net._known(inputs).plan.open


@pytest.mark.parametrize("kind", ["float", pytest.param("integer", marks=pytest.mark.slow)])
def test_lstm(kind):
    check(
        with_open_length(lstm(kind, STEPS)), lambda length: [(BATCH, length, DEPTH)], 2e-5 * (kind == "float")
    )


@pytest.mark.slow
def test_both_directions_and_two_sequences():
    graph = with_open_length(bidirectional("RNN", "float", True, True, "linked"))
    check(graph, lambda length: [(length, *x.shape[1:]) for x in graph.inputs], 2e-5)


def test_an_onnx_gru():
    pytest.importorskip("onnx")
    from tests.onnx.models import model

    w, r = (", ".join(map(str, np.random.default_rng(n).normal(size=2 * 6 * n).round(3))) for n in (3, 2))
    source = model(f"""gru (float[t, 1, 3] x) => (float[t, 2, 1, 2] y, float[2, 1, 2] h)
        <float[2, 6, 3] w = {{{w}}}, float[2, 6, 2] r = {{{r}}}> {{
            y, h = GRU <hidden_size = 2, direction = "bidirectional"> (x, w, r)
        }}""")
    check(source, lambda length: [(length, 1, 3)], 2e-5)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_range_whose_start_and_step_are_data(dtype):
    b = atoll.Builder()
    graph = b.build(b.node("RANGE", *(b.input(name, (), dtype) for name in ("start", "limit", "delta"))))
    net, reference = atoll.compile(graph, devices=["cpu"], cache=False), on_reference(graph)
    for given in [(-5, 9, 3), (9, -4.5, -1.3), (2, 2, 1), (0, 300, 2)]:
        inputs = [np.array(value).astype(dtype) for value in given]
        assert_same(net.run(*inputs), reference.run(*inputs))
    for given in [(0, 4, 0), (4, 0, 9)]:
        with pytest.raises(atoll.InputError, match="do not lead from"):
            on_defaults(graph).run(*(np.array(value, dtype) for value in given))
