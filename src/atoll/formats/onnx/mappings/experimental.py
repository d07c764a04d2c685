"""Operators that left the standard. Older converters wrote them, and ONNX Runtime still runs them."""

from __future__ import annotations

import numpy as np

from atoll.formats.onnx.mapping import Integers, maps
from atoll.formats.onnx.mappings.elementwise import softplus
from atoll.formats.onnx.values import Traced


@maps("Affine", types=(0,))
def affine(x: Traced, *, alpha: float = 1.0, beta: float = 0.0) -> Traced:
    return x * alpha + beta


@maps("ImageScaler", types=(0,))
def scale_image(x: Traced, *, bias: tuple[float, ...] = (0.0,), scale: float = 1.0) -> Traced:
    return x * scale + x.beside(np.array(bias)).along(1, x.rank)


@maps("ScaledTanh", types=(0,))
def scaled_tanh(x: Traced, *, alpha: float = 1.0, beta: float = 1.0) -> Traced:
    return (x * beta).tanh() * alpha


@maps("ParametricSoftplus", types=(0,))
def scaled_softplus(x: Traced, *, alpha: float = 1.0, beta: float = 1.0) -> Traced:
    return softplus(x * beta) * alpha


@maps("Crop", types=(0,))
def crop(x: Traced, *, border: Integers = (), scale: Integers = ()) -> Traced:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.cuts({2: (top, height, 1), 3: (left, width, 1)})
