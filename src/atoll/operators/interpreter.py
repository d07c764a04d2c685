"""Running a specialised graph node by node in NumPy."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from atoll.errors import DeadlineError
from atoll.graph import Graph, Node, Tensor
from atoll.operators.definition import Operator
from atoll.operators.registry import evaluate, operator_of, settled

_COPIES = 4  # NumPy's operators widen their operands, and make whole arrays on the way.


def timed_out(seconds: float) -> DeadlineError:
    return DeadlineError(
        f"a WHILE loop ran for more than {seconds:g} s; if it does end, compile with a larger loop_timeout"
    )


class Watch(NamedTuple):
    """What may stop a run between two nodes."""

    attend: Callable[[], None] | None = None
    loop_timeout: float = math.inf
    loop_deadline: float = math.inf  # Of the outermost loop that is running, on `time.monotonic`.
    reserve: Callable[[int], None] | None = None  # As `Control.reserve`.

    def check(self) -> None:
        if self.attend is not None:
            self.attend()
        if time.monotonic() > self.loop_deadline:
            raise timed_out(self.loop_timeout)

    def in_loop(self) -> Watch:
        return self._replace(loop_deadline=min(self.loop_deadline, time.monotonic() + self.loop_timeout))


class Nested(Operator):
    """An operator that runs graphs of its own, for so long that it must be watched."""

    def run(self, node: Node, watch: Watch, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.run(node, Watch(), *inputs)


class Evaluator:
    """Runs one graph, from any number of threads. Its results may be views of inputs and constants."""

    def __init__(self, graph: Graph) -> None:
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._constants: dict[Tensor | None, Any] = {t: t.data for t in graph.tensors() if t.data is not None}
        self._constants[None] = None
        self._steps: list[tuple[Node, Nested | None, list[Tensor]]] = []
        needed = set(graph.outputs)
        for node in reversed(graph.nodes):
            last_used = {*node.operands, *node.outputs} - needed
            needed |= last_used
            operator = operator_of(node)
            known = operator.accepts_dynamic or not any(tensor.dynamic for tensor in node.operands)
            nested = operator if known and isinstance(operator, Nested) else None
            self._steps.append((node, nested, list(last_used)))
        self._steps.reverse()

    def peak_bytes(self) -> int:
        """About the most memory that a run takes, with its inputs and outputs."""
        inputs = set(self._inputs)
        live = peak = sum(tensor.nbytes for tensor in (*self._inputs, *self._outputs))
        for node, _, last_used in self._steps:
            inner = [tensor for graph in node.subgraphs for tensor in graph.tensors()]
            largest = max((tensor.nbytes for tensor in (*node.operands, *node.outputs, *inner)), default=0)
            live += sum(tensor.nbytes for tensor in node.outputs)
            peak = max(peak, live + _COPIES * largest)
            live -= sum(tensor.nbytes for tensor in last_used if tensor.data is None and tensor not in inputs)
        return peak

    def run(
        self,
        inputs: Sequence[np.ndarray],
        watch: Watch,
        finished: Callable[[Node], None] | None = None,
    ) -> list[np.ndarray]:
        values = self._constants.copy()
        values.update(zip(self._inputs, inputs, strict=True))
        for node, nested, last_used in self._steps:
            watch.check()
            arrays = [values[tensor] for tensor in node.inputs]
            if watch.reserve and nested is None and any(tensor.dynamic for tensor in node.outputs):
                watch.reserve((1 + _COPIES) * sum(tensor.nbytes for tensor in settled(node, arrays).outputs))
            results = evaluate(node, arrays) if nested is None else nested.run(node, watch, *arrays)
            values.update(zip(node.outputs, results, strict=True))
            del arrays, results
            for tensor in last_used:
                del values[tensor]
            if finished is not None:
                finished(node)
        return [values[tensor] for tensor in self._outputs]
