"""The first kernel and the last, which copy between the workspace and the caller's arrays.

They find each array's address in the table, so one graph serves any arrays, on the host or on the GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cuda.cards import CHUNK
from atoll.devices.cuda.generating.grid import Access, Grid
from atoll.devices.cuda.generating.threads import Pascal
from atoll.devices.fusion.kernel import Launch, ceiling
from atoll.devices.fusion.language import I32
from atoll.devices.fusion.views import View, dense_strides

_THREADS = 256
_MOST_ARRAYS = 64  # A kernel's arguments must fit in 4 KB.
_WORDS = CHUNK // I32.itemsize


@dataclass(frozen=True)
class Ferry(Grid):
    """Operands: the addresses, then the arrays in the workspace."""

    inward: bool

    def write(self, v: Pascal, operands: Sequence[Access]) -> None:
        (table, *arrays), start, copies = operands, 0, []
        for array in arrays:
            chunks = array.shape[0]
            copies.append((v.number - start, chunks, array))
            start += chunks
        # The table is far away, and nothing in the run changes it, so it is read before the wait.
        number = sum(
            ((index < chunks).to(I32) * place for place, (index, chunks, _) in enumerate(copies)),
            v.constant(0, I32),
        )
        outside = table.pointer[number].pointer(I32)
        v.wait()
        for index, chunks, array in (copy for copy in copies if copy[1]):
            with v.when(index < chunks):
                ends = outside + index * _WORDS, array.at(index).pointer
                source, target = ends if self.inward else ends[::-1]
                target.store(source.load(_WORDS, CHUNK), CHUNK)


def transfers(table: View, arrays: Sequence[View], inward: bool) -> list[Launch]:
    """Copy arrays that each fill their own storage, to or from the addresses in `table`."""
    launches = []
    for first in range(0, len(arrays), _MOST_ARRAYS):
        some = arrays[first : first + _MOST_ARRAYS]
        shapes = [(ceiling(array.buffer.nbytes, CHUNK), _WORDS) for array in some]
        views = [
            View(array.buffer, I32, shape, dense_strides(shape))
            for array, shape in zip(some, shapes, strict=True)
        ]
        kernel = Ferry(1, max(ceiling(sum(shape[0] for shape in shapes), _THREADS), 1), _THREADS, inward)
        launches.append(Launch(kernel, [table.slice(0, first, len(some)), *views], "transfer", ()))
    return launches
