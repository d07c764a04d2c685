"""Operators that change how values are stored."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from atoll.graph import Node, Quantization, Shape, Tensor
from atoll.graph.quantization import saturate
from atoll.operators import arithmetic, checks
from atoll.operators.checks import QUANTIZED
from atoll.operators.compose import Composer
from atoll.operators.definition import Math, Numbers, ResultType, require
from atoll.operators.elementwise import Formula
from atoll.operators.registry import register


class Conversion(Formula):
    """All that it does lies in how the input enters and the output leaves."""

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        return values[0]

    def expand(self, node: Node) -> list[Node] | None:
        return None

    def check_side(self, node: Node, tensor: Tensor, kinds: Sequence[str]) -> None:
        """Here, and nowhere else, int32 may be quantized and scales may vary along any axis."""
        if tensor.quantized and (found := tensor.quantization):
            require(
                tensor.dtype.itemsize <= (2 if found.per_channel and tensor.data is None else 4),
                f"{tensor} is too wide to be quantized",
            )
            checks.quantization(tensor, found.axis, node.input(0).shape)
        else:
            checks.expect(tensor, kinds)


def _channel_constants(tensor: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """Scales and zero points as float32 arrays that broadcast over the tensor, if they vary by channel."""
    found = tensor.quantization
    if found is None or not tensor.quantized or not found.per_channel:
        return None
    shape = (-1,) + (1,) * (tensor.rank - found.axis - 1)
    return np.array(found.scales, np.float32).reshape(shape), np.array(found.zero_points, np.float32).reshape(
        shape
    )


@register
class Dequantize(Conversion):
    """Also widens float16. Scales may vary by channel, and a constant's by block."""

    name = "DEQUANTIZE"
    paired: bool = False  # The float operators that read it stand for integer ones, as in ONNX.
    gives = ("float32",)
    kinds = (QUANTIZED, "float16", "float32")

    @property
    def computes_floats(self) -> bool:
        return False

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        if not checks.in_blocks(inputs[0]):
            self.check_side(node, inputs[0], self.kinds)
        checks.typed(node.output, "float32")

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [arithmetic.dequantize(inputs[0], node.input(0)).astype(np.float32, copy=False)]

    def expand(self, node: Node) -> list[Node] | None:
        x, add = node.input(0), Composer(node)
        if x.dtype == np.float16:
            add("CAST", x, out=node.output)
            return add.nodes
        if x.data is not None or (constants := _channel_constants(x)) is None:
            return None
        stored = add("CAST", x, out=add.tensor(np.float32))
        add("MUL", add("SUB", stored, constants[1]), constants[0], out=node.output)
        return add.nodes


@register
class Quantize(Conversion):
    """Also changes one quantization to another. Scales may vary by channel."""

    name = "QUANTIZE"
    kinds = ("float32", QUANTIZED)

    def result_quantization(self, dtype: np.dtype, usual: ResultType) -> Quantization | None:
        require(dtype.kind not in "iu", "QUANTIZE needs its result's range, or its scale and zero_point")
        return None

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        self.check_side(node, inputs[0], self.kinds)
        self.check_side(node, node.output, [QUANTIZED])

    def expand(self, node: Node) -> list[Node] | None:
        x, constants = node.input(0), _channel_constants(node.output)
        if constants is None and _channel_constants(x) is None:
            return None
        add = Composer(node)
        real = add("DEQUANTIZE", x, out=add.tensor(np.float32)) if x.quantized else x
        if constants is None:
            add("QUANTIZE", real, out=node.output)
        else:
            with np.errstate(all="ignore"):
                steps = add("ROUND", add("MUL", real, 1 / constants[0]))
            add("CAST", add("ADD", steps, constants[1]), out=node.output)
        return add.nodes


@register
class Cast(Conversion):
    """Works on stored values. Floats become integers by truncating and saturating."""

    name = "CAST"
    hints = ("in_data_type", "out_data_type")
    kinds = checks.ANY

    def result_quantization(self, dtype: np.dtype, usual: ResultType) -> Quantization | None:
        return None

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        for tensor in (inputs[0], node.output):
            require(checks.kind(tensor) in self.kinds, f"{tensor} is not numeric")

    def expand(self, node: Node) -> list[Node] | None:
        """Devices convert float16 only to and from float32."""
        types = {node.input(0).dtype.name, node.output.dtype.name}
        if "float16" not in types or "float32" in types:
            return None
        add = Composer(node)
        add("CAST", add("CAST", node.input(0), out=add.tensor(np.float32)), out=node.output)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, dtype = inputs[0], node.output.dtype
        if x.dtype.kind == "c" and dtype.kind != "c":
            x = x.real
        return [saturate(x, dtype) if x.dtype.kind == "f" and dtype.kind in "iu" else x.astype(dtype)]


@register
class FakeQuant(Formula):
    """Rounds floats to the values that `num_bits` can hold between `min` and `max`."""

    name = "FAKE_QUANT"
    kinds = (checks.FLOAT,)
    min: float = -6.0
    max: float = 6.0
    num_bits: int = 8
    narrow_range: bool = False

    def infer(self, node: Node) -> Sequence[Shape | None]:
        low, high, bits = self.min, self.max, self.num_bits
        require(2 <= bits <= 16, f"num_bits must be from 2 to 16, not {bits}")
        require(max(-low, high) < 1e30 and high - low > 1e-30, f"{low} to {high} is not a usable range")
        return super().infer(node)

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        low, high = np.float32(self.min), np.float32(self.max)
        count = 2**self.num_bits - 1 - self.narrow_range
        scale = max((high - low) / np.float32(count), np.finfo(np.float32).tiny)
        # Shift the range so that 0 is one of its values.
        below = math.floor(min(max(-float(low) / float(scale), 0), count) + 0.5)
        least, most = (float(np.float32(steps) * scale) for steps in (-below, count - below))
        steps = (m.minimum(m.maximum(values[0], least), most) - least) * float(np.float32(1) / scale)
        return m.floor(steps + 0.5) * float(scale) + least
