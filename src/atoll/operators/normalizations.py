"""Operators that rescale each row along the last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from atoll.graph import Node, Shape
from atoll.operators import arithmetic, checks
from atoll.operators.checks import FLOAT, QUANTIZED
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register

_LEAST_NORM = 1e-6


class Normalization(Operator):
    kinds: ClassVar[tuple[str, ...]] = (FLOAT, QUANTIZED)
    arity = (1, 1)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.at_least(checks.expect(node.input(0), self.kinds), 1)
        checks.expect(node.output, [checks.kind(x)])
        return [x.shape]

    def normalize(self, node: Node, x: np.ndarray) -> np.ndarray:
        """The meaning, on real values."""
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        real = arithmetic.dequantize(inputs[0], node.input(0)).astype(np.float64)
        return [arithmetic.quantize(self.normalize(node, real), node.output)]


@register
class Softmax(Normalization):
    name = "SOFTMAX"
    kinds = checks.REALS
    beta: float = 1.0
    fixed_range = (0, 1)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        beta = self.beta
        require(0 <= beta < math.inf, f"beta must be finite and not negative, not {beta}")
        return super().infer(node)

    def table(self, node: Node) -> np.ndarray:
        """exp(beta * real) as an integer, by how many steps a value lies below its row's greatest."""
        x = node.input(0)
        below = np.arange(256**x.dtype.itemsize, dtype=np.float64)
        if x.dtype.itemsize == 2:
            return _wide_exponential(below, self.beta * x.scale)
        with np.errstate(under="ignore"):
            return np.rint(2.0**24 * np.exp(-self.beta * x.scale * below)).astype(np.int32)

    def normalize(self, node: Node, x: np.ndarray) -> np.ndarray:
        powers = np.exp((x - x.max(-1, keepdims=True)) * self.beta)
        return powers / powers.sum(-1, keepdims=True)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if not node.input(0).quantized:
            return super().evaluate(node, *inputs)
        stored = inputs[0].astype(np.int32)
        powers = self.table(node)[stored.max(-1, keepdims=True) - stored]
        total = powers.sum(-1, np.int64, keepdims=True).astype(np.float32)
        return [
            arithmetic.requantize(powers, np.float32(1) / np.float32(node.output.scale) / total, node.output)
        ]


def _wide_exponential(below: np.ndarray, step: float) -> np.ndarray:
    """exp(-below * step) in units of 2^-15, as LiteRT finds it: by 512 straight lines that stop at exp(-10).

    Every far class keeps a step or so, so a truer exponential would not agree with LiteRT on an int16 model.
    """
    away, exact = arithmetic.away, 2**15 * np.exp(np.linspace(-10, 0, 1025))
    knots, middles = away(exact[::2]), away(exact[1::2])
    knots[:-1] -= away((away((knots[:-1] + exact[2::2]) / 2) - middles) / 2)  # Halve the error between knots.
    knots = np.minimum(knots, 2**15 - 1).astype(np.int32)
    distances = arithmetic.rescale_wide(-below, *arithmetic.factors(np.array([min(step, 10) * 6553.5]), 31))
    line, along = np.divmod(np.maximum(65535 + distances, 0).astype(np.int32), 128)
    return knots[line] + (((knots[line + 1] - knots[line]) * along + 64) >> 7)


@register
class LogSoftmax(Normalization):
    name = "LOG_SOFTMAX"
    fixed_range = (-15.9375, 1 / 16)

    def normalize(self, node: Node, x: np.ndarray) -> np.ndarray:
        below = x - x.max(-1, keepdims=True)
        return below - np.log(np.exp(below).sum(-1, keepdims=True))

    def expand(self, node: Node) -> list[Node] | None:
        x = node.input(0)
        if x.quantized:  # Float32 steps would not give the same bits on every device.
            return None
        add = Composer(node)
        below = add("SUB", x, add("REDUCE_MAX", x, [-1], keep_dims=True))
        add("SUB", below, add("LOG", add("SUM", add("EXP", below), [-1], keep_dims=True)), out=node.output)
        return add.nodes


@register
class L2Normalization(Normalization):
    name = "L2_NORMALIZATION"
    fused_activation_function: Literal["NONE"] = "NONE"
    fixed_range = (-1, 1)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        return super().infer(node)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        steps = arithmetic.centered(inputs[0], node.input(0), np.float64)  # The input's scale cancels.
        norm = np.sqrt((steps * steps).sum(-1, keepdims=True))
        return [arithmetic.quantize(steps / np.maximum(norm, _LEAST_NORM), node.output)]

    def expand(self, node: Node) -> list[Node] | None:
        x = node.input(0)
        if x.quantized:
            return None
        add = Composer(node)
        norm = add("SQRT", add("SUM", add("SQUARE", x), [-1], keep_dims=True))
        add("DIV", x, add("MAXIMUM", norm, _LEAST_NORM), out=node.output)
        return add.nodes


@register
class LocalResponseNormalization(Normalization):
    name = "LOCAL_RESPONSE_NORMALIZATION"
    kinds = (FLOAT,)
    radius: int = 5
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5

    def infer(self, node: Node) -> Sequence[Shape | None]:
        require(self.radius >= 0, "the radius is negative")
        return super().infer(node)

    def normalize(self, node: Node, x: np.ndarray) -> np.ndarray:
        squares = x * x
        sums = squares.copy()
        for distance in range(1, self._radius(node) + 1):
            sums[..., distance:] += squares[..., :-distance]
            sums[..., :-distance] += squares[..., distance:]
        return x * (self.bias + self.alpha * sums) ** -self.beta

    def work(self, node: Node) -> int:
        return node.output.size * (2 * self._radius(node) + 1)

    def _radius(self, node: Node) -> int:
        return min(self.radius, node.input(0).shape[-1])
