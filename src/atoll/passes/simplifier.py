"""Growing a specialised graph: each new node is inferred, folded, rewritten, expanded or merged."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atoll import operators
from atoll.errors import InputError, ModelError
from atoll.graph import Graph, Node, Shape, Tensor
from atoll.graph.graph import live
from atoll.operators import Composer, deferred
from atoll.operators.control import subgraph
from atoll.operators.scans import Scan
from atoll.operators.selections import Transpose
from atoll.passes.arrays import set_row
from atoll.passes.levels import keep_levels
from atoll.system.files import let_go_behind

MAX_STEPS = 1_000_000  # Nodes handled in all, with branches inlined and operators expanded.
FOLDED_BYTES = 1 << 20  # What one fold may make out of nothing. Past that, it may only widen its inputs.
FOLDED_WIDENING = 4
FOLDED_WORK = 1 << 22
SMALL_BYTES = 256  # Constants up to this size are merged by value.
VIEWED_BYTES = 1 << 16  # A larger one is not copied to be transposed, since its device will pack it anyway.

# A rewrite gives the tensor that takes the place of a node's one output, or None. It is handed each
# tensor's producer, and a composer for the nodes that it needs.
Rewrite = Callable[[Node, dict[Tensor, Node], Composer], "Tensor | None"]


@dataclass
class Budget:
    """What the specialising of one model may spend, shared by all of its subgraphs."""

    folded_bytes: int
    attend: Callable[[], None] | None = None
    folded_work: int = 1 << 30
    steps: int = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise ModelError(f"with its subgraphs inlined, the model passes the limit of {MAX_STEPS:,} nodes")
        if self.attend is not None:
            self.attend()

    def affords(self, node: Node) -> bool:
        """Whether to run a node now and keep its results. Shapes and counters are always worth it."""
        given = sum(tensor.nbytes for tensor in node.operands if tensor.data is not None)
        made = sum(given if tensor.dynamic else tensor.nbytes for tensor in node.outputs)
        work = operators.work(node)
        if made > max(min(max(FOLDED_BYTES, FOLDED_WIDENING * given), self.folded_bytes), SMALL_BYTES):
            return False
        if work > max(min(max(FOLDED_WORK, FOLDED_WIDENING * given), self.folded_work), SMALL_BYTES):
            return False
        self.folded_work -= work
        return True


class Simplifier:
    def __init__(self, budget: Budget, rewrites: Sequence[tuple[Sequence[str], Rewrite]]) -> None:
        self.nodes: list[Node] = []
        self._budget = budget
        self._rewrites = rewrites
        self._producers: dict[Tensor, Node] = {}
        self._results: dict[Hashable, list[Tensor]] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def add(self, node: Node) -> list[Tensor]:
        """Take over a node and its new outputs, and give the tensors that hold its results."""
        if (results := deferred.written(node, deferred.Site(self.add))) is not None:
            return results
        operators.infer(node)
        return self._add_inferred(node)

    def relabelled(self, tensor: Tensor, label: Tensor) -> Tensor:
        """The same stored values in a new tensor, with the name and quantization of `label`."""
        output = blank(label)
        output.shape, output.dynamic, output.data = tensor.shape, tensor.dynamic, tensor.data
        if output.data is None:
            producer = self._producers.get(tensor)
            add = Composer(Node("RESHAPE", [], [output], origins=producer.origins if producer else ()))
            shape = add("SHAPE", tensor, out=add.tensor(np.int32)) if tensor.dynamic else list(tensor.shape)
            add("RESHAPE", tensor, shape, out=output)
            self.nodes += add.nodes
        return output

    def pinned(self, tensor: Tensor, shape: Shape) -> Tensor:
        """A dynamic tensor as a static one. A run in which it has another size fails."""
        add = Composer(Node("RESHAPE", [], [tensor]))
        output = add("RESHAPE", tensor, list(shape))
        output.shape, output.dynamic = shape, False
        self.nodes += add.nodes
        return output

    def guarded(self, results: list[Tensor], condition: Tensor, wanted: bool, node: Node) -> list[Tensor]:
        """The same values, but a run in which the condition is not as wanted fails on an index."""
        add, refusal = Composer(node), "a branch that the inputs' shapes do not fit"
        wrong = add("NOT_EQUAL", add("RESHAPE", condition, [1]), np.bool_(wanted))
        index, checked = add("CAST", wrong, out=add.tensor(np.int32)), []
        for result in results:
            (taken := add("GATHER", add("EXPAND_DIMS", result, 0), index)).name = refusal
            checked.append(add("SQUEEZE", taken, squeeze_dims=(0,)))
        return self._add_all(add.nodes, checked)

    def _add_inferred(self, node: Node) -> list[Tensor]:
        self._budget.step()
        node.inputs = [None if tensor is None else self._merged(tensor) for tensor in node.inputs]
        if node.operator == Scan.name:
            self._simplify_step(node)
        if not operators.lookup(node.operator).foldable:
            return self._rewritten(node) or self._kept(node)
        results = tuple((t.shape, t.dynamic, t.dtype, t.quantization) for t in node.outputs)
        key = (node.operator, *node.inputs, results, _frozen(node.attributes))
        tensors = self._results.get(key)
        if tensors is None:
            tensors = self._results[key] = self._folded(node) or self._rewritten(node) or self._kept(node)
        return tensors

    def _simplify_step(self, node: Node) -> None:
        """What all steps share may have folded into a constant by now, such as weights that were stacked."""
        operator, body = operators.operator_of(node, Scan), subgraph(node, "body")
        pairs = zip(
            body.inputs[operator.sequences + operator.states :], operator.parts(node.operands)[2], strict=True
        )
        known = {parameter: tensor for parameter, tensor in pairs if tensor.data is not None}
        inner = Simplifier(self._budget, self._rewrites)
        nodes = [replace(each, inputs=[t and known.get(t, t) for t in each.inputs]) for each in body.nodes]
        outputs = inner._add_all(nodes, [known.get(tensor, tensor) for tensor in body.outputs])
        kept = [place for place, parameter in enumerate(body.inputs) if parameter not in known]
        step = Graph([body.inputs[place] for place in kept], outputs, live(inner.nodes, outputs), body.name)
        node.inputs = [*(node.inputs[place] for place in kept), *node.inputs[len(body.inputs) :]]
        node.attributes = {**node.attributes, "body_subgraph": step}

    def _merged(self, tensor: Tensor) -> Tensor:
        if tensor.data is None or tensor.data.nbytes > SMALL_BYTES:
            return tensor
        key = (tensor.shape, tensor.dtype, tensor.quantization, tensor.data.tobytes())
        return self._constants.setdefault(key, tensor)

    def _folded(self, node: Node) -> list[Tensor] | None:
        values = self._values(node)
        if values is None:
            return None
        for tensor, value in zip(node.outputs, values, strict=True):
            tensor.data = np.asarray(value, order=None if value.nbytes > VIEWED_BYTES else "C")
            tensor.shape, tensor.dynamic = tensor.data.shape, False
            if not any(
                t.data is not None and np.may_share_memory(t.data, tensor.data) for t in node.operands
            ):
                self._budget.folded_bytes -= tensor.nbytes
        keep_levels(node)
        for tensor in node.operands:
            let_go_behind(tensor.data)
        return node.outputs

    def _values(self, node: Node) -> Sequence[np.ndarray] | None:
        static = not any(tensor.dynamic for tensor in node.outputs)
        if static and not any(tensor.size for tensor in node.outputs):
            return [np.empty(tensor.shape, tensor.dtype) for tensor in node.outputs]
        if any(tensor.data is None and (tensor.size or tensor.dynamic) for tensor in node.operands):
            values = operators.fold(node)
            return values if values is not None and self._budget.affords(node) else None
        if not self._budget.affords(node):
            return None
        if node.operator == Transpose.name and (data := node.input(0).data) is not None:
            return operators.operator_of(node, Transpose).views(node, data)
        try:
            arrays = [t and (np.empty(t.shape, t.dtype) if t.data is None else t.data) for t in node.inputs]
            return operators.evaluate(node, [a if a is None else np.asarray(a, order="C") for a in arrays])
        except InputError as error:
            raise ModelError(str(error)) from None

    def _rewritten(self, node: Node) -> list[Tensor] | None:
        if not any(tensor.dynamic for tensor in (*node.operands, *node.outputs)):
            for names, rewrite in self._rewrites:
                if node.operator in names:
                    add = Composer(node)
                    result = rewrite(node, self._producers, add)
                    if result is not None:
                        return self._add_all(add.nodes, [result])
        elif (result := set_row(node, self._producers, add := Composer(node))) is not None:
            return self._add_all(add.nodes, [result])
        parts = operators.expand(node)
        if parts is None:
            return None
        results = self._add_all(parts, node.outputs)
        # Rewrites look for what the model wrote, not for what that expands to.
        self._producers.update((t, node) for t in node.outputs if t in self._producers)
        return results

    def _add_all(self, nodes: list[Node], outputs: list[Tensor]) -> list[Tensor]:
        replaced: dict[Tensor | None, Tensor] = {}
        for node in nodes:
            written = node.outputs
            node.inputs = [replaced.get(tensor, tensor) for tensor in node.inputs]
            # An input that has just been folded may settle a shape.
            settles = any(tensor.dynamic for tensor in written)
            replaced.update(
                zip(written, self.add(node) if settles else self._add_inferred(node), strict=True)
            )
        return [replaced.get(tensor, tensor) for tensor in outputs]

    def _kept(self, node: Node) -> list[Tensor]:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs


def blank(tensor: Tensor) -> Tensor:
    """A new tensor like this one, for a node to write or a graph to take."""
    return replace(tensor, data=None, variable=False, maximum=None)


def _frozen(value: object) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _frozen(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else object()
