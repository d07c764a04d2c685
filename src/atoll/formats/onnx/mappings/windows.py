"""Where the windows of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from atoll.formats.onnx.mapping import Integers
from atoll.formats.onnx.values import Traced, varies
from atoll.graph.limits import MAX_PADDED
from atoll.operators import require

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


class Slide(NamedTuple):
    """A window's way along one spatial axis."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    extra: int = 0  # Further padding, which lets a last window hang over the edge.

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after + self.extra - self.span) // self.stride + 1

    @property
    def whole(self) -> int:
        """How far `size` windows reach, which is the size of a transposed convolution's result."""
        return (self.size - 1) * self.stride + self.span

    @property
    def margins(self) -> tuple[int, int]:
        return self.before, self.after + self.extra

    def same(self, upper: bool = True) -> Slide:
        """Padded so as to give an output for each stride. An odd one goes to the upper or the lower end."""
        total = self.span - 1 - ((self.size - 1) % self.stride if self.stride > 1 else 0)
        less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
        return self._replace(before=less if upper else more, after=more if upper else less)

    def ceiled(self) -> Slide:
        """No window starts in the padding after the input."""
        if varies(self.size) and self.after + self.stride <= self.span:
            return self._replace(extra=self.stride - 1)  # Enough for every size.
        longer = self._replace(extra=-(self.before + self.size + self.after - self.span) % self.stride)
        return longer if (longer.outputs - 1) * self.stride < self.size + self.before else self


def slides(
    sizes: Sequence[int],
    taps: Sequence[int],
    auto_pad: AutoPad,
    pads: Integers,
    strides: Integers,
    dilations: Integers,
    ceil_mode: bool = False,
) -> list[Slide]:
    rank = len(sizes)
    pads = pads if pads and auto_pad in ("NOTSET", "") else (0,) * (2 * rank)
    columns = sizes, taps, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:]
    require(rank and all(len(column) == rank for column in columns), f"its window does not fit {rank} axes")
    found = [Slide(*row) for row in zip(*columns, strict=True)]
    for slide in found:
        fits = min(slide[1:4]) > 0 and max(slide.span, slide.stride, *map(abs, slide.margins)) <= MAX_PADDED
        require(fits, "its window, strides, dilations or pads are out of range")
    if auto_pad.startswith("SAME"):
        return [slide.same(auto_pad == "SAME_UPPER") for slide in found]
    return [slide.ceiled() for slide in found] if ceil_mode else found


def as_image(x: Traced) -> Traced:
    """Channels last, and a signal as an image of one row."""
    return x.moveaxis(1, -1).unsqueeze(1) if x.rank == 3 else x.moveaxis(1, -1)


def from_image(y: Traced, rank: int) -> Traced:
    return (y.reshape([y.shape[0], *y.shape[2:]]) if rank == 3 else y).moveaxis(-1, 1)


def of_image(found: list[Slide]) -> list[Slide]:
    return [Slide(1), *found] if len(found) == 1 else found


def stride_attributes(found: Sequence[Slide]) -> dict[str, object]:
    return {f"stride_{name}": slide.stride for name, slide in zip("whd", found[::-1], strict=False)}


def taps_along(x: Traced, axis: int, slide: Slide, fill: float = 0) -> list[Traced]:
    """What each tap reads, for all the windows along one axis."""
    require(slide.outputs > 0, f"{x.tensor} is too small for a window that spans {slide.span}")
    require(slide.taps <= 4096, f"a window of {slide.taps} is too large")
    padded = x.pad({axis: slide.margins}, fill)
    return [padded.cut(axis, tap * slide.dilation, slide.outputs, slide.stride) for tap in range(slide.taps)]
