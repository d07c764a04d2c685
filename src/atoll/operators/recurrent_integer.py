"""The fully integer LSTM cell, with LiteRT's own roundings. `fixed_point` says why."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from atoll.graph import Tensor
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import require
from atoll.operators.fixed_point import LEAST, ONE, logistic_table, scaled, tanh_table
from atoll.operators.recurrent_cells import LstmCell, cast, signed, stacked, whole

GATE_SCALE = 2.0**-12  # Of a gate before its activation. After it, it is 2^-15.
EXACT_DEPTH = 512  # So many products of bytes stay below 2^24, where float32 adds integers exactly.


class _Matrix:
    """Weights of 8 bits that give int32 sums. Floats carry the product, as every device has that kernel."""

    def __init__(self, add: Composer, weights: list[Tensor], x: Tensor, biases: Sequence[Tensor]) -> None:
        checks.typed(checks.expect(x, [checks.QUANTIZED]), "int8")
        values, scales = signed(stacked(add, weights))
        self.scales = scales.ravel() * np.float32(x.scale)
        self._parts = []
        for start in range(0, values.shape[1], EXACT_DEPTH):
            part = values[:, start : start + EXACT_DEPTH].astype(np.float32)
            self._parts.append((start, add.constant(part), add.constant(-x.zero_point * part.sum(axis=1))))
        self._bias = stacked(add, [whole(add, checks.typed(b, "int32")) for b in biases]) if biases else None

    def times(self, add: Composer, x: Tensor) -> Tensor:
        rows, total = add("RESHAPE", cast(add, x, np.float32), [-1, x.shape[-1]]), self._bias
        for start, weights, offsets in self._parts:
            part = add("SLICE", rows, [0, start], [-1, weights.shape[1]]) if len(self._parts) > 1 else rows
            sums = cast(add, add("FULLY_CONNECTED", part, weights, offsets), np.int32)
            total = sums if total is None else add("ADD", sums, total)
        assert total is not None
        return total


class IntegerLstmCell(LstmCell):
    """Inputs, weights and outputs have 8 bits, and gates and the cell state 16. It computes in int32."""

    def project(self, add: Composer, sources: Sequence[Tensor]) -> Tensor:
        first, units = self.first, self.units
        hidden, cell = (self.node.input(position) for position in self.states)
        self._cell_bits = -round(
            math.log2(checks.typed(checks.expect(cell, [checks.QUANTIZED]), "int16").scale)
        )
        require(9 <= self._cell_bits <= 15, f"the scale of {cell} must be from 2^-15 to 2^-9")
        self._logistic = add.constant(logistic_table())
        self._tanh = {bits: add.constant(tanh_table(15 - bits)) for bits in {12, self._cell_bits}}
        self._inner = self._intermediate(4)
        self._gate_scales = {g: self._intermediate(g).scale if self.norms else GATE_SCALE for g in self.gates}
        self._row_scales = np.repeat(np.array([*self._gate_scales.values()], np.float32), units)

        self._from_hidden = _Matrix(add, self.group(first + 4, units, self.width), hidden, [])
        self._to_output = None
        if (weights := self.take_optional(first + 15, self.width, units)) is not None:
            bias = self.take_optional(first + 16, self.width)
            self._to_output = _Matrix(add, [weights], self._inner, [bias] if bias else [])
        biases = [] if self.norms else self.group(first + 11, units)
        matrix = _Matrix(add, self.group(first, units, sources[0].shape[-1]), sources[0], biases)
        return scaled(add, matrix.times(add, sources[0]), matrix.scales / self._row_scales)

    def step(self, add: Composer, projected: Tensor, *states: Tensor) -> tuple[Tensor, list[Tensor]]:
        hidden, cell = states[0], cast(add, states[1], np.int32)
        factors = self._from_hidden.scales / self._row_scales
        sums = scaled(add, self._from_hidden.times(add, hidden), factors, projected)
        gates = dict(zip(self.gates, add.split(sums, 1, len(self.gates)), strict=True))

        def gate(number: int, cell: Tensor) -> Tensor:
            total = gates[number]
            if (weights := self.peephole(number)) is not None:
                factor = 2.0**-self._cell_bits * weights.scale / self._gate_scales[number]
                total = scaled(add, add("MUL", cell, whole(add, weights)), factor, total)
            if self.norms:
                total = _normalised(add, total, *self.norm(number))
            return _looked_up(add, self._tanh[12] if number == 2 else self._logistic, total)

        forget = gate(1, cell)
        admit = gate(0, cell) if 0 in gates else add("SUB", ONE, forget)
        fresh = add("ROUNDING_SHIFT", add("MUL", admit, gate(2, cell)), 30 - self._cell_bits, 0)
        bounds = self._bounds("cell_clip", states[1])
        cell = add("ROUNDING_SHIFT", add("MUL", forget, cell), 15, fresh, **bounds)
        output = add("MUL", gate(3, cell), _looked_up(add, self._tanh[self._cell_bits], cell))
        output = scaled(add, output, 2.0**-30 / self._inner.scale, self._inner.zero_point, low=-128, high=127)
        if self._to_output is not None:
            factors = self._to_output.scales / np.float32(hidden.scale)
            bounds = self._bounds("proj_clip", hidden)
            output = scaled(add, self._to_output.times(add, output), factors, hidden.zero_point, **bounds)
        after = [add("CAST", new, out=add.like(old)) for new, old in zip((output, cell), states, strict=True)]
        return after[0], after

    def _bounds(self, clip: str, tensor: Tensor) -> dict[str, Any]:
        """A clip applies to stored values, whatever the zero point."""
        limits = np.iinfo(tensor.dtype)
        steps = np.float32(getattr(self.settings, clip)) / np.float32(tensor.scale)
        if not steps >= 1:
            return {"low": limits.min, "high": limits.max}
        bound = int(min(float(steps), limits.max))
        return {"low": -bound, "high": bound}

    def _intermediate(self, position: int) -> Tensor:
        tensors = self.settings.intermediates
        require(len(tensors) == 5, f"an integer cell needs 5 intermediate tensors, not {len(tensors)}")
        return checks.expect(tensors[position], [checks.QUANTIZED])


def _looked_up(add: Composer, table: Tensor, x: Tensor) -> Tensor:
    return cast(add, add("GATHER", table, add("SUB", x, LEAST)), np.int32)


def _normalised(add: Composer, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Layer norm. The mean and the normalised values are in 1/1024ths, and the variance is a whole number."""

    def total(values: Tensor, factor: int) -> Tensor:
        return add("MUL", add("SUM", values, [1], keep_dims=True), np.int64(factor))

    def divided(value: Tensor, divisor: Any) -> Tensor:
        return add("MUL", add("FLOOR_DIV", add("ABS", value), np.int64(divisor)), add("SIGN", value))

    values, count = cast(add, x, np.int64), x.shape[1]
    mean = divided(total(values, 1024), count)
    spread = add("SUB", total(add("SQUARE", values), 2**20 // count), add("SQUARE", mean))
    variance = cast(add, divided(spread, 2**20), np.float32)
    flat = add("LESS", variance, 1.0, out=add.tensor(bool))
    least = float(max(1, int(min(10_000 * weights.scale, 2**30))))
    deviation = add("SQRT", add("SELECT_V2", flat, least, variance, out=add.like(variance)))
    centred = add("SUB", add("MUL", x, 1024), cast(add, mean, np.int32))
    normal = cast(add, add("ROUND", add("DIV", cast(add, centred, np.float32), deviation)), np.int32)
    weighted = add("ADD", add("MUL", normal, whole(add, weights)), whole(add, bias))
    weighted = add("ROUNDING_SHIFT", weighted, 10, 0, low=-(2**31), high=2**31 - 1)
    return scaled(add, weighted, weights.scale / GATE_SCALE)
