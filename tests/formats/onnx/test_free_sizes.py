"""One program for an ONNX model whose sizes vary."""

import numpy as np
import pytest

from tests.formats.onnx.support import assert_as_peer, floats, parsed, single, whole
from tests.passes.varying import open_instances


def test_attention_over_a_convolution_serves_every_batch_and_length():
    model = parsed(
        """attention (float[batch, 4, length] x) => (float[batch, 4] y) {
            filtered = Conv <pads = [1, 1]> (x, w)
            heads = Reshape (filtered, split)
            turned = Transpose <perm = [0, 1, 3, 2]> (heads)
            scores = MatMul (turned, heads)
            shares = Softmax (scores)
            mixed = MatMul (heads, shares)
            shape = Shape (x)
            joined = Reshape (mixed, shape)
            y = ReduceMean <keepdims = 0> (joined, last)
        }""",
        w=floats(4, 4, 3) / 4,
        split=np.int64([0, 2, 2, -1]),
        last=np.int64([-1]),
    )
    feeds = [{"x": floats(batch, 4, length)} for batch, length in [(1, 1), (3, 17), (8, 64), (2, 5), (1, 2)]]
    net = assert_as_peer(model, *feeds, cache=False)
    assert [bool(instance.plan.open) for _, instance in net._variants()._kept] == [True]
    assert open_instances(net)[0].shapes == ((8, 4, 64),)


def test_a_recipe_that_needs_a_size_as_a_number_gets_a_program_for_each():
    model = parsed(
        "repeat (float[n] x) => (float[m] y) { y = Resize (x, , scales) }", scales=np.float32([1.3])
    )
    net = assert_as_peer(model, *({"x": floats(size)} for size in (1, 4, 7)), cache=False)
    assert not open_instances(net)


@pytest.mark.parametrize(
    ("axis", "ordered"),
    [(None, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(None, 0), (0, 1), (-1, 0)])],
)
def test_unique_stays_in_generated_code(axis, ordered):
    x = whole(-1, 2, *((3, 40) if axis == -1 else (40, 3))).astype(np.float32)
    model, feed = single(
        "Unique", 18, [x], outputs=4, sorted=ordered, **{} if axis is None else {"axis": axis}
    )
    assert_as_peer(model, feed, {"in0": np.ones_like(x)}, devices=["cpu"], cache=False)


def test_the_cpu_alone_takes_a_model_that_awaits_its_shapes():
    model = parsed("cut (float[1, 1, n] x) => (float[1, 1, m] y) { y = Conv (x, w) }", w=floats(1, 1, 3))
    net = assert_as_peer(model, {"x": floats(1, 1, 9)}, devices=["cpu"], cache=False)
    assert net.plan[0].operators == ("AWAITS_SHAPES",)
    assert [step.device for _, instance in net._variants()._kept for step in instance.plan] == ["cpu"]


def test_a_branch_may_give_nothing_where_the_other_gives_much():
    model = parsed(
        """cached (bool again, float[1, length, 8] x) => (float[a, b, 8] y) {
            y = If (again) <
                then_branch = kept () => (float[0, 1, 8] none) { none = Identity (nothing) },
                else_branch = made () => (float[1, length, 8] all) { all = Neg (x) }
            >
        }""",
        nothing=np.zeros((0, 1, 8), np.float32),
    )
    feeds = [{"again": np.array(again), "x": floats(1, 5, 8)} for again in (False, True, False)]
    assert_as_peer(model, *feeds, cache=False)
