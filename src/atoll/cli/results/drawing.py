"""Boxes, masks, keypoints and class names, drawn on a copy of the picture."""

from __future__ import annotations

import colorsys
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont

from atoll.cli.inputs import images
from atoll.cli.inputs.files import DRAWN, replacing
from atoll.cli.results.tasks import Objects, Reading, Task
from atoll.cli.results.writers import RunResult, Writer
from atoll.cli.terminal import printable
from atoll.errors import InputError

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".bmp": "BMP", ".webp": "WEBP"}


class Drawings(Writer):
    """Writes to one image file, or into a folder that mirrors the inputs' folders."""

    def __init__(self, task: Task, destination: Path, files: Sequence[Path]) -> None:
        self._task = task
        pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
        if type(task) is Task or not pictures:
            raise InputError(
                "--draw needs image files, and a model that gives classes, boxes, masks or poses"
            )
        if destination.suffix.lower() in images.SUFFIXES and not destination.is_dir():
            if len(pictures) > 1:
                raise InputError(f"{len(pictures)} images cannot be drawn into one; give --draw a folder")
            if destination.suffix.lower() not in _FORMATS:
                raise InputError(f"--draw writes {', '.join(_FORMATS)}, not {destination.suffix}")
            if destination.is_file() and destination.stat().st_size and not _is_drawing(destination):
                raise InputError(
                    f"{destination} exists and is not one of atoll's drawings; choose another name"
                )
            self.paths = {pictures[0]: destination}
            return
        root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in pictures])
        self.paths = {}
        for file in pictures:
            same = file.suffix.lower() in _FORMATS
            name = f"{file.stem}{DRAWN}{file.suffix}" if same else f"{file.name}{DRAWN}.png"
            self.paths[file] = (destination / os.path.relpath(file, root)).with_name(name)

    def write(self, result: RunResult) -> None:
        if result.sample.picture is not None and (path := self.paths.get(result.path)):
            drawing = draw(result.sample.picture, result.reading, self._task)
            tags = Image.Exif()
            tags[ExifTags.Base.Software] = "atoll"
            with replacing(path, "wb") as file:
                drawing.save(file, _FORMATS[path.suffix.lower()], exif=tags, quality=90, compress_level=1)


def _is_drawing(path: Path) -> bool:
    try:
        with Image.open(path, formats=list(_FORMATS.values())) as image:
            return image.getexif().get(ExifTags.Base.Software) == "atoll"
    except Exception:  # Whatever else it is, it is the user's.
        return False


def draw(picture: Image.Image, reading: Reading, task: Task) -> Image.Image:
    canvas = picture.copy()
    canvas.info.clear()  # A colour profile or transparent colour of the original no longer applies.
    if reading.mask is not None:
        _tint(canvas, reading.mask)
    pen = ImageDraw.Draw(canvas)
    unit = max(1, round(max(canvas.size) / 300))
    font = ImageFont.load_default(max(10, 7 * unit))

    def caption(x: float, y: float, text: str, colour: tuple[int, ...]) -> float:
        """Write on a patch of colour that stays inside the picture, and give the patch's lower edge."""
        text = printable(text).strip()[:60]
        _, _, width, height = pen.textbbox((unit, unit), text, font)
        x = max(0, min(x, canvas.width - width - unit))
        pen.rectangle((x, y, x + width + unit, y + height + unit), colour)
        pen.text((x + unit, y + unit), text, "black", font)
        return y + height + unit

    legend = 0.0
    for found in reading.findings[:: -1 if isinstance(task, Objects) else 1]:  # The best box ends on top.
        colour = _colour(found["index"])
        if "xmin" in found:
            (left, right), (top, bottom) = map(
                sorted, [(found["xmin"], found["xmax"]), (found["ymin"], found["ymax"])]
            )
            pen.rectangle((left, top, right, bottom), outline=colour, width=unit)
            caption(left, top, f"{found['label']} {found['score']:.2f}", colour)
        elif "x" in found:
            x, y, radius = found["x"], found["y"], 2 * unit
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "black")
        elif reading.mask is None or found["index"]:
            legend = caption(0, legend, task.line(found), colour)
    return canvas


def _tint(canvas: Image.Image, mask: np.ndarray) -> None:
    """Lay each class's colour over its pixels, and leave class 0, the background, as it is."""
    present, places = np.unique(mask, return_inverse=True)
    palette = np.array([(*_colour(index), 140 * (index != 0)) for index in present.tolist()], np.uint8)
    layer = Image.fromarray(palette[places.reshape(mask.shape)]).resize(canvas.size, Image.Resampling.NEAREST)
    canvas.paste(layer, mask=layer)


def _colour(index: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of nearby classes far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))
