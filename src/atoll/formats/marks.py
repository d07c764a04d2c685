"""What a file is, by its first eight bytes."""

from __future__ import annotations

from typing import Literal

from atoll.errors import ModelError

_FOREIGN = {
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\x89HDF": "an HDF5 (Keras) file; convert it first",
    b"PK\x03\x04": "a zip archive; unpack the model from it, or convert the model that it holds",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"version ": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
}


def format_of(head: bytes) -> Literal["tflite", "onnx"]:
    if not head:
        raise ModelError("the model file is empty; copy or download it again")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[4:8] == b"ORTM":
        raise ModelError(
            "the file is in ONNX Runtime's own format; give the .onnx file that it was made from"
        )
    # ONNX has no mark. Its first field is a small number, the version of the format.
    if head[0] == 8 and b"\x01" <= head[1:2] <= b"\x3f":
        return "onnx"
    guess = next((what for start, what in _FOREIGN.items() if head.lstrip().startswith(start)), None)
    reason = f"looks like {guess}" if guess else "lacks the mark 'TFL3', and does not start as ONNX does"
    raise ModelError(f"the file is not a .tflite model or an ONNX one: it {reason}")
