"""Frames as callers have them, seen as planes of bytes. A frame is copied only if its strides are unusual."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NamedTuple, Union

import numpy as np

from atoll.errors import InputError
from atoll.graph.sampling import WINDOW

if TYPE_CHECKING:
    from av import VideoFrame
    from PIL.Image import Image

AnyFrame = Union[np.ndarray, "Image", "VideoFrame", str, os.PathLike[str]]

MAX_FRAME_BYTES = 1 << 30
PACKED = {"rgb": "rgb", "rgba": "rgb", "bgr": "bgr", "bgra": "bgr", "grey": "grey", "gray": "grey"}
SUBSAMPLED = {"nv12": "nv12", "nv21": "nv21", "yuv420": "yuv420p", "i420": "yuv420p"}  # As FFmpeg names them.
_BT709, _FULL_RANGE = 1, 2  # FFmpeg's numbers.


class ByteLayout(NamedTuple):
    """Where a frame's pixels lie in its planes. All distances are in bytes."""

    height: int
    width: int
    colours: str  # "rgb", "bgr", "grey", or for YUV "601" or "709", followed by "-full" if it has that range.
    stride: int  # From row to row,
    step: int  # and from pixel to pixel.
    row_bytes: int  # How much of a row may be read.
    chroma_strides: tuple[int, int] = (0, 0)
    chroma_step: int = 0  # 0 if there is no chroma.


Planes = tuple[tuple[np.ndarray, np.ndarray, np.ndarray], ByteLayout]


def planes_of(frame: AnyFrame, pixels: str) -> Planes:
    """`pixels` is for arrays. Other frames say for themselves what they hold."""
    if not isinstance(pixels, str) or (pixels := pixels.lower()) not in (*PACKED, *SUBSAMPLED):
        raise InputError(f"pixels must be one of {', '.join((*PACKED, *SUBSAMPLED))}, not {pixels!r}")
    if not isinstance(frame, np.ndarray):
        if (av := sys.modules.get("av")) and isinstance(frame, av.VideoFrame):
            return _decoded(frame)
        from atoll.tasks.pictures import upright

        return _packed(np.asarray(upright(frame)), "rgb")
    if frame.dtype != np.uint8:
        raise InputError(f"a frame holds uint8 pixels from 0 to 255, not {frame.dtype}; convert it first")
    if not frame.size:
        raise InputError(f"the frame is empty: its shape is {frame.shape}")
    return _packed(frame, pixels) if pixels in PACKED else _subsampled(frame, SUBSAMPLED[pixels])


def _packed(frame: np.ndarray, pixels: str) -> Planes:
    colours = PACKED[pixels]
    if frame.ndim == 2 and colours == "grey":
        frame = frame[..., None]
    if frame.ndim != 3 or frame.shape[2] not in ((1,) if colours == "grey" else (1, 3, 4)):
        remedy = 'say what it holds, as with pixels="grey" or "nv12"' if frame.ndim == 2 else "reshape it"
        wanted = "(height, width)" if colours == "grey" else "(height, width, 3 or 4)"
        raise InputError(f"a frame of {pixels} pixels has the shape {wanted}, not {frame.shape}; {remedy}")
    if frame.shape[2] == 1:
        colours = "grey"
    elif frame.shape[2] == 3 and frame.strides[2] == -1:  # The usual way to turn BGR into RGB.
        frame, colours = frame[..., ::-1], colours[::-1]
    plane, layout = _plane(frame, colours)
    return (plane, plane, plane), layout


def _plane(frame: np.ndarray, colours: str) -> tuple[np.ndarray, ByteLayout]:
    """The bytes from the first pixel to the last of [height, width, channels]."""
    height, width, channels = frame.shape
    if (width - 1) * channels < WINDOW:
        frame = np.pad(frame, ((0, 0), (0, WINDOW), (0, 0)))
    stride, step, within = frame.strides
    if frame.flags.c_contiguous:
        step, plane = channels, frame.reshape(-1)
        stride = row_bytes = frame.shape[1] * channels
    elif stride > 0 and channels <= step <= 4 and (within == 1 or channels == 1):
        row_bytes = (frame.shape[1] - 1) * step + channels
        plane = np.lib.stride_tricks.as_strided(frame, ((height - 1) * stride + row_bytes,), (1,))
    else:
        return _plane(np.ascontiguousarray(frame[:, :width]), colours)
    if plane.size > MAX_FRAME_BYTES:
        raise InputError(f"the frame spans {plane.size:,} bytes, and the limit is {MAX_FRAME_BYTES:,}")
    return plane, ByteLayout(height, width, colours, stride, step, row_bytes)


def _subsampled(frame: np.ndarray, form: str) -> Planes:
    """As OpenCV and FFmpeg lay it out: rows of luma, and half as many more that hold the chroma."""
    if frame.ndim == 3 and frame.shape[2] == 1:
        frame = frame[..., 0]
    if frame.ndim != 2 or frame.shape[0] % 3 or frame.shape[1] % 2:
        raise InputError(
            f"a YUV frame has the shape (height * 3 / 2, width), with both even, not {frame.shape}"
        )
    height, width = frame.shape[0] // 3 * 2, frame.shape[1]
    luma, layout = _plane(frame[:height, :, None], "601")
    if form == "yuv420p":
        u, v = np.ascontiguousarray(frame[height:]).reshape(2, -1)
        return (luma, u, v), layout._replace(chroma_strides=(width // 2,) * 2, chroma_step=1)
    if frame.strides[1] != 1:
        frame = np.ascontiguousarray(frame)
    both, chroma = _plane(frame[height:, :, None], "")
    u, v = (both, both[1:]) if form == "nv12" else (both[1:], both)
    return (luma, u, v), layout._replace(chroma_strides=(chroma.stride,) * 2, chroma_step=2)


def _decoded(frame: VideoFrame) -> Planes:
    """A decoder's own planes are read where they lie."""
    form, planes = frame.format.name, frame.planes
    if form not in ("yuv420p", "yuvj420p") or min(plane.line_size for plane in planes) < WINDOW:
        return _packed(frame.to_ndarray(format="rgb24"), "rgb")
    luma, u, v = (np.frombuffer(memoryview(plane), np.uint8) for plane in planes)
    full = form == "yuvj420p" or frame.color_range == _FULL_RANGE
    colours = ("709" if frame.colorspace == _BT709 else "601") + "-full" * full
    stride, *others = (plane.line_size for plane in planes)
    return (luma, u, v), ByteLayout(
        frame.height, frame.width, colours, stride, 1, stride, (others[0], others[1]), 1
    )
