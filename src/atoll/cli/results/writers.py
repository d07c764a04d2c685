"""Results as text, JSON Lines, CSV and .npz. Each is written as it comes, so count costs no memory."""

from __future__ import annotations

import csv
import json
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from atoll.cli.inputs.files import Input
from atoll.cli.inputs.sample import Sample
from atoll.cli.results.reports import RawOutput, Report, Shown
from atoll.cli.terminal import duration, printable, say
from atoll.errors import InputError

_PLACES = ("start", "end", "row")


class RunResult(NamedTuple):
    source: Input
    sample: Sample
    outputs: list[np.ndarray]
    findings: Sequence[Shown]
    seconds: float


class Writer:
    def write(self, result: RunResult) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        pass


class Text(Writer):
    def __init__(self, report: Report, *, name_files: bool) -> None:
        self._report, self._name_files = report, name_files

    def write(self, result: RunResult) -> None:
        place = result.sample.place
        heading = [str(result.source)] * self._name_files
        if place:
            heading.append(
                ("row {row}" if "row" in place else "{start:.3f} to {end:.3f} s").format_map(place)
            )
        if heading:
            say(f"{', '.join(heading)} ({duration(result.seconds)})")
        for line in map(self._report.line, result.findings):
            say("  " * bool(heading) + line)
        if not result.findings:
            say("  " * bool(heading) + f"no {self._report.key} above the threshold")


class JsonLines(Writer):
    """One object for each run."""

    def __init__(self, report: Report, file: IO[str]) -> None:
        self._report, self._file = report, file

    def write(self, result: RunResult) -> None:
        record = {
            "file": str(result.source),
            **result.sample.place,
            "milliseconds": round(result.seconds * 1e3, 4),
            self._report.key: [
                {key: _plain(value) for key, value in self._report.fields(f).items()} for f in result.findings
            ],
        }
        self._file.write(json.dumps(record) + "\n")


class Csv(Writer):
    """One row for each finding, and one with empty cells for a run that found nothing."""

    def __init__(self, report: Report, file: IO[str]) -> None:
        self._report, self._rows = report, csv.writer(file, lineterminator="\n")
        self._rows.writerow(["file", *_PLACES, *report.columns])

    def write(self, result: RunResult) -> None:
        where = [_cell(str(result.source)), *(result.sample.place.get(key) for key in _PLACES)]
        findings: Sequence[Shown | None] = result.findings
        for finding in findings or [None]:
            self._rows.writerows([*where, *cells] for cells in self._cells(finding))

    def _cells(self, found: Shown | None) -> Iterator[list[object]]:
        if isinstance(found, RawOutput):
            name = _cell(found.name)
            yield from ([name, at, value] for at, value in enumerate(found.values.flat))
        else:
            yield [_cell(getattr(found, column, None)) for column in self._report.columns]


class Npz(Writer):
    """The outputs as the model gave them, joined along their first axis, and where each run came from."""

    def __init__(self, report: Report, file: IO[bytes], folder: Path, stack: ExitStack) -> None:
        self._file = file
        # A name in a zip is a path, so only harmless characters of the model's names may reach it.
        keys = [
            re.sub(r"[^\w:-]", "_", port.alias or port.name, flags=re.ASCII)[:200] for port in report.ports
        ]
        usable = all(keys) and len({*keys, "file", *_PLACES}) == len(keys) + 1 + len(_PLACES)
        self._keys = keys if usable else [f"output_{place}" for place in range(len(keys))]
        self._spools = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in keys]  # noqa: SIM115
        self._layouts: list[tuple[tuple[int, ...], np.dtype]] = []
        self._origins: list[tuple[str, dict[str, float]]] = []

    def write(self, result: RunResult) -> None:
        layouts = [(array.shape or (1,), array.dtype) for array in result.outputs]
        if self._layouts and layouts != self._layouts:
            raise InputError(
                "its outputs' shapes differ from earlier ones, so .npz cannot join them; use .jsonl"
            )
        self._layouts = layouts
        for spool, array in zip(self._spools, result.outputs, strict=True):
            spool.write(array.tobytes())
        self._origins.append((str(result.source), result.sample.place))

    def finish(self) -> None:
        origins: dict[str, list[str] | list[float]] = {"file": [path for path, _ in self._origins]}
        for key in _PLACES:
            if any(key in place for _, place in self._origins):
                origins[key] = [place.get(key, -1) for _, place in self._origins]
        with zipfile.ZipFile(self._file, "w") as archive:
            for key, spool, (shape, dtype) in zip(self._keys, self._spools, self._layouts, strict=True):
                joined = (shape[0] * len(self._origins), *shape[1:])
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype.str, "fortran_order": False, "shape": joined}
                    np.lib.format.write_array_header_1_0(member, header)
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)
            for key, values in origins.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)


def _plain(value: object) -> object:
    """JSON has no arrays, complex numbers, infinity or NaN."""
    if isinstance(value, list):
        return [{key: _plain(part) for key, part in each.items()} for each in value]
    if isinstance(value, np.ndarray):
        value = np.stack([value.real, value.imag], axis=-1) if value.dtype.kind == "c" else value
        finite = np.isfinite(value)
        return (value if finite.all() else np.where(finite, value.astype(object), np.array(None))).tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
