"""A compiled step on a GPU, ready to run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.devices.cuda.running.buffer import CudaBuffer
from atoll.devices.cuda.running.code import LoadedStep
from atoll.devices.cuda.running.gpu import Gpu
from atoll.devices.cuda.running.workspace import CudaWorkspace
from atoll.devices.protocol import Artifact, Buffer, Options, Program, Runner, Timing

_SECONDS_A_LAUNCH = 4e-6


class CudaProgram(Program):
    """It has no `Unit` and so no queue: runs overlap, and the GPU heeds their streams' priorities."""

    uses_cores = False

    def __init__(self, gpu: Gpu, artifact: Artifact, options: Options) -> None:
        self._step, self._sleeps = LoadedStep(gpu, artifact), options.preference == "low_power"
        self.estimate = _SECONDS_A_LAUNCH * len(artifact.description["launches"])
        self.workspace_bytes = artifact.description["arena"]

    def runner(self) -> Runner:
        return CudaWorkspace(self._step, self._sleeps)

    def profile(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[Timing]]:
        outputs, times = CudaWorkspace(self._step, self._sleeps).timed(inputs)
        pairs = zip(self._step.description["launches"], times, strict=True)
        return outputs, [Timing(launch["label"], tuple(launch["origins"]), time) for launch, time in pairs]

    def allocate(self, shape: Sequence[int], dtype: np.dtype) -> CudaBuffer:
        return CudaBuffer(self._step.gpu, shape, dtype)

    def accepts(self, buffer: Buffer) -> bool:
        return isinstance(buffer, CudaBuffer) and buffer.gpu is self._step.gpu
