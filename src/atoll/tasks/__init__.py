"""Frames and sounds in, findings out."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atoll.tasks.findings import Classification, Detection, Keypoint, Segment, SoundEvent
    from atoll.tasks.sound import SoundClassifier
    from atoll.tasks.vision import Classifier, Detector, Embedder, Findings, PoseEstimator, Segmenter

# Imported on first use, so that reading a label file does not load the runtime.
_HOMES = {
    "findings": ("Classification", "Detection", "Keypoint", "Segment", "SoundEvent"),
    "sound": ("SoundClassifier",),
    "vision": ("Classifier", "Detector", "Embedder", "Findings", "PoseEstimator", "Segmenter"),
}

__all__ = [
    "Classification",
    "Classifier",
    "Detection",
    "Detector",
    "Embedder",
    "Findings",
    "Keypoint",
    "PoseEstimator",
    "Segment",
    "Segmenter",
    "SoundClassifier",
    "SoundEvent",
]


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"atoll.tasks.{home}"), name)
    raise AttributeError(f"module 'atoll.tasks' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
