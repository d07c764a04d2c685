"""Models out of files, of any format. A file is known by its content, and may name others beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from atoll.errors import DeviceError, ModelError, lacking
from atoll.formats.marks import format_of
from atoll.formats.tflite import reader
from atoll.formats.tflite.saving import SavableModel
from atoll.graph import limits

__all__ = [
    "SUFFIXES",
    "beside",
    "check_size",
    "companions",
    "format_of",
    "load",
    "read",
    "register_operators",
]

SUFFIXES = (".tflite", ".onnx")


def load(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> SavableModel:
    """Read a model from its path or its bytes. Changing either afterwards changes nothing."""
    path = None if isinstance(source, bytes | bytearray | memoryview) else os.fspath(source)
    try:
        data = _content(path, is_model=True) if path is not None else bytes(source)  # type: ignore[arg-type]
        return read(data, {name: memoryview(_content(beside(path, name))) for name in companions(data)})
    except OSError as error:
        raise ModelError(f"cannot read the model {error.filename or path!r}: {error.strerror}") from None
    except ModelError as error:
        raise (error if path is None else ModelError(f"{path!r}: {error}")) from None


def read(data: bytes | memoryview, files: Mapping[str, memoryview]) -> SavableModel:
    """`files` holds its `companions`. Constants are views of these buffers."""
    if format_of(bytes(data[:8])) == "tflite":
        return reader.read(data)
    with _needing_onnx():
        from atoll.formats.onnx import reader as onnx_reader

    return onnx_reader.read(data, files)


def register_operators() -> None:
    """Make known those of a graph that was read from ONNX, perhaps by another process."""
    with _needing_onnx():
        from atoll.formats.onnx import mappings  # noqa: F401


def companions(data: bytes | memoryview) -> list[str]:
    """The other files that a model keeps weights in, by their paths from its folder. A .tflite has none."""
    if format_of(bytes(data[:8])) == "tflite":
        return []
    with _needing_onnx():
        from atoll.formats.onnx import reader as onnx_reader

    return onnx_reader.companions(data)


def beside(model: str | None, name: str) -> str:
    """The path of a model's companion, which never lies outside the model's folder."""
    if model is None:
        raise ModelError(
            f"the model keeps weights in the file {name!r}; give the model's path, not its bytes"
        )
    folder = os.path.dirname(os.path.abspath(model))
    path = os.path.normpath(os.path.join(folder, name))
    # A hub's cache links each file to a blob elsewhere, so a link may also lead to where the model's does.
    homes = os.path.realpath(folder), os.path.dirname(os.path.realpath(model))
    if (
        "\0" in name
        or not _within(path, folder)
        or not any(_within(os.path.realpath(path), h) for h in homes)
    ):
        raise ModelError(f"the model names the file {name!r}, which lies outside its folder")
    if not os.path.isfile(path):
        raise ModelError(f"the model keeps weights in the file {name!r}, which is missing; copy it beside it")
    return path


def check_size(size: int) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise ModelError(f"the file is larger than the limit of {limits.MAX_FILE_BYTES:,} bytes")


@contextmanager
def _needing_onnx() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise DeviceError(f"the ONNX file must be read, and {lacking(error)}") from error


def _within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _content(path: str, *, is_model: bool = False) -> bytes:
    with open(path, "rb") as file:
        if is_model:
            format_of(file.peek(8)[:8])
        check_size(os.fstat(file.fileno()).st_size)
        return file.read()
