"""One GPU through NVIDIA's driver. Whatever goes wrong there comes out as a `DeviceError`."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from atoll.devices.cuda.cards import CHUNK, GENERATIONS, OVERLAPPING, Card, generation_of
from atoll.errors import DeviceError
from atoll.system.forks import survive_fork
from atoll.system.nvidia import skip_inherited_exit_handlers

try:
    from cuda.bindings import driver
except ImportError as error:
    raise DeviceError("the cuda device needs NVIDIA's bindings; `pip install cuda-bindings`") from error

Holder = TypeVar("Holder")
_OLDEST_DRIVER, _OVERLAPPING_DRIVER = 12000, 12030  # As CUDA numbers its versions.
_OUT_OF_MEMORY = "the GPU has no memory left; close other nets or programs that use it"
_LOST = "the GPU's context was lost; compile the model again, in a new process if that fails too"
_FORKED = "a GPU cannot be used after a fork; compile in the child, or start it with 'spawn'"


def checked(results: tuple[Any, ...]) -> Any:
    """What a function of the driver gave after its status."""
    if status := results[0]:
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceError(_OUT_OF_MEMORY)
        meaning = driver.cuGetErrorString(status)[1] or b"the driver gave no reason"
        raise DeviceError(f"the GPU failed with {status.name}: {meaning.decode()}")
    return results[1] if len(results) == 2 else results[1:]


class Gpu:
    """Inside `with`, this thread's calls go to the GPU's primary context, which other libraries share."""

    forked = False

    def __init__(self, index: int) -> None:
        if index >= (count := gpu_count()):
            raise DeviceError(f"there is no GPU number {index}; the driver shows {count}")
        self.index, device = index, checked(driver.cuDeviceGet(index))
        self.name = checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode(errors="replace")
        major, minor, multiprocessors = (
            checked(
                driver.cuDeviceGetAttribute(
                    getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
                )
            )
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.capability, version = 10 * major + minor, checked(driver.cuDriverGetVersion())
        generation = generation_of(
            self.capability if version >= _OVERLAPPING_DRIVER else min(self.capability, OVERLAPPING - 1)
        )
        if generation is None or version < _OLDEST_DRIVER:
            raise DeviceError(
                f"{self.name} has compute capability {major}.{minor} and CUDA {version // 1000}; "
                f"atoll needs {GENERATIONS[0] / 10} and CUDA {_OLDEST_DRIVER // 1000} or later"
            )
        self.card = Card(generation, multiprocessors)
        self._context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self._identity = driver.cuCtxGetId(self._context)
        survive_fork(self)

    def forget_threads(self) -> None:
        """A child has none of the context, nor even the pinned memory."""
        self.forked = True
        skip_inherited_exit_handlers()

    @property
    def alive(self) -> bool:
        """False once another library has reset the context, which takes all of our memory with it."""
        return not self.forked and driver.cuCtxGetId(self._context) == self._identity

    def __enter__(self) -> None:
        if not self.alive:
            raise DeviceError(_FORKED if self.forked else _LOST)
        checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *details: object) -> None:
        driver.cuCtxPopCurrent()

    def own(self, holder: object, release: Callable[[Any], object], handle: Holder) -> Holder:
        """Release a handle when its holder goes."""
        weakref.finalize(holder, self._release, release, handle).atexit = False
        return handle

    def _release(self, release: Callable[[object], object], handle: object) -> None:
        if self.alive and not driver.cuCtxPushCurrent(self._context)[0]:
            release(handle)
            driver.cuCtxPopCurrent()

    def stream(self, holder: object, priority: int = 0) -> object:
        made = driver.cuStreamCreateWithPriority(driver.CUstream_flags.CU_STREAM_NON_BLOCKING, priority)
        return self.own(holder, driver.cuStreamDestroy, checked(made))

    def event(self, holder: object, flags: int) -> object:
        return self.own(holder, driver.cuEventDestroy, checked(driver.cuEventCreate(flags)))

    def memory(self, holder: object, nbytes: int) -> int:
        """The address of zeroed memory on the GPU, with room to finish the last chunk."""
        address = int(self.own(holder, driver.cuMemFree, checked(driver.cuMemAlloc(nbytes + CHUNK))))
        self.fill(address, nbytes + CHUNK - 3, 0)
        return address

    def fill(self, address: int, nbytes: int, word: int) -> None:
        checked(driver.cuMemsetD32Async(address, word, -(-nbytes // 4), driver.CU_STREAM_PER_THREAD))
        checked(driver.cuStreamSynchronize(driver.CU_STREAM_PER_THREAD))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between any two addresses, after what other libraries have queued on the default stream."""
        checked(driver.cuMemcpyAsync(target, source, nbytes, driver.CU_STREAM_PER_THREAD))
        checked(driver.cuStreamSynchronize(driver.CU_STREAM_PER_THREAD))

    def pinned(self, holder: object, nbytes: int) -> np.ndarray:
        """Zeroed memory on the host, which kernels reach at the same address. It goes with its holder."""
        made = driver.cuMemHostAlloc(nbytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        address = self.own(holder, driver.cuMemFreeHost, checked(made))
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
        memory[:] = 0
        return memory

    def assembled(self, ptx: np.ndarray) -> np.ndarray:
        """The card's own machine code, which loads far faster than PTX does."""
        with self:
            state = checked(driver.cuLinkCreate(0, [], []))
            try:
                kind = driver.CUjitInputType.CU_JIT_INPUT_PTX
                checked(driver.cuLinkAddData(state, kind, ptx.ctypes.data, ptx.size, b"atoll", 0, [], []))
                return np.frombuffer(ctypes.string_at(*checked(driver.cuLinkComplete(state))), np.uint8)
            finally:
                driver.cuLinkDestroy(state)


_opened: dict[int, Gpu] = {}


def gpu_count() -> int:
    try:
        started = driver.cuInit(0)
    except RuntimeError as error:  # The bindings found no library to load.
        raise DeviceError("NVIDIA's driver is not installed, so the cuda device cannot run") from error
    if started[0] == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    checked(started)
    return int(checked(driver.cuDeviceGetCount()))


def open_gpu(index: int) -> Gpu:
    known = _opened.get(index)
    if known is not None and not known.alive and not known.forked:
        _opened.pop(index, None)
    gpu = _opened.get(index) or _opened.setdefault(index, Gpu(index))
    if gpu.forked:
        raise DeviceError(_FORKED)
    return gpu
