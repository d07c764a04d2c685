"""A compiled step, mapped and ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, cast

import numpy as np

from atoll.devices.cpu.running.interface import Base, Description, Frame
from atoll.devices.cpu.running.pool import pool_for
from atoll.devices.protocol import Artifact, Options, Program, Runner, Timing
from atoll.errors import DeviceError, InputError
from atoll.system import memory

# A shorter run keeps the GIL, since getting it back from a busy thread takes milliseconds.
_BRIEF = 20e-6


class _Frame(np.ndarray):
    """A frame's words, with all that they point to."""

    memory: np.ndarray
    program: CpuProgram


def _report(frame: _Frame) -> NoReturn:
    if frame[Frame.FAULT] == Frame.TIMED_OUT:
        from atoll.operators.interpreter import timed_out

        raise timed_out(frame.program.loop_timeout)
    raise InputError(frame.program.description["faults"][frame[Frame.FAULT] - 1])


class CpuProgram(Program):
    checks_arguments = True

    def __init__(self, artifact: Artifact, options: Options) -> None:
        self.description = description = cast(Description, artifact.description)
        self._sections = sections = dict(artifact.sections)
        kernels = [sections[f"kernel{number}"].data for number in range(description["kernels"])]
        self._weights = [sections[f"weights{n}"].ctypes.data for n in range(description["large_weights"])]
        try:
            self._code = memory.executable_memory(b"".join(kernels))
            self._pool = pool_for(sections["driver"], description["entry"])
        except OSError as error:
            raise DeviceError(f"this system does not let generated code run: {error}") from error
        self.threads = min(options.threads, description["threads"])
        self._spins = options.preference != "low_power"
        self.loop_timeout, self.bounded = options.loop_timeout, not description["loops"]
        self.estimate = description["estimate"]
        self.workspace_bytes = description["arena"] + self.threads * description["scratch"]
        described = [*description["inputs"], *description["outputs"]]
        self._kinds = [(np.dtype(dtype), np.array(shape, np.int64)) for dtype, shape in described]
        arrays = [(id(dtype), shape.size, shape.ctypes.data) for dtype, shape in self._kinds]
        self._arrays = np.array(arrays, np.int64)

    def _frame(self) -> _Frame:
        description, sections = self.description, self._sections
        weights = Frame.BASES + Base.ARRAYS + len(self._kinds)
        frame = np.zeros(weights + len(self._weights), np.int64).view(_Frame)
        frame[weights:] = self._weights
        try:
            frame.memory, frame.program = memory.private_memory(self.workspace_bytes), self
        except OSError as error:
            raise DeviceError(f"no memory for a workspace of {self.workspace_bytes} bytes") from error
        arena = frame.memory.ctypes.data
        words = {
            Frame.POOL: self._pool.address,
            Frame.CODE: self._code.ctypes.data,
            Frame.CALLS: sections["calls"].ctypes.data,
            Frame.TASKS: sections["tasks"].ctypes.data,
            Frame.STAGES: sections["stages"].ctypes.data,
            Frame.STAGE_COUNT: sections["stages"].size // 8 - 1,
            Frame.THREADS: self.threads,
            Frame.SPIN: self._spins,
            Frame.SCRATCH: arena + description["arena"],
            Frame.SCRATCH_BYTES: description["scratch"],
            Frame.KEEPS_GIL: self.estimate < _BRIEF and self.bounded,
            Frame.JUMPS: sections["jumps"].ctypes.data,
            Frame.LOOP_NANOSECONDS: int(min(self.loop_timeout, 1e9) * 1e9),
            Frame.ARRAYS: self._arrays.ctypes.data,
            Frame.INPUT_COUNT: len(description["inputs"]),
            Frame.OUTPUT_COUNT: len(description["outputs"]),
            Frame.REPORT: id(_report),
            Frame.BASES + Base.ARENA: arena,
            Frame.BASES + Base.WEIGHTS: sections["weights"].ctypes.data,
            Frame.BASES + Base.FAULT: frame.ctypes.data + 8 * Frame.FAULT,
        }
        frame[list(words)] = list(words.values())
        return frame

    def runner(self) -> Runner:
        return self._pool.bind(self._frame())

    def profile(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[Timing]]:
        """On one thread, so that the times add up."""
        labels, frame = self.description["labels"], self._frame()
        run = self._pool.bind(frame)
        times = np.zeros(len(labels) + 1, np.int64)
        frame[Frame.THREADS] = 1
        run(inputs, None, None)  # The first run of a workspace pays for its pages.
        frame[Frame.TIMES] = times.ctypes.data
        outputs = run(inputs, None, None)
        pairs = zip(labels, times.tolist(), strict=False)
        return outputs, [Timing(label, tuple(origins), time * 1e-9) for (label, origins), time in pairs]
