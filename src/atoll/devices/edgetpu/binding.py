"""How an operator's tensors correspond to a package's layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.edgetpu.chip import Chip
from atoll.devices.edgetpu.layers import ChipLayer, OutputLayer
from atoll.devices.edgetpu.package import ChipPackage
from atoll.devices.edgetpu.schema import require
from atoll.devices.protocol import Control

STATE_SUFFIX = "_variable_output"


class TensorForm(NamedTuple):
    """As much of a tensor as a run needs."""

    shape: Sequence[int]
    dtype: str
    scale: float
    zero_point: int


class Binding:
    """Input i is input layer i. The outputs are the ordinary layers, then the state in the inputs' order."""

    def __init__(
        self, package: ChipPackage, inputs: Sequence[TensorForm], outputs: Sequence[TensorForm]
    ) -> None:
        self.package, main = package, package.main
        states = {layer.name + STATE_SUFFIX: position for position, layer in enumerate(main.inputs)}
        self.order = sorted(range(len(main.outputs)), key=lambda i: states.get(main.outputs[i].name, -1))
        for what, ports, layers in (("inputs", inputs, main.inputs), ("outputs", outputs, main.outputs)):
            require(len(ports) == len(layers), f"it has {len(layers)} {what}, and its operator {len(ports)}")
        self.rows = math.prod(inputs[0].shape) // (main.inputs[0].elements * main.inputs[0].count)
        self.inputs = main.inputs
        self.outputs = [(i, main.outputs[i], port) for i, port in zip(self.order, outputs, strict=True)]
        for layer, port in zip(main.inputs, inputs, strict=True):
            self._check(layer, port)
        for _, output, port in self.outputs:
            self._check(output, port)
        self.narrowed = [
            (i, port) for i, (_, layer, port) in enumerate(self.outputs) if layer.dtype != port.dtype
        ]
        self.runs = -(-self.rows // main.batch)

    def _check(self, layer: ChipLayer, port: TensorForm) -> None:
        elements = layer.elements * layer.count
        layer.check(
            math.prod(port.shape) == self.rows * elements
            and (self.rows == 1 or port.shape[0] == self.rows > 0),
            f"has {elements} elements, which do not fit a tensor of {list(port.shape)}",
        )
        # Old compilers pair a uint8 output with a wider layer.
        wide = isinstance(layer, OutputLayer) and layer.flat and layer.sign is None and port.dtype == "uint8"
        narrows = wide and (layer.dtype == np.int16 or (layer.dtype == np.float32 and port.scale > 0))
        layer.check(port.dtype == layer.dtype or narrows, f"holds {layer.dtype}, and its tensor {port.dtype}")

    def run(
        self,
        chip: Chip,
        inputs: Sequence[np.ndarray],
        out: Sequence[np.ndarray | None],
        control: Control | None,
    ) -> list[np.ndarray]:
        rows = self.rows
        sent = [x.reshape(rows, -1).view(layer.word) for x, layer in zip(inputs, self.inputs, strict=True)]
        results: list[np.ndarray] = []
        received: dict[int, np.ndarray] = {}
        for (position, layer, port), result in zip(self.outputs, out, strict=True):
            if result is None or result.dtype != layer.dtype:
                result = np.empty(port.shape, layer.dtype)
            results.append(result)
            received[position] = result.reshape(rows, -1).view(layer.word)
        chip.run(self.package, sent, [received[i] for i in range(len(out))], control)
        for i, port in self.narrowed:
            results[i] = _narrow(results[i], port)
        return results


def _narrow(wide: np.ndarray, port: TensorForm) -> np.ndarray:
    if wide.dtype.kind == "f":
        with np.errstate(all="ignore"):
            wide = np.nan_to_num(wide / np.float32(port.scale) + np.float32(port.zero_point))
    return wide.clip(0, 255).astype(np.uint8)
