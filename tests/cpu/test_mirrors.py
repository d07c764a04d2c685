"""Filters that are even or odd take half the multiplications, and give the same sums."""

import numpy as np
import pytest

import atoll
from tests.cpu.harness import Trial, assert_identical
from tests.cpu.sketches import TARGETS
from tests.running import on_reference

RANDOM = np.random.default_rng(0)


def transform(taps, period, waves):
    angles = 2 * np.pi * np.outer(np.arange(taps // 2 + 1), np.arange(taps) - period / 2) / taps
    window = 0.54 - 0.46 * np.cos(2 * np.pi * np.arange(taps) / period)
    return np.concatenate([wave(angles) * window for wave in waves])


def run(filters, target):
    """The bytes of its weights, once it has matched the reference, with a NaN and an infinity too."""
    b, (count, taps) = atoll.Builder(), filters.shape
    x, bias = RANDOM.normal(size=(2, 1, 20 * taps, 1)).astype(np.float32), RANDOM.normal(size=count)
    x[0, 0, 5 * 24], x[1, 0, 9 * 24 + 7] = np.nan, np.inf
    y = b.conv2d(b.input("x", x.shape), filters[:, None, :, None], bias, stride=(1, 24), padding="VALID")
    trial = Trial(graph := b.build(y), target)
    [got], [wanted] = trial.run(x), on_reference(graph).run(x)
    np.testing.assert_array_equal(np.isfinite(got), finite := np.isfinite(wanted))
    assert_identical([got[finite]], [wanted[finite]])
    return trial.device.weight_bytes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("taps", "period"), [(128, 128), (128, 127), (125, 124), (125, 125)])
@pytest.mark.parametrize("waves", [[np.cos], [np.sin], [np.cos, np.sin], [np.sin, np.cos]])
def test_a_fourier_transform_keeps_half_of_its_weights(target, taps, period, waves):
    filters = transform(taps, period, waves)
    assert run(filters, target) < 0.7 * filters.size * 4


def test_filters_that_are_only_nearly_even_are_kept_whole():
    filters = transform(128, 128, [np.cos])
    filters[40, 9] += 1e-5
    assert run(filters, TARGETS[0].values[0]) >= filters.size * 4
