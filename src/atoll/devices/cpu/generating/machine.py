"""From IR to machine code, through LLVM."""

from __future__ import annotations

import functools
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import TypeVar

from llvmlite import binding, ir

from atoll.devices.cpu.generating.targets import Vectors
from atoll.system.forks import hold_over_fork
from atoll.system.linker import Image, link

Output = TypeVar("Output")

# A target machine serves one thread at a time. Every call of llvmlite's library is made under this lock, and
# none is left to the collector, so a fork never finds llvmlite's own lock taken.
_LLVM = allocate_lock()
hold_over_fork(_LLVM)


@functools.cache
def _machine(target: type[Vectors]) -> tuple[binding.TargetMachine, str]:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        target.processor, features, opt=2, reloc="pic", codemodel="small"
    )
    with machine.target_data as layout:
        return machine, str(layout)


def _translate(text: str, target: type[Vectors], emit: Callable[..., Output]) -> Output:
    """The kernels are already in the shape that is wanted, so no optimisation pass runs over them."""
    with _LLVM, binding.create_context() as context, binding.parse_assembly(text, context) as parsed:
        machine, parsed.data_layout = _machine(target)
        parsed.triple = target.triple
        parsed.verify()
        return emit(machine, parsed)


def assembly(module: ir.Module, target: type[Vectors]) -> str:
    return _translate(str(module), target, binding.TargetMachine.emit_assembly)


def build(modules: Iterable[ir.Module], target: type[Vectors]) -> list[Image]:
    """An image for each module. LLVM releases the GIL, so it compiles one while Python writes the next."""
    texts: SimpleQueue[str | None] = SimpleQueue()
    results: SimpleQueue[bytes | Exception] = SimpleQueue()
    count, abandoned = 0, False

    def translate_all() -> None:
        while (text := texts.get()) is not None and not abandoned:
            try:
                results.put(_translate(text, target, binding.TargetMachine.emit_object))
            except Exception as error:
                results.put(error)

    try:
        try:
            helper = start_new_thread(translate_all, ())
        except RuntimeError:  # There are no more threads to be had, or the main one has ended.
            helper = None
        for module in modules:
            texts.put(str(module))
            count += 1
        if helper is None:
            texts.put(None)
            translate_all()
        images = []
        for _ in range(count):
            if isinstance(result := results.get(), Exception):
                raise result
            images.append(link(result))
        return images
    finally:
        abandoned = True
        texts.put(None)
        with _LLVM:  # The process must not exit while the helper is inside LLVM.
            pass
