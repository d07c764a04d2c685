"""Compiling for a GPU, real or simulated."""

import pytest

import atoll
from atoll.devices.cuda import CudaDevice
from atoll.devices.cuda.cards import GENERATIONS
from atoll.devices.protocol import Cost

on_both = pytest.mark.parametrize("gpu", ["simulated", "real"], indirect=True)
slowly_on_both = pytest.mark.parametrize(
    "gpu", [pytest.param("simulated", marks=pytest.mark.slow), "real"], indirect=True
)


class Eager(CudaDevice):
    """It costs nothing, so it gets every node that it takes."""

    overhead = Cost(0.0, 0.0)

    def cost(self, node):
        return self.overhead

    def transfer(self, nbytes):
        return self.overhead


def selectors():
    """For the GPU's own code, and for that of each earlier generation, which it also runs."""
    from atoll.devices.cuda.running.gpu import open_gpu

    return ["", *(f"sm_{each}" for each in GENERATIONS if each < open_gpu(0).card.generation)]


def on_gpu(source, *others, selector="", **settings):
    return atoll.compile(source, devices=[Eager(selector), *others], **{"cache": False, **settings})
