"""Frames from video files, pipes and cameras, one at a time, so that length costs no memory."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from atoll.errors import InputError
from atoll.tasks.containers import open_container

# Named, because FFmpeg's playlists open other files and addresses.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,nut,ivf,h264,hevc,m4v,mjpeg,mpjpeg,yuv4mpegpipe,"
    "jpeg_pipe,png_pipe,bmp_pipe,ppm_pipe,webp_pipe,gif"
)
_NETWORK = {
    "format_whitelist": f"{_FORMATS},rtsp,sdp,rtp,hls,live_flv",
    "protocol_whitelist": "http,https,tls,tcp,udp,rtp,rtsp,rtsps,rtmp,rtmps,srt,crypto",
    "rtsp_flags": "prefer_tcp",  # Over UDP, a busy machine loses parts of frames.
    "tls_verify": "1",
}
_TIMED = ("mov", "matroska", "avi")  # Their headers give a true length.
_PATIENCE = 10.0  # Seconds of silence after which a camera counts as gone.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_USUAL_RATE = 25


class TimedFrame(NamedTuple):
    frame: av.VideoFrame | np.ndarray  # An array is RGB.
    start: float  # Seconds from the first frame.
    end: float
    done: float  # The share of the video that has been read, or 0 if that is not known.


def redacted(text: str) -> str:
    """Without the passwords and queries of any addresses in it."""
    return re.sub(r"(\w://[^\s?]*)\?\S*", r"\1", re.sub(r"(\w://)\S*@", r"\1", text))


def from_file(file: BinaryIO, fps: float | None = None) -> Iterator[TimedFrame]:
    """All the frames, or `fps` of them a second; or as many as there are, and then an InputError."""
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        container = open_container(_Nameless(file), options)
    except av.FFmpegError as error:
        raise InputError(
            f"cannot read the video: {error.strerror}; give a whole MP4, MKV or AVI file"
        ) from None
    with container:
        yield from _thinned(_decoded(container, live=False), fps)


def from_address(address: str, fps: float | None, notify: Callable[[str], None]) -> Iterator[TimedFrame]:
    """A URL's frames, or those of a device such as /dev/video0.

    A source that states no length is live. It gives only its newest frame, and is opened again if it ends.
    """
    try:
        container = _connected(address)
    except av.FFmpegError as error:
        raise InputError(f"cannot open the stream: {error.strerror}; check the address") from None
    if container.duration:
        with container:
            yield from _thinned(_decoded(container, live=False), fps)
    else:
        with closing(_Camera(address, container, notify).frames()) as frames:
            yield from _thinned(frames, fps)


def _connected(address: str) -> InputContainer:
    if "://" not in address:
        return av.open(address, "r", format="v4l2", timeout=_PATIENCE)
    return open_container(address, _NETWORK, _PATIENCE)


def _decoded(container: InputContainer, *, live: bool) -> Iterator[TimedFrame]:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise InputError("it holds no video that FFmpeg decodes")
    stream = container.streams.video[0]
    stream.codec_context.thread_type = (
        "SLICE" if live else "AUTO"
    )  # Threads that each take a frame would delay it.
    period = 1 / float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
    length = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0.0
    whole = length or (container.duration or 0) / av.time_base
    origin, end = None, 0.0
    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if not live:  # A camera is often joined between its key frames.
                    raise
                continue
            for frame in frames:
                start = end
                if frame.time is not None:
                    # Time starts again where recordings were joined.
                    origin = frame.time - end if origin is None or frame.time - origin < end - 1 else origin
                    start = frame.time - origin
                lasts = (
                    float(frame.duration * frame.time_base) if frame.duration and frame.time_base else period
                )
                end = start + lasts
                yield TimedFrame(frame, start, end, min(1.0, end / whole) if whole else 0.0)
    except av.FFmpegError as error:
        raise InputError(f"stopped at {end:.2f} s: {error.strerror}") from None
    promised = length or whole * (len(container.streams) == 1)
    if container.format.name.partition(",")[0] in _TIMED and end + (origin or 0) < promised - max(
        0.5, 3 * period
    ):
        raise InputError(
            f"stopped at {end:.2f} s: the file is cut short, since its header promises {promised:.2f} s"
        )
    if not end:
        raise InputError("the video has no frames")


def _thinned(frames: Iterator[TimedFrame], fps: float | None) -> Iterator[TimedFrame]:
    """The first frame of each `1 / fps` seconds, upright."""
    last = -1
    for each in frames:
        # Containers round times to the millisecond.
        if fps is None or (slot := math.floor((each.start + 1e-3) * fps)) > last:
            last = -1 if fps is None else slot
            if isinstance(each.frame, av.VideoFrame) and (turns := round(each.frame.rotation / 90) % 4):
                each = each._replace(frame=np.rot90(each.frame.to_ndarray(format="rgb24"), turns))
            yield each


class _Camera:
    """A thread decodes every frame, as codecs need, and keeps only the newest. Times are by the clock."""

    def __init__(self, address: str, container: InputContainer, notify: Callable[[str], None]) -> None:
        self._address, self._notify = address, notify
        self._newest: TimedFrame | Exception | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._began: float | None = None
        self._thread = threading.Thread(target=self._watch, args=(container,), daemon=True)

    def frames(self) -> Generator[TimedFrame, None, None]:
        self._thread.start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._newest is not None)
                    newest, self._newest = self._newest, None
                if isinstance(newest, Exception):
                    raise newest
                assert newest is not None
                yield newest
        finally:
            self._closed.set()
            self._thread.join(1.0)

    def _post(self, news: TimedFrame | Exception) -> None:
        with self._changed:
            self._newest = news
            self._changed.notify()

    def _watch(self, container: InputContainer | None) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            reason = "it ended"
            try:
                with container or _connected(self._address) as opened:
                    for each in _decoded(opened, live=True):
                        if self._closed.is_set():
                            return
                        if pause:
                            self._notify(f"{redacted(self._address)}: connected again")
                        now, pause = time.monotonic(), 0.0
                        self._began = self._began or now
                        self._post(
                            TimedFrame(
                                each.frame, now - self._began, now - self._began + each.end - each.start, 0
                            )
                        )
            except (av.FFmpegError, InputError) as error:
                if self._began is None:
                    return self._post(InputError(redacted(str(error))))
                reason = getattr(error, "strerror", None) or str(error)
            except Exception as error:
                return self._post(error)
            if not pause and not self._closed.is_set():
                self._notify(f"warning: lost {redacted(self._address)} ({reason}); connecting again")
            container, pause = None, min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)


class _Nameless:
    """A file that FFmpeg must know by its content, and of which a pipe gives whatever has come."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor, self.seekable = file.fileno(), file.seekable

    def read(self, count: int) -> bytes:
        return os.read(self._descriptor, count)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return os.lseek(self._descriptor, offset, whence)
        except OSError:  # A damaged file may point before its start.
            return -1

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR)
