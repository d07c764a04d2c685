"""The GPU gives what the reference gives, in the code of every generation.

ATOLL_KERNEL_ROUNDS multiplies the number of graphs.
"""

import itertools
import os
from unittest import mock

import numpy as np
import pytest

import atoll
from atoll.devices.cuda.generating import layers, tilings
from atoll.graph import Tensor
from tests.cpu.families import FAMILIES, Sample
from tests.cpu.harness import assert_identical
from tests.cpu.test_weights import PRODUCTS, graph_of, in_blocks
from tests.cuda.harness import on_both, on_gpu, selectors, slowly_on_both
from tests.operators.cases import CASES
from tests.operators.harness import assert_agree
from tests.random_graphs import KINDS, RandomGraph, described, inputs_for
from tests.running import noise, on_reference

ROUNDS = int(os.environ.get("ATOLL_KERNEL_ROUNDS", "1"))
# The others aim at what only the cpu device has, and are larger.
CHOSEN = [name for name in FAMILIES if name not in ("spectra", "large") and "winograd" not in name]


@on_both
@pytest.mark.parametrize("name", CHOSEN)
@pytest.mark.slow
def test_families(name, gpu):
    for number in range(FAMILIES[name].count * ROUNDS):
        sample, choices = Sample(name, number), selectors()
        print(number, described(sample.graph))
        # Types go round in fours, and this gives each of them every generation in time.
        net = on_gpu(sample.graph, selector=choices[(number + number // 4) % len(choices)])
        reference = on_reference(sample.graph)
        for inputs in itertools.islice(sample.inputs(), 0, None, 3 if gpu else 1):
            assert_identical(net.run(*inputs), reference.run(*inputs))


@slowly_on_both
@pytest.mark.parametrize("kind", KINDS)
def test_random_graphs(kind, gpu):
    for seed in range(8 * ROUNDS):
        graph, choices = RandomGraph(seed, kind).graph, selectors()
        print(seed, described(graph))
        settings = {"fuse": seed % 8 != 3, "reuse_buffers": seed % 8 != 5}
        net = on_gpu(graph, "reference", selector=choices[seed % len(choices)], **settings)
        net.run(*inputs_for(graph, 1))  # What an earlier run leaves in the workspace must not matter.
        inputs = inputs_for(graph, 0)
        assert_identical(net.run(*inputs), on_reference(graph).run(*inputs), 1e-4)


@slowly_on_both
@pytest.mark.parametrize("operator", sorted({case.operator for case in CASES}))
def test_each_operator(operator, gpu):
    for case in (case for case in CASES if case.operator == operator):
        assert_agree(on_gpu(case.model(), "reference").run(*case.feeds), case.evaluate(), case.outputs)


@slowly_on_both
@pytest.mark.parametrize(
    ("kind", "depth", "selector"),
    [("uint8", 35, ""), ("int8", 80, ""), ("uint8", 12, "sm_61"), ("float32", 6, "")],
)
def test_every_tiling(kind, depth, selector, gpu):
    """No size is a multiple of any tile's."""
    sample = Sample("dense", 0)
    sample.b = atoll.Builder()
    x = sample.fed((1, 7, 10, depth), kind)
    y = sample.layer("conv2d", x, (36, 3, 3, depth), "uniform")
    graph = sample.b.build(sample.b.add(y, sample.fed(y.shape, kind), **sample.form(kind, 6)))
    inputs = noise(graph)
    wanted = on_reference(graph).run(*inputs)
    with mock.patch.object(layers, "best_tiling", wraps=tilings.best_tiling) as asked:
        on_gpu(graph, selector=selector)
    for tiling in tilings.choices(asked.call_args.args[1]):
        print(tiling)
        with mock.patch.object(layers, "best_tiling", return_value=tiling):
            assert_identical(on_gpu(graph, selector=selector).run(*inputs), wanted)


@on_both
@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
@pytest.mark.parametrize("count", [10, 70, 1001, 70_001])
def test_long_folds_are_shared_among_threads(count, dtype, gpu):
    b = atoll.Builder()
    form = {"dtype": dtype, **({"scale": 0.5, "zero_point": 3} if dtype == "int8" else {})}
    x = b.input("x", (count, 4), **form)
    graph = b.build(
        [b.sum(x, [0], **form), b.node("REDUCE_MIN", x, [0, 1]), b.argmax(b.transpose(x, [1, 0]))]
    )
    inputs = [array >> 20 if dtype == "int64" else array for array in noise(graph)]
    assert_identical(on_gpu(graph).run(*inputs), on_reference(graph).run(*inputs))


@on_both
@pytest.mark.parametrize("kind", ["int8", "float32"])
@pytest.mark.parametrize(("depth", "taps", "stride"), [(1, 4, 1), (1, 4, 2), (2, 8, 3), (1, 16, 4)])
def test_whole_words_of_a_window_that_lie_anywhere(kind, depth, taps, stride, gpu):
    sample = Sample("dense", 0)
    sample.b = atoll.Builder()
    x = sample.fed((1, 5, 37, depth), kind)
    graph = sample.b.build(sample.layer("conv2d", x, (8, 2, taps, depth), stride=stride))
    inputs = noise(graph)
    for selector in selectors()[:2]:
        assert_identical(on_gpu(graph, selector=selector).run(*inputs), on_reference(graph).run(*inputs))


@on_both
def test_more_arrays_than_one_kernel_can_name(gpu):
    b = atoll.Builder()
    given = [b.input(f"x{number}", (number % 7 + 1,)) for number in range(70)]
    graph = b.build([*given[::-1], given[0], b.constant(np.float32([2, 2])), b.constant(np.float32([1, 2]))])
    inputs = noise(graph)
    assert_identical(
        on_gpu(graph).run(*inputs), [*inputs[::-1], inputs[0], np.float32([2, 2]), np.float32([1, 2])], 0
    )


@on_both
def test_weights_in_blocks_and_dynamic_range_products(gpu):
    x = Tensor("x", (3, 40), np.dtype("float32"))
    graph = graph_of(x, ("FULLY_CONNECTED", [x, in_blocks((9, 40), (1, 16), zero_points=True)], {}))
    assert_identical(on_gpu(graph).run(*inputs_for(graph, 0)), on_reference(graph).run(*inputs_for(graph, 0)))
    for product in PRODUCTS:
        if product.operator in ("BATCH_MATMUL", "TRANSPOSE_CONV"):
            assert_identical(on_gpu(product.model(), "reference").run(*product.feeds), product.evaluate())
