"""The weight store: constants as the kernels read them, in the mapped file that processes share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from atoll.compiler.plan import Plan


class WeightStore(Mapping[tuple[str, str], "np.ndarray"]):
    """Read-only, aligned bytes by name and layout. One name may be there in several layouts.

    Look-ups give views, never copies, and a view stays good after its net is closed.
    """

    def __init__(self, plan: Plan) -> None:
        self._views = {
            (name, layout): each.sections[section[0] if section else "weights"][offset : offset + nbytes]
            for each in (step.artifact for step in plan)
            for name, layout, offset, nbytes, *section in each.description.get("weights", ())
        }

    def __getitem__(self, key: tuple[str, str]) -> np.ndarray:
        if key not in self._views:
            layouts = [layout for name, layout in self._views if (name,) == key[:1]]
            raise KeyError(
                f"no weights {key!r}" + (f"; that name has the layouts {layouts}" if layouts else "")
            )
        return self._views[key]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)
