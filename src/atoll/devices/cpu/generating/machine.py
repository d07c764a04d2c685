"""From IR to machine code, through LLVM."""

from __future__ import annotations

from _thread import start_new_thread
from collections.abc import Iterable
from queue import SimpleQueue

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion import llvm
from atoll.devices.fusion.language import ir
from atoll.system.linker import Image, link


def build(modules: Iterable[ir.Module], target: type[Vectors]) -> list[Image]:
    """An image for each module. LLVM releases the GIL, so it compiles one while Python writes the next."""
    texts: SimpleQueue[str | None] = SimpleQueue()
    results: SimpleQueue[bytes | Exception] = SimpleQueue()
    count, abandoned = 0, False

    def translate_all() -> None:
        while (text := texts.get()) is not None and not abandoned:
            try:
                results.put(llvm.object_file(text, target))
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
        llvm.wait()  # The process must not exit while the helper is inside LLVM.
