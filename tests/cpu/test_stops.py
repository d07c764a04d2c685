"""Kernels stop at the live size, and what they skip never shows."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import atoll
from atoll.devices.cpu.generating import generator
from atoll.devices.cpu.generating.kernels.dot import Dot
from atoll.devices.cpu.generating.kernels.reduction import Reduction
from tests.cpu.harness import RUNNABLE, Trial, assert_identical
from tests.passes.test_bounding import FIRST_SEED, decoder
from tests.passes.varying import MODELS, MOST, SIZES, compare, open_instances, run_unkindly, weights
from tests.running import on_defaults, on_reference


@contextmanager
def last_launches():
    found = []

    def spy(launches, real=generator.with_stops):
        found[:] = real(launches)
        return found

    with mock.patch.object(generator, "with_stops", spy):
        yield found


@pytest.mark.slow
@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("name", ["quantized_attention", "empty_folds"])
@pytest.mark.arm
def test_every_target_gives_the_same_bits_at_every_size(name, target):
    build, shapes, least = MODELS[name]
    _, apart = compare(build(), shapes, [size for size in SIZES if size >= least], target, threads=3)
    assert set(apart) - {0} == {SIZES[0]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder", "vocoder"])
def test_every_product_stops_early(name):
    build, shapes, _ = MODELS[name]
    with last_launches() as found:
        compare(build(), shapes, [MOST, 9], threads=2)
    products = [launch for launch in found if isinstance(launch.kernel, Dot)]
    assert len(products) >= 4
    assert [launch.label for launch in products if not launch.stops] == []
    masks = [launch for launch in found if launch.label == "SELECT_V2"]
    assert all(launch.stops for launch in masks if launch.views[-1].size > MOST)
    along = [each for each in found if isinstance(each.kernel, Reduction) and "SOFTMAX" in each.label]
    along += [launch for launch in products if "BATCH_MATMUL" in launch.label][-1:]
    assert all(max(stop.axis for stop in each.stops) >= len(each.views[-1].shape) for each in along)


def convolutions(most, filters, dtype="float32"):
    """Each filter is its channels, taps, stride and padding. Those with as many channels get a residual."""
    b, quantized = atoll.Builder(), {"range": (-4, 4)} if dtype == "int8" else {}
    x = b.input("x", (None, None, None, most[3]), dtype, maximum=most, **quantized)
    for number, (channels, taps, stride, padding) in enumerate(filters):
        values = weights(channels, *taps, x.shape[3], seed=number)
        y = b.conv2d(x, values, weights(channels), stride=stride, padding=padding, **quantized)
        x = b.add(x, y, **quantized) if (channels, stride, padding) == (x.shape[3], 1, "SAME") else y
    return b.build(x)


def check_images(graph, shapes, target=RUNNABLE[0], threads=1):
    trial, reference = (
        Trial(graph, target, input_shapes=[shapes[0]], threads=threads),
        on_reference(graph, input_shapes=[shapes[0]]),
    )
    for shape in shapes:
        x = np.random.default_rng(shape).normal(0, 1, shape).astype(np.float32)
        x = reference.inputs[0].quantize(x) if graph.inputs[0].quantized else x
        assert_identical(run_unkindly(trial, [x]), reference.run(x), 2e-4)
    assert len(open_instances(trial.net)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.arm
def test_a_tile_runs_on_into_the_next_row(dtype, target):
    graph = convolutions((1, 11, 13, 64), [(64, (1, 1), 1, "SAME"), (40, (3, 3), 2, "VALID")], dtype)
    sizes = [(10, 12), (11, 13), (11, 3), (3, 13), (7, 7), (5, 6), (3, 3)]
    check_images(graph, [(1, *size, 64) for size in sizes], target)


@pytest.mark.slow
@pytest.mark.parametrize("taps", [(3, 3), (1, 7), (7, 1)])
def test_short_tiles_at_the_edge_of_the_room_leave_the_stops_of_the_others(taps):
    with last_launches() as found:
        graph = convolutions((1, 45, 45, 64), [(64, (1, 1), 1, "VALID"), (96, taps, 1, "SAME")])
        check_images(
            graph, [(1, *size, 64) for size in [(44, 43), (45, 45), (45, 9), (9, 45), (44, 44), (1, 1)]]
        )
    products = [launch for launch in found if isinstance(launch.kernel, Dot)]
    assert len(products) >= 2
    assert all(len(launch.stops) == 2 for launch in products[:2])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + int(os.environ.get("ATOLL_FUZZ_MODELS", 4))))
def test_random_convolutions(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    taps = (1, 1), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (1, 3)
    filters = [(pick(24, 64, 64, 80), pick(*taps), pick(1, 1, 1, 2), "SAME") for _ in range(2)]
    filters.insert(0, (64, pick(*taps[:2]), 1, "VALID"))
    batch, height, width = pick(1, 1, 3), *(int(random.integers(5, pick(16, 30, 64))) for _ in range(2))
    shapes = [(1, height - 1, width - 2), (batch, height, width), (batch, height, 3), (1, 3, width)]
    shapes += [tuple(map(int, random.integers([1, 3, 3], [batch + 1, height, width]))) for _ in range(4)]
    kept = pick(None, None, 1, 2)  # An axis whose size stays.
    shapes = [
        [shapes[1][axis] if axis == kept else size for axis, size in enumerate(each)] for each in shapes
    ]
    graph = convolutions((batch, height, width, 32), filters, pick("float32", "float32", "int8"))
    check_images(graph, [(*shape, 32) for shape in shapes], pick(*RUNNABLE), 1 + seed % 2)


@pytest.mark.slow
def test_a_turn_does_not_copy_all_the_room_of_a_value_that_grows():
    with mock.patch.object(generator, "with_stops", side_effect=generator.with_stops) as spy:
        on_defaults(decoder())
    [launches] = spy.call_args.args
    landings = [place for place, launch in enumerate(launches) if launch.lands]
    turn = launches[landings[0] : landings[-1]]
    assert [each.label for each in turn if "UPDATE" in each.label and each.views[-1].size > 8] == []
    assert any("UPDATE" in each.label for each in turn)
