"""Attention's two products and the softmax between them."""

from unittest import mock

import numpy as np
import pytest

import atoll
from atoll.devices.cpu.generating import generator
from tests.cpu.harness import NATIVE, RUNNABLE, Trial, assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TARGETS = [pytest.param(name, marks=[pytest.mark.slow] * (name != NATIVE[0])) for name in RUNNABLE]


def attention(queries, keys, heads=2, depth=20):
    """With the heads side by side, as projections leave them."""
    b = atoll.Builder()
    q, k, v = (b.input(name, (n, heads, depth)) for name, n in zip("qkv", (queries, keys, keys), strict=True))
    scores = b.matmul(b.transpose(q, (1, 0, 2)), b.multiply(b.transpose(k, (1, 2, 0)), 0.25))
    shares = b.softmax(b.add(scores, b.input("mask", (keys,))))
    return b.build(b.matmul(shares, b.transpose(v, (1, 0, 2))))


def launches_of(graph):
    """For each band, its launches."""
    plans = []

    def schedule(*arguments, real=generator.schedule):
        plans.append(real(*arguments))
        return plans[-1]

    with mock.patch.object(generator, "schedule", schedule):
        atoll.compile(graph, devices=["cpu"], threads=1, cache=False)
    return [batch.launches for batch in plans[0].batches]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (37, 45)])
def test_it_gives_what_the_reference_gives(queries, keys, target):
    graph, random = attention(queries, keys), np.random.default_rng(0)
    trial, reference = (
        Trial(graph, target, threads=2),
        atoll.compile(graph, devices=["reference"], cache=False),
    )
    q, k, v, mask = (random.standard_normal(tensor.shape, np.float32) * 3 for tensor in graph.inputs)
    mask[-5:], v[-1] = -np.inf, 1e30
    assert_identical(trial.run(q, k, v, mask), reference.run(q, k, v, mask))
    q[0, 1, 0] = np.nan
    [got] = trial.run(q, k, v, mask)
    assert_identical([got], reference.run(q, k, v, mask))
    assert np.isnan(got).sum() == got.shape[-1]


def test_one_token_copies_no_keys():
    launches = [launch for band in launches_of(attention(1, 300, depth=64)) for launch in band]
    assert max(launch.views[-1].size for launch in launches) <= 2 * 300


@pytest.mark.parametrize("target", TARGETS)
def test_a_softmax_is_exact_to_a_few_roundings(target):
    b, x = atoll.Builder(), np.stack([np.zeros(4001), np.linspace(0, -100, 4001)], 1).astype(np.float32)
    [got] = Trial(b.build(b.softmax(b.input("x", x.shape))), target).run(x)
    powers = np.exp(x.astype(float))
    wanted = powers / powers.sum(1, keepdims=True)
    assert (np.abs(got - wanted) <= wanted * 2.0**-23 * (3 - x) + 2.0**-125).all()
