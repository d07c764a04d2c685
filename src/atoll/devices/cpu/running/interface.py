"""All that the generating half of the cpu device and the running half agree on.

An artifact is a `Description` and these sections:

- `kernel0`, `kernel1` and so on: machine code, which is laid end to end. `driver`: the code that calls it.
- `calls`, `tasks`, `stages` and `jumps`: tables of 64-bit words, which the driver works through.
- `weights`: the small constants. `weights0`, `weights1` and so on: one large constant each.

The rest of this file is the words in memory that Python and the driver share.
"""

from typing import TypedDict

from atoll.system.calls import FUNCTIONS, SEMAPHORE_WORDS

# Code runs only where this is the same as where it was generated. Raise it with any change to this file.
VERSION = 5


class Description(TypedDict):
    target: str
    threads: int  # The most that the tasks can keep busy.
    entry: int  # Where the driver's CPython function starts.
    estimate: float  # Seconds a run.
    arena: int  # Bytes of a workspace, beside
    scratch: int  # these for each thread.
    kernels: int
    large_weights: int
    inputs: list[tuple[str, list[int]]]  # The type and shape of each.
    outputs: list[tuple[str, list[int]]]
    labels: list[
        tuple[str, list[int]]
    ]  # What each launch is called in a profile, and the nodes that it computes.
    faults: list[str]  # The message of each check that kernels make.
    loops: bool  # Whether the data decides how long it runs.
    weights: list[tuple[str, str, int, int, str]]  # The name, layout, offset, size and section of each.


MAX_THREADS = 64
LINE = 16  # Words that keep two hot counters out of each other's cache lines.

# What the driver calls beside the system's functions. The pool starts with those of `ADDRESSES`.
PYTHON_FUNCTIONS = (
    "PyBuffer_Release",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyList_New",
    "PyList_SetItem",
    "PyObject_CallFunctionObjArgs",
    "PyObject_CallMethodObjArgs",
    "PyObject_GetBuffer",
    "PySequence_Tuple",
    "PyTuple_GetItem",
    "PyTuple_Size",
    "PyType_IsSubtype",
    "Py_DecRef",
    "Py_IncRef",
)
NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182}  # Their slots in NumPy's C API.
OBJECTS = ("None", "ndarray", "attend")
ADDRESSES = (*FUNCTIONS, *PYTHON_FUNCTIONS, *NUMPY_FUNCTIONS, *OBJECTS)


class Worker:
    """One native thread of the process's pool. Number 0 stands for the caller and is never started."""

    STATE, POOL, NUMBER, THREAD, AVOIDS, SEMAPHORE = *range(5), LINE
    WORDS = SEMAPHORE + SEMAPHORE_WORDS
    UNSTARTED, AWAKE, ASLEEP = range(3)


class Board:
    """Where one run of each priority posts its tasks for the workers."""

    OWNED, FRAME, THREADS, SPIN, SHARES = range(5)
    DONE = LINE  # How many tasks the workers have ever finished.
    TASK_BITS = 24
    SLOTS = 2 * LINE  # A line for each thread's share of the tasks.
    WORDS = SLOTS + MAX_THREADS * LINE


class PoolWords:
    BOARDS = 2 * LINE
    WORKERS = BOARDS + 3 * Board.WORDS
    WORDS = WORKERS + MAX_THREADS * Worker.WORDS


class Frame:
    """One workspace of one program."""

    POOL, CODE, CALLS, TASKS, STAGES, STAGE_COUNT = range(6)
    THREADS, SPIN, SCRATCH, SCRATCH_BYTES, TIMES, KEEPS_GIL = range(6, 12)
    ARRAYS, INPUT_COUNT, OUTPUT_COUNT, REPORT, JUMPS, LOOP_NANOSECONDS = range(12, 18)
    CONTROL, CONTROL_OBJECT, THREAD_STATE, FAULT = range(2 * LINE, 2 * LINE + 4)
    LENGTHS, MOST_OPEN = FAULT + 1, 3  # Of the first few inputs, which alone may be open-ended.
    # The function that long kernels call, its answer, and the board that the run holds, if any.
    PAUSE, STOPPED, BOARD = range(3 * LINE - 3, 3 * LINE)
    SHARES = 3 * LINE
    TIMED_OUT = -1  # As a fault. The others count from 1 among the program's messages.
    BASES = SHARES + MAX_THREADS  # The addresses that operands count from.


class Base:
    """An operand in a call is `offset << BITS | base`. The large weights follow the inputs and outputs."""

    ARENA, WEIGHTS, FAULT, ARRAYS = range(4)
    BITS = 20


class Call:
    KERNEL, WORDS, LABEL, OPERANDS = range(4)
    COUNTED = 2  # A kernel gives 0 to go on, 1 to jump, or this to jump in a loop that is sure to end.


class Array:
    """What an input or output must be. A negative size stands for any that is at least as large."""

    DESCRIPTOR, RANK, SHAPE, WORDS = range(4)
