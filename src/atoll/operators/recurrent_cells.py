"""One step of each recurrent cell, composed of plain operators.

What does not depend on the state is done in `project`, once for all steps. The gates' weights are stacked,
so a step has one matrix product, and the rest of it is elementwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from atoll.graph import Node, Quantization, Shape, Tensor
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import operator_of

# The basic integer cell holds a gate in 16 bits: in [-8, 8) before its activation, and [-1, 1) after.
SUMS = Quantization.single(2.0**-12)
UNITS = Quantization.single(2.0**-15)


class CellSettings(Operator):
    """What cells read of their operator. One that lets a node set any of the last six declares it again."""

    fused_activation_function: Literal["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH", "SIGN_BIT"] = "NONE"
    asymmetric_quantize_inputs: bool = False
    cell_clip = proj_clip = 0.0
    time_major = merge_outputs = False
    rank = 0
    intermediates = tuple[Tensor, ...]()


class Cell:
    """Reads its tensors from a node, and checks their shapes."""

    sources: list[int]  # The positions of the sequences that it reads.
    states: dict[int, int]  # The position and width of each state.
    width: int  # Of the output.

    def __init__(self, node: Node) -> None:
        self.node, self.settings = node, operator_of(node, CellSettings)

    def project(self, add: Composer, sources: Sequence[Tensor]) -> Tensor:
        """One row for each row of the sources. This also prepares the weights that `step` uses."""
        raise NotImplementedError

    def step(self, add: Composer, projected: Tensor, *states: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output and the new states."""
        raise NotImplementedError

    def matrix(self, position: int) -> Shape:
        shape = self.node.input(position).shape
        require(len(shape) == 2 and 0 not in shape, f"input {position} must be a matrix, not {list(shape)}")
        return shape

    def take(self, positions: Sequence[int], *shape: int) -> list[Tensor]:
        tensors = [self.node.input(position) for position in positions]
        for position, tensor in zip(positions, tensors, strict=True):
            if tensor.shape != shape:
                require(
                    False, f"input {position} must have the shape {list(shape)}, not {list(tensor.shape)}"
                )
        return tensors

    def take_optional(self, position: int, *shape: int) -> Tensor | None:
        return None if self.node.optional(position) is None else self.take([position], *shape)[0]

    def product(
        self,
        add: Composer,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        like: Tensor | None = None,
    ) -> Tensor:
        out = add.like(like or x)
        asymmetric = self.settings.asymmetric_quantize_inputs
        return add("FULLY_CONNECTED", x, weights, bias, out=out, asymmetric_quantize_inputs=asymmetric)

    def products(
        self, add: Composer, sources: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None
    ) -> Tensor:
        total = self.product(add, sources[0], weights[0], bias)
        return add("ADD", total, self.product(add, sources[1], weights[1])) if len(sources) > 1 else total

    def activate(self, add: Composer, x: Tensor) -> Tensor:
        name = self.settings.fused_activation_function
        if name == "SIGN_BIT":
            return cast(add, add("LESS", x, 0.0, out=add.tensor(bool)), np.float32)
        return x if name == "NONE" else add(name, x)


class RnnCell(Cell):
    """h = activation(W x + R h + bias). Its tensors lie in that order from `first`, and then the state."""

    def __init__(
        self, node: Node, first: int, source: int = 0, auxiliary: tuple[int, int] | None = None
    ) -> None:
        super().__init__(node)
        checks.expect(node.input(0), [checks.FLOAT])
        self._weights = dict([(source, first), *([auxiliary] if auxiliary else [])])
        self._first = first
        self.sources = list(self._weights)
        self.width = self.matrix(first)[0]
        self.states = {first + 3: self.width}

    def project(self, add: Composer, sources: Sequence[Tensor]) -> Tensor:
        pairs = zip(self._weights.values(), sources, strict=True)
        weights = [stacked(add, self.take([position], self.width, x.shape[-1])) for position, x in pairs]
        self._recurrent = stacked(add, self.take([self._first + 1], self.width, self.width))
        return self.products(add, sources, weights, self.take_optional(self._first + 2, self.width))

    def step(self, add: Composer, projected: Tensor, *states: Tensor) -> tuple[Tensor, list[Tensor]]:
        hidden = self.activate(add, add("ADD", self.product(add, states[0], self._recurrent), projected))
        return hidden, [hidden]


class SvdfCell(Cell):
    """Each filter remembers its last features, and each unit weighs the memories of `rank` filters."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.integer = node.input(0).quantized
        self._filters, self._memory = self.matrix(2)
        rank = self.settings.rank
        require(
            rank > 0 and self._filters % rank == 0, f"cannot group {self._filters} filters by rank {rank}"
        )
        self.sources, self.states, self.width = [0], {4: self._filters * self._memory}, self._filters // rank

    def project(self, add: Composer, sources: Sequence[Tensor]) -> Tensor:
        weights = stacked(add, self.take([1], self._filters, sources[0].shape[-1]))
        self._time = whole(add, self.node.input(2)) if self.integer else real(add, self.node.input(2))
        return self.product(add, sources[0], weights, like=self.node.input(4))

    def step(self, add: Composer, projected: Tensor, *states: Tensor) -> tuple[Tensor, list[Tensor]]:
        shape = [projected.shape[0], self._filters]
        memory = add("RESHAPE", projected, [*shape, 1])
        if self._memory > 1:
            kept = add("SLICE", add("RESHAPE", states[0], [*shape, self._memory]), [0, 0, 1], [-1, -1, -1])
            memory = add("CONCATENATION", kept, memory, axis=2)
        terms = add("MUL", whole(add, memory) if self.integer else memory, self._time)
        total = add("SUM", add("RESHAPE", terms, [shape[0], self.width, -1]), [2])
        bias = self.take_optional(3, self.width)
        if bias is not None:
            total = add("ADD", total, whole(add, bias) if self.integer else bias)
        if self.integer:
            total = add("MUL", cast(add, total, np.float32), memory.scale * self.node.input(2).scale)
        total = self.activate(add, total)
        if self.integer:
            total = add("QUANTIZE", total, out=add.like(self.node.output))
        return total, [add("RESHAPE", memory, [shape[0], -1])]


class LstmCell(Cell):
    """The full LSTM. Its tensors lie in groups from `first`, each in the order input, forget, cell, output.

    Without weights for the input gate, that gate is one minus the forget gate.
    """

    def __init__(
        self,
        node: Node,
        first: int,
        state: int,
        source: int = 0,
        auxiliary: tuple[int, int] | None = None,
        norms: int = 0,
    ) -> None:
        super().__init__(node)
        self._weights = dict([(source, first), *([auxiliary] if auxiliary else [])])
        self.first = first
        self.norms = norms if norms and node.optional(norms + 1) is not None else 0
        self.gates = range(0 if node.optional(first) is not None else 1, 4)
        self.units = self.matrix(first + 3)[0]
        self.sources = list(self._weights)
        self.width = self.units if node.optional(first + 15) is None else self.matrix(first + 15)[0]
        self.states = {state: self.width, state + 1: self.units}

    def group(self, position: int, *shape: int) -> list[Tensor]:
        return self.take([position + gate for gate in self.gates], *shape)

    def peephole(self, gate: int) -> Tensor | None:
        return None if gate == 2 else self.take_optional(self.first + 8 + min(gate, 2), self.units)

    def norm(self, gate: int) -> list[Tensor]:
        """The weights and the bias that follow a gate's layer norm."""
        return self.take([self.norms + gate, self.first + 11 + gate], self.units)

    def project(self, add: Composer, sources: Sequence[Tensor]) -> Tensor:
        checks.expect(sources[0], [checks.FLOAT])
        first, units = self.first, self.units
        if self.node.input(first + 7).rank == 1:  # Each unit sees only its own last output.
            self._recurrent = stacked(add, [real(add, t) for t in self.group(first + 4, self.width)])
        else:
            self._recurrent = stacked(add, self.group(first + 4, units, self.width))
        self._peepholes = {g: real(add, weights) for g in self.gates if (weights := self.peephole(g))}
        projection = self.take_optional(first + 15, self.width, units)
        self._projection = projection and stacked(add, [projection])
        bias = None if self.norms else stacked(add, self.group(first + 11, units))
        pairs = zip(self._weights.values(), sources, strict=True)
        stacks = [stacked(add, self.group(position, units, x.shape[-1])) for position, x in pairs]
        return self.products(add, sources, stacks, bias)

    def step(self, add: Composer, projected: Tensor, *states: Tensor) -> tuple[Tensor, list[Tensor]]:
        hidden, cell = states
        count = len(self.gates)
        if self._recurrent.rank == 1:
            recurrent = add("MUL", add("CONCATENATION", *[hidden] * count, axis=1), self._recurrent)
        else:
            recurrent = self.product(add, hidden, self._recurrent)
        sums = dict(zip(self.gates, add.split(add("ADD", recurrent, projected), 1, count), strict=True))

        def gate(number: int, cell: Tensor) -> Tensor:
            total = sums[number]
            if number in self._peepholes:
                total = add("ADD", total, add("MUL", cell, self._peepholes[number]))
            if self.norms:
                total = _normalised(add, total, *self.norm(number))
            return self.activate(add, total) if number == 2 else add("LOGISTIC", total)

        forget = gate(1, cell)
        admit = gate(0, cell) if 0 in sums else add("SUB", 1.0, forget)
        cell = _remember(add, cell, forget, admit, gate(2, cell))
        cell = _clipped(add, cell, self.settings.cell_clip)
        output = add("MUL", gate(3, cell), self.activate(add, cell))
        if self._projection is not None:
            output = self.product(
                add, output, self._projection, self.take_optional(self.first + 16, self.width)
            )
            output = _clipped(add, output, self.settings.proj_clip)
        return output, [output, cell]


def basic_lstm(node: Node) -> tuple[Composer, list[Tensor]]:
    """The output, the new cell state, and the two scratch tensors that this form also shows."""
    add = Composer(node)
    x, hidden, weights, bias, cell = (node.input(position) for position in range(5))
    require(x.rank >= 2, f"the input must have a batch axis, but has the shape {list(x.shape)}")
    joined = add("CONCATENATION", relabelled(add, x, hidden), hidden, axis=x.rank - 1)
    out = add.tensor(np.int16, SUMS) if x.quantized else None
    sums = add("FULLY_CONNECTED", joined, weights, bias, out=out, keep_num_dims=True)
    admit, candidate, forget, show = add.split(sums, x.rank - 1, 4)
    gates = _unit(add, "LOGISTIC", forget), _unit(add, "LOGISTIC", admit), _unit(add, "TANH", candidate)
    cell = _remember(add, cell, *gates)
    hidden = add("MUL", _unit(add, "LOGISTIC", show), _unit(add, "TANH", cell), out=add.like(hidden))
    return add, [hidden, cell, joined, sums]


def _remember(add: Composer, cell: Tensor, forget: Tensor, admit: Tensor, candidate: Tensor) -> Tensor:
    return add("ADD", add("MUL", cell, forget), add("MUL", admit, candidate, out=add.like(cell)))


def _unit(add: Composer, function: str, x: Tensor) -> Tensor:
    return add(function, x, out=add.tensor(x.dtype, UNITS if x.quantized else None))


def _clipped(add: Composer, x: Tensor, limit: float) -> Tensor:
    return add("MINIMUM", add("MAXIMUM", x, -limit), limit) if limit > 0 else x


def _normalised(add: Composer, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    centred = add("SUB", x, add("MEAN", x, [1], keep_dims=True))
    variance = add("MEAN", add("SQUARE", centred), [1], keep_dims=True)
    normal = add("MUL", centred, add("RSQRT", add("ADD", variance, 1e-8)))
    return add("ADD", add("MUL", normal, weights), bias)


def stacked(add: Composer, tensors: list[Tensor]) -> Tensor:
    """Weights joined along their first axis. If they are quantized, each row keeps its scale."""
    if not any(tensor.quantized for tensor in tensors):
        return add("CONCATENATION", *tensors, axis=0) if len(tensors) > 1 else tensors[0]
    rows, scales = [], list[float]()
    for tensor in tensors:
        values, row_scales = signed(tensor)
        require(values.dtype == np.int8, f"the weights {tensor} must have 8 bits")
        rows.append(values)
        scales += row_scales.ravel().tolist()
    scales = scales[:1] if len(set(scales)) == 1 else scales
    return add.constant(np.concatenate(rows), Quantization(tuple(scales), (0,) * len(scales)))


def real(add: Composer, weights: Tensor) -> Tensor:
    if not weights.quantized:
        return weights
    values, scales = signed(weights)
    return add.constant(values.astype(np.float32) * scales)


def signed(weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric weights and each row's scale. Old converters labelled their signed bytes as uint8."""
    data, quantization = weights.data, weights.quantization
    require(weights.quantized and data is not None, f"the weights {weights} must be quantized and constant")
    assert data is not None and quantization is not None
    require(not quantization.per_channel or quantization.axis == 0, f"{weights} must have a scale a row")
    scales = np.broadcast_to(np.array(quantization.scales, np.float32), data.shape[:1])
    return data.view(np.int8) if data.dtype == np.uint8 else data, scales.reshape(-1, *[1] * (data.ndim - 1))


def whole(add: Composer, x: Tensor) -> Tensor:
    """A quantized tensor's steps from its zero point, as plain integers."""
    require(x.dtype.kind in "iu", f"{x} must hold integers")
    values = cast(add, x, np.int32)
    return add("SUB", values, x.zero_point) if x.zero_point else values


def cast(add: Composer, x: Tensor, dtype: type) -> Tensor:
    return add("CAST", x, out=add.tensor(dtype))


def relabelled(add: Composer, x: Tensor, like: Tensor) -> Tensor:
    """The same stored values under another tensor's quantization."""
    same = not x.quantized or x.quantization == like.quantization
    return x if same else add("RESHAPE", x, list(x.shape), out=add.like(like))
