import numpy as np
import pytest

import atoll
from tests.passes.support import checked_passes
from tests.running import operators_of

RANDOM = np.random.default_rng(0)
WEIGHTS, NUMBERS = RANDOM.normal(size=(4, 3, 3, 4)), RANDOM.uniform(0.5, 2, (4, 4))
PRODUCTS = {
    "CONV_2D": lambda b, x: b.conv2d(x, WEIGHTS, NUMBERS[0]),
    "DEPTHWISE_CONV_2D": lambda b, x: b.depthwise_conv2d(x, WEIGHTS[:1]),
    "TRANSPOSE_CONV": lambda b, x: b.transpose_conv2d(x, WEIGHTS, stride=2),
    "FULLY_CONNECTED": lambda b, x: b.node("FULLY_CONNECTED", x, NUMBERS, keep_num_dims=True),
}


def after_passes(make):
    b = atoll.Builder()
    return operators_of(checked_passes(b.build(make(b, b.input("x", (1, 4, 4, 4))))))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("reshaped", [False, True])
def test_a_batch_normalisation_joins_the_product(product, reshaped):
    def make(b, x):
        y = PRODUCTS[product](b, x)
        y = b.divide(b.subtract(b.reshape(y, (-1, 4)) if reshaped else y, NUMBERS[0]), NUMBERS[1])
        return b.add(NUMBERS[2], b.multiply(y, 1.5), activation="RELU")

    assert after_passes(make) == [product] + ["RESHAPE"] * reshaped


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.add(b.conv2d(x, WEIGHTS), NUMBERS[0, :, None]),
        lambda b, x: b.subtract(NUMBERS[0], b.conv2d(x, WEIGHTS)),
        lambda b, x: b.add(b.conv2d(x, WEIGHTS, activation="RELU"), NUMBERS[0]),
        lambda b, x: b.multiply(b.conv2d(x, WEIGHTS.astype(np.float16).astype(float)), NUMBERS[0]),
        lambda b, x: [y := b.conv2d(x, WEIGHTS), b.add(y, NUMBERS[0])],
    ],
    ids=["along the width", "subtracted", "after a clamp", "half floats", "also an output"],
)
def test_other_arithmetic_stays(make):
    assert len(after_passes(make)) == 2


def test_taps_that_meet_only_padding_are_dropped():
    random, dropped = np.random.default_rng(0), 0
    for seed in range(120):
        b, like = atoll.Builder(), {"range": (-3, 5)} if seed % 2 else {}
        size, taps, stride, dilation = random.integers(1, [[4], [6], [3], [3]], (4, 2)).tolist()
        x = b.input("x", (1, *size, 2), "int8" if like else "float32", **like)
        x = b.pad(x, [(0, 0), *random.integers(0, 3, (2, 2)), (0, 0)]) if seed % 3 else x
        convolve, weights = b.conv2d if seed % 5 else b.depthwise_conv2d, random.normal(size=(1, *taps, 2))
        graph = checked_passes(b.build(convolve(x, weights, stride=stride, dilation=dilation, **like)))
        dropped += graph.nodes[-1].input(1).size < weights.size
    assert dropped > 20


@pytest.mark.parametrize(("taps", "dilation", "kept"), [(3, 24, 1), (3, 19, 3), (10, 12, 4), (2, 50, 1)])
def test_a_wide_dilation_keeps_only_the_taps_that_reach_the_image(taps, dilation, kept):
    b, weights = atoll.Builder(), np.random.default_rng(0).normal(size=(2, taps, taps, 2))
    graph = checked_passes(b.build(b.conv2d(b.input("x", (1, 20, 20, 2)), weights, dilation=dilation)))
    assert graph.nodes[-1].input(1).shape == (2, kept, kept, 2)


def test_dropping_taps_leaves_a_dynamic_range_input_whole():
    """Pixels that no window holds still count in the range by which it is quantized."""
    b, values = atoll.Builder(), np.random.default_rng(0).integers(-99, 99, (4, 3, 1, 2))
    y = b.conv2d(b.input("x", (1, 1, 8, 2)), b.constant(values, "int8", scale=0.01), stride=(1, 4))
    for seed in range(8):
        assert checked_passes(b.build(y), seed).nodes[-1].input(1).shape == (4, 1, 1, 2)
