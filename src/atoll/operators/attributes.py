"""The types that an operator's attributes may have, and the check of a node's values against them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from numbers import Integral, Real
from types import UnionType
from typing import Literal, NewType, Union, get_args, get_origin, get_type_hints

import numpy as np

from atoll.errors import ModelError

Activation = Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH"]
Padding = Literal["SAME", "VALID"]
Long = NewType("Long", int)  # It may take 64 bits, as a seed does.

# Gives a value in the one form that its type has, or raises TypeError with what it must be.
Check = Callable[[object], object]


def declared(owner: type) -> dict[str, object]:
    """The default of each annotated field of a class and its bases, but for class variables."""
    fields = (field for base in reversed(owner.__mro__) for field in inspect.get_annotations(base).items())
    return {name: getattr(owner, name) for name, kind in fields if "ClassVar" not in str(kind)}


def checked(owner: type, name: str, value: object) -> object:
    try:
        return _checks(owner)[name](value)
    except TypeError as error:
        raise ModelError(f"{name} must be {error}, not {value!r:.80}") from None


@cache
def _checks(owner: type) -> dict[str, Check]:
    hints = get_type_hints(owner)
    return {name: _check(hints[name]) for name in declared(owner)}


def _check(kind: type) -> Check:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return partial(_choice, parts)
    if origin in (Union, UnionType):  # The other type is None.
        return partial(_optional, _check(parts[0]))
    if origin is tuple:
        return partial(_several, _check(parts[0]))
    plain: dict[type, Check] = {bool: _truth, int: _whole, float: _real, bytes: _bytes, np.dtype: _dtype}
    plain[Long] = _long
    return plain.get(kind) or partial(_instance, kind)


def _choice(choices: tuple[str, ...], value: object) -> object:
    if not isinstance(value, str) or value not in choices:
        raise TypeError(" or ".join(choices))
    return str(value)


def _optional(check: Check, value: object) -> object:
    return None if value is None else check(value)


def _several(check: Check, value: object) -> tuple[object, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple):
        raise TypeError("a list")
    try:
        return tuple(map(check, value))
    except TypeError as error:
        raise TypeError(f"a list in which each is {error}") from None


def _truth(value: object) -> bool:
    if not isinstance(value, Integral | np.bool_):
        raise TypeError("of type bool")
    return bool(value)


def _whole(value: object) -> int:
    if not isinstance(value, Integral) or not -(2**31) <= int(value) < 2**32:
        raise TypeError("of type int, and fit in 32 bits")
    return int(value)


def _long(value: object) -> int:
    if not isinstance(value, Integral) or not -(2**63) <= int(value) < 2**63:
        raise TypeError("of type int, and fit in 64 bits")
    return int(value)


def _real(value: object) -> float:
    """Rounded as files hold it, so that saving a graph changes none of its results."""
    if not isinstance(value, Real):
        raise TypeError("of type float")
    with np.errstate(over="ignore"):
        return float(np.float32(float(value)))


def _bytes(value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError("of type bytes")
    return bytes(value)


def _dtype(value: object) -> np.dtype:
    if isinstance(value, np.dtype | type) or (isinstance(value, str) and value.isalnum()):
        try:
            return np.dtype(value)
        except TypeError:
            pass
    raise TypeError("a type such as 'int32'")


def _instance(kind: type, value: object) -> object:
    if not isinstance(value, kind):
        raise TypeError(f"of type {kind.__name__}")
    return value
