"""The vectors of Android's Neural Networks API compatibility tests, rewritten as .tflite models."""

import io
import json
import zipfile
from functools import cache

import numpy as np
import pytest

import atoll
from tests import corpus

ARCHIVE = ("conformance", "nnapi-cts.zip")


@cache
def archive():
    return zipfile.ZipFile(corpus.shared(*ARCHIVE))


def vectors():
    """Without the corpus there is one entry, whose test `archive` skips or fails."""
    if not corpus.ROOT.joinpath(*ARCHIVE).is_file():
        return [{"name": "corpus"}]
    with zipfile.ZipFile(corpus.ROOT.joinpath(*ARCHIVE)) as opened:
        return json.loads(opened.read("index.json"))


@pytest.mark.parametrize("vector", vectors(), ids=lambda vector: vector["name"])
@pytest.mark.slow
def test_vector(vector):
    """It passes on the reference and on the default devices, whose integer results are the same."""
    model = archive().read(f"{vector['name']}.tflite")
    arrays = np.load(io.BytesIO(archive().read(f"{vector['name']}.npz")))
    results = []
    for devices in (["reference"], None):
        with atoll.compile(model, devices=devices, cache=False) as net:
            results.append(net.run(*(arrays[f"in{number}"] for number in range(len(net.inputs)))))
        assert len(results[-1]) == sum(name.startswith("out") for name in arrays)
        for number, got in enumerate(results[-1]):
            wanted = arrays[f"out{number}"]
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), devices
            tolerance = {"atol": vector["atol"], "rtol": vector["rtol"], "err_msg": f"on {devices}"}
            np.testing.assert_allclose(got.astype(np.float64), wanted.astype(np.float64), **tolerance)
    for reference, default in zip(*results, strict=True):
        if reference.dtype.kind != "f":
            np.testing.assert_array_equal(default, reference)
