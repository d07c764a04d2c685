"""Handing IR to LLVM's back end for a target, from several threads at once.

LLVM allows that if each has its own context and target machine, but llvmlite's classes take one lock around
every call. So they only make the machines, and the rest calls the library that lies under them.
"""

from __future__ import annotations

import ctypes
import functools
from _thread import allocate_lock
from contextlib import ExitStack

from llvmlite import binding

from atoll.devices.fusion.language import ir
from atoll.devices.fusion.vectors import Vectors
from atoll.errors import DeviceError
from atoll.system.forks import hold_over_fork

_OLD = binding.llvm_version_info[0] <= 15  # That of llvmlite 0.44, which numba 0.61 needs.
_NEWER = {"fast-dpwssd"}  # A hint against a rewrite that the old one never makes.
# Only these release the GIL, since getting it back from a busy thread takes longer than the others do.
_LONG_CALLS = ("ParseAssembly", "TargetMachineEmitToMemory")


@functools.cache
def _function(name: str) -> ctypes._NamedFuncPointer:
    """One of the library's, with the types that llvmlite declares for it."""
    library, symbol = binding.ffi.lib, f"LLVMPY_{name}"
    kind = ctypes.CDLL if name in _LONG_CALLS else ctypes.PyDLL
    function, declared = kind(library._name, handle=library._handle)[symbol], getattr(library, symbol)
    function.argtypes, function.restype = declared.argtypes or (), declared.restype
    return function


@functools.cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


class Backend:
    """What one thread at a time may compile with. Every call into LLVM is made under some backend's lock."""

    def __init__(self) -> None:
        self.lock = allocate_lock()
        self._machines: dict[type[Vectors], tuple[binding.TargetMachine, str]] = {}
        hold_over_fork(self.lock)

    def translate(self, text: str, target: type[Vectors], *, as_object: bool) -> bytes:
        """The caller holds the lock. Kernels already have the shape that is wanted, so no optimiser runs."""
        if target not in self._machines:
            self._machines[target] = _machine(target)
        machine, heading = self._machines[target]
        with ExitStack() as stack:
            # The old one asks for opaque pointers only through a setting that numba shares.
            context = _function("ContextCreate")(*[True] * _OLD)
            stack.callback(_function("ContextDispose"), context)  # Which frees the module too.
            message = ctypes.c_char_p()
            module = _function("ParseAssembly")(context, (heading + text).encode(), message)
            if not module or _function("VerifyModule")(module, message):
                raise RuntimeError(f"LLVM refuses the generated code: {_taken(message)}")
            _taken(message)
            buffer = _function("TargetMachineEmitToMemory")(machine, module, as_object, message)
            if not buffer:
                raise RuntimeError(f"LLVM cannot compile the generated code: {_taken(message)}")
            stack.callback(_function("DisposeMemoryBuffer"), buffer)
            return ctypes.string_at(_function("GetBufferStart")(buffer), _function("GetBufferSize")(buffer))


def _taken(message: ctypes.c_char_p) -> str:
    """The text, whose memory is freed."""
    text = message.value or b""
    _function("DisposeString")(message)
    message.value = None
    return text.decode(errors="replace")


def _machine(target: type[Vectors]) -> tuple[binding.TargetMachine, str]:
    """With the lines that start a module for it."""
    if _OLD and target.triple.startswith("nvptx"):  # It would abort the process.
        raise DeviceError("code for a GPU needs llvmlite 0.45 or later, which numba has from 0.62")
    _initialise()
    features = ",".join(f"+{feature}" for feature in target.features if not (_OLD and feature in _NEWER))
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        target.processor, features, opt=2, reloc="pic", codemodel="small"
    )
    with machine.target_data as layout:
        return machine, f'target datalayout = "{layout}"\ntarget triple = "{target.triple}"\n'


# One thread of Python writes IR about as fast as this many compile it.
BACKENDS = tuple(Backend() for _ in range(4))


def assembly(module: ir.Module, target: type[Vectors]) -> str:
    with BACKENDS[0].lock:
        return BACKENDS[0].translate(str(module), target, as_object=False).decode()
