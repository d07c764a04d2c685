"""Operators that rescale each row along the last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import arithmetic, checks
from atoll.operators.checks import FLOAT, QUANTIZED
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register

_LEAST_NORM = 1e-6


def _cast(add: Composer, x: Tensor, dtype: type) -> Tensor:
    return add("CAST", x, out=add.tensor(dtype))


class Normalization(Operator):
    kinds: ClassVar[tuple[str, ...]] = (FLOAT, QUANTIZED)
    arity = (1, 1)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.at_least(checks.expect(node.input(0), self.kinds), 1)
        checks.expect(node.output, [checks.kind(x)])
        return [x.shape]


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

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if not node.input(0).quantized:
            x = inputs[0].astype(np.float64)
            powers = np.exp((x - x.max(-1, keepdims=True)) * self.beta)
            return [(powers / powers.sum(-1, keepdims=True)).astype(node.output.dtype)]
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

    def expand(self, node: Node) -> list[Node]:
        add, x = Composer(node), node.input(0)
        if x.quantized:  # Whole powers have an exact sum, so every device gives the same bits.
            with np.errstate(under="ignore"):
                table = np.rint(2.0**30 * np.exp(-x.scale * np.arange(256**x.dtype.itemsize))).astype(
                    np.int32
                )
            greatest = add("REDUCE_MAX", x, [-1], keep_dims=True)
            steps = add("SUB", _cast(add, greatest, np.int32), _cast(add, x, np.int32))
            total = add("SUM", _cast(add, add("GATHER", table, steps), np.int64), [-1], keep_dims=True)
            logarithm = add("LOG", add("MUL", _cast(add, total, np.float64), np.float64(2.0**-30)))
            real = add("SUB", _cast(add, x, np.float32), _cast(add, greatest, np.float32))
            real = add("SUB", add("MUL", real, x.scale), _cast(add, logarithm, np.float32))
            add("QUANTIZE", real, out=node.output)
            return add.nodes
        below = add("SUB", x, add("REDUCE_MAX", x, [-1], keep_dims=True))
        add("SUB", below, add("LOG", add("SUM", add("EXP", below), [-1], keep_dims=True)), out=node.output)
        return add.nodes


@register
class L2Normalization(Normalization):
    name = "L2_NORMALIZATION"
    fused_activation_function: Literal["NONE"] = "NONE"
    fixed_range = (-1, 1)

    def expand(self, node: Node) -> list[Node]:
        add, x = Composer(node), node.input(0)
        if x.quantized:  # The input's scale cancels, and the sum is exact.
            steps = add("SUB", _cast(add, x, np.int32), x.zero_point)
            total = add(
                "SUM", _cast(add, add("SQUARE", _cast(add, steps, np.uint32)), np.int64), [-1], keep_dims=True
            )
            norm = add("MAXIMUM", add("SQRT", _cast(add, total, np.float64)), np.float64(_LEAST_NORM))
            again = add("SUB", _cast(add, x, np.float64), np.float64(x.zero_point))
            return add.narrowed(add("DIV", again, norm), node.output)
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

    def expand(self, node: Node) -> list[Node]:
        add, x, radius = Composer(node), node.input(0), self._radius(node)
        ones = [1] * (x.rank - 1)
        squares = add("PAD", add("SQUARE", x), [*[[0, 0]] * (x.rank - 1), [radius, radius]])
        sums = add("REDUCE_WINDOW", squares, 0.0, [*ones, 2 * radius + 1], [*ones, 1], [*ones, 1])
        base = add("ADD", add("MUL", sums, self.alpha), self.bias)
        if self.beta in (0.5, 0.75):  # The usual ones need no logarithm.
            root = add("RSQRT", base)
            factor = root if self.beta == 0.5 else add("MUL", root, add("SQRT", root))
        else:
            factor = add("POW", base, -self.beta)
        add("MUL", x, factor, out=node.output)
        return add.nodes

    def work(self, node: Node) -> int:
        return node.output.size * (2 * self._radius(node) + 1)

    def _radius(self, node: Node) -> int:
        return min(self.radius, node.input(0).shape[-1])
