"""Using the real ONNX Runtime, for what atoll does not run, behind the drop-in's own types."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import TypeVar

from atoll.onnx.capi import onnxruntime_pybind11_state as errors
from atoll.onnx.options import Configuration
from atoll.onnx.real import real_module
from atoll.onnx.values import OrtValue

Result = TypeVar("Result")


class Forwarded:
    """One of its objects. It takes our options and values, and raises our exceptions."""

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Callable:
        return partial(call, getattr(self._real, name))


def call(function: Callable[..., Result], /, *arguments: object, **keywords: object) -> Result:
    try:
        return function(*map(_theirs, arguments), **{name: _theirs(each) for name, each in keywords.items()})
    except Exception as error:
        kind = type(error)
        if kind.__module__.startswith("onnxruntime.") and hasattr(errors, kind.__name__):
            raise getattr(errors, kind.__name__)(*error.args) from None
        raise


def _theirs(value: object) -> object:
    if isinstance(value, Forwarded):
        return value._real
    if isinstance(value, OrtValue):
        return real_module().OrtValue.ortvalue_from_numpy(value.numpy())
    if isinstance(value, dict):
        return {key: _theirs(each) for key, each in value.items()}
    if isinstance(value, IntEnum):
        return getattr(getattr(real_module(), type(value).__name__), value.name)
    if isinstance(value, Configuration):
        ours = next(kind for kind in type(value).__mro__ if kind.__module__ == Configuration.__module__)
        made = getattr(real_module(), ours.__name__)()
        for name, setting in vars(value).items():
            if hasattr(made, name):
                setattr(made, name, _theirs(setting))
        for name, arguments in value._calls:
            call(getattr(made, name), *arguments)
        return made
    return list(map(_theirs, value)) if isinstance(value, list) else value
