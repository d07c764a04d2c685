"""Image files."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from atoll.cli.inputs.sample import Sample
from atoll.errors import InputError
from atoll.tasks.pixels import ImageLayout, PixelTable, Scaling

if TYPE_CHECKING:
    from PIL.Image import Image

    from atoll.compiler.ports import Port

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageReader:
    """Reads image files for one input."""

    def __init__(self, port: Port, layout: ImageLayout, scaling: Scaling | None) -> None:
        warnings.filterwarnings("ignore", module="PIL")  # Of odd tags and large sizes, which do no harm.
        self._shape, self._layout, self._table = port.shape, layout, PixelTable(port, layout, scaling)

    def read(self, path: Path) -> Sample:
        from PIL.Image import Resampling

        height, width, channels, planar = self._layout
        picture = _open(path)
        fitted = picture if picture.mode == _MODES[channels] else picture.convert(_MODES[channels])
        bands = fitted.resize((width, height), Resampling.BILINEAR).split()
        pixels = np.stack([np.asarray(band) for band in bands], axis=0 if planar else 2)
        return Sample([self._table.convert(pixels).reshape(self._shape)], {}, picture=picture)


def _open(path: Path) -> Image:
    """The image in RGB as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with path.open("rb") as file:
        try:
            image: Image.Image = Image.open(file, formats=_FORMATS)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
        except Image.UnidentifiedImageError:
            raise InputError("not an image that atoll reads; save it as JPEG, PNG, BMP or WebP") from None
        except Exception as error:  # Pillow's decoders raise many types.
            raise InputError(f"cannot read the image: {error}") from None
    if image.mode == "F":
        raise InputError("its pixels are floats, whose range is unknown; save 8 or 16 bits, or an .npy file")
    if image.mode.startswith("I"):  # Converting 16-bit grey would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
