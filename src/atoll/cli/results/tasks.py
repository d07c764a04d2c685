"""What a model's outputs mean. Each task turns one run's outputs into findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple, SupportsFloat, SupportsInt, TypedDict

import numpy as np

from atoll.errors import InputError
from atoll.tasks import boxes, heads

if TYPE_CHECKING:
    from atoll.cli.model import OpenedModel
    from atoll.compiler.ports import Port
    from atoll.graph import Node
    from atoll.tasks.pixels import ImageLayout

Size = tuple[int, int]  # Height and width.

_SCORERS = {"SOFTMAX", "LOGISTIC", "LOG_SOFTMAX"}
_HEADS = {"FULLY_CONNECTED", "CONV_2D", "edgetpu-custom-op"}
_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_COCO_KEYPOINTS = ("nose", *(f"{side} {joint}" for joint in _JOINTS for side in ("left", "right")))


class Finding(TypedDict, total=False):
    """Each task fills its own columns."""

    name: str
    values: np.ndarray
    index: int
    label: str
    score: float
    share: float
    x: int
    y: int
    xmin: int
    ymin: int
    xmax: int
    ymax: int


class Reading(NamedTuple):
    findings: list[Finding]
    mask: np.ndarray | None = None  # Each pixel's class, at the model's resolution.


@dataclass
class Task:
    """The outputs as they are. Subclasses understand them."""

    ports: Sequence[Port]
    layout: ImageLayout | None = None
    place: int = 0  # Which output is read, if only one is.
    classes: int | None = None  # How many there are, if that is known.
    labels: dict[int, str] = field(default_factory=dict)
    top: int | None = None
    threshold: float | None = None
    probabilities: bool = True  # Whether scores lie from 0 to 1.

    key: ClassVar[str] = "outputs"
    columns: ClassVar[tuple[str, ...]] = ("name", "position", "value")

    def read(self, outputs: Sequence[np.ndarray], size: Size) -> Reading:
        """`size` is that of the picture in whose pixels positions are given."""
        values = zip(self.ports, self._real(outputs), strict=True)
        return Reading([{"name": port.alias or port.name, "values": array} for port, array in values])

    def trim(self, top: int | None, threshold: float | None) -> None:
        """Refuse a threshold that every score, or none, would pass."""
        self.top, self.threshold = top, threshold
        if threshold is None or type(self) is Task:
            return
        port = self.ports[self.place]
        if self.probabilities:
            boxes.check_share(threshold, "--threshold")
        elif port.scale:
            least, most = port.dequantize([np.iinfo(port.dtype).min, np.iinfo(port.dtype).max])
            if not least - port.scale <= threshold <= most + port.scale:
                raise InputError(f"--threshold must be from {least:.4g} to {most:.4g}, not {threshold:g}")

    def line(self, finding: Finding) -> str:
        values = finding["values"]
        head = f"{finding['name']}  {list(values.shape)}"
        if values.size <= 8:
            return f"{head}  {' '.join(f'{value:.6g}' for value in values.reshape(-1).tolist())}"
        values = np.abs(values) if values.dtype.kind == "c" else values
        peak = [int(index) for index in np.unravel_index(values.argmax(), values.shape)]
        return f"{head}  min {values.min():.4g}  mean {values.mean():.4g}  max {values.max():.4g} at {peak}"

    def _real(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self.ports, outputs, strict=True)
        return [port.dequantize(array) if port.scale else array for port, array in pairs]

    def _class(self, index: SupportsInt) -> Finding:
        return {"index": int(index), "label": self.labels.get(int(index)) or f"class {index}"}


class Classes(Task):
    key = "classes"
    columns: ClassVar[tuple[str, ...]] = ("index", "label", "score")

    def read(self, outputs: Sequence[np.ndarray], size: Size) -> Reading:
        scores = self._real(outputs)[self.place]
        if scores.size != self.classes:
            raise InputError(f"the model gave {list(scores.shape)}, not one row of scores; try --task raw")
        scores = scores.reshape(-1).astype(np.float64)
        best = np.argsort(-scores, kind="stable")[: self.top or 5]
        if self.threshold is not None:
            best = best[scores[best] >= self.threshold]
        elif self.top is None and scores.min() == 0 < scores.max():
            best = best[scores[best] > 0]  # The order among zeros would mean nothing.
        return Reading([self._class(index) | {"score": _short(scores[index])} for index in best])

    def line(self, finding: Finding) -> str:
        return f"{finding['score']:.3f}  {finding['label']}"


@dataclass
class Objects(Task):
    head: heads.Head | None = None

    key = "detections"
    columns = (*Classes.columns, "xmin", "ymin", "xmax", "ymax")

    def read(self, outputs: Sequence[np.ndarray], size: Size) -> Reading:
        assert self.head is not None
        threshold = boxes.THRESHOLD if self.threshold is None else self.threshold
        found = boxes.decode(self.head, self._real(outputs), threshold=threshold, limit=self.top or 100)
        corners = np.rint(np.nan_to_num(found.boxes).clip(0, 1) * (size * 2)).astype(int).tolist()
        return Reading(
            [
                self._class(index) | {"score": _short(score), "xmin": x0, "ymin": y0, "xmax": x1, "ymax": y1}
                for index, score, (y0, x0, y1, x1) in zip(found.classes, found.scores, corners, strict=True)
            ]
        )

    def line(self, finding: Finding) -> str:
        return "{score:.3f}  {label}  x {xmin} to {xmax}, y {ymin} to {ymax}".format_map(finding)


class Regions(Task):
    key = "segments"
    columns = ("index", "label", "share")

    def read(self, outputs: Sequence[np.ndarray], size: Size) -> Reading:
        assert self.layout is not None
        scores = _pixels(self._real(outputs)[self.place], self.layout)
        if scores.shape[2] > 1:
            mask = scores.argmax(axis=2)
        elif scores.dtype.kind == "f":
            mask = (scores[..., 0] > (0.5 if self.threshold is None else self.threshold)).astype(np.uint8)
        else:
            mask = scores[..., 0].astype(np.int64)
        present, counts = np.unique(mask, return_counts=True)
        order = np.argsort(-counts, kind="stable")[: self.top]
        shares = [self._class(present[at]) | {"share": _short(counts[at] / mask.size)} for at in order]
        return Reading(shares, mask)

    def line(self, finding: Finding) -> str:
        return f"{finding['share']:6.1%}  {finding['label']}"


class Keypoints(Task):
    key = "keypoints"
    columns = (*Classes.columns, "x", "y")

    def read(self, outputs: Sequence[np.ndarray], size: Size) -> Reading:
        rows = np.nan_to_num(self._real(outputs)[self.place].reshape(-1, 3)).tolist()
        return Reading(
            [
                self._class(index)
                | {"score": _short(score), "x": round(x * size[1]), "y": round(y * size[0])}
                for index, (y, x, score) in enumerate(rows)
                if self.threshold is None or score >= self.threshold
            ]
        )

    def line(self, finding: Finding) -> str:
        return "{score:.3f}  {label}  x {x}, y {y}".format_map(finding)


def choose(
    model: OpenedModel,
    layout: ImageLayout | None,
    wanted: str | None,
    label_count: int | None,
    hints: heads.HeadHints,
) -> Task:
    """The task that is `wanted`, or else the first that the outputs plainly suit."""
    ports, description = model.net.outputs, model.description
    shapes = [port.shape for port in ports]
    detects = wanted in (None, "detect")
    if layout and detects and (head := heads.model_head(description, model.net.run, layout.size, hints)):
        return Objects(ports, layout, classes=head.classes, head=head)
    if hints.kind or hints.classes:
        wanted = wanted or "detect"
    if layout and wanted in (None, "pose") and shapes == [(1, 1, len(_COCO_KEYPOINTS), 3)]:
        return Keypoints(ports, layout, classes=len(_COCO_KEYPOINTS), labels=dict(enumerate(_COCO_KEYPOINTS)))
    # Among several outputs, or after an operator that says nothing, only the user or labels can tell.
    told = bool(wanted or label_count)
    places = range(len(ports) if told or len(ports) == 1 else 0)
    maps = [place for place in places if layout and _is_map(shapes[place], layout)]
    if layout and maps and wanted in (None, "segment"):
        port, last = ports[maps[0]], description.last_node(maps[0])
        channels = _pixels(np.broadcast_to(0, port.shape), layout).shape[2]
        if channels == 1 and port.dtype.kind in "iu" and not port.scale:
            scores = last.input(0) if last and last.operator == "ARG_MAX" else None
            classes = scores.size // math.prod(port.shape) if scores else None
            return Regions(ports, layout, maps[0], classes or None)
        # One or three channels may as well be a depth map or a picture.
        if told or channels not in (1, 3) or (last and last.operator in _SCORERS):
            return Regions(ports, layout, maps[0], channels, probabilities=_gives_shares(last))
    rows = [place for place in places if math.prod(shapes[place]) == max(shapes[place], default=1)]
    if rows and wanted in (None, "classify"):
        place = min(rows, key=lambda place: abs(math.prod(shapes[place]) - (label_count or 0)) > 1)
        last = description.last_node(place)
        if told or (last and last.operator in (_SCORERS | _HEADS if layout else _SCORERS)):
            return Classes(ports, layout, place, math.prod(shapes[place]), probabilities=_gives_shares(last))
    if wanted not in (None, "raw"):
        given = ", ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"--task {wanted} does not suit this model, which gives {given}; try --task raw")
    return Task(ports)


def _gives_shares(node: Node | None) -> bool:
    return node is not None and node.operator in ("SOFTMAX", "LOGISTIC")


def _pixels(array: np.ndarray, layout: ImageLayout) -> np.ndarray:
    """A segmentation as [height, width, channels]."""
    if array.ndim == 3:
        return array[0, :, :, None]
    return np.moveaxis(array[0], 0, 2) if layout.planar and array.shape[3] != 1 else array[0]


def _is_map(shape: tuple[int, ...], layout: ImageLayout) -> bool:
    """Whether the output covers the image, at no less than a sixteenth of its resolution."""
    if len(shape) not in (3, 4) or shape[0] != 1:
        return False
    height, width, _ = _pixels(np.broadcast_to(0, shape), layout).shape
    alike = math.isclose(height * layout.width, width * layout.height, rel_tol=0.1)
    return alike and height >= max(2, layout.height / 16)


def _short(value: SupportsFloat) -> float:
    return float(f"{float(value):.6g}")
