"""Small graphs of any operators, compared between generated code and the reference."""

import numpy as np
import pytest

from atoll.devices.cpu.generating import targets as generating
from atoll.graph import Graph, Node, Tensor
from atoll.operators import Composer
from tests.cpu.harness import NATIVE, RUNNABLE, Trial, assert_identical
from tests.running import on_reference

# These kernels use none of the dot products by which targets of one width differ.
_WIDTHS = {generating.TARGETS[name].lanes: name for name in (*RUNNABLE, *set(NATIVE[:1]) & set(RUNNABLE))}
TARGETS = [pytest.param(name, marks=[pytest.mark.slow] * (name != NATIVE[0])) for name in _WIDTHS.values()]


class Sketch(Composer):
    """A graph of any operators, the internal ones too, with an array for each input."""

    def __init__(self):
        super().__init__(Node("", [], [Tensor("t", (), np.dtype("f4"))], origins=(0,)))
        self.fed, self.random = {}, np.random.default_rng(3)

    def given(self, array, quantization=None):
        tensor = Tensor(f"in{len(self.fed)}", array.shape, array.dtype, quantization)
        self.fed[tensor] = array
        return tensor

    def drawn(self, shape, dtype, low=-9, high=9, quantization=None):
        return self.given(self.random.integers(low, high, shape, endpoint=True).astype(dtype), quantization)

    def graph(self, outputs):
        for number, tensor in enumerate(outputs):
            tensor.name = f"out{number}"
        return Graph(list(self.fed), list(outputs), self.nodes)

    def check(self, outputs, target, tolerance=0.0, **settings):
        graph, inputs = self.graph(outputs), list(self.fed.values())
        wanted, trial = on_reference(graph).run(*inputs), Trial(graph, target, **settings)
        for _ in range(2):
            assert_identical(trial.run(*inputs), wanted, tolerance)
        return wanted
