"""Windows that lie on padding, in the shapes where passing over them could go wrong."""

import numpy as np
import pytest

import atoll
from tests.cpu.harness import Trial, assert_identical
from tests.cpu.sketches import TARGETS
from tests.running import on_reference

RANDOM = np.random.default_rng(0)


def checked(graph, target):
    x, trial = RANDOM.standard_normal(graph.inputs[0].shape, np.float32), Trial(graph, target)
    assert_identical(trial.run(x), on_reference(graph).run(x))
    return trial.device.paths


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", [3, 5, 9])
def test_a_tile_does_not_run_on_from_one_padded_row_into_the_next(target, width):
    """Once padded, a row is just as long as its windows, so that all rows could be taken as one."""
    b = atoll.Builder()
    y = b.conv2d(b.input("x", (1, 20, width, 64)), RANDOM.normal(size=(64, 1, 2, 32)), stride=(1, 2))
    assert "rows of padding skipped" in checked(b.build(y), target)


@pytest.mark.parametrize("target", TARGETS)
def test_strips_that_meet_only_padding_may_lie_apart(target):
    b = atoll.Builder()
    x = b.pad(b.input("x", (1, 3, 200, 16)), [(0, 0), (0, 0), (208, 216), (0, 0)])
    y = b.depthwise_conv2d(x, RANDOM.normal(size=(1, 3, 2, 16)), dilation=(1, 208), padding="VALID")
    assert "stencil" in checked(b.build(y), target)
