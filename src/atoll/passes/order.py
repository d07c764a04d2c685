"""Every pass that specialising makes, in order. Each takes time linear in the nodes.

They keep the bits of integer operators. Floats may round otherwise, as between two devices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from atoll.errors import ModelError, Unbounded
from atoll.graph import Graph, Model, Node
from atoll.graph.verify import verify
from atoll.operators.deferred import AwaitsShapes
from atoll.operators.interpreter import Watch
from atoll.passes import counters, tidying, weights
from atoll.passes.absorbing import absorb_into_products
from atoll.passes.bounding import Bounder
from atoll.passes.choices import Choices, InputShapes, Outputs
from atoll.passes.gelu import gather_gelus
from atoll.passes.hoisting import hoist_products
from atoll.passes.layout import cancel_transposes
from atoll.passes.pairs import fold_pairs
from atoll.passes.tracer import HeavyLoops, trace
from atoll.passes.variables import Variables

Pass = Callable[[Graph], Graph]


def passes(
    model: Model, choices: Choices, watch: Watch, bounder: Bounder, heavy: HeavyLoops
) -> list[tuple[str, Pass]]:
    return [
        # These work on the model as it was stored, where shapes mean little.
        ("number the nodes", _everywhere(tidying.number_nodes)),
        ("hoist products", _everywhere(hoist_products)),
        ("dequantize blocks for other readers", _everywhere(weights.dequantize_for_other_readers)),
        ("read stored weights", _everywhere(weights.read_stored_weights)),
        ("gather before dequantizing", _everywhere(tidying.gather_before_dequantizing)),
        ("drop dead nodes", _everywhere(tidying.drop_dead_nodes)),
        ("drop needless state", lambda graph: _drop_needless_state(graph) if choices.partial else graph),
        ("refuse unknown operators", _refuse_unknown),
        ("count draws", _everywhere(counters.count_draws)),
        # Variables become inputs and outputs, and branches and loops are resolved where they can be.
        # Each node gets its shapes, and is folded, rewritten by `REWRITES`, expanded, or merged with a twin.
        ("trace", lambda graph: _traced(graph, Variables(model), choices, watch, heavy)),
        # Sizes that vary, with the inputs or with the data, get capacities.
        ("bound sizes", bounder),
        # These work on a pure graph with settled shapes.
        ("fold quantize pairs", _everywhere(fold_pairs)),
        ("read folded weights as stored", _everywhere(weights.read_folded_weights)),
        ("gather GELUs", _everywhere(gather_gelus)),
        ("cancel transposes", _everywhere(cancel_transposes)),
        ("absorb into products", _everywhere(absorb_into_products)),
        ("flatten concatenations", _everywhere(tidying.flatten_concatenations)),
    ]


def specialise(
    graph: Graph,
    *,
    input_shapes: InputShapes | None = None,
    outputs: Outputs | None = None,
    signature: str | None = None,
    loop_timeout: float = math.inf,
    attend: Callable[[], None] | None = None,
    show: Callable[[str, Graph], None] | None = None,
    bounder: Bounder | None = None,
) -> Model:
    """A new, verified graph with static shapes, folded constants, and state as inputs and outputs.

    With `show`, the graph is also verified after each pass, and handed over with that pass's name.
    Without a `bounder`, tensors whose size depends on the data stay `dynamic`.
    """
    model = Model.of(graph)
    choices, bounder = Choices(model, signature, input_shapes, outputs), bounder or Bounder(None)
    for position, _, _ in bounder.room.free if bounder.room else ():
        choices.inputs[position].dynamic = True

    def through(heavy: HeavyLoops) -> Graph:
        graph = choices.graph
        for name, apply in passes(model, choices, Watch(attend, loop_timeout), bounder, heavy):
            graph = apply(graph)
            if apply is bounder and heavy.stayed and not bounder.bounds:
                raise Unbounded("a loop's shapes are settled only by unrolling it")
            if show is not None:
                show(name, graph)
                verify(graph)
        return graph

    try:
        graph = through(heavy := HeavyLoops(may_stay=bounder.room is not None))
    except Unbounded:
        if not heavy.stayed:
            raise
        graph = through(HeavyLoops(may_stay=False))
    try:
        verify(graph)
    except ModelError as error:
        raise choices.explained(error) from None
    return choices.named(graph)


def _everywhere(rewrite: Callable[[Graph], Iterable[Node]]) -> Pass:
    """A pass over a graph, and once over each branch and loop body that is left in it."""
    return lambda graph: _rewritten(graph, rewrite, {})


def _rewritten(graph: Graph, rewrite: Callable[[Graph], Iterable[Node]], done: dict[Graph, Graph]) -> Graph:
    if graph not in done:
        nodes = list(rewrite(graph))
        for position, node in enumerate(nodes):
            if node.subgraphs:
                inner = {
                    k: _rewritten(v, rewrite, done)
                    for k, v in node.attributes.items()
                    if isinstance(v, Graph)
                }
                nodes[position] = replace(node, attributes=node.attributes | inner)
        done[graph] = Graph(graph.inputs, graph.outputs, nodes, graph.name, graph.states)
    return done[graph]


def _drop_needless_state(graph: Graph) -> Graph:
    return replace(graph, nodes=tidying.without_needless_state(graph))


def _refuse_unknown(graph: Graph) -> Graph:
    tidying.refuse_unknown(Model.of(graph).graphs())
    return graph


def _traced(graph: Graph, variables: Variables, choices: Choices, watch: Watch, heavy: HeavyLoops) -> Graph:
    try:
        return trace(graph, choices.inputs, variables, watch, heavy)
    except ModelError as error:
        failure = choices.explained(error)
    # Every graph of a net has the same state, so one with state cannot wait.
    nodes = (node for each in Model.of(graph).graphs() for node in each.nodes)
    if not choices.open or any(node.operator == "VAR_HANDLE" for node in nodes):
        raise failure
    outputs = [replace(tensor, data=None, dynamic=True) for tensor in graph.outputs]
    waiting = Node(AwaitsShapes.name, [*choices.inputs], outputs, {"reason": str(failure)}, (0,))
    return Graph(choices.inputs, outputs, [waiting], graph.name)
