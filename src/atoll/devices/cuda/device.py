"""The `cuda` device as the compiler sees it. It starts the driver only for a model that has a step here."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from atoll.devices.cuda.cards import GENERATIONS, Card, generation_of
from atoll.devices.protocol import NEVER, Artifact, Control, Cost, Device, Options, Program
from atoll.errors import DeviceError
from atoll.system.nvidia import gpu_setup

if TYPE_CHECKING:
    from atoll.devices.cuda.running.gpu import Gpu
    from atoll.graph import Graph, Node

# Costs are on the scale of the cpu device's, which is a small board's: ten times those of a server.
_WATTS = 10.0
_SECONDS_A_STEP = 3e-4
_SECONDS_A_KERNEL = 1.5e-5
_SECONDS_A_BYTE = 1e-9
_SECONDS_AN_OPERATION = 2e-12
_UNSEEN_MULTIPROCESSORS = 16  # For a card that is named and not here: those of the largest Jetson.


def _cost(seconds: float) -> Cost:
    return Cost(seconds, seconds * _WATTS)


class CudaDevice(Device):
    name = "cuda"
    overhead = _cost(_SECONDS_A_STEP)

    def __init__(self, selector: str = "") -> None:
        """`selector` is a GPU's number, a compute capability to compile for such as "sm_87", or "1:sm_87"."""
        found = re.fullmatch(r"(\d{1,4})?(?:(?:^|:)sm_(\d{2,3}))?", selector)
        if not found or (found[2] and not generation_of(int(found[2]))):
            raise DeviceError(
                f"'cuda:{selector}' names no GPU; give its number, as in 'cuda:0', "
                f"or a compute capability from 'cuda:sm_{GENERATIONS[0]}' up"
            )
        self.index, self.generation = int(found[1] or 0), generation_of(int(found[2] or 0))

    def _gpu(self) -> Gpu:
        from atoll.devices.cuda.running.gpu import open_gpu

        return open_gpu(self.index)

    def refusal(self, node: Node) -> str | None:
        from atoll.devices.cuda.generating.generator import refusal

        return refusal(node)

    def cost(self, node: Node) -> Cost:
        from atoll.operators import lookup, work
        from atoll.operators.definition import Assembly, Elementwise, Selection
        from atoll.operators.selections import Relabel

        fused = isinstance(lookup(node.operator), Elementwise | Assembly | Selection | Relabel)
        return _cost(_SECONDS_A_KERNEL * (0.1 if fused else 1) + work(node) * _SECONDS_AN_OPERATION)

    def transfer(self, nbytes: int) -> Cost:
        return _cost(nbytes * _SECONDS_A_BYTE)

    def fingerprint(self, options: Options) -> str:
        return f"{self.index} {self.generation} {gpu_setup()}"

    def compile(self, graph: Graph, options: Options, control: Control | None = None) -> Artifact:
        from atoll.devices.cuda.generating.generator import generate

        control = control or Control(attend_at=NEVER)
        if self.generation:
            return generate(graph, Card(self.generation, _UNSEEN_MULTIPROCESSORS), options, control)
        gpu = self._gpu()
        artifact, native = generate(graph, gpu.card, options, control), {}
        for place in range(artifact.description["modules"]):
            control.check()
            native[f"cubin{place}"] = gpu.assembled(artifact.sections[f"ptx{place}"])
        return artifact._replace(sections={**artifact.sections, **native})

    def runs(self, artifact: Artifact) -> bool:
        try:
            return artifact.description["generation"] <= self._gpu().card.generation
        except DeviceError:
            if self.generation:  # The code is for a package, and this machine need have no GPU.
                return False
            raise

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        from atoll.devices.cuda.running.program import CudaProgram

        return CudaProgram(self._gpu(), artifact, options)
