"""The tasks that take frames."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import numpy as np

from atoll.runtime.compile import AnyModel
from atoll.runtime.request import Priority
from atoll.tasks.choosing import choose, is_one_person, is_row
from atoll.tasks.findings import Classification, Detection, Finding, Segment
from atoll.tasks.frames import AnyFrame
from atoll.tasks.geometry import Framing
from atoll.tasks.images import ImageInput
from atoll.tasks.model import TaskModel
from atoll.tasks.names import Labels
from atoll.tasks.pixels import layout_of
from atoll.tasks.readers import ObjectReader, OutputReader, PersonReader
from atoll.tasks.settings import AnyLabels, TaskSettings
from atoll.tasks.stored import PortKind
from atoll.tasks.task import Answer, Pending, Task

if TYPE_CHECKING:
    from PIL.Image import Image

    from atoll.graph import Graph

Each = TypeVar("Each", bound=Finding)

_OF_FRAMES = ("mean", "std", "fit", "smooth", "colours")
_OF_FINDINGS = (*_OF_FRAMES, "labels", "label_offset", "threshold", "top")
_OF_BOXES = (*_OF_FINDINGS, "overlap", "head", "classes", "anchors")


class Findings(list[Each]):
    """What was found in one frame, best first."""

    def draw(self, frame: AnyFrame, pixels: str = "rgb") -> Image:
        """A copy of the frame, as a Pillow image, with the findings on it."""
        from atoll.tasks.drawing import draw

        return draw(self, frame, pixels)


class FrameTask(Task, Generic[Answer]):
    _input: ImageInput

    def run(
        self,
        frame: AnyFrame,
        pixels: str = "rgb",
        *,
        region: Iterable[float] | None = None,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> Answer:
        """Look at an array of any size, a Pillow image, a PyAV frame or an image file.

        Args:
            pixels: What an array holds: "rgb", "bgr", "rgba", "bgra", "grey", "nv12", "nv21" or "yuv420".
            region: The part to look at, as xmin, ymin, xmax and ymax. Positions are still the whole frame's.
        """
        inputs, framing = self._input.prepare(frame, pixels, region)
        return self._read(self._model.net.run(*inputs, priority=priority, timeout=timeout), framing)

    def submit(
        self,
        frame: AnyFrame,
        pixels: str = "rgb",
        *,
        region: Iterable[float] | None = None,
        priority: Priority | None = None,
        timeout: float | None = None,
        replace: Hashable = False,
        block: bool = True,
    ) -> Future[Answer]:
        """As `run`, but give a future, as `Net.submit` does. The frame may be reused at once."""
        inputs, framing = self._input.prepare(frame, pixels, region)
        request = self.net.submit(
            *inputs, priority=priority, timeout=timeout, replace=replace, block=block, copy=False
        )
        return Pending(request, lambda outputs: self._read(outputs, framing))

    def _read(self, outputs: Sequence[np.ndarray], framing: Framing) -> Answer:
        raise NotImplementedError


class FindingTask(FrameTask[Findings[Each]]):
    kind: ClassVar[str]  # As `choose` names it.
    needs: ClassVar[str]

    def __init__(
        self,
        model: AnyModel,
        *,
        threshold: float | None = None,
        labels: AnyLabels | None = None,
        top: int | None = None,
        **keywords: object,
    ) -> None:
        """
        Args:
            model: Whatever `atoll.compile` takes, or a package that a task saved.
            threshold: The least score of a finding.
            labels: A file, a list of names or a dict by number. By default, the model's own.
            top: The most findings to give.
            keywords: The others that docs/tasks.md lists, and those of `atoll.compile`.
        """
        super().__init__(model, {"threshold": threshold, "labels": labels, "top": top, **keywords})

    def _set_up(self, model: TaskModel, settings: TaskSettings) -> None:
        layout = layout_of(model.net.inputs)
        reader = self._choose(model, settings) if layout else None
        if layout is None or reader is None:
            raise self._misfit(f"takes an image and gives {self.needs}")
        self._reader, self.labels = reader, reader.labels
        self._input = ImageInput(
            model, layout, reader.head if isinstance(reader, ObjectReader) else None, settings
        )

    def _choose(self, model: TaskModel, settings: TaskSettings) -> OutputReader[Finding] | None:
        return choose(model, self.kind, Labels.of(model, settings.labels), settings)

    def _read(self, outputs: Sequence[np.ndarray], framing: Framing) -> Findings[Each]:
        return Findings(self._reader.read(outputs, framing))  # type: ignore[arg-type]


class Detector(FindingTask[Detection]):
    """Finds objects, and gives a box for each."""

    kind, needs, takes = "detect", "an SSD's, a YOLO's or a DETR's boxes", _OF_BOXES


class Classifier(FindingTask[Classification]):
    """Says what a frame shows."""

    kind, needs, takes = "classify", "a row of scores", (*_OF_FINDINGS, "activation")


class Segmenter(FindingTask[Segment | Detection]):
    """Gives a mask for each class, or with a YOLO for each object."""

    kind, needs, takes = "segment", "classes for its pixels, or a YOLO's masks", _OF_BOXES


class PoseEstimator(FindingTask[Detection]):
    """Finds people, and gives each one's keypoints."""

    kind, needs, takes = "pose", "MoveNet's or a YOLO's keypoints", _OF_BOXES

    def _choose(self, model: TaskModel, settings: TaskSettings) -> OutputReader[Finding] | None:
        alone = is_one_person([port.shape for port in model.net.outputs])
        return PersonReader(model, settings) if alone else super()._choose(model, settings)


class Embedder(FrameTask[np.ndarray]):
    """Gives a vector of unit length for a frame, so that the dot product of two is their similarity."""

    takes = _OF_FRAMES

    def __init__(self, model: AnyModel, **keywords: object) -> None:
        """Among `atoll.compile`'s keywords, `outputs=` takes the vector from inside a classifier."""
        super().__init__(model, keywords)

    def _set_up(self, model: TaskModel, settings: TaskSettings) -> None:
        layout, ports = layout_of(model.net.inputs), model.net.outputs
        rows = [place for place, port in enumerate(ports) if is_row(port.shape) and not port.dynamic]
        if layout is None or len(rows) != 1:
            raise self._misfit("takes an image and gives one vector, which outputs= can choose")
        self._place, kind = rows[0], PortKind.of(ports[rows[0]])
        self._input = ImageInput(model, layout, None, settings)

        def build() -> Graph:
            from atoll.tasks.scoring import unit_vector

            return unit_vector(kind)

        self._last = model.helper(("vector", kind), build)

    def _read(self, outputs: Sequence[np.ndarray], framing: Framing) -> np.ndarray:
        return self._last.run(outputs[self._place])[0]
