"""Graphs at the edge of what may be fused, banded or shared between threads."""

import numpy as np
import pytest

import atoll
from atoll.passes.algebra import multiply_fewer_values
from atoll.passes.order import specialise
from tests.cpu.harness import NATIVE, RUNNABLE, Trial, assert_identical
from tests.running import noise, on_reference


def weights(*shape):
    return np.random.default_rng(0).normal(0, 0.3, shape)


def one_row_filter(b):
    x = b.input("x", (1, 9, 11, 5), "int8", range=(-4, 4))
    return b.depthwise_conv2d(x, weights(1, 1, 5, 5), range=(-4, 4))


def padded_for_a_transposed_convolution(b):
    x = b.input("x", (1, 37, 41, 9), "int8", range=(-4, 4))
    return b.transpose_conv2d(x, weights(7, 3, 3, 9), stride=2, range=(-8, 8))


def depthwise_after_run_time_weights(b):
    product = b.node("BATCH_MATMUL", b.input("x", (1, 4, 2, 2)), b.input("y", (1, 4, 24, 2)), adj_y=True)
    return b.depthwise_conv2d(b.add(product, weights(1, 4, 1, 24)), weights(1, 1, 1, 24))


def shallow_groups_with_nine_bit_weights(b):
    x = b.input("x", (1, 21, 14, 4), "uint8", range=(-4, 4))
    return b.conv2d(x, np.abs(weights(66, 5, 7, 2)), range=(-30, 30))


@pytest.mark.parametrize("target", RUNNABLE[:1] + RUNNABLE[-2:-1])
@pytest.mark.parametrize(
    "network",
    [
        one_row_filter,
        padded_for_a_transposed_convolution,
        depthwise_after_run_time_weights,
        shallow_groups_with_nine_bit_weights,
    ],
)
def test_the_results_are_those_of_the_reference(network, target):
    b, random = atoll.Builder(), np.random.default_rng(1)
    graph = b.build(network(b))
    reference, trial = atoll.compile(graph, devices=["reference"]), Trial(graph, target, threads=2)
    for _ in range(3):
        inputs = [port.quantize(random.normal(size=port.shape)) for port in reference.inputs]
        assert_identical(trial.run(*inputs), reference.run(*inputs))


def test_float_sums_keep_their_order_on_any_number_of_threads():
    b = atoll.Builder()
    x = b.input("x", (6, 301, 203))
    graph = b.build([b.softmax(x), b.mean(x, (1,)), b.sum(x, (1, 2)), b.sum(b.tanh(x), (0, 2))])
    values = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    alone, *shared = (atoll.compile(graph, devices=["cpu"], threads=n).run(values) for n in (1, 2, 5))
    for results in shared:
        assert_identical(results, alone, tolerance=0)


def test_a_small_model_stays_on_the_callers_thread_unless_threads_are_asked_for(monkeypatch):
    monkeypatch.setattr("atoll.compiler.options.usable_cores", lambda: 4)

    def threads(size, **settings):
        b = atoll.Builder()
        graph = b.build(b.conv2d(b.input("x", (1, size, size, 32)), weights(32, 1, 1, 32)))
        net = atoll.compile(graph, devices=["cpu"], **settings)
        return net._first.programs[0].threads

    assert (threads(48), threads(48, threads=2), threads(320)) == (1, 2, 4)


@pytest.mark.parametrize("activation", [None, "relu6"])
def test_a_pointwise_convolution_skips_pixels_that_repeat_others(activation):
    b = atoll.Builder()
    x = b.input("x", (2, 5, 7, 6))
    enlarged = b.conv2d(b.resize(x, (11, 16)), weights(9, 1, 1, 6), weights(9), activation=activation)
    joined = b.concatenate([b.resize(b.mean(enlarged, (1, 2), keep_dims=True), (11, 16)), enlarged], 3)
    graph = b.build(b.conv2d(joined, weights(4, 1, 1, 18), weights(4), activation=activation))
    inputs = [
        node.input(0).shape
        for node in multiply_fewer_values(specialise(graph)).nodes
        if node.operator == "CONV_2D"
    ]
    assert inputs == [(2, 5, 7, 6), (2, 1, 1, 9), (2, 11, 16, 9)]
    values = np.random.default_rng(0).normal(0, 4, x.shape).astype(np.float32)
    assert_identical(
        Trial(graph, RUNNABLE[-1]).run(values), atoll.compile(graph, devices=["reference"]).run(values)
    )


@pytest.mark.parametrize("target", NATIVE)
def test_packing_does_not_come_between_a_softmax_and_its_product(target):
    b = atoll.Builder()
    scores, values = b.input("scores", (4, 99, 99)), b.input("values", (4, 16, 99))
    graph = b.build(b.node("BATCH_MATMUL", b.softmax(scores), values, adj_y=True))
    net, inputs = atoll.compile(graph, devices=["cpu"], cache=False, target=target), noise(graph, 0)
    labels = [kernel.label for kernel in net.profile(runs=1).kernels]
    softmax = labels.index("SOFTMAX")
    assert set(labels[:softmax]) == {labels[-1]} == {"SOFTMAX + BATCH_MATMUL"}
    assert set(labels[softmax:-1]) == {"SOFTMAX"}
    np.testing.assert_allclose(net.run(*inputs)[0], on_reference(graph).run(*inputs)[0], atol=1e-5)
