"""All that the service needs of the runtime beyond its public interface."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from atoll.compiler.options import checked, shapes_of
from atoll.compiler.plan import Plan, Step
from atoll.devices.protocol import Artifact
from atoll.devices.service import ServiceDevice, messages
from atoll.devices.service.wire import Piece
from atoll.passes.tracer import FOLDED_BYTES, FOLDED_COPIES
from atoll.runtime.compile import opened
from atoll.runtime.instance import Instance, Shapes
from atoll.runtime.net import Net
from atoll.runtime.request import Request
from atoll.runtime.stream import Stream
from atoll.store.sections import as_bytes
from atoll.store.source import Source

_LONG_NANOSECONDS = 1_000_000
_PACKED_COPIES = 4
_WINDOWED_BYTES = 16  # For each weight that Winograd's transform may widen.

_estimates: WeakKeyDictionary[Source, int] = WeakKeyDictionary()  # Parsing a model may take seconds.


def compile_net(
    request: Request, source: Source, twin: Source | None, settings: Mapping[str, object], earlier: object
) -> Net:
    """As `atoll.compile`, until the request is stopped. The net keeps no workspace but those of streams.

    If the client's net has had `earlier` input shapes, the cache soon holds one program for all later ones.
    """
    source, options = opened(source, checked(**settings), fallback=twin)
    shapes = options.input_shapes
    if earlier is not None and source.cache.shelf.keeps and isinstance(shapes, list) and None not in shapes:
        net = Net(source, options._replace(input_shapes=shapes_of(earlier)), request, max_idle_workspaces=0)
        try:
            if _resize(net, tuple(tuple(shape or ()) for shape in shapes), request):
                return net
        except BaseException:
            net.close()
            raise
        net.close()
    return Net(source, options, request, max_idle_workspaces=0)


def _resize(net: Net, shapes: Shapes, request: Request) -> bool:
    """Give it other shapes as it would take them in a client's own process, with their sizes left open."""
    first = net._opened()
    if first.plan.states or not first.on_host or len(shapes) != len(first.shapes):
        return False
    net._resizable, first.used = True, request.created
    net.inputs, net.outputs = net._variants().instance(shapes, net._reload, request).ports(shapes)
    return True


def run_stream(stream: Stream, inputs: Sequence[np.ndarray], request: Request) -> list[np.ndarray]:
    return stream._serve(stream._seat, *stream._check(inputs, None), request)


def is_long(net: Net) -> bool:
    """Whether a wait for the system's next tick would matter little to its runs."""
    return _serving(net).whole.estimate > _LONG_NANOSECONDS


def introduction(key: str, net: Net) -> tuple[bytes, list[Piece]]:
    """The reply that tells a client of a net: the same plan, as one step on the service."""
    own = _serving(net).plan
    plan = Plan.of(own, net.inputs, net.outputs, own.states, own.subject)  # The service does any padding.
    step = Step(
        device=ServiceDevice.name,
        operators=tuple(name for step in plan for name in step.operators),
        reason=f"the service runs it on {', '.join(dict.fromkeys(step.device for step in plan))}",
        origins=tuple(group for step in plan for group in step.origins),
        dynamic=plan.dynamic,
        inputs=tuple(plan.input_slots),
        outputs=tuple(plan.output_slots),
        candidate=ServiceDevice.name,
        artifact=Artifact({"net": key}, {}),
    )
    whole = Plan.of([step], plan.inputs, plan.outputs, plan.states, plan.subject).artifact()
    sections = {name: as_bytes(data).copy() for name, data in whole.sections.items()}
    description: messages.NetDescription = {
        "net": key,
        "plan": {**whole.description, "from_cache": own.from_cache},
        "sections": [(name, data.size) for name, data in sections.items()],
        "gives": [port.dtype.str for port in plan.outputs] + [value.dtype.str for _, value in plan.states],
    }
    return messages.encode(description), messages.pack(sections.values())


def compiling_bytes(source: Source) -> int:
    """About the most that copies of the model's constants take, with those that compiling works out."""
    if source not in _estimates:
        _estimates[source] = _compiling_bytes(source)
    return _estimates[source]


def _compiling_bytes(source: Source) -> int:
    stored = folded = packed = 0
    for graph in source.model().graphs():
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
    steps = [step for instance in _instances(net) for step in instance.plan]
    return sum(section.nbytes for step in steps for section in step.artifact.sections.values())


def workspace_bytes(net: Net) -> int:
    """Of all that one run needs, but for its inputs and state."""
    outputs = sum(math.prod(port.shape) * port.dtype.itemsize for port in net.outputs)
    return outputs + sum(instance.workspace_bytes for instance in _instances(net))


def _instances(net: Net) -> list[Instance]:
    """Its own, and its fallback's once that has been needed."""
    own = _serving(net)
    return [own, own.spare] if own.spare else [own]


def _serving(net: Net) -> Instance:
    found = net._variants().find(tuple(port.shape for port in net.inputs)) if net._resizable else None
    return found or net._opened()
