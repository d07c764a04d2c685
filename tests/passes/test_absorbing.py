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
