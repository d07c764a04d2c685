"""Interpreters that run on an Edge TPU."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import atoll
from atoll.tflite.interpreter import Delegate, Interpreter, load_delegate


def list_edge_tpus() -> list[dict[str, str]]:
    """The `type` ("usb" or "pci") and `path` of each Edge TPU."""
    return [{"type": device.type, "path": device.path} for device in atoll.list_devices("edgetpu")]


def get_runtime_version() -> str:
    from atoll.devices.manager import version

    return version()


def set_verbosity(verbosity: int) -> bool:
    atoll.set_verbosity(verbosity)
    return True


def load_edgetpu_delegate(options: Mapping[str, object] | None = None) -> Delegate:
    return load_delegate("libedgetpu.so.1", options)


def make_interpreter(
    model_path_or_content: str | os.PathLike[str] | bytes,
    device: str | None = None,
    delegate: Delegate | None = None,
) -> Interpreter:
    """An interpreter on `delegate`, else on `device`: ":N", "usb", "usb:N", "pci", "pci:N" or any."""
    delegates = [delegate or load_edgetpu_delegate({"device": device} if device else None)]
    if isinstance(model_path_or_content, bytes):
        return Interpreter(model_content=model_path_or_content, experimental_delegates=delegates)
    return Interpreter(model_path_or_content, experimental_delegates=delegates)


def run_inference(interpreter: Interpreter, input_data: Any) -> None:
    """Invoke on the first input's raw bytes: a buffer, an array, `(c_void_p, size)` or a `Gst.Buffer`."""
    if isinstance(input_data, np.ndarray):
        input_data = np.ascontiguousarray(input_data)
    elif isinstance(input_data, tuple) and [type(part) for part in input_data] == [ctypes.c_void_p, int]:
        if not input_data[0]:
            raise ValueError("the input's pointer is null")
        input_data = ctypes.string_at(*input_data)
    elif hasattr(input_data, "extract_dup"):
        input_data = input_data.extract_dup(0, input_data.get_size())
    given = np.frombuffer(input_data, np.uint8)
    details = interpreter.get_input_details()[0]
    size = math.prod(details["shape"].tolist()) * np.dtype(details["dtype"]).itemsize
    if given.size < size:  # Video buffers are often padded at the end.
        raise ValueError(f"the input holds {given.size} bytes, but the model needs {size}")
    interpreter.set_tensor(details["index"], given[:size].view(details["dtype"]).reshape(details["shape"]))
    interpreter.invoke()
