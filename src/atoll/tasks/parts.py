"""Finding the recordings in a file, which may be several joined end to end, and what their headers promise.

FFmpeg reads one recording, believes its header, and passes over damage in silence. So the containers' outer
framing is read here, and nothing of the sound itself.
"""

from __future__ import annotations

import os
import re
import zlib
from typing import BinaryIO, NamedTuple

_CHUNK = 1 << 20
_FLAC = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")  # The mark, and the header of the block that must follow.
_ID3 = re.compile(rb"ID3[\x02-\x04]\x00(.)([\x00-\x7f]{4})", re.DOTALL)
# How files start. The last two are Matroska, and the first packet of an MP3 or of bare AAC.
_MARK = re.compile(rb"RIFF|OggS|fLaC|FORM|.{4}ftyp|\x1aE\xdf\xa3|\xff[\xe3\xf1\xf3\xf9\xfb]", re.DOTALL)
_LYRICS_END = re.compile(rb"LYRICS(?:200|END)")
_XING = re.compile(rb"\xff[\xe0-\xff].{2}(?:.{2})?\x00{7,32}(?:Xing|Info)(.{4})(.{4})", re.DOTALL)
_OPEN_LENGTH = 0x7FFF0000  # Programs that write a WAV to a pipe give at least this, or nothing.
_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class FilePart(NamedTuple):
    """The bytes of one recording."""

    start: int
    end: int
    fault: str | None = None  # Why the file cannot be read past `end`.
    ignore_length: bool = False  # A WAV's samples go on to `end`, whatever its header says.
    packets: int = 0  # How many an MP3's header promises.


def next_part(file: BinaryIO, start: int, size: int) -> FilePart:
    """The recording at `start`, past tags and padding. An MP3 ends earlier if its packets show another."""
    while length := _tag_length(file, start, size) or _padding(file, start):
        start += length
    head = _read(file, start, 64)
    if head.startswith(b"OggS"):
        return _ogg(file, start, size)
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        return _wave(file, start, size)
    if _FLAC.match(head):
        return FilePart(start, _find(file, _FLAC, start + 1, size))
    if head[4:8] == b"ftyp":
        return FilePart(start, _boxes_end(file, start, size))
    if head.startswith(b"FORM"):  # AIFF.
        end = start + 8 + int.from_bytes(head[4:8], "big")
        return FilePart(start, end if _starts_file(file, end, size) else size)
    xing = _XING.match(head)
    counted = xing and xing[1][3] & 1
    return FilePart(start, size, packets=int.from_bytes(xing[2], "big") if xing and counted else 0)


def starts_part(packet: bytes) -> bool:
    """Whether a packet of MP3 or bare AAC begins with a tag or a header, and so lies between recordings."""
    tagged = packet.startswith((b"TAG", b"APETAGEX", b"LYRICSBEGIN"))
    return tagged or bool(_ID3.match(packet) or _XING.match(packet))


def _tag_length(file: BinaryIO, start: int, size: int) -> int:
    head = _read(file, start, 32)
    if tag := _ID3.match(head):
        footer = 10 if tag[1][0] & 0x10 else 0
        return 10 + sum(byte << shift for byte, shift in zip(tag[2], (21, 14, 7, 0), strict=True)) + footer
    if head.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(head[12:16], "little")
    if head.startswith(b"LYRICSBEGIN") and (end := _find(file, _LYRICS_END, start, size)) < size:
        return end + 9 - start
    return 128 if head.startswith(b"TAG") else 0


def _starts_file(file: BinaryIO, at: int, size: int) -> bool:
    return bool(_MARK.match(_read(file, at, 8)) or _tag_length(file, at, size))


def _padding(file: BinaryIO, start: int) -> int:
    """Zeros after a tag or a recording. An M4A starts with zeros of its own."""
    head = _read(file, start, 4096)
    return len(head) - len(head.lstrip(b"\0")) if start and head[4:8] != b"ftyp" else 0


def _ogg(file: BinaryIO, start: int, size: int) -> FilePart:
    """One link of a chain: pages up to the first that opens a stream after others have carried data."""
    at, carried, closed = start, False, False
    numbers: dict[bytes, int] = {}  # Each stream's next page.
    while at < size:
        head = _read(file, at, 27 + 255)
        if closed and not head.startswith(b"OggS"):
            break
        length = 27 + head[26] + sum(head[27 : 27 + head[26]]) if len(head) > 26 else 27
        page = _read(file, at, length)
        if len(page) < length or not _ogg_checks(page):
            cut = len(page) < length and b"OggS".startswith(head[:4])
            return FilePart(start, at, "the file is cut short" if cut else "the file is damaged")
        opens, stream, number = page[5] & 2, page[14:18], int.from_bytes(page[18:22], "little")
        if opens and carried:
            return FilePart(start, at)
        # A recording of a broadcast has the stream's headers, whose position is 0, and then later pages.
        if number != numbers.get(stream, number):
            return FilePart(start, at, "a page of the file is missing")
        if any(page[6:14]) and page[6:14] != b"\xff" * 8:
            numbers[stream] = number + 1
        elif stream in numbers:
            numbers[stream] += 1
        at, carried, closed = at + length, carried or not opens, bool(page[5] & 4)
    return FilePart(start, at, None if closed else "the file is cut short")


def _ogg_checks(page: bytes) -> bool:
    """Ogg's checksum is zlib's with the bits the other way round, and with neither end inverted."""
    mirrored = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_REVERSED) == page[22:26]


def _wave(file: BinaryIO, start: int, size: int) -> FilePart:
    at = start + 12
    while (chunk := _chunk(file, at)) and chunk[0] != b"data":
        at += 8 + chunk[1] + chunk[1] % 2
    if not chunk:
        return FilePart(start, size)
    length, at = chunk[1], at + 8 + chunk[1]
    if at > size:
        fault = None if length >= _OPEN_LENGTH else "the file is cut short"
        return FilePart(start, size, fault, ignore_length=True)
    at += length % 2 and _read(file, at, 1) == b"\0"  # Not every program pads a chunk to an even length.
    while (chunk := _chunk(file, at)) and at + 8 + chunk[1] <= size and not _starts_file(file, at, size):
        at += 8 + chunk[1] + chunk[1] % 2
    # After the samples come only whole chunks, a tag or another file. All else is more samples.
    if size - at < 8 or _starts_file(file, at, size):
        return FilePart(start, size if size - at < 8 else at)
    return FilePart(start, size, ignore_length=True)


def _chunk(file: BinaryIO, at: int) -> tuple[bytes, int] | None:
    head = _read(file, at, 8)
    return (
        (head[:4], int.from_bytes(head[4:], "little")) if re.fullmatch(rb"(?s)[ -~]{4}.{4}", head) else None
    )


def _boxes_end(file: BinaryIO, start: int, size: int) -> int:
    """Where another file follows an M4A, which is a row of boxes that each start with their length."""
    at = start
    while at < size and (at == start or not _starts_file(file, at, size)):
        head = _read(file, at, 16)
        length = int.from_bytes(head[8:] if head.startswith(b"\0\0\0\1") else head[:4], "big")
        at = at + length if length >= 8 else size
    return min(at, size)


def _find(file: BinaryIO, mark: re.Pattern[bytes], start: int, size: int) -> int:
    for at in range(start, size, _CHUNK):
        if found := mark.search(_read(file, at, _CHUNK + 16)):
            return at + found.start()
    return size


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    return os.pread(file.fileno(), count, at)
