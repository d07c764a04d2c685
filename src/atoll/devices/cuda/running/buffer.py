"""Arrays that stay on the GPU between runs, and that other libraries can use where they lie."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from atoll.devices.cuda.running.gpu import Gpu
from atoll.devices.protocol import Buffer
from atoll.errors import InputError

_CUDA = 2  # DLPack's kDLCUDA.
# Where the device's type and number lie in DLPack's DLManagedTensor and DLManagedTensorVersioned.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CudaBuffer(Buffer):
    def __init__(self, gpu: Gpu, shape: Sequence[int], dtype: np.dtype) -> None:
        self.gpu, self.shape, self.dtype = gpu, tuple(shape), np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.lent = False  # Whether another library may have work queued on it.
        with gpu:
            self.address = gpu.memory(self, self.nbytes)

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        with self.gpu:
            self.gpu.copy(array.ctypes.data, self.address, self.nbytes)
        return array

    def write(self, array: np.ndarray) -> None:
        array = np.asarray(array, order="C")
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"this buffer holds {self.dtype}{list(self.shape)}, not {array.dtype}{list(array.shape)}"
            )
        with self.gpu:
            self.gpu.copy(self.address, array.ctypes.data, self.nbytes)

    def copy(self) -> CudaBuffer:
        other = CudaBuffer(self.gpu, self.shape, self.dtype)
        with self.gpu:
            self.gpu.copy(other.address, self.address, self.nbytes)
        return other

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A run has ended when it returns, so no `stream` has anything to wait for."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("this buffer is on a GPU; `numpy()` gives a copy on the host")
        lent = self.copy() if copy else self
        lent.lent = True
        # NumPy writes the capsule and its deleter for an array that it never reads, which keeps this alive.
        interface = {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (lent.address, False),
            "version": 3,
        }
        array = np.asarray(SimpleNamespace(__array_interface__=interface, buffer=lent))
        versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
        capsule = array.__dlpack__(max_version=max_version) if versioned else array.__dlpack__()
        name = _capsule_name(capsule)
        device = (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, name) + _DEVICE_OFFSETS[name])
        device[0], device[1] = self.__dlpack_device__()
        return capsule

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on cuda:{self.gpu.index}>"
