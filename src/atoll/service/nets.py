"""All that the service needs of the runtime beyond its public interface."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from atoll.compiler.compilation import Compilation
from atoll.compiler.executable import Executable
from atoll.compiler.source import Source
from atoll.compiler.specialise import FOLDED_BYTES, FOLDED_COPIES
from atoll.devices.protocol import Program
from atoll.graph import Node
from atoll.operators import registry
from atoll.operators.interpreter import Interpreter, Nested, Watch
from atoll.runtime.admission import Schedule
from atoll.runtime.net import Net
from atoll.runtime.request import Request
from atoll.runtime.stream import Stream

_PACKED_COPIES = 4
_WINDOWED_BYTES = 16  # For each weight that Winograd's transform may widen.
_NUMPY_COPIES = 4  # NumPy's operators widen their operands, and make whole arrays on the way.


def compile_net(source: Source, request: Request, **settings: Any) -> Net:
    """As `atoll.compile`, until the request is stopped. The net keeps no workspace but those of streams."""
    compilation = Compilation(source, **settings)
    executable = compilation.executable(control=request)
    for step in executable.steps:
        if interpreter := _interpreter(step.program):
            interpreter._steps = [
                (node, nested or (_METER if any(t.dynamic for t in node.outputs) else None), spent)
                for node, nested, spent in interpreter._steps
            ]
    return Net(compilation, executable, max_idle_workspaces=0)


def run_stream(
    stream: Stream, inputs: Sequence[np.ndarray], request: Request, grow: Callable[[int], None]
) -> list[np.ndarray]:
    """`grow` is told the bytes that tensors whose size depends on the data are about to need in all."""
    _running.grow = grow
    try:
        return stream.serve(*stream._core.check(inputs, None), request)
    finally:
        _running.grow = None


class _Meter(Nested):
    """Runs a node whose sizes depend on the data, once its memory has been granted."""

    def run(self, node: Node, watch: Watch, *inputs: np.ndarray | None) -> Sequence[np.ndarray]:
        if registry._unsettled(registry.lookup(node.operator), node):
            tensors = registry._settled(node, inputs).outputs
            _running.grow((1 + _NUMPY_COPIES) * sum(tensor.nbytes for tensor in tensors))
        return registry.evaluate(node, inputs)


_METER, _running = _Meter(), threading.local()


def compiling_bytes(source: Source) -> int:
    """About the most that copies of the model's constants take, with those that compiling works out."""
    stored = folded = packed = 0
    for graph in source.graph().subgraphs:
        known = {tensor for tensor in graph.tensors() if tensor.data is not None}
        stored += sum(tensor.nbytes for tensor in known)
        weights = {}
        for node in graph.nodes:
            if node.operator == "SHAPE" or known.issuperset(node.operands):
                known.update(node.outputs)
                folded += sum(tensor.nbytes for tensor in node.outputs)
                continue
            for tensor in known.intersection(node.operands):
                windowed = node.operator == "CONV_2D" and math.prod(tensor.shape[1:3]) > 1
                weights[tensor] = (
                    _WINDOWED_BYTES * tensor.size if windowed else _PACKED_COPIES * tensor.nbytes
                )
        packed += sum(weights.values())
    most = FOLDED_BYTES + FOLDED_COPIES * stored
    return min(folded, most) + min(packed, _PACKED_COPIES * (stored + most))


def weight_bytes(net: Net) -> int:
    """Of the code and the packed weights."""
    total = 0
    for executable in _executables(net):
        for step in executable.steps:
            if step.artifact:
                total += sum(section.nbytes for section in step.artifact.sections.values())
            if interpreter := _interpreter(step.program):
                total += sum(tensor.nbytes for tensor in interpreter._constants if tensor)
    return total


def workspace_bytes(net: Net) -> int:
    """Of all that one run needs, but for its inputs and state."""
    total = 0
    for executable in _executables(net):
        for step in executable.steps:
            total += step.program.workspace_bytes
            if interpreter := _interpreter(step.program):
                total += _interpreted_bytes(interpreter)
    return total + sum(math.prod(port.shape) * port.dtype.itemsize for port in net.outputs)


def node_names(net: Net) -> Sequence[Sequence[str]]:
    return _executables(net)[0].nodes


def new_claim(frame: int, longest: int, tolerance: int) -> Schedule:
    """For `Request.schedule`, from nanoseconds."""
    claim = Schedule()
    claim.frame, claim.longest, claim.tolerance = frame, longest, tolerance
    return claim


def end_claim(claim: Schedule) -> None:
    claim.frame = claim.tolerance = 0


def _executables(net: Net) -> list[Executable]:
    """Its own, and its fallback's once that has been needed."""
    engine = net._core.opened()
    return [each.executable for each in (engine, engine.spare) if each]


def _interpreter(program: Program) -> Interpreter | None:
    return getattr(program, "_interpreter", None)


def _interpreted_bytes(interpreter: Interpreter) -> int:
    """The peak of a step that runs in NumPy, with the arrays that pass between it and other steps."""
    live = peak = sum(tensor.nbytes for tensor in (*interpreter._inputs, *interpreter._outputs))
    for node, _, spent in interpreter._steps:
        inner = [tensor for graph in node.subgraphs for tensor in graph.tensors()]
        largest = max((tensor.nbytes for tensor in (*node.operands, *node.outputs, *inner)), default=0)
        live += sum(tensor.nbytes for tensor in node.outputs)
        peak = max(peak, live + _NUMPY_COPIES * largest)
        live -= sum(t.nbytes for t in spent if t.data is None and t not in interpreter._inputs)
    return peak
