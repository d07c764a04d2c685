"""Real models give the same bits on every target, also from a package that another processor compiled.

ATOLL_ALL_MODELS widens this to the whole corpus. ATOLL_FOREIGN is a folder that `tests.cpu.foreign` wrote.
"""

import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest

import atoll
from atoll.devices.cpu import TARGET_NAMES
from atoll.devices.cpu.generating import generator
from atoll.store.source import Source
from tests import agreement, corpus
from tests.cpu import foreign
from tests.cpu.harness import RUNNABLE, Trial, assert_identical
from tests.running import on_reference

FEW = ("mobilenet_v1_025_128_uint8", "mlperf_kws_int8", "mlperf_resnet8_int8", "mlperf_resnet8_fp32")
MODELS = corpus.cpu_models() if os.environ.get("ATOLL_ALL_MODELS") else FEW
FOREIGN = os.environ.get("ATOLL_FOREIGN")


@functools.lru_cache(maxsize=1)
def expected(name):
    inputs = agreement.realistic_inputs(name)
    return inputs, on_reference(corpus.model(name)).run(*inputs)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
@pytest.mark.arm
def test_equals_the_reference(name, target):
    path, (inputs, wanted) = corpus.model(name), expected(name)
    # Where activations are quantized at run time, the last bit of a float can move one by a whole step.
    tolerance = 2e-2 if agreement.quantizes_activations(path) else 2e-4
    assert_identical(Trial(path, target, "reference", threads=2).run(*inputs), wanted, tolerance)


@pytest.mark.skipif(bool(FOREIGN), reason="too slow under emulation, and the same on any processor")
@pytest.mark.parametrize("name", MODELS if len(MODELS) > len(FEW) else FEW[1:2])
def test_compiles_for_every_target(name, tmp_path):
    with atoll.compile(corpus.model(name), devices=["cpu", "reference"], cache=False) as net:
        net.save(tmp_path / "all.atoll", targets=TARGET_NAMES)
    sections = re.findall(rb'"\$bytes":\[(\d+),(\d+)]', (tmp_path / "all.atoll").read_bytes())
    assert {int(start) % 64 for start, _ in sections} == {0}
    assert Source(tmp_path / "all.atoll").label().targets == list(TARGET_NAMES)


@pytest.mark.skipif(not FOREIGN, reason="`make test-arm` runs this")
@pytest.mark.parametrize("name", foreign.MODELS)
def test_a_package_from_another_processor_gives_its_bits(name, monkeypatch):
    monkeypatch.delattr(generator, "generate")  # So that only the package's own code can run.
    path, key = Path(FOREIGN, f"{name}.atoll"), Path(FOREIGN, "key.pem")
    with np.load(path.with_suffix(".npz")) as there:
        for threads in (1, 2):
            with atoll.compile(path, public_key=key, devices=["cpu"], threads=threads, cache=False) as net:
                assert_identical(net.run(there["input"]), [there["output"]])
