"""All that the service needs of the runtime beyond its public interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from atoll.compiler.compilation import Compilation
from atoll.compiler.executable import Executable
from atoll.compiler.source import Source
from atoll.compiler.specialise import FOLDED_BYTES
from atoll.devices.protocol import Program
from atoll.operators.interpreter import Interpreter
from atoll.runtime.admission import Schedule
from atoll.runtime.net import Net
from atoll.runtime.request import Request
from atoll.runtime.stream import Stream

_NUMPY_COPIES = 4  # NumPy's operators widen their operands, and make whole arrays on the way.


def compile_net(source: Source, request: Request, **settings: Any) -> Net:
    """As `atoll.compile`, until the request is stopped. The net keeps no workspace but those of streams."""
    compilation = Compilation(source, **settings)
    return Net(compilation, compilation.executable(control=request), max_idle_workspaces=0)


def run_stream(stream: Stream, inputs: Sequence[np.ndarray], request: Request) -> list[np.ndarray]:
    return stream.serve(*stream._core.check(inputs, None), request)


def constant_bytes(source: Source) -> int:
    """About how large the model's constants are once unpacked, with those that compiling works out."""
    stored = folded = 0
    for graph in source.graph().subgraphs:
        known = {tensor for tensor in graph.tensors() if tensor.data is not None}
        stored += sum(tensor.nbytes for tensor in known)
        for node in graph.nodes:
            if node.operator == "SHAPE" or known.issuperset(node.operands):
                known.update(node.outputs)
                folded += sum(tensor.nbytes for tensor in node.outputs)
    return stored + min(folded, FOLDED_BYTES + 2 * stored)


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
