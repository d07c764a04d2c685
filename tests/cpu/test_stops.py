"""Kernels stop at the live size, and what they skip never shows."""

from unittest import mock

import pytest

from atoll.devices.cpu.generating import generator
from atoll.devices.cpu.generating.kernels.dot import Dot
from atoll.devices.cpu.generating.kernels.reduction import Reduction
from tests.cpu.harness import RUNNABLE
from tests.passes.test_bounding import decoder
from tests.passes.varying import MODELS, MOST, SIZES, compare
from tests.running import on_defaults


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
    found = []

    def spy(launches, real=generator.with_stops):
        found[:] = real(launches)
        return found

    with mock.patch.object(generator, "with_stops", spy):
        compare(build(), shapes, [MOST, 9], threads=2)
    products = [launch for launch in found if isinstance(launch.kernel, Dot)]
    assert len(products) >= 4
    assert [launch.label for launch in products if not launch.stops] == []
    masks = [launch for launch in found if launch.label == "SELECT_V2"]
    assert all(launch.stops for launch in masks if launch.views[-1].size > MOST)
    along = [each for each in found if isinstance(each.kernel, Reduction) and "SOFTMAX" in each.label]
    along += [launch for launch in products if "BATCH_MATMUL" in launch.label][-1:]
    assert all(max(stop.axis for stop in each.stops) >= len(each.views[-1].shape) for each in along)


@pytest.mark.slow
def test_a_turn_does_not_copy_all_the_room_of_a_value_that_grows():
    with mock.patch.object(generator, "with_stops", side_effect=generator.with_stops) as spy:
        on_defaults(decoder())
    [launches] = spy.call_args.args
    landings = [place for place, launch in enumerate(launches) if launch.lands]
    turn = launches[landings[0] : landings[-1]]
    assert [each.label for each in turn if "UPDATE" in each.label and each.views[-1].size > 8] == []
    assert any("UPDATE" in each.label for each in turn)
