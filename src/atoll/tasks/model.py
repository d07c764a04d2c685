"""A compiled model, with what its file says of it and the small nets that run before and after it.

Those nets stay apart from the model's own, so that it runs just as it would alone: from a signed package, on
a Coral with its twin, or in the service. What is learnt from the file is cached, so a warm start parses none.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, TypedDict, TypeVar

import numpy as np
from xxhash import xxh3_128_hexdigest

from atoll import logs
from atoll.devices.protocol import Artifact
from atoll.devices.registry import HOST
from atoll.errors import DeviceError, InputError, PackageError
from atoll.runtime.compile import AnyModel, compile
from atoll.runtime.net import Net
from atoll.store.sections import as_bytes
from atoll.store.source import Source
from atoll.system.once import once
from atoll.tasks.settings import NAMES, TaskSettings

if TYPE_CHECKING:
    from atoll.graph import Graph
    from atoll.keys import Key
    from atoll.tasks.description import ModelDescription

Fact = TypeVar("Fact")
Notify = Callable[[str], None]

_SETTINGS = "task/settings.json"  # Among a package's files.
_NOT_PACKAGED = (
    "warning: this install cannot generate code, and the package has none for this task's work around the "
    "model, so that runs slowly in NumPy; make the package with the task's own `save`"
)


class Outline(TypedDict):
    """What tasks ask of every model."""

    label_file: str | None  # Its bytes, as Latin-1.
    sample_rate: int | None
    task: str | None  # As Ultralytics' exporter names it.
    last_operators: list[str | None]  # For each output.
    choices: list[int | None]  # Among how many, for an output that is the best of some scores.
    fault: str | None


def _log(message: str) -> None:
    logger = logs.logger("tasks")
    (logger.warning if message.startswith(("warning", "assumed")) else logger.info)("%s", message)


def _trained_shapes(source: Source) -> list[list[int]] | None:
    """For a model that takes an image of any size, the one that its metadata names."""
    from atoll.tasks.description import trained_shape

    shape = trained_shape(source.model())
    return [list(shape)] if shape else None


class TaskModel:
    def __init__(self, net: Net, notify: Notify = _log) -> None:
        self.net, self.notify = net, notify
        self._helpers: dict[str, Net] = {}

    @classmethod
    def open(cls, model: AnyModel, keywords: Mapping[str, object], notify: Notify = _log) -> TaskModel:
        """`keywords` are those of `compile`."""
        if not isinstance(model, Source) and not any(
            map(keywords.get, ("input_shapes", "signature", "public_key"))
        ):
            source = model = Source(model, keywords.get("cache", True), keywords.get("cache_token"))  # type: ignore[arg-type]
            if not source.choices.get("input_shapes"):
                keywords = {
                    **keywords,
                    "input_shapes": source.remember("image's shape", lambda: _trained_shapes(source)),
                }
        return cls(compile(model, **keywords), notify)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, object]:
        return {"net": self.net, "notify": _log, "_helpers": self._helpers}

    @property
    def helpers(self) -> list[Net]:
        return list(self._helpers.values())

    def close(self) -> None:
        for net in (self.net, *self.helpers):
            net.close()

    @once
    def description(self) -> ModelDescription:
        from atoll.tasks.description import ModelDescription

        source, options = self.net.origin
        told = ModelDescription(model := source.model(), self.net.inputs, self.net.outputs, options.signature)
        if any(tensor.dynamic for node in told.graph.nodes for tensor in node.outputs):
            from atoll.passes.order import specialise

            # The file gives no shapes, and its nodes may be its format's own.
            told.specialised = specialise(
                model, input_shapes=options.input_shapes, outputs=options.outputs, signature=options.signature
            )
        return told

    @once
    def outline(self) -> Outline:
        outline = self.remember("outline", self._outlined)
        if outline["fault"]:
            self.notify(f"warning: {outline['fault']}; going on without it")
        return outline

    def _outlined(self) -> Outline:
        told, ports = self.description, self.net.outputs
        lasts = [told.last_node(place) for place in range(len(ports))]
        return {
            "label_file": told.label_file.decode("latin-1") if told.label_file else None,
            "sample_rate": told.input_metadata.sample_rate,
            "task": str(told.export["task"]) if "task" in told.export else None,
            "last_operators": [node.operator if node else None for node in lasts],
            "choices": [
                node.input(0).size // max(node.output.size, 1)
                if node and node.operator == "ARG_MAX"
                else None
                for node in lasts
            ],
            "fault": str(told.fault) if told.fault else None,
        }

    def remember(self, key: object, compute: Callable[[], Fact]) -> Fact:
        """What `compute` gives for this model, as JSON would give it back."""
        source, options = self.net.origin
        return source.remember(
            ["task", key, options.input_shapes, options.outputs, options.signature], compute
        )

    def helper(self, key: object, build: Callable[[], Graph]) -> Net:
        """A net for the host. `key` stands for all that its graph depends on."""
        name = f"task/{xxh3_128_hexdigest(ascii(key).encode())}.atoll"
        if name not in self._helpers:
            source, options = self.net.origin
            if source.signer and name in self._files:  # Like any code, it counts only if it is signed.
                graph = Source(self._files[name], source.cache, None, source.public_key)
            elif kept := source.cache.get(name):
                graph = Source(kept.sections["graph"].data, source.cache)
            else:
                graph = Source(build(), source.cache)
                source.cache.put(name, Artifact({}, {"graph": as_bytes(graph.read())}))
            devices = ("reference",) if options.devices == ("reference",) else HOST
            # It is as brief as a task of the scheduler's, and at this priority `submit` never waits for it.
            start = partial(compile, graph, target=options.target, threads=1, priority="high")
            try:
                self._helpers[name] = start(devices=devices)
            except DeviceError as error:
                if not isinstance(error.__cause__, ModuleNotFoundError):
                    raise
                self.notify(_NOT_PACKAGED)
                self._helpers[name] = start(devices=["reference"])
        return self._helpers[name]

    @once
    def _files(self) -> Mapping[str, memoryview]:
        source = self.net.origin[0]
        return source.contents().files if source.is_package else {}

    def settings(self, given: TaskSettings) -> TaskSettings:
        """With those that a task was saved with, where none is given."""
        if _SETTINGS not in self._files:
            return given
        try:
            saved = {
                name: value
                for name, value in json.loads(bytes(self._files[_SETTINGS])).items()
                if name in NAMES
            }
            if "labels" in saved:  # Never a path.
                saved["labels"] = {int(number): str(name) for number, name in saved["labels"].items()}
            if given.labels is not None:
                saved.pop("label_offset", None)
            if given.mean is not None or given.std is not None:
                saved |= {"mean": None, "std": None}
            return TaskSettings().having(saved | given.given())
        except (ValueError, TypeError, AttributeError, RecursionError, InputError) as error:
            raise PackageError(f"the package's settings for its task are damaged: {error}") from None

    def save(
        self,
        path: str | os.PathLike[str] | BinaryIO,
        settings: TaskSettings,
        private_key: Key | None,
        targets: Sequence[str] | None,
    ) -> None:
        from atoll.compiler.saving import save_package

        text = json.dumps(settings.given(), default=lambda value: np.asarray(value).tolist())
        files = {_SETTINGS: memoryview(text.encode()), **self.packaged_helpers(private_key, targets)}
        save_package(*self.net.origin, path, private_key, targets, files)

    def packaged_helpers(
        self, private_key: Key | None, targets: Sequence[str] | None
    ) -> dict[str, memoryview]:
        import io

        files = {}
        for name, net in self._helpers.items():
            net.save(file := io.BytesIO(), private_key, targets=targets)
            files[name] = file.getbuffer()
        return files
