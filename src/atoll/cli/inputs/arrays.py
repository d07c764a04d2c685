"""NumPy's .npy and .npz files, which go to the model with no pre-processing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from atoll.cli.inputs.sample import Sample
from atoll.errors import InputError

if TYPE_CHECKING:
    from atoll.compiler.ports import Port

SUFFIXES = {".npy", ".npz"}
_LARGEST_ARCHIVE = 2**31  # Bytes, unpacked. A .npy file is mapped, so it needs no limit.


def read_arrays(path: Path, ports: Sequence[Port], *, quantize: bool) -> Iterator[Sample]:
    """One sample, or one for each row if the file holds a stack of them."""
    arrays = _in_order(_load(path), ports)
    counts = {_rows(array, port) for array, port in zip(arrays, ports, strict=True)}
    count = counts.pop() if len(counts) == 1 else 1
    for row in range(count):
        parts = arrays if count == 1 else [array[row] for array in arrays]
        fitted = [_fit(part, port, quantize) for part, port in zip(parts, ports, strict=True)]
        yield Sample(fitted, {} if count == 1 else {"row": row}, (row + 1) / count)


def random_arrays(ports: Sequence[Port], seed: int = 0) -> list[np.ndarray]:
    """Stand-ins for real inputs. Wide plain integers are zero, since they are often indices."""
    random = np.random.default_rng(seed)

    def values(port: Port) -> np.ndarray:
        if port.dtype.kind in "iu" and (port.scale or port.dtype.itemsize == 1):
            limits = np.iinfo(port.dtype)
            return random.integers(limits.min, limits.max, port.shape, port.dtype, endpoint=True)
        return random.uniform(-1, 1, port.shape) if port.dtype.kind in "fc" else np.zeros(port.shape)

    return [np.asarray(values(port), port.dtype) for port in ports]


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > _LARGEST_ARCHIVE:
                raise InputError("the archive unpacks to more than 2 GiB; split it, or use .npy")
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (InputError, PermissionError, FileNotFoundError):
        raise
    except Exception:  # NumPy's and zipfile's many types. NumPy's own advice is to allow pickles.
        raise InputError("not a whole file of numeric arrays; write it with numpy.save or savez") from None


def _in_order(arrays: dict[str, np.ndarray], ports: Sequence[Port]) -> list[np.ndarray]:
    if len(arrays) == len(ports) == 1:
        return list(arrays.values())
    keys = [
        next((key for key in (port.name, port.alias, f"arr_{place}") if key and key in arrays), "")
        for place, port in enumerate(ports)
    ]
    if not all(keys):
        names = ", ".join(repr(port.alias or port.name) for port in ports)
        raise InputError(
            f"the model takes {names}, but the file holds {', '.join(map(repr, arrays)) or 'nothing'}; "
            "save an .npz with one array for each input, under its name or in order"
        )
    return [arrays[key] for key in keys]


def _rows(array: np.ndarray, port: Port) -> int:
    stacked = array.ndim > 0 and array.shape[1:] in _spellings(port) and array.shape not in _spellings(port)
    return max(1, len(array)) if stacked else 1


def _spellings(port: Port) -> list[tuple[int, ...]]:
    """The input's shape, also without a batch of one."""
    return [port.shape, port.shape[1:]] if port.shape[:1] == (1,) else [port.shape]


def _fit(array: np.ndarray, port: Port, quantize: bool) -> np.ndarray:
    """Mend what cannot change the meaning. The net refuses whatever else is wrong."""
    array = np.asarray(array, array.dtype.newbyteorder("="))
    if array.shape in _spellings(port) or array.shape == (1, *port.shape):
        array = array.reshape(port.shape)
    if array.dtype.kind == "f" and port.scale:
        if not quantize:
            raise InputError(
                f"input {port.name!r} takes quantized {port.dtype}, but the file holds {array.dtype}; "
                f"add --quantize if those are real values, or save {port.dtype}"
            )
        return port.quantize(array)
    if array.dtype.kind == port.dtype.kind and not port.scale:  # NumPy's defaults are 64 bits wide.
        narrowed = array.astype(port.dtype, copy=False)
        if array.dtype.kind in "fc" or np.array_equal(narrowed, array):
            return narrowed
    return array
