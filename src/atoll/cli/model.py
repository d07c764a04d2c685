"""A compiled model, with what its file says of it."""

from __future__ import annotations

from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from atoll.cli.terminal import about, note
from atoll.errors import InputError, ModelError
from atoll.formats.tflite.metadata import Metadata, read
from atoll.graph import Model
from atoll.store.source import Source
from atoll.system.once import once
from atoll.tasks.description import ModelDescription
from atoll.tasks.model import TaskModel

if TYPE_CHECKING:
    from atoll.cli.options import DeviceKeywords, ViewKeywords


def read_graph(path: Path) -> Model:
    """The graph in a model or a package."""
    with about(path):
        return Source(path, cache=False).model()


def read_metadata(graph: Model) -> Metadata:
    try:
        return read(graph)
    except ModelError as error:
        _warn(error)
        return Metadata([], [])


class OpenedModel:
    def __init__(self, path: Path, view: ViewKeywords, placement: DeviceKeywords) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder; name the model first, then the inputs")
        self.path, self._signature = path, view["signature"]
        started = perf_counter()
        with about(path):
            self.task = TaskModel.open(path, {**view, **placement}, note)
        self.net = self.task.net
        self.seconds = perf_counter() - started

    @once
    def graph(self) -> Model:
        return read_graph(self.path)

    @once
    def description(self) -> ModelDescription:
        return ModelDescription(self.graph, self.net.inputs, self.net.outputs, self._signature)

    @property
    def devices(self) -> str:
        if self.net.on_fallback:
            return "the CPU fallback"
        return " and ".join(dict.fromkeys(step.device for step in self.net.plan))


def _warn(error: ModelError) -> None:
    note(f"warning: {error}; going on without it")
