"""An executable laid out in host memory and linked, once, for one chip."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import numpy as np

from atoll.devices.edgetpu.package import (
    CHUNK,
    INPUT,
    OUTPUT,
    PAGE,
    PARAMETERS,
    SCRATCH,
    ChipBuffer,
    ChipExecutable,
    Relocation,
)

# Kinds that travel the same way are neighbours, so that one mapping serves each way.
ORDER = (CHUNK, PARAMETERS, INPUT, SCRATCH, OUTPUT)


def link(chunk: memoryview, field: Relocation, address: int) -> None:
    """Write half of an address into a field, which need not begin at a byte."""
    start, shift = divmod(field.bit, 8)
    window = chunk[start : (field.bit + 39) // 8]
    half = address >> 32 if field.high else address & 0xFFFFFFFF
    bits = int.from_bytes(window, "little") & ~(0xFFFFFFFF << shift) | half << shift
    window[:] = bits.to_bytes(len(window), "little")


class LinkedImage:
    """One block of whole pages that holds every buffer, and that the chip sees at `base`.

    Tensors are copied in and out, so the chip never sees a caller's memory, whatever goes wrong.
    """

    base: int  # Aligned to 4 GiB, so that the chip never has to carry between the halves of an address.
    lead = 0  # Spare bytes before each buffer.

    def __init__(self, executable: ChipExecutable) -> None:
        self.executable = executable
        self.offsets: dict[ChipBuffer, int] = {}
        size = 0
        for buffer in sorted(executable.sizes, key=lambda buffer: ORDER.index(buffer.kind)):
            self.offsets[buffer] = size + self.lead
            size += self.lead + -(-executable.sizes[buffer] // PAGE) * PAGE
        self.memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.bytes(ChipBuffer(PARAMETERS)).data[:] = executable.parameters
        for number, (bits, fields) in enumerate(zip(executable.chunks, executable.links, strict=True)):
            chunk = self.bytes(ChipBuffer(CHUNK, "", number)).data
            chunk[:] = bits
            for field in fields:
                link(chunk, field, self.address(field.buffer))
        batch = range(executable.batch)
        self.inputs = [
            (layer, [layer.view(self.bytes(ChipBuffer(INPUT, layer.name, i))) for i in batch])
            for layer in executable.inputs
        ]
        self.outputs = [
            (layer, [layer.view(self.bytes(ChipBuffer(OUTPUT, layer.name, i))) for i in batch])
            for layer in executable.outputs
        ]

    def address(self, buffer: ChipBuffer) -> int:
        return self.base + self.offsets[buffer]

    def bytes(self, buffer: ChipBuffer) -> np.ndarray:
        return self.memory[self.offsets[buffer] :][: self.executable.sizes[buffer]]

    def store(self, tensors: Sequence[np.ndarray], first: int) -> None:
        """Take one batch of rows from each tensor. Past the last row, a batch is filled up with zeros."""
        for (layer, views), rows in zip(self.inputs, tensors, strict=True):
            for row, view in enumerate(views, first):
                if row < len(rows):
                    layer.store(rows[row], view)
                else:
                    view.fill(0)

    def fetch(self, tensors: Sequence[np.ndarray], first: int) -> None:
        for (layer, views), rows in zip(self.outputs, tensors, strict=True):
            for row, view in enumerate(views[: len(rows) - first], first):
                layer.fetch(view, rows[row])
