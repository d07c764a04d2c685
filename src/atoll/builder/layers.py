"""Operators with weights or windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from atoll.builder import quantization
from atoll.builder.core import Core, Operand, Size, is_flexible
from atoll.builder.padding import Padding, Window, crop, frame, native, pair, windows
from atoll.errors import ModelError
from atoll.graph import Tensor


def fused(activation: str | None) -> dict[str, Any]:
    return {"fused_activation_function": "NONE" if activation is None else str(activation).upper()}


class Layers(Core):
    """Images are [batch, height, width, channels]. A size, stride or dilation is one number or two.

    Real weights and biases are quantized to suit a quantized input. `**result` describes the output, as in
    `node`.
    """

    def conv2d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Size = 1,
        dilation: Size = 1,
        padding: Padding = "SAME",
        activation: str | None = None,
        **result: Any,
    ) -> Tensor:
        """Convolve with [outputs, height, width, inputs] weights. Fewer inputs than channels make groups."""
        parameters = self._parameters(x, weights, bias, rank=4, axis=0)
        return self._convolve(
            "CONV_2D", x, parameters, stride, dilation, padding, **fused(activation), **result
        )

    def depthwise_conv2d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Size = 1,
        dilation: Size = 1,
        padding: Padding = "SAME",
        activation: str | None = None,
        **result: Any,
    ) -> Tensor:
        """Convolve each channel alone, with [1, height, width, channels * multiplier] weights."""
        parameters = self._parameters(x, weights, bias, rank=4, axis=3)
        options = {**fused(activation), **result}
        return self._convolve("DEPTHWISE_CONV_2D", x, parameters, stride, dilation, padding, **options)

    def transpose_conv2d(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Size = 1,
        padding: Padding = "SAME",
        size: Size | None = None,
        activation: str | None = None,
        **result: Any,
    ) -> Tensor:
        """The transpose of a convolution, with [outputs, height, width, inputs] weights.

        The result has the least height and width that the convolution would map to those of `x`, or `size`.
        """
        weights, bias = self._parameters(x, weights, bias, rank=4, axis=0)
        strides = pair("stride", stride)
        axes = windows(x, padding, weights.shape[1:3], strides)
        sizes = [_least_size(w, x.shape[w.axis]) for w in axes] if size is None else pair("size", size)
        placed = [window.place(each) for window, each in zip(axes, sizes, strict=True)]
        if min(sizes) < 1 or tuple(axis.outputs for axis in placed) != x.shape[1:3]:
            raise ModelError(f"this convolution does not map a height and width of {list(sizes)} to {x!r}")
        same = placed == [w._replace(padding="SAME").place(n) for w, n in zip(axes, sizes, strict=True)]
        margins = [(0, 0) if same else (axis.before, axis.after) for axis in placed]
        shape: Any = [
            x.shape[0],
            *(n + sum(m) for n, m in zip(sizes, margins, strict=True)),
            weights.shape[0],
        ]
        if x.signature:
            slope = np.array([1, *strides, 0], np.int32)
            grown = self.node("MUL", self.node("SHAPE", x), slope)
            shape = self.node("ADD", grown, (shape - slope * x.shape).astype(np.int32))
        name = {"name": result.pop("name")} if np.any(margins) and "name" in result else {}
        options = {"stride_h": strides[0], "stride_w": strides[1], **fused(activation), **result}
        y = self.node(
            "TRANSPOSE_CONV", shape, weights, x, bias, padding="SAME" if same else "VALID", **options
        )
        if x.signature:
            y.signature = (*(-1 if is_flexible(x, axis) else y.shape[axis] for axis in range(3)), y.shape[3])
        return crop(self, y, margins[0], margins[1], **name) if np.any(margins) else y

    def fully_connected(
        self,
        x: Tensor,
        weights: Operand,
        bias: Operand | None = None,
        *,
        activation: str | None = None,
        **result: Any,
    ) -> Tensor:
        """Multiply the last axis by [outputs, inputs] weights."""
        weights, bias = self._parameters(x, weights, bias, rank=2, axis=0)
        if not x.dynamic and x.shape[-1:] != weights.shape[1:]:
            raise ModelError(
                f"the weights take {weights.shape[1]} inputs, which is not the last size of {x!r}"
            )
        keep = x.rank != 2
        return self.node(
            "FULLY_CONNECTED", x, weights, bias, keep_num_dims=keep, **fused(activation), **result
        )

    def max_pool2d(
        self, x: Tensor, size: Size, *, stride: Size | None = None, padding: Padding = "VALID", **options: Any
    ) -> Tensor:
        """Each window's largest value. The stride is the size unless given, and `activation` is an option."""
        return self._pool("MAX_POOL_2D", x, size, stride, padding, **options)

    def average_pool2d(
        self, x: Tensor, size: Size, *, stride: Size | None = None, padding: Padding = "VALID", **options: Any
    ) -> Tensor:
        """Each window's mean. Padding does not count."""
        return self._pool("AVERAGE_POOL_2D", x, size, stride, padding, **options)

    def l2_pool2d(
        self, x: Tensor, size: Size, *, stride: Size | None = None, padding: Padding = "VALID", **options: Any
    ) -> Tensor:
        """Each window's root mean square. Padding does not count."""
        return self._pool("L2_POOL_2D", x, size, stride, padding, **options)

    def _parameters(
        self, x: Tensor, weights: Operand, bias: Operand | None, rank: int, axis: int
    ) -> tuple[Tensor, Tensor]:
        """Weights and a bias of the types that go with `x`. `axis` is the weights' axis of outputs."""
        if not isinstance(x, Tensor):
            raise ModelError(f"the input must be a tensor of this builder, not {type(x).__name__}")
        weights = self.tensor(weights)
        if weights.rank != rank:
            raise ModelError(f"the weights must have {rank} dimensions, not {list(weights.shape)}")
        outputs = weights.shape[axis]
        if not isinstance(bias, Tensor):
            bias = np.zeros(outputs) if bias is None else np.asarray(bias)  # Some LiteRT kernels need one.
            if bias.shape != (outputs,) or bias.dtype.kind not in "iuf":
                raise ModelError(f"the bias must have shape [{outputs}], not {bias.dtype}{list(bias.shape)}")
        if not x.quantized:
            return weights, bias if isinstance(bias, Tensor) else self.constant(bias, "float32")

        # A bias is stored at the product of the two scales. Half of its type's range is left for the sum.
        wide: np.dtype = np.dtype(np.int64 if x.dtype == np.int16 else np.int32)
        real_bias = not isinstance(bias, Tensor) and bias.dtype.kind == "f"
        least = np.abs(np.asarray(bias)) / (x.scale * (np.iinfo(wide).max // 2)) if real_bias else 0
        if (real := weights.data) is not None and real.dtype.kind == "f":
            if not np.isfinite(real).all():
                raise ModelError("weights that are not finite cannot be quantized")
            if x.dtype == np.uint8:
                span = real.min(initial=0), max(real.max(initial=0), 255 * np.max(least))
                weights = self.constant(real, x.dtype, range=span)
            else:
                scales = np.maximum(quantization.symmetric_scales(real, axis), least)
                weights = self.constant(real, "int8", scale=scales, axis=axis)
        if isinstance(bias, Tensor):
            return weights, bias
        scales = np.array(weights.quantization.scales if weights.quantization else 1.0)
        if np.any(least > 2 * scales):
            raise ModelError(f"the bias does not fit {wide} at the scales of the input and the weights")
        return weights, self.constant(bias, wide, scale=x.scale * scales)

    def _convolve(
        self,
        operator: str,
        x: Tensor,
        parameters: tuple[Tensor, Tensor],
        stride: Size,
        dilation: Size,
        padding: Padding,
        **options: Any,
    ) -> Tensor:
        strides, dilations = pair("stride", stride), pair("dilation", dilation)
        spans = [
            (taps - 1) * step + 1 for taps, step in zip(parameters[0].shape[1:3], dilations, strict=True)
        ]
        axes = windows(x, padding, spans, strides)
        kind = native(x, axes)
        options.update(dilation_h_factor=dilations[0], dilation_w_factor=dilations[1])
        return self._slide(operator, x if kind else frame(self, x, axes), axes, kind, *parameters, **options)

    def _slide(
        self,
        operator: str,
        x: Tensor,
        axes: list[Window],
        kind: str | None,
        *inputs: Operand | None,
        **options: Any,
    ) -> Tensor:
        options.update(padding=kind or "VALID", stride_h=axes[0].stride, stride_w=axes[1].stride)
        return self.node(operator, x, *inputs, **options)

    def _pool(
        self,
        operator: str,
        x: Tensor,
        size: Size,
        stride: Size | None,
        padding: Padding,
        activation: str | None = None,
        **result: Any,
    ) -> Tensor:
        x, spans = self.tensor(x), pair("size", size)
        axes = windows(x, padding, spans, spans if stride is None else pair("stride", stride))
        kind = native(x, axes)
        if any(max(window.amounts(x.shape[window.axis])) >= window.span for window in axes):
            raise ModelError(
                f"padding must be less than the window, {list(spans)}, or some windows are empty"
            )
        if kind is None and operator != "MAX_POOL_2D":
            return self._mean_of_real(x, axes, operator == "L2_POOL_2D", activation, result)
        if kind is None:
            lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
            x = frame(self, x, axes, self.constant(lowest, **self._like(x)))
        options = {"filter_height": spans[0], "filter_width": spans[1], **fused(activation), **result}
        return self._slide(operator, x, axes, kind, **options)

    def _mean_of_real(
        self, x: Tensor, axes: list[Window], root: bool, activation: str | None, result: dict
    ) -> Tensor:
        """A pool that TFLite's paddings cannot place: sums over zero padding, divided by sums of ones."""

        def sums(values: Tensor) -> Tensor:
            ones = np.ones((1, axes[0].span, axes[1].span, values.shape[3]), np.float32)
            parameters = self._parameters(values, ones, None, rank=4, axis=3)
            framed = frame(self, values, axes)
            return self._slide("DEPTHWISE_CONV_2D", framed, axes, None, *parameters)

        if root and x.dtype != np.float32:
            raise ModelError(f"an L2 pool takes float32, not {x!r}")
        # Stored integers are summed as floats, which is exact, so that all devices give the same bits.
        values = x if x.dtype == np.float32 else self.node("CAST", x, dtype="float32")
        if is_flexible(x, 1) or is_flexible(x, 2):
            plane = self.node("SLICE", values, [0] * 4, [1, -1, -1, 1])
            ones = self.node("ADD", self.node("ZEROS_LIKE", plane), 1.0)
        else:
            ones = self.constant(np.ones((1, *x.shape[1:3], 1)))
        y = self.node("DIV", sums(self.node("SQUARE", values) if root else values), sums(ones))
        if root:
            y = self.node("SQRT", y)
        if values is not x:  # Halves round away from zero, as in the pool itself.
            y = self.node("ADD", y, self.node("MUL", self.node("SIGN", y), 0.5))
            y = self.node("CAST", y, **self._like(x))
        # A window of one element applies the activation and checks the result's type, as the pool would.
        options = {"filter_height": 1, "filter_width": 1, **fused(activation), **result}
        return self.node("MAX_POOL_2D", y, padding="VALID", stride_h=1, stride_w=1, **options)

    @staticmethod
    def _like(x: Tensor) -> dict[str, Any]:
        """The options that give a result or a constant the type of `x`."""
        return {"dtype": x.dtype, **({"scale": x.scale, "zero_point": x.zero_point} if x.quantized else {})}


def _least_size(window: Window, outputs: int) -> int:
    """The least size on which a window has this many places."""
    padding, last = window.padding, (outputs - 1) * window.stride
    if not isinstance(padding, str):
        return last + window.span - sum(padding)
    return last + {"NA": window.stride, "VALID": window.span}.get(padding, 1)
