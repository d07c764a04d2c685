"""The steps of a sequence, and the storage that their outputs fill."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from atoll.compiler.ports import Port
from atoll.errors import InputError
from atoll.runtime.arrays import names

_END = object()

Rows = np.ndarray | list[np.ndarray]


def steps_of(ports: Sequence[Port], sequences: Sequence) -> Iterator[tuple[object, ...]]:
    for port, sequence in zip(ports, sequences, strict=True):
        stacked = isinstance(sequence, np.ndarray)
        if sequence.ndim != len(port.shape) + 1 if stacked else not isinstance(sequence, Iterable):
            got = f"shape {sequence.shape}" if stacked else type(sequence).__name__
            raise InputError(
                f"input {port.name!r} needs a sequence of arrays of shape {port.shape}, or one array with "
                f"the steps along an added first axis, but got {got}"
            )
    for step in zip_longest(*sequences, fillvalue=_END):
        for value in step:
            if value is _END:
                raise InputError(f"the sequences for {names(ports)} differ in length; give each every step")
        yield step


class Recording:
    """A row for each step of each output, with room that doubles. Rows of unequal shape go in a list."""

    def __init__(self, ports: Sequence[Port], reserve: int) -> None:
        self._ports, self._room = ports, max(1, reserve)
        self._rows: list[Rows] = []
        self._count = 0

    def add(self, results: Sequence[np.ndarray]) -> None:
        count = self._count
        if count == 0:
            self._rows = [
                [] if port.dynamic else np.empty((self._room, *result.shape), result.dtype)
                for port, result in zip(self._ports, results, strict=True)
            ]
        elif count == self._room:
            self._room *= 2
            self._rows = [self._grown(rows) for rows in self._rows]
        for position, result in enumerate(results):
            rows = self._rows[position]
            if isinstance(rows, list):
                rows.append(result)
            elif rows.shape[1:] == result.shape:
                rows[count] = result
            else:
                self._rows[position] = [*rows[:count], result]
        self._count = count + 1

    def _grown(self, rows: Rows) -> Rows:
        if isinstance(rows, list):
            return rows
        grown = np.empty((self._room, *rows.shape[1:]), rows.dtype)
        grown[: len(rows)] = rows
        return grown

    def results(self) -> list:
        if self._count == 0:
            return [[] if port.dynamic else np.empty((0, *port.shape), port.dtype) for port in self._ports]
        return [rows[: self._count] for rows in self._rows]
