"""Where drawings go: image files, and videos."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import ExifTags, Image

from atoll.cli.inputs import media
from atoll.cli.inputs.files import DRAWN, Address, Input, replacing
from atoll.cli.results.reports import Report
from atoll.cli.results.writers import RunResult, Writer
from atoll.errors import InputError
from atoll.tasks.drawing import draw
from atoll.tasks.findings import Finding

if TYPE_CHECKING:
    from atoll.cli.results.films import Film

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".bmp": "BMP", ".webp": "WEBP"}
_FILMS = {".mp4": "mp4", ".mkv": "matroska", ".mov": "mov"}


class Drawings(Writer):
    """Writes to one file, or into a folder that mirrors the inputs' folders."""

    def __init__(self, report: Report, destination: Path, inputs: Sequence[Input], stack: ExitStack) -> None:
        self._open = stack.enter_context(ExitStack())
        self._film: tuple[Input, Film] | None = None
        drawn = [
            each
            for each in inputs
            if isinstance(each, Address) or each.suffix.lower() in media.IMAGES | media.VIDEOS
        ]
        if report.reader is None or not report.takes_frames or not drawn:
            raise InputError(
                "--draw needs images or videos, and a model that gives classes, boxes, masks or poses"
            )
        if destination.suffix.lower() in media.IMAGES | media.VIDEOS and not destination.is_dir():
            if len(drawn) > 1:
                raise InputError(f"{len(drawn)} inputs cannot be drawn into one file; give --draw a folder")
            if destination.suffix.lower() not in (kinds := _FILMS if media.is_video(drawn[0]) else _FORMATS):
                raise InputError(f"--draw writes {drawn[0]} as {', '.join(kinds)}, not {destination.suffix}")
            if destination.is_file() and destination.stat().st_size and not _is_drawing(destination):
                raise InputError(
                    f"{destination} exists and is not one of atoll's drawings; choose another name"
                )
            self.paths = {drawn[0]: destination}
            return
        files = [each for each in drawn if isinstance(each, Path)]
        root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files] or ["."])
        self.paths = dict.fromkeys(drawn, destination / f"stream{DRAWN}.mp4")
        for file in files:
            kinds, other = (_FILMS, ".mp4") if media.is_video(file) else (_FORMATS, ".png")
            name = (
                f"{file.stem}{DRAWN}{file.suffix}"
                if file.suffix.lower() in kinds
                else f"{file.name}{DRAWN}{other}"
            )
            self.paths[file] = (destination / os.path.relpath(file, root)).with_name(name)

    def write(self, result: RunResult) -> None:
        if result.sample.frame is None or not (path := self.paths.get(result.source)):
            return
        drawing = draw([each for each in result.findings if isinstance(each, Finding)], result.sample.frame)
        if path.suffix.lower() in _FILMS:
            return self._film_for(result.source, path).add(drawing, result.sample.place["start"])
        tags = Image.Exif()
        tags[ExifTags.Base.Software] = "atoll"
        with replacing(path, "wb") as file:
            drawing.save(file, _FORMATS[path.suffix.lower()], exif=tags, quality=90, compress_level=1)

    def _film_for(self, source: Input, path: Path) -> Film:
        from atoll.cli.results.films import Film

        if self._film is None or self._film[0] is not source:
            self._open.close()
            film = Film(self._open.enter_context(replacing(path, "wb")), _FILMS[path.suffix.lower()])
            self._open.callback(film.close)
            self._film = source, film
        return self._film[1]


def _is_drawing(path: Path) -> bool:
    try:
        if path.suffix.lower() in _FILMS:
            from atoll.cli.results.films import is_ours

            return is_ours(path)
        with Image.open(path, formats=list(_FORMATS.values())) as image:
            return image.getexif().get(ExifTags.Base.Software) == "atoll"
    except Exception:  # Whatever else it is, it is the user's.
        return False
