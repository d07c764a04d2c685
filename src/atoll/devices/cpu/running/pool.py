"""The process's one pool of native workers, and the driver that they run."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from atoll.devices.cpu.running.interface import FUNCTIONS, NUMPY_FUNCTIONS, PYTHON_FUNCTIONS, PoolWords
from atoll.devices.protocol import Runner
from atoll.system import memory
from atoll.system.forks import survive_fork

_FASTCALL = 0x80
_ATTEND = sys.intern("attend")
_pools: dict[bytes, WorkerPool] = {}


def _python(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)(memory.function_address(name))


def _numpy_functions() -> list[int]:
    module = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
    opened = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = opened(module._ARRAY_API, None)
    return [ctypes.c_int64.from_address(table + 8 * slot).value for slot in NUMPY_FUNCTIONS.values()]


class WorkerPool:
    """Workers start when a run first wants them. They never touch Python, so they need no shutting down."""

    def __init__(self, code: np.ndarray, entry: int) -> None:
        self._code = memory.executable_memory(code)
        self._words = memory.private_memory(8 * PoolWords.WORDS).view(np.int64)
        self.address = self._words.ctypes.data
        addresses = [*map(memory.function_address, FUNCTIONS + PYTHON_FUNCTIONS), *_numpy_functions()]
        addresses += map(id, (None, np.ndarray, _ATTEND))
        self._words[: len(addresses)] = addresses
        self._name = ctypes.create_string_buffer(b"run")
        method = ctypes.addressof(self._name), self._code.ctypes.data + entry, _FASTCALL, 0
        self._method = np.array(method, np.int64)  # A PyMethodDef.
        self._bind = _python(
            "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        survive_fork(self)
        # A worker may still be spinning while the interpreter frees its modules, so this is never freed.
        _python("Py_IncRef", None, ctypes.py_object)(self)

    def forget_threads(self) -> None:
        self._words[PoolWords.BOARDS :] = 0

    def bind(self, frame: np.ndarray) -> Runner:
        """A built-in function that runs a frame, and keeps it alive."""
        return self._bind(self._method.ctypes.data, frame, None)


def pool_for(code: np.ndarray, entry: int) -> WorkerPool:
    """Every artifact carries the driver, so that it can run without LLVM. Only the first copy is loaded."""
    key = code.tobytes()
    return _pools.get(key) or _pools.setdefault(key, WorkerPool(code, entry))
