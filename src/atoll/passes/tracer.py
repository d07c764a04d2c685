"""Following a source graph in the order it would run, which resolves its variables, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from atoll import operators
from atoll.errors import InputError, ModelError
from atoll.graph import Graph, Model, Node, Shape, State, Tensor
from atoll.graph.graph import live
from atoll.operators import require
from atoll.operators.control import check_condition, check_types, common_shape, subgraph
from atoll.operators.interpreter import Evaluator, Watch
from atoll.passes.rewrites import REWRITES
from atoll.passes.simplifier import Budget, Simplifier, blank
from atoll.passes.variables import Handle, Variables

FOLDED_BYTES = 256 << 20  # What folding may make in all, beside a few widened copies of the constants.
FOLDED_COPIES = 12
UNROLLED_ITERATIONS = 2048  # Of one loop, if that is the only way to settle its shapes.
ROLLED_ITERATIONS = 64  # Any other loop of more stays a loop, so that compiling does not grow with its turns.
COUNTED_ITERATIONS = 8192  # Up to here its turns are counted, to give its lists their length.
UNROLLED_STEPS = 65_536  # Nodes that unrolling may handle in one model, those that fold included.
HEAVY_STEPS = 8192  # A loop of many turns that would take more is left to bounding, if there is any.

# What a branch or loop takes from outside: an input by its position, or a variable by its name.
Key = int | str


@dataclass
class HeavyLoops:
    """Whether they may stay loops though their shapes vary, and whether any has."""

    may_stay: bool
    stayed: bool = False


@dataclass
class Tracing:
    """What all the tracers of one model share."""

    budget: Budget
    watch: Watch
    variables: Variables
    heavy: HeavyLoops
    unrolled: int = 0
    unroll_until: int | None = None
    constants: dict[Tensor, Tensor] = field(default_factory=dict)
    initialised: set[Graph] = field(default_factory=set)
    unread: set[Tensor] = field(default_factory=set)  # Results of loops that nothing uses.


class Tracer:
    """Makes one specialised graph. What it reads from elsewhere becomes an input, which `outside` makes."""

    def __init__(self, tracing: Tracing, outside: Callable[[Key, Tensor], Tensor]) -> None:
        self.tracing = tracing
        self.simplifier = Simplifier(tracing.budget, REWRITES)
        self.parameters: dict[Key, Tensor] = {}
        self.assigned: dict[Key, Tensor] = {}
        self._outside = outside

    def call(
        self,
        graph: Graph,
        arguments: Sequence[Tensor],
        origins: tuple[int, ...] | None = None,
    ) -> list[Tensor]:
        """Inline a source graph. A subgraph's nodes stand for their caller, whose `origins` are given."""
        check_types("the subgraph's inputs", arguments, graph.inputs)
        values = {t: self._as(argument, t) for t, argument in zip(graph.inputs, arguments, strict=True)}

        def value(tensor: Tensor, shape: Shape | None = None) -> Tensor:
            if tensor in values:
                return values[tensor]
            if tensor.variable:  # It takes the shape that its operator needs, so that batches can be resized.
                like = tensor if shape is None else replace(tensor, shape=shape)
                return self.read(self.tracing.variables.name(tensor), like)
            return self._constant(tensor)

        used = set[Tensor]()
        for source in graph.nodes:
            updates = _updates(source, value)
            node = Node(
                source.operator,
                [None if t is None else value(t, updates.get(i)) for i, t in enumerate(source.inputs)],
                [blank(tensor) for tensor in (*source.outputs, *map(source.input, updates))],
                dict(source.attributes),
                source.origins if origins is None else origins,
            )
            if source.operator == "WHILE":
                used = used or {*graph.outputs, *(t for each in graph.nodes for t in each.operands)}
                pairs = zip(source.outputs, node.outputs, strict=False)
                self.tracing.unread.update(new for old, new in pairs if old not in used)
            results = self._trace(node)
            values.update(zip(source.outputs, results, strict=False))
            for position, result in zip(updates, results[len(source.outputs) :], strict=True):
                result.shape, result.dynamic = updates[position], False  # Even if the sequence is dynamic.
                tensor = source.input(position)
                if tensor.variable and tensor in values:
                    values[tensor] = result
                elif tensor.variable:
                    self.assign(self.tracing.variables.name(tensor), result)
        return [value(tensor) for tensor in graph.outputs]

    def read(self, key: Key, like: Tensor) -> Tensor:
        if key in self.assigned:
            return self.assigned[key]
        if key not in self.parameters:
            self.parameters[key] = self._outside(key, like)
        return self.parameters[key]

    def assign(self, key: Key, value: Tensor) -> None:
        check_types("a variable's values", [value], [self.read(key, value)])
        self.assigned[key] = value

    def graph(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor], name: str = "") -> Graph:
        given = list(outputs)
        return Graph(list(inputs), given, live(self.simplifier.nodes, given), name)

    def _constant(self, tensor: Tensor) -> Tensor:
        if tensor not in self.tracing.constants:
            require(tensor.data is not None or not tensor.size, f"nothing gives {tensor} a value")
            data = np.empty(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data
            self.tracing.constants[tensor] = replace(tensor, data=data)
        return self.tracing.constants[tensor]

    def _as(self, tensor: Tensor, declared: Tensor) -> Tensor:
        """Calls and variables copy stored values, and the receiver says what they mean."""
        if not declared.quantized or tensor.quantization == declared.quantization:
            return tensor
        return self.simplifier.relabelled(tensor, declared)

    def _trace(self, node: Node) -> list[Tensor]:
        handler = _HANDLERS.get(node.operator)
        if handler is None:
            if any(isinstance(tensor, Handle) for tensor in node.inputs):
                raise ModelError(f"{operators.describe(node)}: cannot take a resource variable's handle")
            return self.simplifier.add(node)
        self.tracing.budget.step()
        if node.operator not in ("IF", "WHILE"):
            operators.infer(node)
        try:
            operators.check_attributes(node)
            require(None not in node.inputs, "an input is missing")
            results = handler(self, node)
            check_types("the results", results, node.outputs)
        except ModelError as error:
            raise ModelError(f"{operators.describe(node)}: {error}") from None
        return [self._as(*pair) for pair in zip(results, node.outputs, strict=True)]

    def _var_handle(self, node: Node) -> list[Tensor]:
        return [Handle.of(node)]

    def _read_variable(self, node: Node) -> list[Tensor]:
        name = Handle.variable_of(node.input(0))
        return [self.tracing.variables.frozen(name) or self.read(name, node.output)]

    def _assign_variable(self, node: Node) -> list[Tensor]:
        require(not isinstance(node.input(1), Handle), "a variable cannot hold a handle")
        self.assign(Handle.variable_of(node.input(0)), node.input(1))
        return []

    def _call_once(self, node: Node) -> list[Tensor]:
        source = subgraph(node, "init")
        if source not in self.tracing.initialised:
            self.tracing.initialised.add(source)
            tracer = Tracer(
                self.tracing, lambda key, like: self.tracing.variables.first(str(key), like, None)
            )
            tracer.call(source, [], node.origins)
            try:
                values = Evaluator(tracer.graph([], tracer.assigned.values())).run([], self.tracing.watch)
            except InputError as error:
                raise ModelError(str(error)) from None
            for (name, tensor), value in zip(tracer.assigned.items(), values, strict=True):
                self.tracing.variables.initialise(str(name), tensor, value)
        return []

    def _composite(self, node: Node) -> list[Tensor]:
        return self.call(subgraph(node, "decomposition"), node.operands, node.origins)

    def _if(self, node: Node) -> list[Tensor]:
        condition, arguments = node.input(0), node.operands[1:]
        check_condition([condition])
        if condition.data is not None:
            return self.call(
                subgraph(node, "then" if condition.data.item() else "else"), arguments, node.origins
            )
        fixed = {i for i, argument in enumerate(arguments) if _is_known(argument)}
        branches = {}
        for role, other in (("then", "else"), ("else", "then")):
            try:
                branches[role] = self._inner(node, role, arguments, fixed, set())
            except ModelError:
                if not node.attributes.get("lenient"):
                    raise
                results = self.call(subgraph(node, other), arguments, node.origins)
                return self.simplifier.guarded(results, condition, other == "then", node)
        outer = self._taken([tracer for tracer, _ in branches.values()], arguments)
        names = list(dict.fromkeys(name for tracer, _ in branches.values() for name in tracer.assigned))
        for role, (tracer, results) in branches.items():
            check_types("a branch's outputs", results, node.outputs)
            require(not any(isinstance(t, Handle) for t in results), "a branch cannot choose a variable")
            results += [tracer.read(name, outer[name]) for name in names]
            node.attributes[f"{role}_subgraph"] = tracer._closed(outer, results, role)
        outputs = [*node.outputs, *(blank(outer[name]) for name in names)]
        results = self.simplifier.add(replace(node, inputs=[condition, *outer.values()], outputs=outputs))
        self.assigned.update(zip(names, results[len(node.outputs) :], strict=True))
        return results[: len(node.outputs)]

    def _while(self, node: Node) -> list[Tensor]:
        before, start, heavy = dict(self.assigned), self.tracing.budget.steps, False
        with self._unrolling() as until:
            values = node.operands
            for turn in range(UNROLLED_ITERATIONS + 1):
                if self.tracing.budget.steps >= until:
                    break
                self.tracing.budget.step()
                holds = self.call(subgraph(node, "cond"), values, node.origins)
                check_condition(holds)
                if holds[0].data is None:
                    break
                if not holds[0].data.item():
                    return values
                whole = node if turn == ROLLED_ITERATIONS else None
                if turn == 1:
                    many = max(HEAVY_STEPS // (self.tracing.budget.steps - start), ROLLED_ITERATIONS)
                    heavy = self.tracing.heavy.may_stay and self._turns(node, values, many + 1) > many
                    whole = self._with_room(node, values) or (node if heavy else None)
                if whole and (rolled := self._rolled(whole, values, before, heavy)):
                    return rolled
                values = self.call(subgraph(node, "body"), values, node.origins)
        self.assigned = before  # The nodes made so far are left for dead.
        return self._loop(node)

    def _with_room(self, node: Node, values: list[Tensor]) -> Node | None:
        """After one turn: the loop with its lists at their full length, if it has many turns, all known."""
        places = cast(Sequence[int], node.attributes.get("lists", ()))
        lists = {at: x for at, x in enumerate(values) if at in places}
        if not lists or any(x.dynamic or not x.size for x in lists.values()):
            return None
        if (
            not ROLLED_ITERATIONS
            < (turns := self._turns(node, values, COUNTED_ITERATIONS))
            < COUNTED_ITERATIONS
        ):
            return None
        inputs = list(node.inputs)
        for at, x in lists.items():
            zeros = np.broadcast_to(x.dtype.type(0), (turns, *x.shape[1:]))
            inputs[at] = Tensor(x.name, zeros.shape, zeros.dtype, data=zeros)
        return replace(node, inputs=inputs)

    def _turns(self, node: Node, values: list[Tensor], most: int) -> int:
        """How many a loop takes that has these values after its first, up to `most`, or 0 if not known."""
        condition, budget = subgraph(node, "cond"), self.tracing.budget
        counting, start = _counting_part(condition, subgraph(node, "body")), budget.steps
        for turns in range(1, most):
            holds = self.call(condition, values, node.origins)[0].data
            budget.steps = start + turns  # It leaves no nodes, so other loops may still be unrolled.
            if holds is None or not holds.item():
                return 0 if holds is None else turns
            values = self.call(counting, values, node.origins)
        return most

    def _rolled(
        self, node: Node, values: list[Tensor], before: dict[Key, Tensor], heavy: bool
    ) -> list[Tensor] | None:
        """The results of the loop kept whole, unless only unrolling settles some shape or value."""
        for first, value, output in zip(node.operands, values, node.outputs, strict=False):
            if value.data is not None and value is not first and output not in self.tracing.unread:
                return None
        unrolled, self.assigned, count = self.assigned, dict(before), len(self.simplifier.nodes)
        with suppress(ModelError):
            results = self._loop(node)
            made = [
                each
                for loop in self.simplifier.nodes[count:]
                for graph in loop.subgraphs
                for each in graph.nodes
            ]
            static = all(map(operators.is_static, made)) and not any(tensor.dynamic for tensor in results)
            if static or heavy:
                self.tracing.heavy.stayed |= not static
                return results
        self.assigned = unrolled
        return None

    @contextmanager
    def _unrolling(self) -> Iterator[int]:
        """The step at which to give up. Failed attempts count too, so many loops cost no more than one."""
        tracing = self.tracing
        if tracing.unroll_until is not None:
            yield tracing.unroll_until
            return
        start = tracing.budget.steps
        tracing.unroll_until = start + UNROLLED_STEPS - tracing.unrolled
        yield tracing.unroll_until
        tracing.unrolled, tracing.unroll_until = tracing.unrolled + tracing.budget.steps - start, None

    def _loop(self, node: Node) -> list[Tensor]:
        """Keep a loop. It carries the variables that it uses, and a value that changes shape is dynamic."""
        arguments, source = node.operands, subgraph(node, "body")
        check_types("the body's outputs", source.outputs, arguments)
        check_types("the body's inputs", source.inputs, arguments)
        check_types("the outputs", node.outputs, arguments)
        fixed = {
            i
            for i, argument in enumerate(arguments)
            if isinstance(argument, Handle) or (_is_known(argument) and source.outputs[i] is source.inputs[i])
        }
        changing: set[Key] = set()
        while True:
            condition, holds = self._inner(node, "cond", arguments, fixed, changing)
            body, results = self._inner(node, "body", arguments, fixed, changing)
            require(not condition.assigned, "the condition assigns to a variable")
            body.assigned.update((i, result) for i, result in enumerate(results) if i not in fixed)
            outer = self._taken([condition, body], arguments)
            carried = {key: body.read(key, tensor) for key, tensor in outer.items()}
            unsettled = {key for key in outer if common_shape(outer[key], carried[key]) is None}
            if unsettled <= changing:
                break
            changing |= unsettled
        handles = [pair for pair in zip(arguments, results, strict=True) if Handle in map(type, pair)]
        require(
            all(type(a) is type(b) and a.name == b.name for a, b in handles), "a handle changes in the loop"
        )
        attributes: dict[str, object] = {
            "cond_subgraph": condition._closed(outer, holds, "cond"),
            "body_subgraph": body._closed(outer, carried.values(), "body"),
        }
        outputs = [blank(node.outputs[key] if isinstance(key, int) else outer[key]) for key in outer]
        loop = Node("WHILE", list(outer.values()), outputs, attributes, node.origins)
        final = dict(zip(outer, self.simplifier.add(loop), strict=True))
        self.assigned.update((key, final[key]) for key in body.assigned if isinstance(key, str))
        return [final.get(i, argument) for i, argument in enumerate(arguments)]

    def _inner(
        self, node: Node, role: str, arguments: list[Tensor], fixed: set[int], changing: set[Key]
    ) -> tuple[Tracer, list[Tensor]]:
        """Trace a subgraph that stays one. It gets the `fixed` arguments themselves, so that they fold."""

        def outside(key: Key, like: Tensor) -> Tensor:
            parameter = blank(like if isinstance(key, int) else self.read(key, like))
            parameter.dynamic |= key in changing
            return parameter

        tracer = Tracer(self.tracing, outside)
        inputs = [tensor if i in fixed else tracer.read(i, tensor) for i, tensor in enumerate(arguments)]
        return tracer, tracer.call(subgraph(node, role), inputs, node.origins)

    def _taken(self, tracers: list[Tracer], arguments: list[Tensor]) -> dict[Key, Tensor]:
        """What any of these subgraphs takes from this graph."""
        return {
            key: arguments[key] if isinstance(key, int) else self.read(key, like)
            for tracer in tracers
            for key, like in tracer.parameters.items()
        }

    def _closed(self, outer: dict[Key, Tensor], outputs: Iterable[Tensor], name: str) -> Graph:
        for key, tensor in outer.items():
            self.read(key, tensor)
        return self.graph([self.parameters[key] for key in outer], outputs, name)


_HANDLERS = {
    "VAR_HANDLE": Tracer._var_handle,
    "READ_VARIABLE": Tracer._read_variable,
    "ASSIGN_VARIABLE": Tracer._assign_variable,
    "CALL_ONCE": Tracer._call_once,
    "STABLEHLO_COMPOSITE": Tracer._composite,
    "IF": Tracer._if,
    "WHILE": Tracer._while,
}


def allowance(source: Graph) -> int:
    """The bytes that folding may make."""
    nodes = [node for graph in Model.of(source).graphs() for node in graph.nodes]
    constants = {tensor for node in nodes for tensor in node.operands if tensor.data is not None}
    return FOLDED_BYTES + FOLDED_COPIES * sum(tensor.nbytes for tensor in constants)


def trace(
    source: Graph, inputs: list[Tensor], variables: Variables, watch: Watch, heavy: HeavyLoops
) -> Graph:
    """The pure graph that computes the source's outputs from these inputs and from its state."""
    tracing = Tracing(Budget(allowance(source), watch.attend), watch, variables, heavy)
    states: list[State] = []
    tracer = Tracer(tracing, lambda key, like: tracing.variables.first(str(key), like, states))
    results = named_outputs(tracer.simplifier, tracer.call(source, inputs), source.outputs)
    before = list(tracer.parameters.values())
    after = [tracer.read(name, tensor) for name, tensor in tracer.parameters.items()]
    after = [
        tracer.simplifier.pinned(new, old.shape) if new.dynamic else new
        for old, new in zip(before, after, strict=True)
    ]
    for state, old, new in zip(states, before, after, strict=True):
        require(
            old.shape == new.shape,
            f"the variable {state.name!r} must keep its shape {list(old.shape)} from run to run, "
            f"but is given {new}",
        )
    graph = tracer.graph([*inputs, *before], [*results, *after], source.name)
    graph.states = states
    return graph


def named_outputs(simplifier: Simplifier, results: list[Tensor], declared: list[Tensor]) -> list[Tensor]:
    """Outputs keep the source's names, whatever they were merged with."""
    written = {tensor for node in simplifier.nodes for tensor in node.outputs}
    named: dict[Tensor, Tensor] = {}
    for result, label in zip(results, declared, strict=True):
        require(not isinstance(result, Handle), f"the output {label.name!r} is a variable's handle")
        if label in named:
            continue
        if result in written:
            written.remove(result)
            result.name, result.index, result.signature = label.name, label.index, label.signature
        elif (result.name, result.index) != (label.name, label.index):
            result = simplifier.relabelled(result, label)
        named[label] = result
    return [named[label] for label in declared]


def _counting_part(condition: Graph, body: Graph) -> Graph:
    """The body with only what the condition depends on. Other values stay as they are."""

    def read(graph: Graph, outputs: list[Tensor]) -> set[int]:
        tensors = {*outputs, *(tensor for node in live(graph.nodes, outputs) for tensor in node.operands)}
        return {place for place, tensor in enumerate(graph.inputs) if tensor in tensors}

    places = read(condition, condition.outputs)
    while more := read(body, [body.outputs[place] for place in places]) - places:
        places |= more
    outputs = [
        pair[place in places] for place, pair in enumerate(zip(body.inputs, body.outputs, strict=True))
    ]
    return Graph(body.inputs, outputs, live(body.nodes, outputs))


def _is_known(tensor: Tensor) -> bool:
    return tensor.data is not None or isinstance(tensor, Handle)


def _updates(source: Node, value: Callable[[Tensor], Tensor]) -> Mapping[int, Shape]:
    """The position and shape of each input that a node updates in place."""
    operator = operators.lookup(source.operator)
    if type(operator).updates is operators.Operator.updates:
        return {}
    inputs = [t if t is None or t.variable else value(t) for t in source.inputs]
    node = replace(source, inputs=inputs)
    try:
        shapes = operators.check_attributes(node).updates(node)
        for position in shapes:
            source.input(position)
    except ModelError as error:
        raise ModelError(f"{operators.describe(source)}: {error}") from None
    return shapes
