"""`IOBinding`: the arguments of a run, given one by one."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from atoll.onnx.values import OrtValue, dtype_of, require_host

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Bindable(Protocol):
    def _require(self, side: str, name: str) -> None: ...


class IOBinding:
    def __init__(self, session: Bindable) -> None:
        self._session = session
        self._inputs: dict[str, np.ndarray] = {}
        self._places: dict[
            str, OrtValue | None
        ] = {}  # Of the outputs, in the order in which they were bound.
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._session._require("input", name)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_host(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_host(device_type)
        if buffer_ptr is None:
            return self.bind_ortvalue_output(name, None)
        if element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs its element_type and shape")
        self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        self._session._require("output", name)
        self._places[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._places, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for in the host's memory."""

    synchronize_outputs = synchronize_inputs

    def _fill(self, arrays: Sequence[np.ndarray]) -> None:
        places = self._places.values()
        for place, array in zip(places, arrays, strict=True):
            if place is not None:
                place.update_inplace(array)
        self._results = [place or OrtValue(array) for place, array in zip(places, arrays, strict=True)]


def _array_at(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> np.ndarray:
    dtype = dtype_of(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
