"""The device that runs every operator's NumPy definition. Its integer results are the specification."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from atoll.devices.protocol import Artifact, Control, Cost, Device, Options, Program, Runner, Timing
from atoll.errors import InputError

if TYPE_CHECKING:
    from atoll.graph import Graph, Node

# Rough figures, which only have to rank this device against the others.
SECONDS_PER_NODE = 20e-6
SECONDS_PER_OPERATION = 1e-9
WATTS = 10.0


class ReferenceDevice(Device):
    """Operators are imported late, so that a model that never comes here starts without them."""

    name = "reference"
    on_host = True
    overhead = Cost(5e-6, 5e-6 * WATTS)

    def refusal(self, node: Node) -> str | None:
        from atoll.operators import Operator, lookup

        definition = type(lookup(node.operator))
        if definition.evaluate is Operator.evaluate and definition.expand is Operator.expand:
            return f"{node.operator} has no meaning in NumPy"
        return None

    def cost(self, node: Node) -> Cost:
        seconds = _seconds(node)
        return Cost(seconds, seconds * WATTS)

    def compile(self, graph: Graph, options: Options, control: Control | None = None) -> Artifact:
        from atoll.graph.serial import serialise

        return Artifact(*serialise(graph))  # The graph is the program.

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        from atoll.graph.serial import deserialise

        return ReferenceProgram(deserialise(*artifact), options.loop_timeout)


class ReferenceProgram(Program):
    threads = 1

    def __init__(self, graph: Graph, loop_timeout: float = math.inf) -> None:
        from atoll.operators.interpreter import Evaluator, Watch

        self._interpreter = Evaluator(graph)
        self._watch = Watch(None, loop_timeout)
        self.estimate = sum(map(_seconds, graph.nodes))
        self.workspace_bytes = self._interpreter.peak_bytes()
        self.bounded = not any(node.subgraphs or node.output.dynamic for node in graph.nodes if node.outputs)

    def runner(self) -> Runner:
        return self.run

    def run(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None = None,
        control: Control | None = None,
    ) -> list[np.ndarray]:
        watch = (
            self._watch
            if control is None
            else self._watch._replace(attend=control.check, reserve=control.reserve)
        )
        results = self._interpreter.run(inputs, watch)
        return [_delivered(*pair) for pair in zip(results, outputs or [None] * len(results), strict=True)]

    def profile(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[Timing]]:
        timings: list[Timing] = []
        start = time.perf_counter()

        def finished(node: Node) -> None:
            nonlocal start
            timings.append(Timing(node.operator, node.origins, time.perf_counter() - start))
            start = time.perf_counter()

        results = self._interpreter.run(inputs, self._watch, finished)
        return [_delivered(result, None) for result in results], timings


def _delivered(result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """A copy, since a result may be a view of an input, of a constant or of another result."""
    if out is None:
        return np.array(result, order="C")
    if out.shape != result.shape:
        raise InputError(f"an output has shape {list(result.shape)}, but its array has {list(out.shape)}")
    out[...] = result
    return out


def _seconds(node: Node) -> float:
    from atoll.operators import work

    return SECONDS_PER_NODE + SECONDS_PER_OPERATION * work(node)
