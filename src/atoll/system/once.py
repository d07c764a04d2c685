"""Attributes that are worked out when first read."""

from collections.abc import Callable
from typing import Generic, TypeVar

Owner = TypeVar("Owner")
Kept = TypeVar("Kept")


class once(Generic[Owner, Kept]):
    """`functools.cached_property` has a lock before Python 3.12, which a fork leaves taken."""

    def __init__(self, work: Callable[[Owner], Kept]) -> None:
        self._work = work

    def __get__(self, owner: Owner, kind: type | None = None) -> Kept:
        if owner is None:
            return self  # type: ignore[return-value]
        return vars(owner).setdefault(self._work.__name__, self._work(owner))
