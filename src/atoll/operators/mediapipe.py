"""MediaPipe's custom operators, in terms of builtin ones. Their options are the int32 fields of C structs."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from atoll.graph import Node, Shape
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import operator_of, register

PADDINGS = {1: "SAME", 2: "VALID"}
ACTIVATIONS = dict(enumerate(("NONE", "RELU", "RELU_N1_TO_1", "RELU6")))
MAX_TAPS = 256

_POOL = ("padding", "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function")


def _options(node: Node, *names: str) -> dict[str, Any]:
    data = operator_of(node, _Composed).custom_options
    require(len(data) >= 4 * len(names), f"its options have {len(data)} bytes instead of {4 * len(names)}")
    options: dict[str, Any] = dict(zip(names, struct.unpack_from(f"<{len(names)}i", data), strict=True))
    for name, value in options.items():
        choices = {"padding": PADDINGS, "fused_activation_function": ACTIVATIONS}.get(name)
        require(value in choices if choices else value > 0, f"{name} cannot be {value}")
        options[name] = choices[value] if choices else value
    return options


class _Composed(Operator):
    """Its shapes are those of its composition, whose nodes do most of the checking."""

    kinds = (checks.FLOAT,)
    custom_options: bytes = b""

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.expect(node.input(0), [checks.FLOAT], 4)
        checks.same_type(node.input(0), *node.outputs)
        self.expand(node)
        return [tensor.shape for tensor in node.outputs]


@register
class TransposeConvolutionWithBias(_Composed):
    """TRANSPOSE_CONV with a bias, from before the builtin had one."""

    name = "Convolution2DTransposeBias"
    arity = (3, 3)
    results = 1

    def expand(self, node: Node) -> list[Node]:
        x, weights, bias = node.operands
        options = _options(node, "padding", "stride_w", "stride_h")
        checks.ranked(weights, 4)
        declared = node.output.shape[1:3] if node.output.rank == 4 else (0, 0)
        strides, sizes = (options["stride_h"], options["stride_w"]), []
        for size, taps, stride, stored in zip(
            x.shape[1:3], weights.shape[1:3], strides, declared, strict=True
        ):
            if options["padding"] == "VALID":
                sizes.append((size - 1) * stride + taps)
            else:  # Several sizes shrink to this input's, and the file says which it was.
                sizes.append(stored if -(-stored // stride) == size else size * stride)
        require(max(sizes) < 2**31, "the output is too large")
        add = Composer(node)
        add(
            "TRANSPOSE_CONV",
            [x.shape[0], *sizes, weights.shape[0]],
            weights,
            x,
            bias,
            out=node.output,
            **options,
        )
        return add.nodes


@register
class MaxPoolWithArgmax(_Composed):
    """Max pooling, and each maximum's first place in its window. That is a float, 0.1 above the index."""

    name = "MaxPoolingWithArgmax2D"
    arity = (1, 1)
    results = 2

    def expand(self, node: Node) -> list[Node]:
        add, x, options = Composer(node), node.input(0), _options(node, *_POOL)
        window, strides = (
            (options["filter_height"], options["filter_width"]),
            (options["stride_h"], options["stride_w"]),
        )
        require(window[0] * window[1] <= MAX_TAPS, f"its window passes the limit of {MAX_TAPS} positions")
        peak = add("MAX_POOL_2D", x, out=node.output, **options)
        if options["fused_activation_function"] != "NONE":
            options["fused_activation_function"] = "NONE"
            peak = add("MAX_POOL_2D", x, **options)
        reach = [(outputs - 1) * stride + 1 for outputs, stride in zip(peak.shape[1:3], strides, strict=True)]
        extra = [
            max(r + taps - 1 - size, 0) for r, taps, size in zip(reach, window, x.shape[1:3], strict=True)
        ]
        if any(extra):
            x = add("PADV2", x, [[0, 0], *([n // 2, n - n // 2] for n in extra), [0, 0]], -np.inf)
        index: Any = 0.1
        for number, (top, left) in reversed([*enumerate(itertools.product(*map(range, window)))]):
            ends = [x.shape[0], top + reach[0], left + reach[1], x.shape[3]]
            tap = add("STRIDED_SLICE", x, [0, top, left, 0], ends, [1, *strides, 1])
            equal = add("EQUAL", tap, peak, out=add.tensor(bool))
            found = add("LOGICAL_OR", equal, add("NOT_EQUAL", tap, tap, out=add.tensor(bool)))
            index = add(
                "SELECT_V2", found, number + 0.1, index, out=add.like(x) if number else node.outputs[1]
            )
        return add.nodes


@register
class MaxUnpool(_Composed):
    """Each value goes back to its place in its window, among zeros."""

    name = "MaxUnpooling2D"
    arity = (2, 2)
    results = 1

    def expand(self, node: Node) -> list[Node]:
        add, (x, indices), options = Composer(node), node.operands, _options(node, *_POOL)
        rows, columns = options["filter_height"], options["filter_width"]
        require(
            (options["stride_h"], options["stride_w"]) == (rows, columns), "its strides must equal its window"
        )
        require(rows * columns <= MAX_TAPS, f"its window passes the limit of {MAX_TAPS} positions")
        batch, height, width, channels = checks.shaped(indices, x.shape).shape
        spread = [batch * height, 1, width, 1, channels]
        places = np.arange(rows * columns, dtype=np.float32).reshape(rows, 1, columns, 1)
        here = add("EQUAL", add("RESHAPE", add("FLOOR", indices), spread), places, out=add.tensor(bool))
        windows = add("SELECT_V2", here, add("RESHAPE", x, spread), 0.0, out=add.like(x))
        add("RESHAPE", windows, [batch, height * rows, width * columns, channels], out=node.output)
        return add.nodes
