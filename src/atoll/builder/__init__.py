"""Building a graph node by node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from atoll.builder.core import Operand, Size, integers
from atoll.builder.layers import Layers, fused
from atoll.builder.padding import MIRROR_TYPES, pair
from atoll.errors import ModelError
from atoll.graph import Tensor

__all__ = ["Builder"]

Axes = int | Sequence[int] | None


class Builder(Layers):
    """Builds a graph to compile or save. A mistake raises ModelError at the call that makes it.

    b = Builder()
    x = b.input("x", (1, 8, 8, 3))
    graph = b.build(b.relu(b.conv2d(x, weights, bias)))

    `node` adds any operator by name, and the other methods are short ways to the usual ones.
    """

    def add(self, a: Operand, b: Operand, *, activation: str | None = None, **result: Any) -> Tensor:
        return self.node("ADD", *self._alike([a, b]), **fused(activation), **result)

    def subtract(self, a: Operand, b: Operand, *, activation: str | None = None, **result: Any) -> Tensor:
        return self.node("SUB", *self._alike([a, b]), **fused(activation), **result)

    def multiply(self, a: Operand, b: Operand, *, activation: str | None = None, **result: Any) -> Tensor:
        return self.node("MUL", *self._alike([a, b]), **fused(activation), **result)

    def divide(self, a: Operand, b: Operand, *, activation: str | None = None, **result: Any) -> Tensor:
        return self.node("DIV", *self._alike([a, b]), **fused(activation), **result)

    def matmul(self, a: Operand, b: Operand, **result: Any) -> Tensor:
        return self.node("BATCH_MATMUL", *self._alike([a, b]), **result)

    def relu(self, x: Tensor, **result: Any) -> Tensor:
        return self.node("RELU", x, **result)

    def relu6(self, x: Tensor, **result: Any) -> Tensor:
        return self.node("RELU6", x, **result)

    def sigmoid(self, x: Tensor, **result: Any) -> Tensor:
        return self.node("LOGISTIC", x, **result)

    def tanh(self, x: Tensor, **result: Any) -> Tensor:
        return self.node("TANH", x, **result)

    def softmax(self, x: Tensor, beta: float = 1.0, **result: Any) -> Tensor:
        """Along the last axis."""
        return self.node("SOFTMAX", x, beta=beta, **result)

    def mean(self, x: Tensor, axes: Axes = None, *, keep_dims: bool = False, **result: Any) -> Tensor:
        return self.node("MEAN", x, self._axes(x, axes), keep_dims=keep_dims, **result)

    def sum(self, x: Tensor, axes: Axes = None, *, keep_dims: bool = False, **result: Any) -> Tensor:
        return self.node("SUM", x, self._axes(x, axes), keep_dims=keep_dims, **result)

    def argmax(self, x: Tensor, axis: int = -1, **result: Any) -> Tensor:
        return self.node("ARG_MAX", x, axis, **result)

    def quantize(self, x: Tensor, dtype: DTypeLike = "int8", **result: Any) -> Tensor:
        """To a range, or a scale and zero point, from real values or from another quantization."""
        return self.node("QUANTIZE", x, dtype=dtype, **result)

    def dequantize(self, x: Tensor, **result: Any) -> Tensor:
        return self.node("DEQUANTIZE", x, **result)

    def cast(self, x: Tensor, dtype: DTypeLike, **result: Any) -> Tensor:
        return self.node("CAST", x, dtype=dtype, **result)

    def reshape(self, x: Tensor, shape: Sequence[int], **result: Any) -> Tensor:
        """One size may be -1, for whatever is left."""
        return self.node("RESHAPE", x, integers("a shape", shape, -1), **result)

    def transpose(self, x: Tensor, order: Sequence[int], **result: Any) -> Tensor:
        return self.node("TRANSPOSE", x, self._axes(x, order), **result)

    def gather(self, x: Operand, indices: Operand, axis: int = 0, **result: Any) -> Tensor:
        return self.node("GATHER", x, indices, axis=axis, **result)

    def split(self, x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
        """Into equal parts."""
        return self.several("SPLIT", axis, x, num_splits=count)

    def concatenate(self, parts: Sequence[Operand], axis: int = -1, **result: Any) -> Tensor:
        """Parts that are quantized differently need the result's range, to which they are converted."""
        tensors = self._alike(parts)
        target = {key: result.pop(key) for key in ("scale", "zero_point", "range") if key in result}
        if target:
            wanted = self._tensor("part", dtype=tensors[0].dtype, **target).quantization
            tensors = [
                t if t.quantization == wanted else self.quantize(t, t.dtype, **target) for t in tensors
            ]
        if len({tensor.quantization for tensor in tensors}) > 1:
            raise ModelError("the parts are quantized differently, so give the result's range or scale")
        return self.node("CONCATENATION", *tensors, axis=axis, **result)

    def pad(
        self,
        x: Tensor,
        amounts: Sequence[Sequence[int]],
        mode: str = "CONSTANT",
        value: float = 0,
        **result: Any,
    ) -> Tensor:
        """Add (before, after) elements on each axis: a real `value`, or the axis mirrored."""
        x, mode = self.tensor(x), str(mode).upper()
        if mode in MIRROR_TYPES:
            return self.node("MIRROR_PAD", x, amounts, mode=MIRROR_TYPES[mode], **result)
        if mode != "CONSTANT":
            raise ModelError(f"the mode must be CONSTANT, {' or '.join(MIRROR_TYPES)}, not {mode!r}")
        if value == 0:
            return self.node("PAD", x, amounts, **result)
        fill = self.constant(float(value) if x.quantized else value, **self._like(x))
        return self.node("PADV2", x, amounts, fill, **result)

    def resize(self, x: Tensor, size: Size, method: str = "bilinear", **options: Any) -> Tensor:
        """To a height and width, "bilinear" or "nearest". Pixels' centres line up, unless `align_corners`."""
        operator = {"bilinear": "RESIZE_BILINEAR", "nearest": "RESIZE_NEAREST_NEIGHBOR"}.get(method)
        if operator is None:
            raise ModelError(f"the method must be 'bilinear' or 'nearest', not {method!r}")
        options.setdefault("half_pixel_centers", not options.get("align_corners"))
        return self.node(operator, x, pair("size", size), **options)

    def _axes(self, x: Tensor, axes: Axes) -> Any:
        return list(range(self.tensor(x).rank)) if axes is None else np.ravel(axes).tolist()

    def _alike(self, values: Sequence[Operand]) -> list[Tensor]:
        """Plain values become constants of the first tensor's type, each quantized by its own range."""
        model = next((value for value in values if isinstance(value, Tensor)), None)
        if model is None:
            raise ModelError("at least one operand must be a tensor; make one with `input` or `constant`")

        def constant(value: object) -> Tensor:
            if not model.quantized:
                return self.constant(value, model.dtype)
            real = np.asarray(self.constant(value, "float32").data)
            return self.constant(real, model.dtype, range=(real.min(initial=0), real.max(initial=0)))

        return [self.tensor(value) if isinstance(value, Tensor) else constant(value) for value in values]
