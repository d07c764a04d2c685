"""Softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.mappings.elementwise import log1p
from atoll.formats.onnx.mappings.moves import reshape
from atoll.formats.onnx.values import Traced, varies
from atoll.operators import require


def by_rows(x: Traced, axis: int | None, version: int, function: Callable[[Traced], Traced]) -> Traced:
    """Apply a function of the last axis. Before opset 13, a row is all the axes from the given one on."""
    axis = x.axis((1 if version < 13 else -1) if axis is None else axis)
    if version >= 13 or axis == x.rank - 1:
        return function(x.moveaxis(axis, -1)).moveaxis(-1, axis)
    return function(x.reshape([*x.shape[:axis], math.prod(x.shape[axis:])])).reshape(x.shape)


def _rowwise(name: str, function: Callable[[Traced], Traced]) -> None:
    @maps(name)
    def rowwise(x: Traced, *, axis: int | None = None, version: int = 13) -> Traced:
        return by_rows(x, axis, version, function)


def _log_softmax(x: Traced) -> Traced:
    """The greatest's own term is kept out of the sum, which would round the smallest logarithms to zero."""
    below = x - x.reduce("REDUCE_MAX", [-1])
    top = below.equals(0)
    return below - log1p(top.choose(0, below.exp()).sum(-1) + (top.cast(x.dtype).sum(-1) - 1))


_rowwise("Softmax", lambda x: x.apply("SOFTMAX"))
_rowwise("LogSoftmax", _log_softmax)
_rowwise(
    "Hardmax", lambda x: x.apply("ARG_MAX", -1, like=np.int32).unsqueeze(-1).equals(x.arange(x.shape[-1]))
)


def standardised(x: Traced, axes: Iterable[int], epsilon: float) -> tuple[Traced, Traced, Traced]:
    """The result, the mean, and the reciprocal of the deviation."""
    along = list(axes)
    mean = x.mean(*along)
    centred = x - mean
    factor = (centred.apply("SQUARE").mean(*along) + epsilon).apply("RSQRT")
    return centred * factor, mean, factor


@maps("LayerNormalization", types=(0, "float", "float"))  # ONNX Runtime has had it since before opset 17.
def layer_normalization(
    x: Traced,
    scale: Traced,
    bias: Traced | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Traced]:
    result, mean, factor = standardised(x, range(x.axis(axis), x.rank), epsilon)
    return [result * scale + bias if bias else result * scale, mean, factor]


@maps("RMSNormalization")
@maps("SimplifiedLayerNormalization", types=(1, "float"))
def rms_normalization(
    x: Traced, scale: Traced, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Traced]:
    factor = (x.apply("SQUARE").mean(*range(x.axis(axis), x.rank)) + epsilon).apply("RSQRT")
    return [(x * factor).cast(scale.dtype) * scale, factor]


def _by_groups(x: Traced, groups: int, scale: Traced, bias: Traced, epsilon: float) -> Traced:
    """`scale` and `bias` are for each group or each channel.

    Only the channels' own means are reshaped into groups, so the image may keep its channels last.
    """
    batch, channels = x.shape[:2]
    require(groups > 0 and channels % groups == 0, f"{x.tensor} does not divide into {groups} groups")
    grouped, kept = [batch, groups, channels // groups], [batch, channels, *[1] * (x.rank - 2)]

    def mean(values: Traced) -> Traced:
        return values.mean(*range(2, x.rank)).reshape(grouped).mean(2)

    def spread(values: Traced) -> Traced:
        return values.broadcast(grouped).reshape(kept)

    centre = mean(x)
    factor = (mean((x - spread(centre)).apply("SQUARE")) + epsilon).apply("RSQRT")
    gain, shift = spread(factor * scale.reshape([groups, -1])), spread(bias.reshape([groups, -1]))
    # As a sum it is no twin of the difference above, which would then have to be stored.
    return (x + spread(-centre)) * gain + shift


@maps("InstanceNormalization")
def instance_normalization(x: Traced, scale: Traced, bias: Traced, *, epsilon: float = 1e-5) -> Traced:
    require(x.rank >= 2, f"{x.tensor} has no channels")
    return _by_groups(x, x.shape[1], scale, bias, epsilon)


@maps("ReshapedInstanceNormalization")
def reshaped_instance_normalization(
    x: Traced, shape: Traced, scale: Traced, bias: Traced, *, epsilon: float = 1e-5, allowzero: bool = False
) -> Traced:
    """The reader's own, for an `InstanceNormalization` of a `Reshape`, as PyTorch normalises groups."""
    rows = reshape(x, shape, allowzero=allowzero)
    known = min(x.rank, rows.rank) > 2 and not varies(x.shape[1], rows.shape[1]) and not rows.empty
    if not known or rows.shape[0] != x.shape[0] or x.shape[1] % rows.shape[1]:
        return instance_normalization(rows, scale, bias, epsilon=epsilon)
    return _by_groups(x, rows.shape[1], scale, bias, epsilon).reshape(rows.shape)


@maps("GroupNormalization")
def group_normalization(
    x: Traced, scale: Traced, bias: Traced, *, epsilon: float = 1e-5, num_groups: int = 1, stash_type: int = 1
) -> Traced:
    """Opset 18 has a scale and a bias for each group, and later ones for each channel."""
    return _by_groups(x, num_groups, scale, bias, epsilon)


@maps("BatchNormalization")
def batch_normalization(
    x: Traced,
    scale: Traced,
    bias: Traced,
    mean: Traced,
    variance: Traced,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> list[Traced]:
    scale, bias, mean, variance = (each.cast(x.dtype) for each in (scale, bias, mean, variance))

    def spread(value: Traced) -> Traced:
        return value.along(1, x.rank) if spatial and x.rank > 1 else value

    running = []
    if training_mode:
        axes, before = (0, *range(2, x.rank)), (mean, variance)
        mean = x.mean(*axes, keep=False)
        variance = (x - spread(mean)).apply("SQUARE").mean(*axes, keep=False)
        running = [a * momentum + b * (1 - momentum) for a, b in zip(before, (mean, variance), strict=True)]
    factor = scale / (variance + epsilon).sqrt()
    return [x * spread(factor) + spread(bias - mean * factor), *running]


@maps("LpNormalization")
def lp_normalization(x: Traced, *, axis: int = -1, p: int = 2) -> Traced:
    require(p in (1, 2), "p must be 1 or 2")
    norm = abs(x).sum(axis) if p == 1 else x.apply("SQUARE").sum(axis).sqrt()
    return norm.equals(0).choose(0, x / norm)


@maps("LRN")
def local_response(
    x: Traced, *, size: int = 1, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Traced:
    pixels = x.moveaxis(1, -1)
    if size % 2:
        settings = {"radius": size // 2, "bias": bias, "alpha": alpha / size, "beta": beta}
        return pixels.apply("LOCAL_RESPONSE_NORMALIZATION", like=x, **settings).moveaxis(-1, 1)
    require(0 < size <= 256, f"a size of {size} is out of range")
    squares = x.apply("SQUARE").pad({1: ((size - 1) // 2, size // 2)})
    sums = squares.writer("ADD_N", *(squares.cut(1, tap, x.shape[1]) for tap in range(size)), like=x)
    return x * (bias + alpha / size * sums).apply("POW", x.beside(-beta))
