"""The kind of model that users are handed. `graph` lies below the formats, so `save` is added here."""

from __future__ import annotations

import os

from atoll.formats.tflite.writer import write
from atoll.graph import Model
from atoll.system.files import write_whole


class SavableModel(Model):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .tflite file. If that fails, any file that was there stays as it was."""
        write_whole(os.path.realpath(path), [write(self)], 0o666, durable=True)
