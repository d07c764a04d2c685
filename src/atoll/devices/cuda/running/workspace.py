"""The memory, streams and graph with which one thread at a time runs a step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from atoll.devices.cuda.cards import CHUNK, Slot
from atoll.devices.cuda.running.buffer import CudaBuffer
from atoll.devices.cuda.running.code import LoadedStep
from atoll.devices.cuda.running.gpu import checked, driver
from atoll.devices.protocol import PRIORITIES, Control
from atoll.errors import InputError

Given = np.ndarray | CudaBuffer
_MEDIUM = PRIORITIES.index("medium")


class CudaWorkspace:
    """Arrays on the host pass through pinned memory, which the first and last kernels reach directly."""

    def __init__(self, step: LoadedStep, sleeps: bool) -> None:
        self._step, self._gpu, description = step, step.gpu, step.description
        gpu, self._count = step.gpu, len(description["inputs"])
        kinds = [
            (np.dtype(dtype), shape) for dtype, shape in (*description["inputs"], *description["outputs"])
        ]
        kinds.insert(0, (np.dtype(np.int64), [Slot.ARRAYS + len(kinds)]))
        sizes = [(math.prod(shape) * dtype.itemsize // CHUNK + 1) * CHUNK for dtype, shape in kinds]
        with gpu:
            pinned = gpu.pinned(self, sum(sizes))
            starts = itertools.accumulate(sizes, initial=0)
            self._table, *self._staged = (
                np.ndarray(shape, dtype, pinned, start)
                for (dtype, shape), start in zip(kinds, starts, strict=False)
            )
            self._table[Slot.ARRAYS :] = self._addresses = [array.ctypes.data for array in self._staged]
            arena = gpu.memory(self, description["arena"])
            for offset, nbytes, word in description["fills"]:
                gpu.fill(arena + offset, nbytes, word)
            self._regions = arena, step.weights, self._table.ctypes.data
            self._graph = step.graph(self, self._regions)
            # Other libraries' streams have the lowest priority unless they ask for another.
            lowest, highest = checked(driver.cuCtxGetStreamPriorityRange())
            self._streams = [gpu.stream(self, each) for each in (highest, (highest + lowest) // 2, lowest)]
            flags = driver.CUevent_flags
            self._event = gpu.event(self, flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
        self._sleeps, self._moved = sleeps, False

    def __call__(
        self, inputs: Sequence[Given], outputs: Sequence[Given | None] | None, control: Control | None
    ) -> list[Given]:
        if control is not None:
            control.check()
        stream = self._streams[_MEDIUM if control is None else control.rank]
        targets = outputs or [None] * (len(self._staged) - self._count)
        with self._gpu:
            self._stage(inputs, targets, stream)
            try:
                checked(driver.cuGraphLaunch(self._graph, stream))
                if self._sleeps:
                    checked(driver.cuEventRecord(self._event, stream))
                    checked(driver.cuEventSynchronize(self._event))
            finally:  # Even when interrupted, or the next run would change memory that this one still uses.
                checked(driver.cuStreamSynchronize(stream))
        if fault := self._table[Slot.FAULT]:
            self._table[Slot.FAULT] = 0
            raise InputError(self._step.description["faults"][fault - 1])
        if control is not None:
            control.check()
        results: list[Given] = []
        for target, staged in zip(targets, self._staged[self._count :], strict=True):
            if isinstance(target, np.ndarray):
                target[...] = staged
            results.append(staged.copy() if target is None else target)
        return results

    def _stage(self, inputs: Sequence[Given], targets: Sequence[Given | None], stream: object) -> None:
        """Say in the table where each array is, and pin the inputs that are on the host."""
        if self._moved:
            self._table[Slot.ARRAYS :], self._moved = self._addresses, False
        lent = False
        for place, array in enumerate((*inputs, *targets)):
            if isinstance(array, CudaBuffer):
                self._moved, lent = True, lent or array.lent
                self._table[Slot.ARRAYS + place] = array.address
            elif place < self._count:
                self._staged[place][...] = array
        if lent:  # Libraries queue their work on the default stream, and return before it is done.
            checked(driver.cuEventRecord(self._event, driver.CU_STREAM_LEGACY))
            checked(driver.cuStreamWaitEvent(stream, self._event, 0))

    def timed(self, inputs: Sequence[Given]) -> tuple[list[np.ndarray], list[float]]:
        """The outputs and each launch's seconds, with nothing overlapping. The workspace is then spent."""
        with self._gpu:
            count = len(self._step.description["launches"])
            events = [self._gpu.event(self, driver.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(count + 1)]
            self._graph = self._step.graph(self, self._regions, events)
            self(inputs, None, None)  # The first launch of a graph also sends it to the GPU.
            outputs = list(map(np.asarray, self(inputs, None, None)))
            return outputs, [
                checked(driver.cuEventElapsedTime(*pair)) / 1e3 for pair in itertools.pairwise(events)
            ]
