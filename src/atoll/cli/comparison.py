"""Finding the first node at which two devices or targets part ways.

Rounding differences grow along a float model, and one wrong node spoils all that follow. So each node is
first run alone, on the trusted side's values. That leaves out fusion and shared buffers, so the whole model
is then run as it is really compiled.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import atoll
from atoll.cli.model import OpenedModel
from atoll.cli.options import DeviceKeywords, ViewKeywords
from atoll.cli.terminal import plural
from atoll.devices.cpu import TARGET_NAMES
from atoll.graph import Graph, Node, Tensor
from atoll.passes.order import specialise

_SUMS = {"MEAN", "SUM", "CUMSUM", "AVERAGE_POOL_2D", "FULLY_CONNECTED", "BATCH_MATMUL"}
_DEEP = 10  # A whole float model may stray this many times as far as one node.
_DYNAMIC_RANGE = 100  # And so far may a node that rounds its float input to 8 bits.


def placement(name: str, threads: int | None) -> DeviceKeywords:
    """Keywords for `compile` that use a device or target for every node that it takes."""
    device, target = ("cpu", name) if name in TARGET_NAMES else (name, None)
    return {"devices": list(dict.fromkeys([device, "reference"])), "target": target, "threads": threads}


class DeviceComparison:
    def __init__(
        self,
        model: OpenedModel,
        view: ViewKeywords,
        arrays: Sequence[np.ndarray],
        trusted: DeviceKeywords,
        tolerance: float,
    ) -> None:
        self._model, self._tolerance = model, tolerance
        shapes, signature = [array.shape for array in arrays], model.description.signature
        self._graph = graph = specialise(
            model.graph, input_shapes=shapes, signature=signature, outputs=view["outputs"]
        )
        self._arrays = [*arrays, *(state.initial for state in graph.states)]
        self._makers = graph.producers()
        self._values = dict(zip(graph.inputs, self._arrays, strict=True))
        self._values |= self._whole(list(self._makers), trusted)
        # What integers alone lead to must match to the bit. What follows 8-bit rounding of floats may not.
        self._floating: set[Tensor] = set()
        self._unsettled: set[Tensor] = set()
        for node in graph.nodes:
            rounds = _is_dynamic_range(node) or any(t.dtype.kind not in "fc" for t in node.outputs)
            floats = not self._floating.isdisjoint(node.operands)
            if not self._unsettled.isdisjoint(node.operands) or (floats and rounds):
                self._unsettled.update(node.outputs)
            own = self._own(node)  # An integer operator is exact even if it expands into float ones.
            if floats or (own.operator != "DEQUANTIZE" and any(t.dtype.kind in "fc" for t in own.outputs)):
                self._floating.update(node.outputs)

    def judge(self, settings: DeviceKeywords) -> tuple[bool, str]:
        """Whether a device or target agrees, and a sentence that says how well, or where it does not."""
        values, taken = self._apart(settings)
        if self._makers and not taken:
            return False, "it ran none of the model's nodes"
        for tensor, node in self._makers.items():
            scope = (tensor.dtype.kind in "fc") * (_DYNAMIC_RANGE if _is_dynamic_range(node) else 1)
            # The terms of a sum may cancel, and leave nothing but their own rounding.
            terms = self._values.get(node.input(0)) if scope and node.operator in _SUMS else None
            floor = 0 if terms is None else _largest(terms) / 100
            if fault := _difference(self._values[tensor], values[tensor], scope * self._tolerance, floor):
                return False, f"first at {self._name(tensor)}: {fault}"
        outputs = [tensor for tensor in dict.fromkeys(self._graph.outputs) if tensor in self._makers]
        results = self._whole(outputs, settings)
        if wrong := next((tensor for tensor in outputs if self._fault(tensor, results[tensor])), None):
            return False, f"only when nodes run together, {self._search(wrong, results[wrong], settings)}"
        exact = all(np.array_equal(self._values[t], v) for t, v in (*values.items(), *results.items()))
        verdict = (
            f"{plural(len(self._graph.nodes), 'node')}, {'bit for bit' if exact else 'within tolerance'}"
        )
        if left := len(self._graph.nodes) - taken:
            verdict += f"; {left} of them did not run on it"
        if not exact and self._unsettled.intersection(outputs):
            verdict += "; outputs that follow the rounding of floats were judged only node by node"
        return True, verdict

    def _apart(self, settings: DeviceKeywords) -> tuple[dict[Tensor, np.ndarray], int]:
        """Run a graph whose nodes each read the trusted values. Also count the nodes that the device took."""
        fed = {
            tensor: replace(tensor, shape=value.shape, dynamic=False, signature=None, maximum=None)
            for tensor, value in self._values.items()
        }
        nodes = [replace(n, inputs=[t and fed.get(t, t) for t in n.inputs]) for n in self._graph.nodes]
        graph = Graph(list(fed.values()), list(self._makers), nodes)
        if not nodes:
            return {}, 0
        with atoll.compile(graph, **_uncached(settings)) as net:
            steps = [
                step
                for step in net.plan
                if step.device != "reference" or settings["devices"] == ["reference"]
            ]
            taken = {origin for step in steps for origins in step.origins for origin in origins}
            return dict(zip(graph.outputs, net.run(*self._values.values()), strict=True)), len(taken)

    def _whole(self, outputs: list[Tensor], settings: DeviceKeywords) -> dict[Tensor, np.ndarray]:
        if not outputs:
            return {}
        with atoll.compile(
            Graph(self._graph.inputs, outputs, self._graph.nodes), **_uncached(settings)
        ) as net:
            return dict(zip(outputs, net.run(*self._arrays), strict=True))

    def _fault(self, tensor: Tensor, value: np.ndarray) -> str | None:
        if tensor in self._unsettled:
            return None
        return _difference(self._values[tensor], value, (tensor in self._floating) * _DEEP * self._tolerance)

    def _search(self, wrong: Tensor, value: np.ndarray, settings: DeviceKeywords) -> str:
        """Bisect over what `wrong` depends on, ending the model at one tensor at a time."""
        needed = {wrong}
        for node in reversed(self._graph.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.operands)
        earlier = [tensor for tensor in self._makers if tensor in needed and tensor is not wrong]
        faults = {wrong: self._fault(wrong, value)}

        def differs(tensor: Tensor) -> bool:
            faults[tensor] = self._fault(tensor, self._whole([tensor], settings)[tensor])
            return faults[tensor] is not None

        first = [*earlier, wrong][bisect_left(earlier, True, key=differs)]
        return f"first at {self._name(first)}: {faults[first]}"

    def _own(self, node: Node) -> Node:
        """The model's own node that this one came from."""
        return self._model.description.graph.nodes[max(node.origins)] if node.origins else node

    def _name(self, tensor: Tensor) -> str:
        node = self._makers[tensor]
        if not node.origins:
            return f"{node.operator}, output {tensor.name!r}"
        own = self._own(node)
        name = own.output.name if own.outputs else tensor.name
        part = f", in its {node.operator}" if node.operator != own.operator else ""
        return f"node {max(node.origins)} ({own.operator}{part}), output {name!r}"


def _uncached(settings: DeviceKeywords) -> DeviceKeywords:
    return settings | {"cache": False}


def _is_dynamic_range(node: Node) -> bool:
    return any(t.quantized for t in node.operands) and any(t.dtype.kind == "f" for t in node.operands)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _difference(expected: np.ndarray, got: np.ndarray, tolerance: float, floor: float = 0) -> str | None:
    if expected.shape != got.shape:
        return f"its shape is {list(got.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind in "fc":
        largest = max(_largest(expected), floor)
        wrong = ~np.isclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
    else:
        wrong = got != expected
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), expected.shape)
    return (
        f"{wrong.sum():,} of {plural(expected.size, 'value')} differ; "
        f"at {[int(index) for index in at]} it gives {got[at]!s}, not {expected[at]!s}"
    )
