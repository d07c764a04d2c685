"""Boxes, masks, keypoints and class names, drawn on a copy of a frame."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from atoll.logs import printable
from atoll.tasks.findings import Classification, Detection, Finding, Keypoint, Segment
from atoll.tasks.frames import PACKED, SUBSAMPLED, AnyFrame, planes_of
from atoll.tasks.pictures import upright

# Between COCO's 17 keypoints.
_LIMBS = (
    (5, 6),
    (11, 12),
    *((a + side, b + side) for a, b in ((5, 7), (7, 9), (5, 11), (11, 13), (13, 15)) for side in (0, 1)),
)
_LEAST_KEYPOINT = 0.3  # The score below which a person's keypoint is taken to be out of sight.


def draw(findings: Sequence[Finding], frame: AnyFrame, pixels: str = "rgb") -> Image.Image:
    canvas = _Canvas(_picture(frame, pixels))
    for found in findings:
        # Class 0 of a segmentation is the background.
        if (
            isinstance(found, Detection | Segment)
            and found.cells
            and (found.index or isinstance(found, Detection))
        ):
            canvas.tint(found.cells.over_frame(), _colour(found.index))
    for found in reversed(findings):  # The best box ends on top.
        if isinstance(found, Detection):
            canvas.box(found)
    legend = 0.0
    for found in findings:
        if isinstance(found, Keypoint):
            canvas.point(found)
        elif isinstance(found, Segment) and found.index:
            legend = canvas.caption(0, legend, f"{found.share:.1%}  {found.label}", _colour(found.index))
        elif isinstance(found, Classification) and not isinstance(found, Detection):
            legend = canvas.caption(0, legend, f"{found.score:.3f}  {found.label}", _colour(found.index))
    return canvas.image


def _picture(frame: AnyFrame, pixels: str) -> Image.Image:
    """A copy in RGB."""
    if hasattr(frame, "to_image"):
        return frame.to_image()
    if not isinstance(frame, np.ndarray):
        image = upright(frame).copy()
        image.info.clear()  # A colour profile or transparent colour of the original no longer applies.
        return image
    planes_of(frame, pixels)  # It says what is wrong with a frame.
    if (pixels := pixels.lower()) in SUBSAMPLED:
        from av import VideoFrame

        # FFmpeg takes no array as NV21, which is NV12 with each pair of chroma bytes exchanged.
        planes = np.array(frame).reshape(frame.shape[:2])
        if pixels == "nv21":
            pairs = planes[len(planes) // 3 * 2 :].reshape(-1, 2)
            pairs[:] = pairs[:, ::-1].copy()
        return VideoFrame.from_ndarray(planes, "yuv420p" if "420" in pixels else "nv12").to_image()
    channels = np.atleast_3d(frame)
    order = [0, 0, 0] if channels.shape[2] == 1 else [2, 1, 0] if PACKED[pixels] == "bgr" else [0, 1, 2]
    return Image.fromarray(channels[..., order])


class _Canvas:
    def __init__(self, image: Image.Image) -> None:
        self.image, self._pen = image, ImageDraw.Draw(image)
        self._unit = max(1, round(max(image.size) / 300))
        self._font = ImageFont.load_default(max(10, 7 * self._unit))

    def caption(self, x: float, y: float, text: str, colour: tuple[int, ...]) -> float:
        """Write on a patch of colour that stays inside the picture, and give the patch's lower edge."""
        text, unit = printable(text).strip()[:60], self._unit
        _, _, width, height = self._pen.textbbox((unit, unit), text, self._font)
        x = max(0, min(x, self.image.width - width - unit))
        self._pen.rectangle((x, y, x + width + unit, y + height + unit), colour)
        self._pen.text((x + unit, y + unit), text, "black", self._font)
        return y + height + unit

    def box(self, found: Detection) -> None:
        colour = _colour(found.index)
        (left, right), (top, bottom) = sorted((found.xmin, found.xmax)), sorted((found.ymin, found.ymax))
        self._pen.rectangle((left, top, right, bottom), outline=colour, width=self._unit)
        seen = {point.index: point for point in found.keypoints if point.score >= _LEAST_KEYPOINT}
        for a, b in _LIMBS if len(found.keypoints) == 17 else ():
            if a in seen and b in seen:
                self._pen.line((seen[a].x, seen[a].y, seen[b].x, seen[b].y), colour, self._unit)
        for point in seen.values():
            self.point(point)
        self.caption(left, top, f"{found.label} {found.score:.2f}", colour)

    def point(self, point: Keypoint) -> None:
        x, y, radius = point.x, point.y, 2 * self._unit
        self._pen.ellipse((x - radius, y - radius, x + radius, y + radius), _colour(point.index), "black")

    def tint(self, mask: np.ndarray, colour: tuple[int, ...]) -> None:
        self.image.paste(colour, mask=Image.fromarray(mask * np.uint8(140)))


def _colour(index: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of nearby classes far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))
