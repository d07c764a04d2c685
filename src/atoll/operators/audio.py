"""TensorFlow's two custom operators for speech, in terms of builtin ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.graph.limits import check_shape
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import require
from atoll.operators.options import Optioned
from atoll.operators.registry import register

_LEAST_ENERGY = 1e-12  # So that a silent band has a logarithm.
_MEL_FACTOR, _MEL_KNEE = 1127.0, 700.0


class FrontEnd(Optioned):
    kinds = (checks.FLOAT,)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.same_type(checks.expect(node.input(0), self.kinds), node.output)
        self.expand(node)
        return [node.output.shape]


@register
class AudioSpectrogram(FrontEnd):
    """From [sample, channel], [channel, frame, frequency]. Each Hann window is padded to a power of two."""

    name = "AudioSpectrogram"
    arity = (1, 1)

    def expand(self, node: Node) -> list[Node]:
        add, x = Composer(node), checks.ranked(node.input(0), 2)
        size, stride, squared = map(int, self.options(window_size=0, stride=0, magnitude_squared=0).values())
        require(size > 1 and stride > 0, f"a window of {size} with a stride of {stride} cannot be used")
        (samples, channels), length = x.shape, 1 << (size - 1).bit_length()
        count = max((samples - size) // stride + 1, 0)
        check_shape("its frames", (channels, count, length))
        shape = [channels, count, length // 2 + 1]
        if not count:
            add("FILL", shape, 0.0, out=node.output)
            return add.nodes
        places = (np.arange(count)[:, None, None] * stride + np.arange(size)).astype(np.int32)
        frames = add("GATHER", add("TRANSPOSE", x, [1, 0]), places, axis=1)
        hann = 0.5 - 0.5 * np.cos(math.tau * np.arange(size) / size)
        frames = add("MUL", frames, hann.astype(np.float32))
        spectrum = add("RFFT2D", frames, [1, length], out=add.tensor(np.complex64))
        sizes = add("COMPLEX_ABS", spectrum, out=add.like(x))
        add("RESHAPE", add("SQUARE", sizes) if squared else sizes, shape, out=node.output)
        return add.nodes


@register
class Mfcc(FrontEnd):
    """From a squared spectrogram and its sample rate, the cosine transform of the logarithms of mel bands."""

    name = "Mfcc"
    arity = (2, 2)

    def expand(self, node: Node) -> list[Node]:
        add, x, rate = Composer(node), checks.ranked(node.input(0), 3), checks.typed(node.input(1), "int32")
        options = self.options(
            lower_frequency_limit=20,
            upper_frequency_limit=4000,
            filterbank_channel_count=40,
            dct_coefficient_count=13,
        )
        lowest, highest, bands, kept = map(int, options.values())
        require(0 <= lowest < highest < 2**31, f"{lowest} to {highest} Hz is no range of frequencies")
        require(0 < kept <= bands, f"{bands} bands cannot give {kept} coefficients")
        require(x.shape[2] > 1, f"{x} needs two frequencies or more")
        require(min(checks.integers(rate, 1) or [1]) > 0, "the sample rate must be positive")
        check_shape("its filters", (bands, max(bands, x.shape[2])))

        filters = _triangles(add, add("RESHAPE", rate, []), x.shape[2], lowest, highest, bands)
        energies = add("FULLY_CONNECTED", add("SQRT", x), filters, keep_num_dims=True)
        logarithms = add("LOG", add("MAXIMUM", energies, _LEAST_ENERGY))
        cosines = np.cos(np.outer(np.arange(kept), np.arange(bands) + 0.5) * math.pi / bands)
        cosines = (cosines * math.sqrt(2 / bands)).astype(np.float32)
        add("FULLY_CONNECTED", logarithms, cosines, keep_num_dims=True, out=node.output)
        return add.nodes


def _triangles(add: Composer, rate: Tensor, count: int, lowest: int, highest: int, bands: int) -> Tensor:
    """[band, frequency], evenly spaced in mels. They are nodes, since the rate may be an input."""
    first, last = (_MEL_FACTOR * math.log1p(hertz / _MEL_KNEE) for hertz in (lowest, highest))
    spacing, numbers = (last - first) / (bands + 1), np.arange(count)
    shares = (numbers / (2 * (count - 1) * _MEL_KNEE)).astype(np.float32)
    knees = add("MUL", add("CAST", rate, out=add.tensor(np.float32)), shares)
    places = add("MUL", add("LOG", add("ADD", knees, 1.0)), _MEL_FACTOR / spacing)
    centres = (first / spacing + 1 + np.arange(bands)[:, None]).astype(np.float32)
    heights = add("RELU", add("SUB", 1.0, add("ABS", add("SUB", places, centres))))
    # A frequency counts once it lies more than half a step above the lowest, which integers settle exactly.
    edges = add("MUL", add("CAST", rate, out=add.tensor(np.int64)), (2 * numbers - 1).astype(np.int64))
    counts = add("GREATER", edges, np.int64(4 * lowest * (count - 1)), out=add.tensor(bool))
    return add("SELECT_V2", counts, heights, 0.0, out=add.like(heights))
