"""All that the service needs of the runtime beyond its public interface."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import index
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from atoll.compiler.options import checked
from atoll.compiler.plan import Plan, Step
from atoll.devices.protocol import Artifact, Options
from atoll.devices.service import ServiceDevice, messages
from atoll.devices.service.wire import Piece
from atoll.errors import InputError
from atoll.passes.tracer import FOLDED_BYTES, FOLDED_COPIES
from atoll.runtime.compile import opened
from atoll.runtime.instance import Instance, Shapes
from atoll.runtime.net import Net
from atoll.runtime.request import Request
from atoll.runtime.stream import Stream
from atoll.sizing import Room
from atoll.store.sections import as_bytes
from atoll.store.source import Source

_LONG_NANOSECONDS = 1_000_000
_PACKED_COPIES = 4
_WINDOWED_BYTES = 16  # For each weight that Winograd's transform may widen.

_estimates: WeakKeyDictionary[Source, int] = WeakKeyDictionary()  # Parsing a model may take seconds.


def compile_net(request: Request, source: Source, twin: Source | None, settings: Mapping[str, object]) -> Net:
    """As `atoll.compile`, until the request is stopped. The net keeps no workspace but those of streams."""
    source, options = opened(source, checked(**settings), fallback=twin)
    net = Net(source, options._replace(room=_room(options)), request, max_idle_workspaces=0)
    net._resizable = net._opened().plan.open
    return net


def _room(options: Options) -> Room | None:
    """Which sizes a client wants left open. Generated code trusts them, so they are checked here."""
    given: Any = options.room
    if given is None:
        return None
    shapes: Any = options.input_shapes
    with suppress(LookupError, TypeError, ValueError):
        free = [(index(position), index(axis), index(number)) for position, axis, number in given[0]]
        capacities = sorted({(number, shapes[position][axis]) for position, axis, number in free})
        numbered = [number for number, size in capacities if size > 0] == list(range(len(capacities)))
        if numbered and len({each[:2] for each in free if min(each) >= 0}) == len(free):
            return Room(free, (), True)
    raise InputError("a room lists axes of `input_shapes`, each with the number of its size")


def input_shapes(net: Net, given: object) -> Shapes:
    """Those of a request that names the shapes of its inputs and its state, if the net has room for them."""
    with suppress(TypeError):
        shapes = tuple(tuple(map(index, shape)) for shape in cast(list, given)[: len(net.inputs)])
        if net._opened().serves(shapes):
            return shapes
    raise InputError(f"the model has no room for inputs of the shapes {given!r:.200}")


def run_stream(stream: Stream, inputs: Sequence[np.ndarray], request: Request) -> list[np.ndarray]:
    net = cast(Net, stream._net)
    ports = net._opened().ports(tuple([array.shape for array in inputs]))
    return stream._serve(stream._seat, *net._check_against(*ports, inputs, None), request)


def is_long(net: Net) -> bool:
    """Whether a wait for the system's next tick would matter little to its runs."""
    return net._opened().whole.estimate > _LONG_NANOSECONDS


def introduction(key: str, net: Net) -> tuple[bytes, list[Piece]]:
    """The reply that tells a client of a net: the same plan, as one step on the service."""
    own = net._opened().plan
    plan = Plan.of(own, net.inputs, net.outputs, own.states, own.subject)
    plan.bounds = own.bounds if own.open else None  # The service does any padding, and finds the data room.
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
    told = Plan.of([step], plan.inputs, plan.outputs, plan.states, plan.subject)
    told.bounds = plan.bounds
    whole = told.artifact()
    sections = {name: as_bytes(data).copy() for name, data in whole.sections.items()}
    description: messages.NetDescription = {
        "net": key,
        "plan": {**whole.description, "from_cache": own.from_cache},
        "sections": [(name, data.size) for name, data in sections.items()],
        "gives": [port.dtype.str for port in plan.outputs] + [value.dtype.str for _, value in plan.states],
        "opens": net._opened().on_host,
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
    own = net._opened()
    return [own, own.spare] if own.spare else [own]
