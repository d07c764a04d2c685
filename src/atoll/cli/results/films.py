"""Drawings as a video."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import IO

import av
from av.video.reformatter import ColorRange, Colorspace
from PIL.Image import Image

_MARK = "Drawn by atoll"
_TICK = Fraction(1, 1000)


class Film:
    """Each frame keeps its time. All take the size of the first."""

    def __init__(self, file: IO[bytes], kind: str) -> None:
        self._container = av.open(file, "w", format=kind)
        self._container.metadata["comment"] = _MARK
        self._stream: av.VideoStream | None = None
        self._last = -1

    def add(self, drawing: Image, seconds: float) -> None:
        if (stream := self._stream) is None:
            self._stream = stream = self._container.add_stream("h264", options={"preset": "veryfast"})
            codec = stream.codec_context
            codec.width, codec.height = (side + side % 2 for side in drawing.size)  # Chroma needs even ones.
            codec.pix_fmt, codec.time_base = "yuv420p", _TICK
            # What the conversion from RGB uses. Players would take a large video for BT.709.
            stream.codec_context.colorspace = Colorspace.ITU601
            stream.codec_context.color_range = ColorRange.MPEG
        frame = av.VideoFrame.from_image(drawing)
        self._last = max(self._last + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._last, _TICK
        self._container.mux(stream.encode(frame))

    def close(self) -> None:
        with self._container:
            if self._stream:
                self._container.mux(self._stream.encode())


def is_ours(path: Path) -> bool:
    options = {"format_whitelist": "mov,matroska", "protocol_whitelist": "none"}
    with path.open("rb") as file, av.open(file, "r", container_options=options) as container:
        return _MARK in container.metadata.values()
