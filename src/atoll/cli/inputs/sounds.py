"""Sound files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from atoll.cli.inputs.sample import Sample
from atoll.tasks import waveforms

if TYPE_CHECKING:
    from atoll.compiler.ports import Port

SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".aif", ".aiff"}


class SoundReader:
    """Reads sound files for one input."""

    def __init__(self, port: Port, rate: int, hop: float | None) -> None:
        self._port, self._rate = port, rate
        self.window = math.prod(port.shape)
        self.hop = self.window if hop is None else max(1, round(hop * rate))

    def read(self, path: Path) -> Iterator[Sample]:
        from atoll.tasks.recordings import SoundFile  # FFmpeg is slow to load, and images do not need it.

        with path.open("rb") as file:
            recording = SoundFile(file, self._rate)
            for start, samples in waveforms.windows(recording, self.window, self.hop):
                end = start + len(samples)
                place = {"start": round(start / self._rate, 4), "end": round(end / self._rate, 4)}
                yield Sample([waveforms.stored(self._port, samples)], place, recording.done)
