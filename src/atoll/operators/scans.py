"""A step that is repeated along sequences, which is how every recurrent operator runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from atoll.graph import Graph, Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.control import subgraph
from atoll.operators.definition import require
from atoll.operators.interpreter import Evaluator, Nested, Watch
from atoll.operators.registry import register, work

UNROLLED_STEPS = 8  # Up to here, writing each step out compiles about as fast as a loop, and runs faster.

# From one row of each sequence and the states, to one row of each result and the new states.
Step = Callable[[Composer, list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
Repeat = Callable[
    [Composer, Step, Sequence[Tensor], Sequence[Tensor], bool], tuple[list[Tensor], list[Tensor]]
]
Item = TypeVar("Item")


@register
class Scan(Nested):
    """Takes sequences, states, and values that every step shares. Gives the last states, then sequences.

    The body takes and gives the same, with one row in place of each sequence. `scan` makes such a node.
    """

    name = "SCAN"
    internal = True
    kinds = checks.ANY
    foldable = False
    body_subgraph: Graph | None = None
    sequences: int = 1
    states: int = 0
    reverse: bool = False
    counted: bool = False  # A last input says how many rows to take, at least 1. Later results mean nothing.

    def parts(self, inputs: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        first, second = self.sequences, self.sequences + self.states
        return (
            list(inputs[:first]),
            list(inputs[first:second]),
            list(inputs[second : -1 if self.counted else None]),
        )

    def infer(self, node: Node) -> Sequence[Shape | None]:
        body, (sequences, states, shared) = subgraph(node, "body"), self.parts(node.operands)
        require(self.sequences > 0 and len(states) == self.states, "its counts do not fit its inputs")
        lengths = {checks.at_least(sequence, 1).shape[0] for sequence in sequences}
        require(len(lengths) == 1 and 0 not in lengths, "its sequences must have one length, of at least 1")
        if self.counted:
            checks.shaped(checks.typed(node.operands[-1], "int32"), ())
        rows = [_row(sequence) for sequence in sequences]
        require(_forms(body.inputs) == _forms([*rows, *states, *shared]), "its step takes other tensors")
        after, results = body.outputs[: self.states], body.outputs[self.states :]
        require(_forms(after) == _forms(states), f"a step would turn the states {states} into {after}")
        require(not any(tensor.dynamic for tensor in body.outputs), "a step's shapes depend on the data")
        require([t.dtype for t in node.outputs] == [t.dtype for t in body.outputs], "outputs differ in type")
        return [*(state.shape for state in states), *((*lengths, *row.shape) for row in results)]

    def work(self, node: Node) -> int:
        return node.input(0).shape[0] * sum(map(work, subgraph(node, "body").nodes))

    def run(self, node: Node, watch: Watch, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        step, (sequences, states, shared) = Evaluator(subgraph(node, "body")), self.parts(inputs)
        results = [np.zeros(tensor.shape, tensor.dtype) for tensor in node.outputs[self.states :]]
        length = int(inputs[-1].clip(1, len(sequences[0]))) if self.counted else len(sequences[0])
        for time in range(length)[:: -1 if self.reverse else 1]:
            values = step.run([*(sequence[time, ...] for sequence in sequences), *states, *shared], watch)
            states = values[: self.states]
            for result, row in zip(results, values[self.states :], strict=True):
                result[time] = row
        return [*states, *results]


def scan(
    add: Composer, step: Step, sequences: Sequence[Tensor], states: Sequence[Tensor], reverse: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Repeat a step along the first axis of the sequences. Gives its stacked results, and the last states.

    The step may read any tensor that was made before. Backwards too, a result has the place of its row.
    """
    write = unrolled if sequences[0].shape[0] <= UNROLLED_STEPS else looped
    return write(add, step, sequences, states, reverse)


def looped(
    add: Composer, step: Step, sequences: Sequence[Tensor], states: Sequence[Tensor], reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    inner = Composer(add.node)
    rows, before = [_row(sequence) for sequence in sequences], [_parameter(state) for state in states]
    results, after = step(inner, rows, before)
    outputs = [*after, *results]
    own = {*rows, *before, *(tensor for node in inner.nodes for tensor in node.outputs)}
    read = (*(tensor for node in inner.nodes for tensor in node.operands), *outputs)
    shared = {tensor: _parameter(tensor) for tensor in read if tensor not in own and tensor.data is None}
    for node in inner.nodes:
        node.inputs = [tensor and shared.get(tensor, tensor) for tensor in node.inputs]
    body = Graph([*rows, *before, *shared.values()], [shared.get(t, t) for t in outputs], inner.nodes, "step")
    made = add.several(
        Scan.name,
        *sequences,
        *states,
        *shared,
        outputs=[add.like(tensor) for tensor in (*states, *results)],
        body_subgraph=body,
        sequences=len(sequences),
        states=len(states),
        reverse=reverse,
    )
    return made[len(states) :], made[: len(states)]


def unrolled(
    add: Composer, step: Step, sequences: Sequence[Tensor], first: Sequence[Tensor], reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    times, states = range(sequences[0].shape[0])[:: -1 if reverse else 1], list(first)
    pieces = [add.split(sequence, 0, len(times)) for sequence in sequences]
    results: list[Sequence[Tensor]] = [()] * len(times)
    for time in times:
        rows = [add("RESHAPE", each[time], list(each[time].shape[1:])) for each in pieces]
        results[time], after = step(add, rows, states)
        states = list(after)
    return [add("PACK", *rows, values_count=len(rows)) for rows in zip(*results, strict=True)], states


def _parameter(tensor: Tensor) -> Tensor:
    return replace(tensor, data=None, variable=False, maximum=None, signature=None)


def _row(sequence: Tensor) -> Tensor:
    return replace(_parameter(sequence), shape=sequence.shape[1:])


def _forms(tensors: Sequence[Tensor]) -> list[tuple[Shape, np.dtype, int]]:
    return [(tensor.shape, tensor.dtype, tensor.zero_point if tensor.quantized else 0) for tensor in tensors]
