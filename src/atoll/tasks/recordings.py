"""Decoding a sound file from end to end, a block at a time, so that length costs no memory."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from atoll.errors import InputError
from atoll.tasks import waveforms
from atoll.tasks.containers import open_container
from atoll.tasks.parts import FilePart, next_part, starts_part

# Named, because FFmpeg's playlists open other files and addresses.
_FORMATS = "wav,w64,aiff,au,caf,flac,ogg,mp3,aac,mov,matroska"
_BARE = ("mp3", "aac")  # Packets with nothing around them.
_TIMED = ("flac", "mov", "aiff", "matroska")  # Their headers give a true length.
# These readers drop what they cannot make out, which shows as a jump in time of more than so many seconds.
_GAPS = {"flac": 0.001, "matroska": 0.1}
_FILLED = ("w64", "au", "caf", "matroska")  # At most a small index follows their sound.
_BLOCK = 1 << 15  # Samples.
_SLACK_SECONDS = 0.15  # An encoder's delay and padding, which a header may count.
_SLACK_BYTES = 4096  # A last packet that is not whole.


class _StopError(Exception):
    """Why the rest of a file cannot be read."""


class SoundFile:
    """The sound in an open file, mixed to one channel at `rate`.

    Iterating gives all of it as float32 blocks, or as much as there is and then an InputError.
    """

    def __init__(self, file: BinaryIO, rate: int) -> None:
        self._file, self._rate = file, rate
        self._size = os.fstat(file.fileno()).st_size if file.seekable() else None
        self._position = 0
        self._seconds = 0.0

    @property
    def done(self) -> float:
        """The share of the file that has been read."""
        return min(1.0, self._position / self._size) if self._size else 0.0

    def __iter__(self) -> Iterator[np.ndarray]:
        resampler, source_rate, fault = None, 0, None
        held: list[np.ndarray] = []
        count = 0

        def resampled(last: bool) -> np.ndarray:
            block = np.concatenate(held) if held else np.empty(0, np.float32)
            held.clear()
            return resampler.resample_chunk(block, last=last) if resampler else block

        try:
            for frame in self._frames():
                if frame.sample_rate != source_rate:
                    yield resampled(last=True)
                    source_rate = frame.sample_rate
                    resampler = waveforms.resampler(source_rate, self._rate)
                held.append(_mono(frame))
                self._seconds += frame.samples / source_rate
                if (count := count + frame.samples) >= min(_BLOCK, source_rate):
                    yield resampled(last=False)
                    count = 0
        except _StopError as error:
            fault = str(error)
        except av.FFmpegError as error:
            fault = f"the file is damaged ({error.strerror})"
            if not self._seconds:
                fault = f"{error.strerror}; give a whole WAV, FLAC, Ogg, MP3 or M4A file"
        yield resampled(last=True)
        if fault and self._seconds:
            where = f", near byte {self._position:,} of {self._size:,}" if self._size else ""
            raise InputError(f"stopped at {self._seconds:.2f} s{where}: {fault}")
        if not self._seconds:
            raise InputError(f"cannot read the sound: {fault}" if fault else "the recording is empty")

    def _frames(self) -> Iterator[av.AudioFrame]:
        if self._size is None:
            yield from self._piped_frames()
            return
        start = 0
        while start < self._size:
            part = next_part(self._file, start, self._size)
            self._position = min(part.start, self._size)
            if part.start > self._size:
                raise _StopError("the file is cut short")
            if part.start == part.end and not part.fault:  # Only tags were left.
                return
            try:
                start = yield from self._part_frames(_Window(self._file, part), part)
            except av.FFmpegError:
                if not part.fault:
                    raise
            if part.fault:
                raise _StopError(part.fault)

    def _piped_frames(self) -> Iterator[av.AudioFrame]:
        """A pipe cannot be looked through first, so it may hold only one recording."""
        pipe = _Pipe(self._file)
        try:
            yield from self._part_frames(pipe, None)
        except _StopError as error:
            raise _StopError(f"{error}; if it is several recordings, save it as a file first") from None
        pipe.read(2 * _SLACK_BYTES)
        if pipe.count - self._position > _SLACK_BYTES:
            raise _StopError("more follows in the pipe than its header says; save it as a file first")

    def _part_frames(
        self, source: _Window | _Pipe, part: FilePart | None
    ) -> Generator[av.AudioFrame, None, int]:
        """The frames of one recording, and then where the next may start."""
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        if part and part.ignore_length:
            options["ignore_length"] = "1"
        with open_container(source, options) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise _StopError("the file holds no sound that FFmpeg decodes")
            stream, kind = container.streams.audio[0], container.format.name.partition(",")[0]
            if kind == "flac":
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            offset, end = (part.start, part.end) if part else (0, 0)
            packets, clock, promised = 0, 0.0, _promised_seconds(container) if kind in _TIMED else 0
            for packet in container.demux(stream):
                at = offset + (packet.pos or 0)
                if kind in _BARE and part and at > offset and starts_part(bytes(packet)):
                    end = at
                    break
                frames = _decoded(
                    packet, kind, last=bool(part) and end - at <= min(packet.size, _SLACK_BYTES)
                )
                for frame in frames:
                    late = (frame.time or 0) - clock
                    if kind in _GAPS and late > _GAPS[kind] and (clock or (kind == "flac" and promised)):
                        raise _StopError(f"the file is damaged, and lacks the next {late:.2f} s")
                    clock = max(clock, frame.time or 0) + frame.samples / frame.sample_rate
                    yield frame
                # FLAC's reader adds all that it cannot make out to the packet before.
                if kind == "flac" and frames and packet.size > _plain_bytes(frames[0]) + 512:
                    raise _StopError("what follows is damaged, or is not FLAC")
                if packet.size:
                    packets, self._position = packets + 1, at + packet.size
            if part and packets < part.packets - 1:
                promised = clock * part.packets / max(1, packets)
            if clock < promised - _SLACK_SECONDS:
                raise _StopError(f"the file is cut short, since its header promises {promised:.2f} s")
            lone = kind in _FILLED and len(container.streams) == 1
            if lone and end - self._position > _SLACK_BYTES + (end - offset) // 100:
                raise _StopError("more follows than its header says")
            return end


def _decoded(packet: av.Packet[av.AudioStream], kind: str, *, last: bool) -> list[av.AudioFrame]:
    """Nothing for padding, or for the stump of a packet with which a stream's recording may end."""
    if kind in _BARE and packet.size and not (data := bytes(packet)).startswith(b"\xff"):
        if last or not data.strip(b"\0"):
            return []
        raise _StopError("the file is damaged")
    try:
        return packet.decode()
    except av.InvalidDataError:
        if last and kind in (*_BARE, "wav"):
            return []
        raise


def _plain_bytes(frame: av.AudioFrame) -> int:
    return frame.samples * frame.layout.nb_channels * frame.format.bytes


def _promised_seconds(container: InputContainer) -> float:
    stream = container.streams.audio[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _mono(frame: av.AudioFrame) -> np.ndarray:
    stored, channels = frame.to_ndarray(), frame.layout.nb_channels
    mono = waveforms.mono(stored.T if frame.format.is_planar else stored.reshape(-1, channels))
    if stored.dtype.kind == "f" and not np.isfinite(mono).all():
        raise _StopError("some of its samples are infinite or NaN")
    return mono


class _Window:
    """A part of a file, as a file."""

    def __init__(self, file: BinaryIO, part: FilePart) -> None:
        self._descriptor, self._start, self._size = file.fileno(), part.start, part.end - part.start
        self._at = 0

    def read(self, count: int) -> bytes:
        data = os.pread(self._descriptor, max(0, min(count, self._size - self._at)), self._start + self._at)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = min(max(0, offset + (0, self._at, self._size)[whence]), 1 << 60)
        return self._at

    def tell(self) -> int:
        return self._at


class _Pipe:
    """Counts what is read."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor, self.count = file.fileno(), 0

    def read(self, count: int) -> bytes:
        data = os.read(self._descriptor, count)
        self.count += len(data)
        return data
