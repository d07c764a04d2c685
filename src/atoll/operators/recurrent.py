"""Recurrent operators. Each is defined as its cell's steps, so no device needs a kernel for one.

Their states are variable inputs, which they update. Once specialised, a node has the new states as further
outputs. The step goes along a sequence by `scan`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from atoll.graph import Node, Shape, Tensor
from atoll.operators.checks import FLOAT, QUANTIZED
from atoll.operators.compose import Composer
from atoll.operators.definition import require
from atoll.operators.products import DYNAMIC_RANGE
from atoll.operators.recurrent_cells import (
    Cell,
    CellSettings,
    LstmCell,
    RnnCell,
    SvdfCell,
    basic_lstm,
    relabelled,
)
from atoll.operators.recurrent_integer import IntegerLstmCell
from atoll.operators.registry import operator_of, register, work
from atoll.operators.scans import Repeat, scan


class _Pass:
    """One cell's way through the sequence: the nodes that come before all steps, and those of one step."""

    def __init__(self, node: Node, cell: Cell, steps: int, batch: int) -> None:
        self.add = add = Composer(node)
        self.cell = cell
        sources = [node.input(position) for position in cell.sources]
        leading = node.input(0).shape[:-1]
        require(all(x.shape[:-1] == leading for x in sources), "its sequences differ in length or batch")
        self.states = [cell.take([position], batch, width)[0] for position, width in cell.states.items()]
        self.projected = cell.project(add, [_reordered(add, node, x) for x in sources])

        trial = Composer(node)
        row = replace(self.projected, shape=(batch, self.projected.shape[1]))
        [output], after = self.step(trial, [row], self.states)
        kinds = [[(tensor.shape, tensor.dtype) for tensor in each] for each in (after, self.states)]
        require(kinds[0] == kinds[1], f"a step would turn the states {self.states} into {after}")
        require(output.dtype == node.output.dtype, f"the output must be {output.dtype}")
        self.work = sum(map(work, add.nodes)) + steps * sum(map(work, trial.nodes))

    def step(
        self, add: Composer, rows: list[Tensor], states: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        output, after = self.cell.step(add, rows[0], *states)
        return [output], after


class Recurrent(CellSettings):
    input_rank: ClassVar[int] = 3  # 2 for a single step.
    kinds: ClassVar[tuple[str, ...]] = (FLOAT, DYNAMIC_RANGE)
    foldable = False

    def cells(self, node: Node) -> list[Cell]:
        """The forward cell, and then any backward one."""
        raise NotImplementedError

    def updates(self, node: Node) -> Mapping[int, Shape]:
        states = {position: width for cell in self.cells(node) for position, width in cell.states.items()}
        if node.input(0).dynamic:
            return {position: node.input(position).shape for position in states}
        return {position: (self._extent(node)[1], width) for position, width in states.items()}

    def infer(self, node: Node) -> Sequence[Shape | None]:
        passes = self._passes(node)
        widths = [each.cell.width for each in passes]
        widths = [sum(widths)] if self.merge_outputs else widths
        shapes = [(*node.input(0).shape[:-1], width) for width in widths]
        states = [state for each in passes for state in each.states]
        dtypes = [node.output.dtype] * len(shapes) + [state.dtype for state in states]
        require(
            all(t.dtype == d for t, d in zip(node.outputs, dtypes, strict=False)), "outputs differ in type"
        )
        return shapes if len(node.outputs) <= len(shapes) else shapes + [state.shape for state in states]

    def work(self, node: Node) -> int:
        return sum(each.work for each in self._passes(node))

    def expand(self, node: Node) -> list[Node] | None:
        return self.written(node, scan)

    def written(self, node: Node, repeat: Repeat) -> list[Node]:
        """No constant among these nodes says how many steps there are, unless `repeat` writes one."""
        add, sequences, final, batch = Composer(node), [], [], self._extent(node)[1]
        for backward, each in enumerate(self._passes(node)):
            add.nodes += each.add.nodes
            rows = add("RESHAPE", each.projected, [-1, batch, each.projected.shape[1]])
            outputs, states = repeat(add, each.step, [rows], each.states, bool(backward))
            sequences += outputs
            final += states
        if self.merge_outputs:
            sequences = [add("CONCATENATION", *sequences, axis=2)]
        for sequence, output in zip(sequences, node.outputs, strict=False):
            leading = [batch] if self.input_rank == 2 else [-1, batch] if self.time_major else [batch, -1]
            add("RESHAPE", _reordered(add, node, sequence), [*leading, sequence.shape[2]], out=output)
        return _delivered(add, final, node.outputs[len(sequences) :])

    def _extent(self, node: Node) -> tuple[int, int]:
        """The number of steps, and the batch."""
        shape = node.input(0).shape
        require(
            len(shape) == self.input_rank and 0 not in shape,
            f"the input must have {self.input_rank} dimensions, none of them empty, not {list(shape)}",
        )
        if self.input_rank == 2:
            return 1, shape[0]
        return (shape[0], shape[1]) if self.time_major else (shape[1], shape[0])

    def _passes(self, node: Node) -> list[_Pass]:
        require(node.outputs, "has no output")
        return [_Pass(node, cell, *self._extent(node)) for cell in self.cells(node)]


def _is_batch_major(node: Node) -> bool:
    """Whether the sequences' rows are in another order than step by step."""
    shape = node.input(0).shape
    return len(shape) == 3 and not operator_of(node, Recurrent).time_major and min(shape[:2]) > 1


def _reordered(add: Composer, node: Node, x: Tensor) -> Tensor:
    return add("TRANSPOSE", x, [1, 0, 2]) if _is_batch_major(node) else x


def _delivered(add: Composer, results: list[Tensor], outputs: list[Tensor]) -> list[Node]:
    for result, output in zip(results, outputs, strict=False):
        add("RESHAPE", relabelled(add, result, output), list(output.shape), out=output)
    return add.nodes


def _backward_inputs(node: Node, sequence: int, weights: int) -> tuple[int, bool]:
    """Which sequence the backward cell reads, and whether both cells also read the auxiliary one.

    An auxiliary sequence without weights of its own is the backward output of the layer before.
    """
    present, weighted = node.optional(sequence) is not None, node.optional(weights) is not None
    return sequence if present and not weighted else 0, present and weighted


@register
class Rnn(Recurrent):
    """One step of a plain recurrent cell."""

    name = "RNN"
    arity = (3, 5)
    input_rank = 2

    def cells(self, node: Node) -> list[Cell]:
        return [RnnCell(node, 1)]


@register
class SequenceRnn(Rnn):
    """RNN over a sequence."""

    name = "UNIDIRECTIONAL_SEQUENCE_RNN"
    time_major: bool = False
    input_rank = 3


@register
class BidirectionalRnn(Recurrent):
    """RNN over a sequence in both directions."""

    name = "BIDIRECTIONAL_SEQUENCE_RNN"
    time_major: bool = False
    merge_outputs: bool = False
    arity = (3, 12)

    def cells(self, node: Node) -> list[Cell]:
        source, linked = _backward_inputs(node, 9, 10)
        forward, backward = ((9, 10), (9, 11)) if linked else (None, None)
        return [RnnCell(node, 1, 0, forward), RnnCell(node, 5, source, backward)]


@register
class Svdf(Recurrent):
    """One step of a low-rank filter over time."""

    name = "SVDF"
    kinds = (FLOAT, QUANTIZED, DYNAMIC_RANGE)
    rank: int = 0
    arity = (3, 5)
    input_rank = 2

    def cells(self, node: Node) -> list[Cell]:
        return [SvdfCell(node)]


class _Gated(Recurrent):
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    intermediates: tuple[Tensor, ...] = ()


class _OneWayLstm(_Gated):
    kinds = (FLOAT, QUANTIZED, DYNAMIC_RANGE)
    arity = (1, 24)

    def cells(self, node: Node) -> list[Cell]:
        return [(IntegerLstmCell if node.input(0).quantized else LstmCell)(node, 1, 18, norms=20)]


@register
class SequenceLstm(_OneWayLstm):
    """LSTM over a sequence."""

    name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    time_major: bool = False
    diagonal_recurrent_tensors: bool = False


@register
class Lstm(_OneWayLstm):
    """One step, with coupled gates, peepholes, projection and layer norm, or the basic kernel."""

    name = "LSTM"
    kernel_type: Literal["FULL", "BASIC"] = "FULL"
    input_rank = 2

    # The basic kernel has other inputs and outputs, and nothing optional.

    def updates(self, node: Node) -> Mapping[int, Shape]:
        if self.kernel_type != "BASIC":
            return super().updates(node)
        return {position: node.input(position).shape for position in (1, 4)}

    def infer(self, node: Node) -> Sequence[Shape | None]:
        if self.kernel_type != "BASIC":
            return super().infer(node)
        require(len(node.outputs) in (4, 6), f"the basic kernel has 4 outputs, not {len(node.outputs)}")
        shapes = [tensor.shape for tensor in basic_lstm(node)[1]]
        require(shapes[:2] == [node.input(1).shape, node.input(4).shape], "the states do not fit the weights")
        return (shapes + shapes[:2])[: len(node.outputs)]

    def work(self, node: Node) -> int:
        basic = self.kernel_type == "BASIC"
        return sum(map(work, basic_lstm(node)[0].nodes)) if basic else super().work(node)

    def expand(self, node: Node) -> list[Node] | None:
        if self.kernel_type != "BASIC":
            return super().expand(node)
        add, results = basic_lstm(node)
        return _delivered(add, results + results[:2], node.outputs)


@register
class BidirectionalLstm(_Gated):
    """LSTM over a sequence in both directions."""

    name = "BIDIRECTIONAL_SEQUENCE_LSTM"
    time_major: bool = True
    merge_outputs: bool = False
    arity = (1, 48)

    def cells(self, node: Node) -> list[Cell]:
        source, linked = _backward_inputs(node, 39, 41)
        forward, backward = ((39, 40), (39, 44)) if linked else (None, None)
        return [LstmCell(node, 1, 35, 0, forward), LstmCell(node, 18, 37, source, backward)]
