"""From IR to machine code. LLVM compiles on other threads, while Python goes on to write more."""

from __future__ import annotations

from _thread import start_new_thread
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from hashlib import sha256
from queue import SimpleQueue

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion import llvm
from atoll.devices.fusion.language import ir
from atoll.system.linker import Image, link
from atoll.system.processor import usable_cores

_Name = tuple[bytes, type[Vectors]]  # A digest of a module's text, and its target.
_MOST_REMEMBERED = 1024  # Images, of about 4 KB each.

# Other shapes of a model share many of its kernels, and all programs share the driver.
_remembered: OrderedDict[_Name, Image] = OrderedDict()


class Translator:
    """Takes modules, and then gives an image for each."""

    def __init__(self) -> None:
        self._names: list[_Name] = []
        self._images: dict[_Name, Image | None] = {}
        self._jobs: SimpleQueue[tuple[_Name, str] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[_Name, bytes] | Exception] = SimpleQueue()
        self._backends = llvm.BACKENDS[: usable_cores()]
        self._helpers, self._awaited, self._abandoned = 0, 0, False

    def add(self, text: str, target: type[Vectors]) -> None:
        self._names.append(name := (sha256(text.encode()).digest(), target))
        if name in self._images:
            return
        self._images[name] = image = _remembered.get(name)
        if image is None:
            self._awaited += 1
            self._jobs.put((name, text))
            if self._helpers < len(self._backends):
                with suppress(RuntimeError):  # No more threads are to be had, or the main one has ended.
                    start_new_thread(self._translate_all, (self._backends[self._helpers],))
                    self._helpers += 1

    def images(self, attend: Callable[[], None] = lambda: None) -> list[Image]:
        """`attend` is called as each arrives, and may raise."""
        self._jobs.put(None)
        if not self._helpers:
            self._translate_all(self._backends[0])
        images = {name: image for name, image in self._images.items() if image is not None}
        while self._awaited:
            if isinstance(result := self._results.get(), Exception):
                raise result
            images[result[0]] = link(result[1])
            self._awaited -= 1
            attend()
        for name, image in images.items():
            _remembered.pop(name, None)
            _remembered[name] = image
        with suppress(KeyError):  # Another thread has emptied it.
            while len(_remembered) > _MOST_REMEMBERED:
                _remembered.popitem(last=False)
        return [images[name] for name in self._names]

    def _translate_all(self, backend: llvm.Backend) -> None:
        while (job := self._jobs.get()) is not None:
            with backend.lock:
                if self._abandoned:
                    break
                try:
                    self._results.put((job[0], backend.translate(job[1], job[0][1], as_object=True)))
                except Exception as error:
                    self._results.put(error)
        self._jobs.put(None)  # For the next helper.

    def close(self) -> None:
        self._abandoned = True
        self._jobs.put(None)
        for backend in self._backends if self._awaited else ():
            with backend.lock:  # The process must not exit while a helper is inside LLVM.
                pass


def build(modules: Iterable[ir.Module], target: type[Vectors]) -> list[Image]:
    with closing(Translator()) as translator:
        for module in modules:
            translator.add(str(module), target)
        return translator.images()
