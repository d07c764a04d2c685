"""How each kind of finding is shown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from atoll.errors import InputError
from atoll.tasks import readers
from atoll.tasks.choosing import choose
from atoll.tasks.findings import Detection, Finding
from atoll.tasks.geometry import Framing
from atoll.tasks.model import TaskModel
from atoll.tasks.names import Labels
from atoll.tasks.pixels import layout_of
from atoll.tasks.settings import TaskSettings

if TYPE_CHECKING:
    from atoll.cli.inputs.sample import Sample


class RawOutput(NamedTuple):
    name: str
    values: np.ndarray


Shown = Finding | RawOutput


class _Style(NamedTuple):
    key: str
    columns: tuple[str, ...]
    line: str


_SCORED, _LINE = ("index", "label", "score"), "{score:.3f}  {label}"
_RAW = _Style("outputs", ("name", "position", "value"), "")
_STYLES: dict[type, _Style] = {
    readers.ClassReader: _Style("classes", _SCORED, _LINE),
    readers.ObjectReader: _Style(
        "detections",
        (*_SCORED, "xmin", "ymin", "xmax", "ymax"),
        _LINE + "  x {xmin} to {xmax}, y {ymin} to {ymax}",
    ),
    readers.SegmentReader: _Style("segments", ("index", "label", "share"), "{share:6.1%}  {label}"),
    readers.KeypointReader: _Style("keypoints", (*_SCORED, "x", "y"), _LINE + "  x {x}, y {y}"),
}


class Report:
    """The findings of the task that is `wanted`, or that plainly suits; else the outputs themselves."""

    def __init__(self, model: TaskModel, wanted: str | None, settings: TaskSettings) -> None:
        self.ports, labels = model.net.outputs, Labels.of(model, settings.labels)
        self.reader = None if wanted == "raw" else choose(model, wanted, labels, settings)
        wanted = wanted or ("detect" if settings.head or settings.classes else None)
        if self.reader is None and wanted not in (None, "raw"):
            given = ", ".join(str(list(port.shape)) for port in self.ports)
            raise InputError(f"--task {wanted} does not suit this model, which gives {given}; try --task raw")
        if self.reader is None and labels.given:
            model.notify(f"warning: {labels.source} is not used, since the outputs are shown as they are")
        self.key, self.columns, self._line = _STYLES.get(type(self.reader), _RAW)
        layout = layout_of(model.net.inputs)
        self.takes_frames = layout is not None
        self._whole = Framing.whole(layout.size if layout else (1, 1))

    def read(self, outputs: Sequence[np.ndarray], sample: Sample) -> Sequence[Shown]:
        if self.reader:
            return self.reader.read(outputs, sample.framing or self._whole)
        return [
            RawOutput(port.alias or port.name, port.dequantize(array))
            for port, array in zip(self.ports, outputs, strict=True)
        ]

    def fields(self, found: Shown) -> dict[str, object]:
        if isinstance(found, RawOutput):
            return found._asdict()
        fields = {column: getattr(found, column) for column in self.columns}
        if isinstance(found, Detection) and found.keypoints:
            fields["keypoints"] = list(map(vars, found.keypoints))
        return fields

    def line(self, found: Shown) -> str:
        if not isinstance(found, RawOutput):
            return self._line.format_map(vars(found))
        values = found.values
        head = f"{found.name}  {list(values.shape)}"
        if values.size <= 8:
            return f"{head}  {' '.join(f'{value:.6g}' for value in values.reshape(-1).tolist())}"
        values = np.abs(values) if values.dtype.kind == "c" else values
        peak = [int(index) for index in np.unravel_index(values.argmax(), values.shape)]
        return f"{head}  min {values.min():.4g}  mean {values.mean():.4g}  max {values.max():.4g} at {peak}"
