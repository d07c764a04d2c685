"""Random numbers, from the counter-based generator Philox 4x32-10 (Salmon and others, 2011).

Each counter gives four words that depend only on it and the seeds, so threads and vector lanes can work
them out in any order. With the same seeds, the numbers are those of LiteRT and TensorFlow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.attributes import Long
from atoll.operators.compose import Composer
from atoll.operators.definition import Math, Numbers, Operator, require
from atoll.operators.elementwise import Formula
from atoll.operators.registry import register

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 2**32 - 1
_MANTISSA = 2**23 - 1


class CounterBased(Formula):
    """From a first counter, a number and a key, the pair of words that has this number. All are uint64."""

    internal = True
    kinds = (checks.INTEGER,)
    exact = False  # It is, but as long as the formulas that are not.

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        checks.same_kind(checks.typed(node.output, "uint64"), *inputs)


@register
class Philox(CounterBased):
    """A counter gives two pairs. The last input is the upper half of every counter."""

    name = "PHILOX"
    arity = (4, 4)
    keeps: Literal["WORDS", "MANTISSAS", "FRACTION"] = "WORDS"  # Or 23 bits of each, or 24 bits in all.

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        start, number, key, upper = values
        (a, b), (c, d), keys = _words(start + (number >> 1)), _words(upper), _words(key)
        for _ in range(_ROUNDS):
            first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
            a, b, c, d = second >> 32 ^ b ^ keys[0], second & _WORD, first >> 32 ^ d ^ keys[1], first & _WORD
            keys = [each + step & _WORD for each, step in zip(keys, _KEY_STEPS, strict=True)]
        odd = number & 1 == 1
        low, high = m.where(odd, c, a), m.where(odd, d, b)
        if self.keeps == "FRACTION":  # The top of a float64's mantissa: 20 bits of one word, then the other.
            return (low & 2**20 - 1) << 4 | high >> 28
        mask = _WORD if self.keeps == "WORDS" else _MANTISSA
        return low & mask | (high & mask) << 32


@register
class Threefry(CounterBased):
    """Threefry 2x32-20, from the same paper. A counter gives one pair."""

    name = "THREEFRY"
    arity = (3, 3)

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        start, number, key = values
        (a, b), keys = _words(start + number), _words(key)
        keys.append(keys[0] ^ keys[1] ^ _PARITY)
        a, b = a + keys[0], b + keys[1] & _WORD
        for group in range(1, 6):
            for turn in _ROTATIONS[1 - group % 2]:
                a = a + b
                b = ((b << turn | b >> 32 - turn) ^ a) & _WORD
            a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group & _WORD
        return a & _WORD | b << 32


def _words(pair: Numbers) -> list[Numbers]:
    return [pair & _WORD, pair >> 32]


def _key(seed: int) -> np.uint64:
    """LiteRT keeps 32 bits of a seed, and extends their sign."""
    return np.uint64(((seed + 2**31 & _WORD) - 2**31) % 2**64)


@register
class RandomBits(Operator):
    """From a key and a counter, those for the next draw and random integers, as JAX's converter has them."""

    name = "STABLEHLO_RNG_BIT_GENERATOR"
    kinds = (checks.INTEGER,)
    gives = ("uint64", "uint32")
    algorithm: Literal["DEFAULT", "PHILOX", "THREEFRY"] = "DEFAULT"
    arity = (1, 1)
    results = 2

    def infer(self, node: Node) -> Sequence[Shape | None]:
        state, (following, bits) = checks.typed(node.input(0), "uint64"), node.outputs
        checks.same_type(state, following)
        checks.typed(bits, "int32", "uint32", "int64", "uint64")
        longest = 2 if self.algorithm == "THREEFRY" else 3
        require(state.shape in ((2,), (longest,)), f"{state} is no state of {self.algorithm}")
        return [state.shape, bits.shape]  # Nothing but the model's declaration gives that.

    def expand(self, node: Node) -> list[Node] | None:
        add, state, (following, bits) = Composer(node), node.input(0), node.outputs
        key, start, *upper = add.split(state, 0, state.size)
        counters = pairs = -(-bits.nbytes // 8)
        numbers = _cast(add, add("RANGE", 0, pairs, 1), np.uint64)
        if self.algorithm == "THREEFRY":
            words = add(Threefry.name, start, numbers, key)
        else:
            words, counters = add(Philox.name, start, numbers, key, *(upper or [key])), -(-pairs // 2)
        words = add("RESHAPE", add("BITCAST", words, out=add.like(bits)), [8 * pairs // bits.dtype.itemsize])
        add("RESHAPE", add("SLICE", words, [0], [bits.size]), list(bits.shape), out=bits)
        add("ADD", state, np.array([0, counters, 0][: state.size], np.uint64), out=following)
        return add.nodes


class Draw(Operator):
    """Specialising adds an input and an output: the generator's counter before and after, which is state."""

    kinds = (checks.FLOAT, "float16")
    gives = ("float32",)
    seed: Long = Long(0)
    seed2: Long = Long(0)
    accepts_dynamic = True  # Its parts see to that.
    arity = (1, 2)
    given: ClassVar[int] = 1  # The inputs that a model gives.

    @property
    def computes_floats(self) -> bool:
        return False  # It rounds its own numbers.

    def shape(self, node: Node) -> Shape | None:
        checks.expect(node.output, self.kinds)
        sizes = checks.index_type(node.input(0))
        found = None if sizes.dynamic else checks.integers(checks.ranked(sizes, 1))
        return None if found is None else tuple(found)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        require(node.outputs, "needs an output")
        if len(node.inputs) == self.given:
            return [self.shape(node)]
        checks.same_kind(checks.shaped(checks.typed(node.input(self.given), "uint64"), ()), node.outputs[-1])
        return [self.shape(node), ()]

    def expand(self, node: Node) -> list[Node] | None:
        add, counter = Composer(node), node.optional(self.given)
        start = counter or add.constant(np.uint64(0))
        used = self.draw(add, node, start)
        if counter:
            add("ADD", start, _cast(add, used, np.uint64), out=node.outputs[1])
        return add.nodes

    def draw(self, add: Composer, node: Node, start: Tensor) -> Tensor:
        """Write the output, and give how many counters that took."""
        sizes = _cast(add, node.input(0), np.int32)
        count = add("REDUCE_PROD", sizes, [0])
        counters = _quarters(add, count)
        pairs = self.pairs(add, start, add("MUL", counters, 2), "MANTISSAS")
        numbers = self.numbers(add, add("BITCAST", pairs, out=add.tensor(np.int32)))
        wanted = add("SLICE", add("RESHAPE", numbers, [-1]), [0], add("RESHAPE", count, [1]))
        if node.output.dtype == np.float16:
            wanted = _cast(add, self.halved(add, wanted), np.float16)
        add("RESHAPE", wanted, sizes, out=node.output)
        return counters

    def pairs(self, add: Composer, start: Tensor, count: Tensor, keeps: str) -> Tensor:
        numbers = _cast(add, add("RANGE", 0, count, 1), np.uint64)
        return add(Philox.name, start, numbers, _key(self.seed), _key(self.seed2), keeps=keeps)

    def numbers(self, add: Composer, mantissas: Tensor) -> Tensor:
        """From [pair, 2] random integers of 23 bits, as many floats."""
        return add("MUL", _cast(add, mantissas, np.float32), 2.0**-23)

    def halved(self, add: Composer, numbers: Tensor) -> Tensor:
        """The numbers, ready to be rounded to float16."""
        return numbers


def _cast(add: Composer, tensor: Tensor, dtype: type) -> Tensor:
    return add("CAST", tensor, out=add.tensor(dtype))


def _quarters(add: Composer, count: Tensor) -> Tensor:
    """A quarter, rounded up."""
    return add("FLOOR_DIV", add("ADD", count, 3), 4)


@register
class RandomUniform(Draw):
    """From 0 up to 1, which is left out."""

    name = "RANDOM_UNIFORM"

    def halved(self, add: Composer, numbers: Tensor) -> Tensor:
        return add("MUL", add("FLOOR", add("MUL", numbers, 2.0**10)), 2.0**-10)  # So that none rounds to 1.


@register
class RandomStandardNormal(Draw):
    """By the Box-Muller transform."""

    name = "RANDOM_STANDARD_NORMAL"

    def numbers(self, add: Composer, mantissas: Tensor) -> Tensor:
        uniform = super().numbers
        size, turn = (uniform(add, half) for half in add.split(mantissas, 1, 2))
        radius = add("SQRT", add("MUL", add("LOG", add("MAXIMUM", size, 1e-7)), -2.0))
        angle = add("MUL", turn, math.tau)
        return add(
            "CONCATENATION", *(add("MUL", add(wave, angle), radius) for wave in ("SIN", "COS")), axis=1
        )


@register
class Multinomial(Draw):
    """So many classes for each row of logits. One whose logit is not finite is never drawn."""

    name = "MULTINOMIAL"
    gives = ("int64",)
    arity = (2, 3)
    given = 2

    def shape(self, node: Node) -> Shape | None:
        logits, samples = checks.expect(node.input(0), self.kinds), checks.index_type(node.input(1))
        checks.typed(node.output, "int32", "int64")
        if logits.dynamic or samples.dynamic:
            return None
        require(checks.ranked(logits, 2).shape[1], f"{logits} has no class")
        count = checks.integers(samples, 1)
        return None if count is None else (logits.shape[0], count[0])

    def draw(self, add: Composer, node: Node, start: Tensor) -> Tensor:
        logits = _cast(add, node.input(0), np.float32)
        samples = add("RESHAPE", _cast(add, node.input(1), np.int32), [])
        rows = add("GATHER", add("SHAPE", logits, out=add.tensor(np.int32)), 0)
        finite = add("LESS", add("ABS", logits), math.inf, out=add.tensor(bool))
        logits = add("SELECT_V2", finite, logits, -math.inf, out=add.like(logits))
        weights = add("EXP", add("SUB", logits, add("REDUCE_MAX", logits, [1], keep_dims=True)))
        edges = add("CUMSUM", weights, 1)
        total = add("REDUCE_MAX", edges, [1], keep_dims=True)

        fractions = _cast(add, self.pairs(add, start, add("MUL", rows, samples), "FRACTION"), np.int32)
        fractions = add("RESHAPE", fractions, add("PACK", rows, samples))
        aims = add("MUL", add("MUL", _cast(add, fractions, np.float32), 2.0**-24), total)
        edges, aims = add("EXPAND_DIMS", edges, 1), add("EXPAND_DIMS", aims, 2)
        passed = _cast(add, add("LESS_EQUAL", edges, aims, out=add.tensor(bool)), np.int32)
        add("CAST", add("SUM", passed, [2]), out=node.output)
        # TensorFlow sets aside 512 counters for each sample, and rounds a row's samples up to fours.
        return add("MUL", _cast(add, add("MUL", rows, _quarters(add, samples)), np.int64), np.int64(4 * 512))
