"""The one protocol between the compiler and a device: which nodes, at what cost, prepare, run."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from atoll.errors import DeadlineError
from atoll.records import Record

if TYPE_CHECKING:
    from atoll.graph import Graph, Node
    from atoll.sizing import Room

NEVER = 2**63 - 1
PRIORITIES = ("high", "medium", "low")


Shapes = list[list[int] | None] | dict[str, list[int] | None]


class Options(Record):
    """All the choices of one compile. `atoll.compile` documents them."""

    target: str | None = None  # None is the best that this processor runs.
    threads: int = 1
    preference: str = "latency"
    fuse: bool = True
    reuse_buffers: bool = True
    loop_timeout: float = math.inf
    verbosity: int = 0
    automatic_threads: bool = False  # The user gave no number, so a device may use fewer for a small model.
    signer: bytes | None = None  # For `load`: the raw Ed25519 key that the package was verified against.
    room: Room | None = None  # The net's own choice of sizes to leave open.
    # The rest has had its effect by the time that a device is given a graph.
    input_shapes: Shapes | None = None
    outputs: list[str | int] | None = None
    signature: str | None = None
    devices: tuple[object, ...] | None = None  # Names, `Device` objects and open handles.
    timeout: float = math.inf
    bounded: bool = True  # Whether sizes from the data get capacities.


class Cost(Record):
    seconds: float
    joules: float


class Artifact(Record):
    """The form in which the cache and packages keep a compiled step, or anything else."""

    description: Mapping[str, Any]  # Anything that JSON holds.
    sections: Mapping[str, np.ndarray]  # Bytes. They come back read-only and aligned to at least 64.


class Timing(Record):
    """The time of one kernel, or whatever else the device can tell apart."""

    label: str
    origins: tuple[int, ...]  # As in `Node.origins`.
    seconds: float


class Rhythm:
    """What a net has declared of its runs, in nanoseconds."""

    def __init__(self, frame: int, longest: int, tolerance: int) -> None:
        self.frame, self.longest, self.tolerance = frame, longest, tolerance  # No frame means no period.
        self.withdrawn = False
        self.on_withdrawal: list[Callable[[], None]] = []

    def withdraw(self) -> None:
        """The net has closed, or declared something else."""
        self.withdrawn = True
        while self.on_withdrawal:
            self.on_withdrawal.pop()()


class Control(ctypes.Structure):
    """How running work is paused or stopped. Generated code reads these fields where they lie.

    Between slices of work, a device calls `attend` if `time.monotonic_ns()` has reached `attend_at`. So a
    deadline is a time there, and another thread gets attention at once by writing zero.
    """

    _fields_ = (
        ("attend_at", ctypes.c_int64),
        ("rank", ctypes.c_int64),  # Indexes PRIORITIES.
        ("cores", ctypes.c_int64),  # The most threads to use from now on, the caller's included. 0 is any.
        ("offers_core", ctypes.c_int64),  # Whether to let any thread that waits for the core have it, often.
    )

    # For a device that hands its work to another scheduler:
    level = 1  # As `rank`, but it may be lower still.
    deadline = NEVER
    rhythm: Rhythm | None = None
    # Told how many bytes the tensors whose size depends on the data are about to need. It may wait, or raise.
    reserve: Callable[[int], None] | None = None

    def attend(self) -> None:
        """Set `attend_at` anew and return to go on, block to pause the work, or raise to end it."""
        self.attend_at = NEVER

    def check(self) -> None:
        if time.monotonic_ns() >= self.attend_at:
            self.attend()


class Deadline(Control):
    """Ends a compile that takes too long."""

    def __init__(self, timeout: float) -> None:
        super().__init__(attend_at=int(min(time.monotonic_ns() + timeout * 1e9, NEVER)))
        self.timeout = timeout

    def attend(self) -> None:
        raise DeadlineError(f"compiling took longer than the timeout of {self.timeout:g} s")


class Buffer:
    """A tensor in a device's own memory. A runner is handed one only if its program `accepts` it."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        raise NotImplementedError

    def write(self, array: np.ndarray) -> None:
        raise NotImplementedError

    def copy(self) -> Buffer:
        raise NotImplementedError


# runner(inputs, outputs, control) runs a step once and returns its outputs in a new list.
# - `inputs` is a tuple or list of C-contiguous, aligned arrays of the step's shapes and types.
# - `outputs` is None, or a tuple or list with, for each output, None or such an array, to be filled and
#   returned. These overlap nothing else. Other outputs are new arrays, which no later run changes.
# - `control` may be None. What `attend` raises comes out of the runner, which stays usable.
Runner = Callable[[Sequence[np.ndarray], "Sequence[np.ndarray | None] | None", "Control | None"], Any]


class Unit:
    """One accelerator. It runs one step at a time and cannot be pre-empted, so it has a queue of its own."""

    name: str
    ready: bool = True  # False from a failure until it has healed, which it does by itself.
    watchdog: float | None = None  # Seconds that one step may take, before `reset`.
    max_scheduled_work: float | None = None  # Seconds of work that its queue may hold.
    realtime: bool = False  # Whether requests are admitted by their frame rates.

    def reset(self, reason: str) -> None:
        """From any thread: turn `ready` off, end the running step with a `DeviceError`, begin to heal."""
        raise NotImplementedError


# The processor's cores, which all programs without units share.
HOST = Unit()
HOST.name, HOST.realtime, HOST.max_scheduled_work = "cpu", True, None


class Program:
    """A step that is ready to run."""

    estimate: float = 0.0  # Seconds a run, before any has been measured.
    bounded: bool = True  # False if the data decides how long it runs, so that it always needs a `Control`.
    workspace_bytes: int = 0
    alignment: int = 64
    padding: int = 1
    # If true, a runner may be handed any objects, in any number. Unless all are as `Runner` describes, it
    # does nothing and returns None. Callers then need no checks of their own on the usual path.
    checks_arguments: bool = False
    threads: int | None = None  # The most that a run uses, if that is fewer than `Options.threads`.
    uses_cores: bool = True  # False if a step without units only waits, such as for another process.
    # True for a whole model whose device honours `Options.room`. It is then given inputs at their live sizes.
    pads_itself: bool = False

    def runner(self) -> Runner:
        """A new workspace and the call that uses it, for one thread at a time. It keeps its code alive."""
        raise NotImplementedError

    def profile(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[Timing]]:
        """Run once, and give the outputs and where the time went."""
        raise NotImplementedError

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer | None:
        """Zeros in the device's own memory, or None if it has only the host's."""
        return None

    def accepts(self, buffer: Buffer) -> bool:
        """Whether its runners read and fill this buffer where it lies."""
        return False

    def units(self) -> Sequence[Unit] | None:
        """The accelerators that hold this step now, which may be none, or None if it runs on the host."""
        return None

    def runner_on(self, unit: Unit) -> Runner:
        """As `runner`, on one of `units`."""
        raise NotImplementedError

    def declared(self, unit: Unit) -> float | None:
        """Seconds a run by the user's own figures for the unit, which outrank any measurement."""
        return None

    def setup(self, unit: Unit) -> float:
        """Seconds that the next run on the unit takes beyond the usual, such as to send weights again."""
        return 0.0

    def check(self) -> None:
        """Raise a `DeviceError` that says why, if nothing can run this step at the moment."""

    def close(self) -> None:
        """Release what dropping the last reference would."""


class ModelFile(Protocol):
    """A whole model, for a device that `takes_models`."""

    path: str | None

    @property
    def digest(self) -> str:
        """The SHA-256 of what `read` gives."""

    def read(self) -> memoryview:
        """All of it, as one file that `atoll.compile` takes."""


class Device:
    """Something that runs parts of graphs. It is given only verified, specialised nodes."""

    name: str
    overhead = Cost(0.0, 0.0)  # Of each step, whatever it holds.
    interface = 1  # An artifact from a package is loaded only if this was the same when it was compiled.
    skips_padding = False  # It heeds `Tensor.extents`, so a size that varies is worth a capacity.
    on_host = False  # It computes in this process and is always there, so the others fall back to it.
    # A vendor's compiler wraps its work in an operator that only one device runs. For such a device:
    own_operator: str | None = None  # It is not asked about models that lack this.
    own_suffix = ""  # What that compiler adds to the name of a model's file.
    takes_models = False  # It is given whole models through `plan`, and no graph.

    def refusal(self, node: Node) -> str | None:
        """Why the device does not take this node, or None if it does."""
        raise NotImplementedError

    def cost(self, node: Node) -> Cost:
        raise NotImplementedError

    def transfer(self, nbytes: int) -> Cost:
        """The cost of moving a tensor between the host and the device."""
        return Cost(0.0, 0.0)

    def fingerprint(self, options: Options) -> str:
        """All that an artifact depends on beside the graph, the options and atoll's own code."""
        return ""

    def compile(self, graph: Graph, options: Options, control: Control | None = None) -> Artifact:
        """Prepare a step. Its outputs may repeat, and may be inputs or constants."""
        raise NotImplementedError

    def plan(self, model: ModelFile, twin: ModelFile | None, options: Options, control: Control) -> Artifact:
        """With `takes_models`: a plan of one step for this device, as `Plan.artifact` gives it."""
        raise NotImplementedError

    def runs(self, artifact: Artifact) -> bool:
        """Whether this machine can run an artifact, which may have been compiled for another."""
        return True

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        """Make a trusted artifact ready to run. `graph` rebuilds the step, which is slow."""
        raise NotImplementedError
