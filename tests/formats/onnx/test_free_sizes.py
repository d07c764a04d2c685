"""One program for an ONNX model whose sizes vary."""

from unittest import mock

import numpy as np
import pytest

import atoll
from atoll.devices.cpu.generating import generator
from atoll.passes.order import specialise
from tests.cpu.harness import NATIVE, Trial, assert_identical
from tests.formats.onnx.support import assert_as_peer, floats, parsed, peer, single, whole
from tests.passes.varying import open_instances, run_unkindly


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


@pytest.mark.parametrize(("split", "transposes"), [([0, 2, -1], 2), ([0, 1, -1], 2), ([0, 3, -1], None)])
def test_groups_are_normalised_with_their_channels_last(split, transposes):
    """As PyTorch writes it. Three groups of four channels are not whole channels."""
    model = parsed(
        """groups (float[batch, 4, rows, 6] x) => (float[batch, 4, rows, 6] y) {
            before = Conv (x, w)
            groups = Reshape (before, split)
            normal = InstanceNormalization (groups, scale, bias)
            shape = Shape (before)
            image = Reshape (normal, shape)
            y = Conv (image, w)
        }""",
        w=floats(4, 4, 1, 1),
        split=np.int64(split),
        scale=floats(split[1]),
        bias=floats(split[1]) + 1,
    )
    feeds = [{"x": floats(batch, 4, rows, 6) + 3} for batch, rows in [(1, 5), (2, 9), (3, 2)]]
    net = assert_as_peer(model, *feeds, tolerance=1e-4, cache=False)
    if transposes:
        graph = specialise(atoll.load(model.SerializeToString()), input_shapes=[(1, 4, 5, 6)])
        assert [node.operator for node in graph.nodes].count("TRANSPOSE") == transposes
        assert open_instances(net)


def test_volumes_of_any_size_are_enlarged_by_one_program():
    model = parsed(
        """up (float[1, 4, d, h, 3] x) => (float[1, 2, a, b, 6] y) {
            y = ConvTranspose <strides = [2, 2, 2]> (x, w)
        }""",
        w=floats(4, 2, 3, 2, 2),
    )
    feeds = [{"x": floats(1, 4, *sizes, 3)} for sizes in [(2, 5), (7, 3), (1, 1), (4, 6)]]
    assert len(open_instances(assert_as_peer(model, *feeds, cache=False))) == 1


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


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_every_layer_of_a_deep_image_network_stops_at_the_live_height_and_width(threads):
    """However many layers follow, with Winograd's tiles, depthwise filters and padding of their own."""
    lines, constants = [], {"dense": floats(64, 64, 3, 3) / 24, "each": floats(64, 1, 5, 5) / 5}
    for n in range(4):
        lines += [
            f"a{n} = Conv <pads = [1, 1, 1, 1]> (x{n}, dense)  b{n} = Tanh (a{n})",
            f"c{n} = Conv <pads = [2, 2, 2, 2], group = 64> (b{n}, each)  x{n + 1} = Add (c{n}, x{n})",
        ]
    lines += ["y = Conv <pads = [2, 2, 2, 2], strides = [2, 2], group = 64> (x4, each)"]
    model = parsed(
        f"g (float[1, 64, h, w] x0) => (float[1, 64, ?, ?] y) {{ {' '.join(lines)} }}", **constants
    )
    trial, session, found = Trial(model.SerializeToString(), NATIVE[0], threads=threads), peer(model), []

    def spy(launches, real=generator.with_stops):
        found[:] = real(launches)
        return found

    with mock.patch.object(generator, "with_stops", spy):
        for size in [(20, 9), (48, 40), (33, 64), (64, 1), (17, 18), (5, 4), (1, 1)]:
            x = floats(1, 64, *size)
            assert_identical(run_unkindly(trial, [x]), session.run(None, {"x0": x}), 1e-4)
    assert len(open_instances(trial.net)) <= 2
    layers = [each for each in found if "CONV_2D" in each.label and each.views[-1].size > 4096]
    assert {"Mending", "Dot"} <= {type(each.kernel).__name__ for each in layers}
    assert [each.label for each in layers if len(each.stops) < 2] == []
    assert max(stop.base for each in layers for stop in each.stops) < 8
