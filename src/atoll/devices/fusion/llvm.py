"""Handing IR to LLVM's back end for a target."""

from __future__ import annotations

import functools
from _thread import allocate_lock
from collections.abc import Callable
from typing import TypeVar

from llvmlite import binding

from atoll.devices.fusion.language import ir
from atoll.devices.fusion.vectors import Vectors
from atoll.errors import DeviceError
from atoll.system.forks import hold_over_fork

Output = TypeVar("Output")

# A target machine serves one thread at a time. Every call of llvmlite's library is made under this lock, and
# none is left to the collector, so a fork never finds llvmlite's own lock taken.
_LLVM = allocate_lock()
hold_over_fork(_LLVM)

_OLD = binding.llvm_version_info[0] <= 15  # That of llvmlite 0.44, which numba 0.61 needs.
_NEWER = {"fast-dpwssd"}  # A hint against a rewrite that the old one never makes.


@functools.cache
def _machine(target: type[Vectors]) -> tuple[binding.TargetMachine, str]:
    if _OLD and target.triple.startswith("nvptx"):  # It would abort the process.
        raise DeviceError("code for a GPU needs llvmlite 0.45 or later, which numba has from 0.62")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features if not (_OLD and feature in _NEWER))
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        target.processor, features, opt=2, reloc="pic", codemodel="small"
    )
    with machine.target_data as layout:
        return machine, str(layout)


def _context() -> binding.ContextRef:
    if not _OLD:
        return binding.create_context()
    # It asks for opaque pointers only through a setting of the whole process, which numba shares.
    return binding.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(True))


def _translate(text: str, target: type[Vectors], emit: Callable[..., Output]) -> Output:
    """The kernels are already in the shape that is wanted, so no optimisation pass runs over them."""
    with _LLVM, _context() as context, binding.parse_assembly(text, context) as parsed:
        machine, parsed.data_layout = _machine(target)
        parsed.triple = target.triple
        parsed.verify()
        return emit(machine, parsed)


def assembly(module: ir.Module, target: type[Vectors]) -> str:
    return _translate(str(module), target, binding.TargetMachine.emit_assembly)


def object_file(text: str, target: type[Vectors]) -> bytes:
    return _translate(text, target, binding.TargetMachine.emit_object)


def wait() -> None:
    """Until no other thread is inside LLVM."""
    with _LLVM:
        pass
