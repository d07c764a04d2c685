"""Image files and Pillow's images, as a viewer shows them."""

from __future__ import annotations

import os
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from atoll.errors import InputError

# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF")


def upright(picture: object) -> Image.Image:
    """An image or its path, in RGB: turned as its tags say, and on white where it is transparent."""
    if isinstance(picture, str | os.PathLike):
        try:
            with open(picture, "rb") as file:
                picture = decoded(file)
        except OSError as error:
            raise InputError(f"cannot open {error.filename!r}: {error.strerror}") from None
    if not isinstance(picture, Image.Image):
        raise InputError(f"a frame is an array, a Pillow image or a path, not {type(picture).__name__}")
    try:
        picture.load()
        turned = picture.getexif().get(ExifTags.Base.Orientation, 1) != 1
        image = ImageOps.exif_transpose(picture) if turned else picture
    except Exception as error:  # Pillow's decoders raise many types.
        raise InputError(f"cannot read the image: {error}") from None
    if not image.width * image.height:
        raise InputError("the image is empty")
    if image.mode == "F":
        raise InputError("its pixels are floats, whose range is unknown; save 8 or 16 bits, or an .npy file")
    if image.mode.startswith("I"):  # Converting 16-bit grey would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decoded(file: BinaryIO) -> Image.Image:
    try:
        image = Image.open(file, formats=_FORMATS)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # A TIFF's tags can be read only while it is open.
    except Image.UnidentifiedImageError:
        raise InputError("not an image that atoll reads; save it as JPEG, PNG, BMP or WebP") from None
    except Exception as error:
        raise InputError(f"cannot read the image: {error}") from None
    return image
