"""A model's variables: their names, which do not depend on signature or shape, and their first values."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from atoll.graph import Model, Node, State, Tensor
from atoll.graph.verify import verify_tensor
from atoll.operators import require
from atoll.passes.simplifier import blank


class Handle(Tensor):
    """Stands for the resource variable of its name while a graph is traced. None is left afterwards."""

    @classmethod
    def of(cls, node: Node) -> Handle:
        return cls(_resource_name(node), (), node.output.dtype)

    @classmethod
    def variable_of(cls, tensor: Tensor) -> str:
        require(isinstance(tensor, cls), f"{tensor} does not come from a VAR_HANDLE")
        return tensor.name


class Variables:
    def __init__(self, model: Model) -> None:
        self._graphs = model.graphs()
        self._names, self._changed = self._all_names(), self._changed_names()
        self._initial: dict[str, Tensor] = {}

    def name(self, variable: Tensor) -> str:
        """The name of a variable tensor's state."""
        return self._names[variable]

    def initialise(self, name: str, like: Tensor, value: np.ndarray) -> None:
        self._initial[name] = replace(like, data=np.array(value, order="C"), shape=value.shape, dynamic=False)

    def frozen(self, name: str) -> Tensor | None:
        """The variable as a constant, if no signature changes its first value."""
        return None if self._changed is None or name in self._changed else self._initial.get(name)

    def first(self, name: str, like: Tensor, states: list[State] | None) -> Tensor:
        """The variable before a run: a new input, whose state joins `states`, or without those a constant."""
        initial = self._initial.get(name)
        if initial is None:
            require(not like.dynamic, f"the shape of the variable {name!r} depends on the data")
            require(like.dtype.kind in "biufc", f"the variable {name!r} does not hold numbers")
            verify_tensor(blank(like))
            real_zero = like.zero_point if like.quantized else 0
            initial = replace(blank(like), data=np.full(like.shape, real_zero, like.dtype))
        if states is None:
            return initial
        assert initial.data is not None
        states.append(State(name, initial.data))
        quantization = like.quantization if like.dtype == initial.dtype else None
        return Tensor(name, initial.shape, initial.dtype, quantization)

    def _all_names(self) -> dict[Tensor, str]:
        names = {}
        taken = Counter(
            _resource_name(n) for g in self._graphs for n in g.nodes if n.operator == "VAR_HANDLE"
        )
        for tensor in dict.fromkeys(t for graph in self._graphs for t in graph.tensors() if t.variable):
            name = tensor.name
            while taken[name]:
                taken[name] += 1
                name = f"{name}#{taken[name]}"
            taken[name] += 1
            names[tensor] = name
        return names

    def _changed_names(self) -> set[str] | None:
        """The resource variables that are assigned after their first value, or None if any might be."""
        nodes = [node for graph in self._graphs for node in graph.nodes]
        initialisers = {graph for node in nodes if node.operator == "CALL_ONCE" for graph in node.subgraphs}
        handles = {t: _resource_name(n) for n in nodes if n.operator == "VAR_HANDLE" for t in n.outputs}
        targets = [
            node.optional(0)
            for graph in self._graphs
            for node in graph.nodes
            if node.operator == "ASSIGN_VARIABLE" and graph not in initialisers
        ]
        names = [handles[target] for target in targets if target is not None and target in handles]
        return set(names) if len(names) == len(targets) else None


def _resource_name(node: Node) -> str:
    container, name = (str(node.attributes.get(key) or "") for key in ("container", "shared_name"))
    return f"{container}/{name}" if container else name
