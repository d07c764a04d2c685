"""What the user says of a model, where it does not say so itself or is to be overruled."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real

import numpy as np

from atoll.errors import InputError
from atoll.tasks.geometry import FITS
from atoll.tasks.grids import ANCHORS

AnyLabels = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]
AnyAnchors = str | Sequence[float] | Sequence[Sequence[float]]
PerChannel = float | Sequence[float]

_CHOICES = {"fit": FITS, "colours": ("rgb", "bgr"), "activation": ("sigmoid", "softmax")}


@dataclass(frozen=True)
class TaskSettings:
    """None leaves a choice to the model, or to the task's default. docs/tasks.md explains each."""

    labels: AnyLabels | None = None
    label_offset: int | None = None
    threshold: float | None = None
    top: int | None = None
    activation: str | None = None
    overlap: float | None = None
    head: str | None = None
    classes: int | None = None
    anchors: AnyAnchors | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    fit: str | None = None
    smooth: bool | None = None
    colours: str | None = None
    sample_rate: int | None = None
    hop: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in _CHOICES and value not in _CHOICES[name]:
                raise InputError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
            if name in ("top", "classes", "sample_rate") and not (
                isinstance(value, Integral) and int(value) > 0
            ):
                raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
            if name == "label_offset" and not isinstance(value, Integral):
                raise InputError(f"{name} must be a whole number, not {value!r}")
            if name in ("threshold", "overlap", "hop") and not (
                isinstance(value, Real) and math.isfinite(value)
            ):
                raise InputError(f"{name} must be a finite number, not {value!r}")
        for name, value in self.given().items():  # NumPy's numbers would make other keys in the cache.
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())
        if self.hop is not None and self.hop <= 0:
            raise InputError(f"hop must be a positive number of seconds, not {self.hop!r}")

    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def having(self, values: Mapping[str, object]) -> TaskSettings:
        return replace(self, **values)  # type: ignore[arg-type]


NAMES = frozenset(field.name for field in fields(TaskSettings))


def anchor_sizes(given: AnyAnchors | None) -> tuple[float, ...]:
    """From a family's name, from numbers, or from those as text with commas."""
    numbers = ANCHORS.get(given.lower(), given.split(",")) if isinstance(given, str) else given
    try:
        sizes = np.array(() if numbers is None else numbers, float).ravel()
    except (TypeError, ValueError):
        sizes = np.array([np.nan])
    if not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError(f"anchors are {', '.join(ANCHORS)}, or widths and heights in pixels, not {given!r}")
    return tuple(sizes.tolist())


def check_share(value: float, what: str) -> None:
    if not 0 <= value <= 1:
        hint = f"; for {value:g}%, give {value / 100:g}" if 1 < value <= 100 else ""
        raise InputError(f"{what} must be from 0 to 1, not {value:g}{hint}")
