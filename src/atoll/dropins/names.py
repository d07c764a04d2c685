"""Lets unchanged programs import a drop-in under the names of the library that it replaces.

This runs as each worker process starts, so it imports nothing heavy. NumPy above all must wait, since
programs set its thread counts in the environment before they import it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from importlib.abc import Loader

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class OldNames:
    """A finder and loader. Each old name is a module of its own that holds our objects."""

    def __init__(self, drop_in: str) -> None:
        self._drop_in = drop_in  # Its package in atoll.
        self._displaced: dict[str, ModuleType] = {}  # The real modules of these names, once imported.

    def home(self, name: str) -> str | None:
        """The module of ours that stands for an old one."""
        raise NotImplementedError

    def takes(self, name: str) -> bool:
        return self.home(name) is not None

    def find_spec(self, name: str, path: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        if (home := self.home(name)) and (ours := find_spec(home)):
            is_package = ours.submodule_search_locations is not None
            spec = ModuleSpec(name, cast("Loader", self), origin=ours.origin, is_package=is_package)
            spec.has_location = True
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if home := self.home(module.__name__):
            names = vars(import_module(home))
            vars(module).update({name: names[name] for name in names if not name.startswith("__")})

    def install(self) -> None:
        """Take the names in this process, and in the Python processes that it starts."""
        _put_first("PYTHONPATH", _STARTUP)
        _put_first("ATOLL_DROP_INS", self._drop_in)
        if self in sys.meta_path:
            return
        sys.meta_path.insert(0, self)
        self._displaced = self._remove_modules()
        for name in self._displaced:
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).pop(attribute, None)

    def _remove_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if self.takes(name)}


@contextmanager
def set_aside(drop_in: str) -> Iterator[None]:
    """Meanwhile a drop-in's names mean the real library, which can then be imported."""
    names = next((f for f in sys.meta_path if isinstance(f, OldNames) and f._drop_in == drop_in), None)
    if names is None:
        yield
        return
    ours = names._remove_modules()
    try:
        sys.meta_path.remove(names)
        sys.modules.update(names._displaced)
        yield
    finally:
        sys.meta_path.insert(0, names)
        names._displaced = names._remove_modules()
        sys.modules.update(ours)


def _put_first(variable: str, entry: str) -> None:
    others = [each for each in os.environ.get(variable, "").split(os.pathsep) if each not in ("", entry)]
    os.environ[variable] = os.pathsep.join([entry, *others])
