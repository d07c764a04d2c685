"""On every target, generated code gives what the reference gives, and keeps to its own memory.

ATOLL_KERNEL_ROUNDS multiplies the number of graphs.
"""

import functools
import os

import pytest

from atoll.devices.cpu.generating.targets import TARGETS
from tests.cpu.families import FAMILIES, Sample
from tests.cpu.harness import NATIVE, RUNNABLE, Trial, assert_identical
from tests.random_graphs import described
from tests.running import on_reference

ROUNDS = int(os.environ.get("ATOLL_KERNEL_ROUNDS", "1"))


@functools.lru_cache(maxsize=16)
def expected(name, number):
    sample = Sample(name, number)
    reference = on_reference(sample.graph)
    return sample.graph, [(inputs, reference.run(*inputs)) for inputs in sample.inputs()]


def check(name, number, target):
    """Gives the paths that it took."""
    graph, runs = expected(name, number)
    print(f"{name} {number}:", described(graph))
    trial = Trial(graph, target, threads=(2, 1, 3, 1, 1)[number % 5])
    for inputs, wanted in runs:
        assert_identical(trial.run(*inputs), wanted)
    return trial.device.paths


@pytest.mark.parametrize(
    "target", [each if each in NATIVE else pytest.param(each, marks=pytest.mark.slow) for each in RUNNABLE]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_equals_the_reference(name, target):
    family = FAMILIES[name]
    taken = set().union(*(check(name, number, target) for number in range(family.count * ROUNDS)))
    missed = family.paths(TARGETS[target]) - taken
    assert not missed, "the results are right, but the family now needs other sizes to reach these paths"
