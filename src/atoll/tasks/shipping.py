"""The code that tasks need around a model, for its package. The small wheel could not generate it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from atoll.devices.protocol import Options
from atoll.errors import Error
from atoll.runtime.net import Net
from atoll.store.source import Source
from atoll.tasks.choosing import choose
from atoll.tasks.images import ImageInput
from atoll.tasks.model import TaskModel
from atoll.tasks.names import Labels
from atoll.tasks.pixels import layout_of
from atoll.tasks.readers import ObjectReader
from atoll.tasks.settings import TaskSettings

if TYPE_CHECKING:
    from atoll.keys import Key


def files_for_tasks(
    source: Source, options: Options, private_key: Key, targets: Sequence[str] | None
) -> dict[str, memoryview]:
    """For each task that takes the model as it is. To tell which do, it is compiled and run here."""
    try:
        net = Net(source, options, None)
    except Error:  # It needs a device that this machine lacks, or else saving it will say what is wrong.
        return {}
    with closing(TaskModel(net, lambda message: None)) as model:
        layout, settings = layout_of(net.inputs), model.settings(TaskSettings())
        for kind in ("detect", "classify", "segment", "pose"):
            with suppress(Error):
                reader = choose(model, kind, Labels.of(model, settings.labels), settings)
                if reader and layout:
                    ImageInput(
                        model, layout, reader.head if isinstance(reader, ObjectReader) else None, settings
                    )
        return model.packaged_helpers(private_key, targets)
