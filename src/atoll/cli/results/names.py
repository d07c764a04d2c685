"""Matching labels to a model's classes. Labels that do not fit are refused, or moved with a notice."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from atoll.cli.model import OpenedModel
from atoll.cli.results.tasks import Regions, Task
from atoll.cli.terminal import note
from atoll.errors import InputError
from atoll.formats.tflite.metadata import MAX_FILE_BYTES
from atoll.tasks.labels import is_heading, parse_labels

_OWN = "the model's label file"
_BACKGROUND = {"background", "_background_", "__background__", "???", "dummy", "unlabeled"}


class Labels(NamedTuple):
    names: dict[int, str]
    path: Path | None = None  # None if they are the model's own, whose faults stop nothing.

    @classmethod
    def of(cls, model: OpenedModel, path: Path | None) -> Labels:
        if path:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MiB for labels")
            return cls(parse_labels(data, str(path)), path)
        own = model.description.label_file
        try:
            return cls(parse_labels(own, _OWN) if own else {})
        except InputError as error:
            note(f"warning: {error}")
            return cls({})

    @property
    def classes(self) -> int:
        return max(self.names, default=-1) + 1

    def apply(self, task: Task, offset: int | None) -> None:
        source = str(self.path or _OWN)
        if type(task) is Task:
            if self.path:
                note(f"warning: {source} is not used, since the outputs are shown as they are")
        elif isinstance(task, Regions) and task.classes == 1:  # One score a pixel: the thing, or not.
            names = list(self.names.values()) or ["foreground"]
            task.labels = fit(dict(enumerate(["background"] * (len(names) == 1) + names)), 2, source, offset)
        elif self.names:
            try:
                task.labels = fit(self.names, task.classes, source, offset)
            except InputError as error:
                if self.path:
                    raise
                note(f"warning: classes are shown by number: {error}")
            if task.labels and not self.path:
                note("labels: from the model's metadata")
        elif not task.labels:
            note("labels: the model has none, so classes are shown by number; --labels names them")


def fit(labels: dict[int, str], classes: int | None, source: str, offset: int | None) -> dict[int, str]:
    """Each class's name. With an `offset`, class i is label i + offset, whatever the counts."""
    count = max(labels) + 1
    if offset is not None or classes is None or count == classes:
        return {number - (offset or 0): name for number, name in labels.items()}
    names = [name for _, name in sorted(labels.items()) if name]
    listed = len(labels) == count  # No number is left out, so only blank lines can be in the way.
    if listed and len(names) == classes:
        note(f"assumed: the blank lines of {source} mean nothing, since its {classes} names fit the model")
        return dict(enumerate(names))
    if count == classes + 1 and min(labels) == 1:
        note(f"assumed: {source} counts from 1, since it ends at {classes} and the model counts from 0")
        return fit(labels, classes, source, 1)
    if listed and len(names) == classes + 1 and names[0].lower() in _BACKGROUND:
        note(
            f"assumed: the model has no {names[0]!r} class, since {source} has {len(names)} labels "
            f"for its {classes} classes; the labels are shifted by one (--label-offset 1)"
        )
        return dict(enumerate(names[1:]))
    if listed and len(names) == classes + 1 and is_heading(names[0]):
        note(f"assumed: {names[0]!r} is the heading of {source}, since {classes} names follow it")
        return dict(enumerate(names[1:]))
    if listed and labels.get(classes) == "" and all(labels[number] for number in range(classes)):
        note(f"assumed: what follows the blank line after {classes} labels in {source} is a remark")
        return {number: labels[number] for number in range(classes)}
    raise InputError(
        f"{source} has {count} labels, but the model has {classes} classes; give the model's own labels, "
        "or say with --label-offset N that class 0 is label N (0 for the first, -1 if it has no label)"
    )
