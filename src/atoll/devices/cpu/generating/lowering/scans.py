"""Work that goes along an axis in order: running sums, and steps that are repeated over sequences."""

from __future__ import annotations

import numpy as np

from atoll.devices.cpu.generating.kernels.jump import Count, Jump
from atoll.devices.cpu.generating.kernels.prefix import Prefix
from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.cpu.generating.lowering.control import fence
from atoll.devices.cpu.generating.lowering.graphs import lower_into, refusal
from atoll.devices.cpu.generating.lowering.scatters import scatter
from atoll.devices.fusion import steps
from atoll.devices.fusion.language import I32
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.gathers import forwards, gathered
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View, merged
from atoll.graph import Node
from atoll.operators import checks, operator_of
from atoll.operators.control import subgraph
from atoll.operators.reductions import Cumsum
from atoll.operators.scans import Scan


@lowers(Cumsum)
def running_sum(low: Lowering, node: Node) -> None:
    operator, x = operator_of(node, Cumsum), node.input(0)
    axis = checks.values(node.input(1))[0] % x.rank
    views = [low.view(x), low.placement.place(node.output)]
    low.values[node.output] = views[1]
    views = [view.transpose([*range(axis), *range(axis + 1, x.rank), axis]) for view in views]
    if operator.reverse:
        size, last = x.shape[axis], x.rank - 1
        views = [v.spliced(last, (size, -v.strides[-1]), shift=(size - 1) * v.strides[-1]) for v in views]
    views = merged(views, 0, x.rank - 1)
    with low.filling(node.output, low.placement.place(node.output)):
        low.launch(Prefix(len(views[0].shape) - 1, operator.exclusive), views)


def _refusal(node: Node) -> str | None:
    reasons = ((inner.operator, refusal(inner)) for inner in subgraph(node, "body").nodes)
    return next((f"it holds {name}, and {reason}" for name, reason in reasons if reason), None)


@lowers(Scan, unless=_refusal)
def repeat(low: Lowering, node: Node) -> None:
    """A turn fetches its rows, takes the step, stores its results and counts. Mostly that is one task."""
    operator, body = operator_of(node, Scan), subgraph(node, "body")
    (given, first, shared), length = operator.parts(node.operands), node.input(0).shape[0]
    sequences, constant = [forwards(low, low.view(t)) for t in given], [low.view(t) for t in shared]
    states = [low.store(low.view(tensor), low.placement.new(tensor)) for tensor in first]
    results = [low.placement.place(tensor) for tensor in node.outputs[len(states) :]]

    # How far along each sequence and result the turn's row lies, and last the turns that are left.
    strides = np.array([view.strides[0] for view in (*sequences, *results)])
    ends, moves = strides * operator.reverse, -strides if operator.reverse else strides
    count = low.view(node.operands[-1]) if operator.counted else low.constant(np.int32(length))
    turns = apply(steps.clamp, count.broadcast((len(strides) + 1,)), low=1, high=length)
    spans = apply(steps.multiply, turns, low.constant(np.array([*ends, 1], I32)))
    starts = apply(steps.subtract, spans, low.constant(np.array([*ends, 0], I32)))
    counters = low.temporary(starts, (len(strides) + 1,), I32)
    offsets = [counters.with_axes([], place) for place in range(len(strides))]

    # Naming the results here keeps their memory from anything that lives for only a part of a turn.
    low.launch(Jump(0), [low.constant(np.True_), *results], lands=(start := object()))
    rows = [
        low.temporary(gathered(view, 0, 1, offset), view.shape[1:], view.dtype, view.zero)
        for view, offset in zip(sequences, offsets, strict=False)
    ]
    # The step may read any state after it has written another, so new ones wait until it has ended.
    places = {tensor: low.placement.new(tensor) for tensor in body.outputs}
    written: list[View] = [places[tensor] for tensor in body.outputs]
    lower_into(low.shared, body, [*rows, *states, *constant], written)
    for row, result, offset in zip(written[len(states) :], results, offsets[len(sequences) :], strict=True):
        scatter(low, offset, row, result.spliced(0))
    if not results:  # Or a band, whose tasks overlap, could join the step to these copies.
        fence(low)
    for new, state in zip(written, states, strict=False):
        low.store(new, state)
    low.launch(Count(0), [low.constant(np.array([*moves, -1], I32)), counters], jumps_to=start, turns=length)
    low.values.update(zip(node.outputs, [*states, *results], strict=True))
