"""`OrtValue`, which here is an array in the host's memory, and ONNX's names for types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from atoll.onnx.real import real_folder, real_module

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# NumPy's types, by their numbers in ONNX.
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
_TYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128"}
_OTHER_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def type_name(dtype: np.dtype) -> str:
    return f"tensor({_OTHER_NAMES.get(dtype.name, dtype.name)})"


def dtype_of(element_type: DTypeLike | int) -> np.dtype:
    return np.dtype(_TYPES[element_type] if isinstance(element_type, int) else element_type)


def require_host(device_type: str) -> None:
    if device_type != "cpu":
        raise RuntimeError(f"atoll's drop-in keeps values on the 'cpu', not on {device_type!r}")


class OrtValue:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """It shares the array's memory."""
        if device_type != "cpu" and real_folder():
            return cast(
                OrtValue, real_module().OrtValue.ortvalue_from_numpy(numpy_obj, device_type, device_id)
            )
        require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type, device_id)

    def numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return next(number for number, name in _TYPES.items() if name == self._array.dtype.name)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        array = data if isinstance(data, np.ndarray) else data.numpy()
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            wanted = f"{self._array.dtype}{self.shape()}"
            raise RuntimeError(f"a value of {wanted} cannot take {array.dtype}{list(array.shape)}")
        self._array[...] = array.reshape(self._array.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)
