"""The passes that follow the bounding of sizes keep the results, and where each product may stop."""

import numpy as np
import pytest

import atoll
from atoll.passes.bounding import Bounder
from atoll.passes.order import specialise
from atoll.sizing import Room
from tests.passes.test_layout import FIRST, LAST, convolve_1d
from tests.passes.test_pairs import Paired
from tests.passes.varying import MOST, compare, weights


def sequence():
    b = atoll.Builder()
    x = b.input("x", (1, 8, None), maximum=(1, 8, MOST))
    for seed in range(2):
        scaled = b.multiply(convolve_1d(b, b.tanh(x), 8), weights(8, 1, seed=seed))
        x = b.add(x, b.multiply(b.add(scaled, weights(8, 1)), 0.1))
    return b.build(x), [(1, 8, "n")]


def image():
    b = atoll.Builder()
    x = b.input("x", (1, 4, None, None), maximum=(1, 4, MOST, MOST))
    for seed in range(2):
        y = b.transpose(
            b.conv2d(b.transpose(x, LAST), weights(4, 3, 3, 4, seed=seed), stride=2 - seed), FIRST
        )
        x = b.multiply(b.relu(y), b.sigmoid(b.mean(y, (2, 3), keep_dims=True)))
    return b.build(b.concatenate(b.split(x, 2, 1)[::-1], 1)), [(1, 4, "n", "m")]


def paired():
    p = Paired()
    p.b = atoll.Builder()
    x = p.real(p.b.input("x", (1, 8, 3, None), "int8", maximum=(1, 8, 3, MOST), range=(-2, 3)))
    y = p.pair(p.b.relu(p.conv(x)))
    joined = p.pair(p.b.concatenate([p.pair(p.conv(y, whole_bias=False)), x], 1))
    return p.b.build(p.stored(p.conv(joined, depthwise=True), "int8")), [(1, 8, 3, "n")]


@pytest.mark.parametrize("build", [sequence, image, paired])
def test_products_stop_at_the_live_size_and_need_no_transposes_between_them(build):
    graph, [shape] = build()
    free = [(0, axis, "nm".index(size)) for axis, size in enumerate(shape) if isinstance(size, str)]
    nodes = specialise(graph, bounder=Bounder(Room(free))).nodes
    products = [node for node in nodes if "CONV" in node.operator]
    assert products and all(node.output.extents for node in products)
    assert all(node.input(0).quantized == graph.inputs[0].quantized for node in products)
    assert sum(node.operator == "TRANSPOSE" and node.output.dtype != np.bool_ for node in nodes) == 2


@pytest.mark.slow
@pytest.mark.parametrize("build", [sequence, image, paired])
def test_one_program_gives_the_results_of_each_size(build):
    _, apart = compare(*build(), [MOST - 1, MOST, 17, 6, 1])
    assert set(apart) <= {MOST - 1}
