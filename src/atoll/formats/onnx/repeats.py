"""Repeating a step along sequences, from a mapping."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from atoll.formats.onnx.values import Traced, Transcriber, stack
from atoll.graph import Graph, Node, Tensor
from atoll.operators import infer
from atoll.operators.deferred import Site
from atoll.operators.scans import UNROLLED_STEPS, Scan

# From a row of each sequence, the states and the shared values, to the result's row and the new states.
Turn = Callable[[list[Traced], list[Traced], list[Traced]], tuple[Traced, list[Traced]]]


def repeat(
    step: Turn, sequences: Sequence[Traced], states: list[Traced], shared: list[Traced], reverse: bool
) -> tuple[Traced, list[Traced]]:
    """Along the first axis. Gives the stacked rows, each at its own place, and the last states."""
    outer, length = sequences[0].writer, sequences[0].shape[0]
    if length in tuple(range(1, UNROLLED_STEPS + 1)):
        rows = {}
        for time in range(length)[:: -1 if reverse else 1]:
            rows[time], states = step([each.pick(0, time) for each in sequences], states, shared)
        return stack([rows[time] for time in range(length)], 0), states

    body = Graph([], [], [], "step")

    def collect(node: Node) -> list[Tensor]:
        infer(node)
        body.nodes.append(node)
        return node.outputs

    inner = Transcriber(outer.node, Site(collect))

    def parameter(like: Traced, shape: Sequence[int]) -> Traced:
        body.inputs.append(tensor := inner.tensor(like))
        tensor.shape = tuple(map(int, shape))
        return Traced(inner, tensor)

    row, after = step(
        [parameter(each, each.shape[1:]) for each in sequences],
        [parameter(each, each.shape) for each in states],
        [parameter(each, each.shape) if each.data is None else Traced(inner, each.tensor) for each in shared],
    )
    body.outputs = [each.tensor for each in (*after, row)]
    inputs = [*sequences, *states, *(each for each in shared if each.data is None)]
    counts = {"sequences": len(sequences), "states": len(states)}
    *states, result = outer.several(
        Scan.name, inputs, [*after, row], body_subgraph=body, reverse=reverse, **counts
    )
    return result, states
