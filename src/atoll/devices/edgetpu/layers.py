"""A layer: how a row-major tensor lies in the buffer that the chip reads or writes."""

from __future__ import annotations

import math
import struct

import numpy as np

from atoll.devices.edgetpu.schema import require
from atoll.formats.flatbuffer import Record

MAX_RUNS = 1 << 24  # Separate pieces in one output, each of which takes an entry in an index.
MAX_RANK = 8

# By the package's number for a type: the tensor's type, and whether the chip holds its top bit flipped.
TYPES = {
    0: ("uint8", False),
    1: ("int16", False),
    2: ("int32", False),
    4: ("float16", False),
    5: ("float32", False),
    8: ("int8", True),
    9: ("int16", True),
}


class ChipLayer:
    """What inputs and outputs share. Sizes are in bytes, for one element of a batch."""

    def __init__(self, record: Record) -> None:
        self.name: str = record["name"] or ""
        self.check(record["type"] in TYPES, f"has the unknown type {record['type']}")
        dtype, offset = TYPES[record["type"]]
        self.dtype = np.dtype(dtype)
        self.word = np.dtype(f"<u{self.dtype.itemsize}")
        self.sign = self.word.type(1 << 8 * self.dtype.itemsize - 1) if offset else None
        self.ranges = _ranges(record["shape"]) or [range(record[axis]) for axis in "yxz"]
        self.count: int = record["count"]  # A repeated layer has this many parts, `stride` bytes apart.
        self.stride: int = record["size"]
        self.check(len(self.ranges) <= MAX_RANK, "has too many dimensions")
        self.elements = math.prod(map(len, self.ranges))  # Of one part.
        self.check(self.count > 0 and self.elements > 0, "is empty")
        self.check(self.elements * self.dtype.itemsize <= self.stride, "is larger than its buffer")
        self.nbytes = self.elements * self.dtype.itemsize * self.count
        self.padded = self.stride * self.count

    def check(self, condition: object, problem: str) -> None:
        require(condition, f"layer {self.name[:80]!r} {problem}")


class InputLayer(ChipLayer):
    def view(self, buffer: np.ndarray) -> np.ndarray:
        """Where the tensor goes in its buffer. The rest is padding, which stays zero."""
        return np.ndarray(
            (self.count, self.elements), self.word, buffer, 0, (self.stride, self.word.itemsize)
        )

    def store(self, words: np.ndarray, view: np.ndarray) -> None:
        if self.sign is None:
            view[...] = words.reshape(view.shape)
        else:
            np.bitwise_xor(words.reshape(view.shape), self.sign, out=view)


class OutputLayer(ChipLayer):
    """The tensor is a series of runs of `run` bytes each, which begin at `starts` in the buffer."""

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.check(record["role"] and record["role"][0] == "OutputLayer", "is not an output")
        layout = record["role"][1]
        size, positions = self.dtype.itemsize, record["y"] * record["x"]
        self.flat = record["y"] == record["x"] == 1
        sliced = layout["slices"] and self.count == 1
        self.check((self.elements if sliced else positions) * self.count <= MAX_RUNS, "is too large")
        if sliced:
            self.run, starts = size, self._slices(layout["slices"])
        else:
            self.check(min(record["y"], record["x"]) > 0, "is empty")
            self.check(positions * record["z"] == self.elements, "has two shapes that disagree")
            self.run = record["z"] * size
            starts = np.zeros(1, np.int64) if self.flat else size * self._tiles(layout["tiles"], record)
        self.check(starts.min() >= 0 and starts.max() <= self.stride - self.run, "lies outside its buffer")
        starts = (np.arange(self.count)[:, None] * self.stride + starts.reshape(-1)).reshape(-1)
        if (np.diff(starts) == self.run).all():
            self.run, starts = self.nbytes, starts[:1]
        self.starts = starts.astype(np.intp)

    def _tiles(self, tiles: Record | None, record: Record) -> np.ndarray:
        """For each position, the element at which its channels begin."""
        self.check(tiles, "has no layout")
        assert tiles

        def vector(name: str, length: int) -> np.ndarray:
            self.check(len(tiles[name] or ()) >= length, "has a layout that is cut short")
            return np.array(tiles[name][:length], np.int64)

        y, x = record["y"], record["x"]
        tile = vector("tile_y", y)[:, None] + vector("tile_x", x)
        self.check(tile.min() >= 0, "names a tile that does not exist")
        rows = vector("local_y", y)[:, None] * vector("row_size", x)
        starts = vector("tile_start", int(tile.max()) + 1)[tile] + rows + vector("local_x", x)
        return starts.clip(-1, self.stride)  # Still out of range if it was, and safe to multiply.

    def _slices(self, slices: Record) -> np.ndarray:
        """For each element, its byte in the buffer, or -1 if no slice holds it."""
        starts = np.full([len(axis) for axis in self.ranges], -1, np.int64)
        layouts, offsets, left = slices["layouts"] or (), slices["offsets"] or (), self.elements
        self.check(len(layouts) == len(offsets), "has slices without offsets")
        for layout, offset in zip(layouts, offsets, strict=True):
            ranges, strides = _ranges(layout["shape"]), layout["strides"] or ()
            self.check(len(ranges) == len(strides) == len(self.ranges), "has a slice of another rank")
            pairs = list(zip(ranges, self.ranges, strict=True))
            self.check(
                all(a and b.start <= a.start and a.stop <= b.stop for a, b in pairs), "has a stray slice"
            )
            left -= math.prod(map(len, ranges))
            self.check(left >= 0, "has slices that overlap")
            axes = np.ix_(
                *(np.arange(len(r), dtype=np.int64) * s for r, s in zip(ranges, strides, strict=True))
            )
            window = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
            starts[window] = offset + self.dtype.itemsize * sum(axes)
        return starts

    def view(self, buffer: np.ndarray) -> np.ndarray:
        """The tensor itself if it is one run, or else every run that could begin at some byte."""
        if len(self.starts) == 1:
            return buffer[self.starts[0] :][: self.nbytes].view(self.word)
        return np.ndarray((self.padded - self.run + 1,), f"V{self.run}", buffer, 0, (1,))

    def fetch(self, view: np.ndarray, words: np.ndarray) -> None:
        gathered = view if len(self.starts) == 1 else view[self.starts].view(self.word)
        if self.sign is None:
            words[...] = gathered
        else:
            np.bitwise_xor(gathered, self.sign, out=words)


def _ranges(shape: Record | None) -> list[range]:
    packed = shape and shape["ranges"]
    bounds = (struct.unpack("<ii", struct.pack("<q", both)) for both in packed or ())
    return [range(first, last + 1) for first, last in bounds]
