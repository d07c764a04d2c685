"""The work of a compile: specialise the model, share it out, and have each device compile its part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from atoll import logs
from atoll.compiler.candidates import Candidates, failures_of
from atoll.compiler.partition import partition
from atoll.compiler.plan import Plan, Step, Subject
from atoll.compiler.ports import Port
from atoll.devices.protocol import Control, Cost, Options
from atoll.errors import Unbounded
from atoll.graph import Graph, Model, Node, Tensor
from atoll.operators import OPERATORS
from atoll.operators.custom import UserOperator
from atoll.passes.bounding import Bounder
from atoll.passes.order import specialise
from atoll.sizing import Bounds, Room
from atoll.store.source import Source
from atoll.system.processor import resolve_target


class Piece(NamedTuple):
    """The graph of one step, and the slots that it reads and fills."""

    graph: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def compile_steps(source: Source, options: Options, candidates: Candidates, control: Control) -> Plan:
    control.check()
    model = source.model()
    try:
        graph, bounds = _specialised(model, options, candidates, control)
    except Unbounded:
        _let_go(model)
        raise

    lengths = any(-1 in (tensor.signature or ())[1:] for tensor in graph.inputs)
    if lengths and options.input_shapes is None:  # These shapes only stand in for those that will come.
        options = options._replace(room=options.room or Room(shared=True))
    names = candidates.for_operators({node.operator for node in graph.nodes})
    devices = [candidates[name] for name in names]
    columns: list[list[Cost | str]] = []
    for name, device in zip(names, devices, strict=True):
        control.check()
        with failures_of(name):
            columns.append([device.refusal(node) or device.cost(node) for node in graph.nodes])
    offers = list(zip(*columns, strict=True))
    parts = partition(graph, devices, offers, options.preference)
    copier = max(range(len(parts)), key=lambda number: (parts[number].device.on_host, number))

    steps = []
    for part, piece in zip(parts, split(graph, [part.positions for part in parts], copier), strict=True):
        control.check()
        with failures_of(name := names[devices.index(part.device)]):
            artifact = part.device.compile(piece.graph, options, control)
        step = Step(
            device=part.device.name,
            operators=tuple(node.operator for node in piece.graph.nodes),
            reason=part.reason,
            origins=tuple(node.origins for node in piece.graph.nodes),
            dynamic=any(tensor.dynamic for tensor in piece.graph.outputs),
            inputs=piece.inputs,
            outputs=piece.outputs,
            positions=tuple(part.positions),
            candidate=name,
            interface=part.device.interface,
            artifact=artifact,
        )
        steps.append(step)
    control.check()

    key, entry = next(iter(graph.signatures.items()), (None, None))
    chosen = model if options.signature is None else model.signatures[options.signature].graph
    hosts = [column for column, device in enumerate(devices) if device.on_host]
    subject = Subject(
        nodes=[(node.operator, node.output.name if node.outputs else "") for node in chosen.nodes],
        operators=sorted({node.operator for each in model.graphs() for node in each.nodes}),
        target=resolve_target(options.target),
        input_shapes=options.input_shapes,
        outputs=options.outputs,
        signature=options.signature,
        entry=key,
        runs_on_host=all(any(not isinstance(row[column], str) for column in hosts) for row in offers),
        copier=copier,
    )
    hidden = len(graph.states) + bool(bounds)
    inputs = _ports(graph.inputs, entry.inputs if entry else {}, hidden)
    outputs = _ports(graph.outputs, entry.outputs if entry else {}, hidden)
    if bounds:
        outputs = [port._replace(dynamic=each) for port, each in zip(outputs, bounds.dynamic, strict=True)]
    _let_go(model, graph)
    plan = Plan.of(steps, inputs, outputs, ((state.name, state.initial) for state in graph.states), subject)
    plan.bounds = bounds
    return plan


def _let_go(*models: Model) -> None:
    """A model points at itself. Emptied, it lets go of its file now, and not when the collector next runs."""
    for spent in models:
        spent.signatures, spent.subgraphs, spent.numbered = {}, [], {}


def graphs_of(plan: Plan, source: Source, options: Options, candidates: Candidates) -> list[Graph]:
    """Each step's graph again, for a device whose artifact does not say enough."""
    graph, _ = _specialised(source.model(), options._replace(bounded=bool(plan.bounds)), candidates)
    return [piece.graph for piece in split(graph, [step.positions for step in plan], plan.subject.copier)]


def has_users_operator(plan: Plan) -> bool:
    """Nothing tells when the code of such an operator has changed, so what it shaped is not kept."""
    known = filter(None, map(OPERATORS.get, plan.subject.operators))
    return any(isinstance(each, UserOperator) or not each.__module__.startswith("atoll.") for each in known)


def split(graph: Graph, groups: Sequence[Sequence[int]], copier: int) -> list[Piece]:
    """A piece for each group of nodes. The `copier` also gives the outputs that no node writes."""
    first, count = len(graph.inputs), len(graph.inputs) + len(graph.outputs)
    if len(groups) == 1:
        whole = Graph(graph.inputs, graph.outputs, graph.nodes, graph.name, graph.states)
        return [Piece(whole, tuple(range(first)), tuple(range(first, count)))]
    nodes = [[graph.nodes[position] for position in group] for group in groups]
    makers = {tensor: step for step, group in enumerate(nodes) for node in group for tensor in node.outputs}
    slots = {tensor: slot for slot, tensor in enumerate(graph.inputs)}
    writes: list[dict[int, Tensor]] = [{} for _ in groups]
    for slot, tensor in enumerate(graph.outputs, first):
        writes[makers.get(tensor, copier)][slot] = tensor
        slots.setdefault(tensor, slot)
    reads = []
    for step, group in enumerate(nodes):
        used = dict.fromkeys(
            (
                *(tensor for node in group for tensor in node.operands),
                *writes[step].values(),
                *_counts(group, makers, step),
            )
        )
        reads.append([tensor for tensor in used if tensor.data is None and makers.get(tensor) != step])
        for tensor in reads[-1]:
            if tensor not in slots:
                slots[tensor], writes[makers[tensor]][count] = count, tensor
                count += 1
    return [
        Piece(
            Graph(taken, list(given.values()), group, graph.name),
            tuple(slots[t] for t in taken),
            tuple(given),
        )
        for group, taken, given in zip(nodes, reads, writes, strict=True)
    ]


def _counts(nodes: list[Node], makers: dict[Tensor, int], step: int) -> list[Tensor]:
    """The live sizes at which a step may stop, of those that earlier steps work out."""
    counts = (each.size for node in nodes for tensor in node.outputs for each in tensor.extents)
    return [count for count in counts if makers.get(count, step) < step]


def _specialised(
    model: Model, options: Options, candidates: Candidates, control: Control | None = None
) -> tuple[Model, Bounds | None]:
    names = candidates.for_operators({node.operator for each in model.graphs() for node in each.nodes})
    devices, room = [candidates[name] for name in names], options.room or Room()
    worth = options.bounded and any(device.skips_padding for device in devices)
    if room.free and not worth:
        raise Unbounded("its devices take only fixed sizes", frozenset(free[2] for free in room.free))
    attend = None if control is None else control.check
    bounder = Bounder(room if worth else None, attend)
    graph = specialise(
        model,
        input_shapes=options.input_shapes,
        outputs=options.outputs,
        signature=options.signature,
        loop_timeout=options.loop_timeout,
        attend=attend,
        show=_show if options.verbosity >= logs.DUMPS else None,
        bounder=bounder,
    )
    return graph, bounder.bounds


def _show(name: str, graph: Graph) -> None:
    logs.logger("compiler").debug("after the pass %r:\n%s", name, graph.listing())


def _ports(tensors: list[Tensor], aliases: dict[str, Tensor], hidden: int) -> list[Port]:
    named = {tensor: alias for alias, tensor in aliases.items()}
    return [
        Port(
            name=tensor.name,
            alias=named.get(tensor),
            index=tensor.index,
            shape=tensor.shape,
            signature=tensor.signature,
            maximum=tensor.maximum,
            dtype=tensor.dtype,
            scale=tensor.scale if tensor.quantized else None,
            zero_point=tensor.zero_point if tensor.quantized else None,
            dynamic=tensor.dynamic,
        )
        for tensor in tensors[: len(tensors) - hidden]
    ]
