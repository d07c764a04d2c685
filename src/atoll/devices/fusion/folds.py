"""The ways to fold many terms into one: "sum", "product", or the name of a method that picks one of two."""

from __future__ import annotations

import math

import numpy as np

from atoll.devices.fusion.language import Value
from atoll.devices.fusion.levels import Stored
from atoll.devices.fusion.vectors import Vectors


def identity(fold: str, dtype: np.dtype) -> float:
    if fold in ("sum", "product"):
        return int(fold == "product")
    if dtype.kind == "f":
        return math.inf if fold == "minimum" else -math.inf
    return np.iinfo(dtype).max if fold == "minimum" else np.iinfo(dtype).min


def combine(v: Vectors, fold: str, total: Value, term: Value | Stored | tuple[Value, Value]) -> Value:
    if isinstance(term, Stored):  # Picking needs no conversion.
        term = term.value
    if isinstance(term, tuple):
        return v.multiply_add(term[0], term[1], total)
    if fold in ("sum", "product"):
        return total + term if fold == "sum" else total * term
    return getattr(v, fold)(total, term)
