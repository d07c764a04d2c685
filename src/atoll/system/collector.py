"""Python's garbage collector, during work that makes very many objects and keeps most of them."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from atoll.system.memory import return_freed_memory

_YOUNG_OBJECTS = 20_011  # Between collections. It is odd so as not to be taken for a program's own choice.


@contextmanager
def collecting_seldom(*, afterwards: bool) -> Iterator[None]:
    """At its usual pace it walks a large graph again and again, for a tenth of the time of a compile."""
    young, *older = gc.get_threshold()
    slowed = 0 < young < _YOUNG_OBJECTS  # Or else it is off, or another thread will restore it.
    try:
        if slowed:
            gc.set_threshold(_YOUNG_OBJECTS, *older)
        yield
    finally:
        if slowed and gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(young, *older)
    if afterwards:
        gc.collect()
        return_freed_memory()
