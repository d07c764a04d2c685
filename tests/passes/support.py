"""What a graph gives before any pass, and what the cpu makes of it after them."""

import numpy as np

from atoll.compiler.options import checked
from atoll.devices.cpu.generating.generator import key_of
from atoll.devices.cpu.generating.lowering import lower
from atoll.devices.cpu.generating.targets import TARGETS
from atoll.devices.protocol import Control
from atoll.operators.interpreter import Evaluator, Watch
from atoll.passes.order import specialise
from tests.running import noise


def evaluated(graph, inputs):
    return Evaluator(graph).run(inputs, Watch())


def checked_passes(graph, seed=0, steps=0):
    """The specialised graph, once it has given the source's floats, and its integers to within `steps`."""
    result, inputs = specialise(graph, show=lambda name, graph: None), noise(graph, seed)
    for got, wanted in zip(evaluated(result, inputs), evaluated(graph, inputs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        tolerance = 1e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else steps
        np.testing.assert_allclose(got.astype(float), wanted, rtol=0, atol=tolerance)
    return result


def launches(graph):
    """The kind of each kernel, and the memory that it works on."""
    lowered = lower(specialise(graph), TARGETS["avx2"], checked(), Control())
    return [(type(launch.kernel).__name__, key_of(launch)[1]) for launch in lowered.launches]
