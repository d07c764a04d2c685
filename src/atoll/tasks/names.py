"""Matching labels to a model's classes. Labels that do not fit are refused, or moved with a notice."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from atoll.errors import InputError
from atoll.tasks.labels import is_heading, parse_labels
from atoll.tasks.model import Notify, TaskModel
from atoll.tasks.settings import AnyLabels

_MAX_BYTES = 16 << 20
_OWN = "the model's label file"
_BACKGROUND = {"background", "_background_", "__background__", "???", "dummy", "unlabeled"}


class Labels(NamedTuple):
    names: dict[int, str]
    source: str = _OWN  # The faults of the model's own stop nothing.

    @classmethod
    def of(cls, model: TaskModel, given: AnyLabels | None) -> Labels:
        if isinstance(given, str | os.PathLike):
            return cls(parse_labels(_content(path := os.fspath(given)), path), path)
        if given is not None:
            return cls(_listed(given), "the list of labels")
        own = model.outline["label_file"]
        try:
            return cls(parse_labels(own.encode("latin-1"), _OWN) if own else {})
        except InputError as error:
            model.notify(f"warning: {error}")
            return cls({})

    @property
    def given(self) -> bool:
        return self.source != _OWN

    @property
    def classes(self) -> int:
        return max(self.names, default=-1) + 1

    def fitted(self, classes: int | None, offset: int | None, note: Notify) -> dict[int, str]:
        if not self.names:
            note("labels: the model has none, so classes are shown by number; --labels names them")
            return {}
        try:
            names = fit(self.names, classes, self.source, offset, note)
        except InputError as error:
            if self.given:
                raise
            note(f"warning: classes are shown by number: {error}")
            return {}
        if not self.given:
            note("labels: from the model's metadata")
        return names


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is past the limit of {_MAX_BYTES >> 20} MiB for labels")
    return data


def _listed(labels: Sequence[str] | Mapping[int, str]) -> dict[int, str]:
    try:
        pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels)
        return {int(number): str(name) for number, name in pairs}
    except (TypeError, ValueError):
        raise InputError(
            "labels must be a file's path, a list of names, or a dict of them by number"
        ) from None


def fit(
    labels: dict[int, str], classes: int | None, source: str, offset: int | None, note: Notify
) -> dict[int, str]:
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
        return fit(labels, classes, source, 1, note)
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
        "or say with --label-offset N (in Python, label_offset=) that class 0 is label N "
        "(0 for the first, -1 if it has no label)"
    )
