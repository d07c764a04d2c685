"""What clients and the service send: a frame of JSON, then at most one of bytes. Nothing is ever unpickled.

open:  {"open": [[digest, size], ...], "name": text, "settings": {...}}, for a model and perhaps its twin,
       then those files if they were asked for. The reply is a `NetDescription`, then the initial state.
       The service holds the net for as long as this connection lasts.
       If it cannot leave the sizes of the setting "room" open, the reply is {"unbounded": symbols or null}.
claim: {"claim": [frame, longest, tolerance]}, in nanoseconds. The reply is {"claim": key}, and the claim
       lasts as long as this connection.
run:   {"net": key, "claim": key or null, "shapes": the inputs' if sizes are open}, then the inputs and the
       state.
       The reply is {"shapes": [...]}, then the outputs and the new state.
status: {"status": true}. The reply is a `ServiceReport`.

Each may also have "priority" and "timeout", and is stopped when its connection ends. Each may be answered
with {"missing": "net" or "claim"}, with {"again": true} if it had to make way, or with
{"error": name, "message": text}. State lives with the client, so any request can be sent again.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypedDict, TypeVar

import numpy as np

from atoll import errors
from atoll.devices.service.wire import Piece

VERSION = 5
MAX_HEADER_BYTES = 1 << 20  # Of a request.
ALIGNMENT = 16  # Of each tensor within a frame.
# The options that a client may choose. None of them names a file, a library or a device.
CLIENT_SETTINGS = frozenset(
    "input_shapes outputs signature preference threads target loop_timeout fuse reuse_buffers room".split()  # noqa: SIM905
)
STATUS = b'{"status": true}'
AGAIN = b'{"again": true}'

Header = dict[str, object]
TensorType = tuple[Sequence[int], np.dtype]
Value = TypeVar("Value")


class NetDescription(TypedDict):
    net: str
    plan: Header  # With `sections`, the artifact of a plan whose one step is the service's.
    sections: list[tuple[str, int]]  # The name and size of each, as they follow in the next frame.
    gives: list[str]  # The type of each output and state.
    opens: bool  # Whether the service can leave this model's sizes open.


def encode(header: object) -> bytes:
    return json.dumps(header, default=np.generic.item).encode()


@lru_cache(64)
def _parse_usual(text: bytes) -> object:
    """Clients repeat their headers. After a run has emptied the processor's caches, parsing one is slow."""
    return json.loads(text)


def parse(text: bytes) -> Header:
    """A header, which is not to be changed."""
    try:
        header = _parse_usual(text) if len(text) < 500 else json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise errors.InputError(f"a message starts with a JSON object of at most {MAX_HEADER_BYTES} bytes")
    return header


def field(header: Header, name: str, kind: type[Value]) -> Value:
    value = header.get(name)
    if not isinstance(value, kind):
        raise errors.InputError(f"the message's {name!r} is missing or of the wrong type")
    return value


@lru_cache(64)
def run_request(
    net: str, claim: str | None, priority: int, timeout: float | None, shapes: object = None
) -> bytes:
    return encode({"net": net, "claim": claim, "priority": priority, "timeout": timeout, "shapes": shapes})


@lru_cache(64)
def run_reply(*shapes: tuple[int, ...]) -> bytes:
    return encode({"shapes": shapes})


def refusal(error: errors.Error) -> bytes:
    return encode({"error": type(error).__name__, "message": str(error)})


def unbounded(error: errors.Unbounded) -> bytes:
    return encode({"unbounded": None if error.symbols is None else [*error.symbols], "message": str(error)})


def reply_header(text: bytes) -> Header:
    """A reply's header, or else the error that it carries, raised."""
    header = parse(text)
    if "unbounded" in header:
        symbols = None if header["unbounded"] is None else frozenset(field(header, "unbounded", list))
        raise errors.Unbounded(field(header, "message", str), symbols)
    if "error" in header:
        kinds = {kind.__name__: kind for kind in errors.Error.__subclasses__()}
        raise kinds.get(field(header, "error", str), errors.DeviceError)(header["message"])
    return header


def array(frame: memoryview, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """A view of a frame as a tensor."""
    if len(frame) != (needed := math.prod(shape) * dtype.itemsize):
        raise errors.InputError(f"{dtype} of shape {list(shape)} takes {needed} bytes, not {len(frame)}")
    return np.ndarray(shape, dtype, frame)


def pack(arrays: Iterable[np.ndarray]) -> list[Piece]:
    """The pieces of one frame that holds all of these contiguous tensors."""
    pieces: list[Piece] = []
    for tensor in arrays:
        pieces.append(tensor.data)
        if gap := -tensor.nbytes % ALIGNMENT:
            pieces.append(bytes(gap))
    return pieces


class Packing:
    """Where tensors of these types lie in a frame. It is worked out once, since frames repeat."""

    def __init__(self, types: Iterable[TensorType]) -> None:
        self._places, self.nbytes = [], 0
        for shape, dtype in types:
            self._places.append((tuple(shape), dtype, self.nbytes))
            size = math.prod(shape) * dtype.itemsize
            self.nbytes += size + -size % ALIGNMENT

    def views(self, frame: memoryview) -> list[np.ndarray]:
        if len(frame) != self.nbytes:
            raise errors.InputError(f"the tensors take {self.nbytes} bytes, not {len(frame)}")
        return [np.ndarray(shape, dtype, frame, start) for shape, dtype, start in self._places]
