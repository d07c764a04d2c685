"""Sums of products: what all such operators share, fully connected layers and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from atoll.graph import Node, Quantization, Shape, Tensor
from atoll.operators import arithmetic, checks
from atoll.operators.checks import FLOAT, QUANTIZED
from atoll.operators.compose import Composer
from atoll.operators.definition import Activated, Operator, require
from atoll.operators.registry import register

DYNAMIC_RANGE = "dynamic-range"

_FEW_COLUMNS = 32  # From here on they fill a tile's vectors, and transposing the result would cost more.


class Product(Operator):
    """The types and the arithmetic. A subclass says which products are summed, with channels last."""

    kinds: ClassVar[tuple[str, ...]] = (FLOAT, QUANTIZED, DYNAMIC_RANGE)
    keeps_range = False
    arity = (2, 3)
    results = 1
    positions: ClassVar[tuple[int, int, int]] = (0, 1, 2)  # Of the input, the weights and the bias.
    wide_bits: ClassVar[int | None] = None  # In the multiplier of an int16 input, whatever the bias's type.

    def operands(self, node: Node) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, the weights and the bias."""
        x, w, bias = self.positions
        return node.input(x), node.input(w), node.optional(bias)

    def channel_axis(self, node: Node) -> int:
        """The axis of the weights that runs over output channels."""
        return 0

    def shape(self, node: Node) -> Shape | None:
        """Check the shapes of the input and the weights, and give the output's."""
        raise NotImplementedError

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def quantize_input(self, node: Node, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Dynamic-range quantization, image by image. The scales broadcast over the sums."""
        rows, scales = arithmetic.quantize_rows(x.reshape(len(x), -1))
        return rows.reshape(x.shape), scales.reshape((-1,) + (1,) * (x.ndim - 1))

    def block_sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The sums for weights that had a scale for each block, and have been dequantized."""
        raise NotImplementedError

    def wide_multipliers(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """For an int16 input: y = zero_point + away(floor(float64(sum) * first + 0.5) * second)."""
        x, w, bias = self.operands(node)
        bits = self.wide_bits or (31 if bias is not None and bias.dtype == np.int32 else 15)
        return arithmetic.factors(x.scale * np.array(_scales(w)) / node.output.scale, bits)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        (x, w, bias), y = self.operands(node), node.output
        shape = self.shape(node)
        checks.expect(x, [kind for kind in self.kinds if kind != DYNAMIC_RANGE])
        axis = self.channel_axis(node)
        if x.quantized:
            checks.expect(w, [QUANTIZED], axis=axis)
            checks.typed(x, "int8", "uint8", "int16")
            checks.typed(w, "int8", x.dtype.name)
            # An int32 output is the sums themselves, and a float one is those scaled.
            if y.dtype not in (np.float32, np.int32) or x.dtype == np.int16:
                checks.typed(checks.expect(y, [QUANTIZED]), x.dtype.name, "int16")
            require(len(set(_zero_points(w))) == 1, f"the channels of {w} must share one zero point")
            arithmetic.multipliers(x, w, y)
            bias_types = ["int32", "int64"] if x.dtype == np.int16 else ["int32"]
        else:
            weights = [FLOAT, "float16", QUANTIZED] if DYNAMIC_RANGE in self.kinds else [FLOAT]
            if not (isinstance(self, FullyConnected) and checks.in_blocks(w)):
                checks.expect(w, weights, axis=axis)
            checks.expect(y, [FLOAT])
            bias_types = [FLOAT, "float16"]
        if bias is not None:
            require(
                bias.size == w.shape[axis], f"{bias} must hold a value for each of {w.shape[axis]} channels"
            )
            checks.typed(bias, *bias_types)
        return [shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (x, w, bias), y = self.operands(node), node.output
        values, weights = inputs[self.positions[0]], inputs[self.positions[1]]
        offsets = None if bias is None else inputs[self.positions[2]].ravel()
        activation = self.activation
        if x.quantized:
            sums = self._exact_sums(node, arithmetic.centered(values, x, np.float64), weights)
            sums = sums if offsets is None else sums + offsets
            if y.dtype == np.int32:
                return [sums.astype(np.int32).reshape(y.shape)]
            if not y.quantized:
                real = sums.astype(np.int32).astype(np.float32) * arithmetic.multipliers(x, w, y)
                return [arithmetic.activate(arithmetic.NUMPY, activation, real).reshape(y.shape)]
            if x.dtype == np.int16:
                stored = arithmetic.store(arithmetic.rescale_wide(sums, *self.wide_multipliers(node)), y)
            else:
                stored = arithmetic.requantize(sums.astype(np.int32), arithmetic.multipliers(x, w, y), y)
            return [np.clip(stored, *arithmetic.activation_bounds(activation, y)).reshape(y.shape)]
        if w.blocks:
            result = self.block_sums(node, values, arithmetic.dequantize(weights, w))
        elif w.quantized:
            steps, scales = self.quantize_input(node, values)
            sums = self._exact_sums(node, steps.astype(np.float64), weights).astype(np.int32)
            result = sums.astype(np.float32) * scales * np.array(_scales(w), np.float32)
        else:
            result = self.sums(node, values, weights)
        result = result if offsets is None else result + offsets
        return [arithmetic.activate(arithmetic.NUMPY, activation, result).reshape(y.shape)]

    def expand(self, node: Node) -> list[Node] | None:
        """Beside a float input, leave a float32 bias, and weights in float32, symmetric int8 or blocks."""
        x, w, bias = self.operands(node)
        if x.quantized:
            return None
        add, inputs = Composer(node), list(node.inputs)
        if w.blocks:
            pass
        elif w.dtype == np.uint8 and not any(_zero_points(w)):  # Old converters labelled int8 weights so.
            inputs[self.positions[1]] = add("BITCAST", w, out=add.tensor(np.int8, w.quantization))
        elif w.dtype != np.float32 and not self.multiplies_integers(w):
            inputs[self.positions[1]] = add("DEQUANTIZE", w, out=add.tensor(np.float32))
        if bias is not None and bias.dtype != np.float32:
            inputs[self.positions[2]] = add("DEQUANTIZE", bias, out=add.tensor(np.float32))
        if not add.nodes:
            return None
        add.again(node, *inputs, out=node.output)
        return add.nodes

    def multiplies_integers(self, w: Tensor) -> bool:
        """Whether these weights have a float input quantized at run time."""
        return w.dtype == np.int8 and not any(_zero_points(w))

    def work(self, node: Node) -> int:
        w = self.operands(node)[1]
        return node.output.size * (w.size // max(w.shape[self.channel_axis(node)], 1))

    def _exact_sums(self, node: Node, steps: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Float64 holds these integer sums exactly, short of millions of 16-bit products, and has BLAS."""
        w = self.operands(node)[1]
        exact = np.int64 if w.dtype.itemsize > 1 and w.size >= 2**21 else np.float64
        return self.sums(
            node, steps.astype(exact, copy=False), arithmetic.centered(weights, w, exact)
        ).astype(np.int64)


def _swaps_sides(x: Tensor, w: Tensor) -> bool:
    """Whether only the first factor is constant, and the two could change places with the same result."""
    by_channel = w.quantization is not None and w.quantization.per_channel
    return x.data is not None and w.data is None and x.dtype == w.dtype and not by_channel


def _scales(tensor: Tensor) -> tuple[float, ...]:
    return (tensor.quantization or Quantization.single(1)).scales


def _zero_points(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.quantization or Quantization.single(1)).zero_points


@register
class FullyConnected(Product, Activated):
    """Beside a float input, the weights may have a scale and a zero point for each block."""

    name = "FULLY_CONNECTED"
    weights_format: Literal["DEFAULT"] = "DEFAULT"
    keep_num_dims: bool = False
    weights_only: bool = False  # Quantized weights are dequantized, and a float input stays as it is.
    # A float input has a scale for each block of the weights, not for each row.
    blockwise_input: bool = False
    hints = ("asymmetric_quantize_inputs", "quantized_bias_type")
    wide_bits = 53

    def shape(self, node: Node) -> Shape | None:
        x, w = node.input(0), checks.ranked(node.input(1), 2)
        channels, depth = w.shape
        keep = self.keep_num_dims
        fits = depth and (x.shape[-1:] == (depth,) if keep else x.size % depth == 0)
        require(fits, f"the weights {w} do not fit {x}")
        if self.blockwise_input:
            whole = w.blocks and depth % w.blocks.shape[1] == 0 and not self.weights_only
            require(whole, "blockwise_input needs weights in whole blocks, and no weights_only")
        return (*x.shape[:-1], channels) if keep else (x.size // depth, channels)

    def quantize_input(self, node: Node, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return arithmetic.quantize_rows(x.reshape(-1, node.input(1).shape[1]))

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return x.reshape(-1, w.shape[1]) @ w.T

    def expand(self, node: Node) -> list[Node] | None:
        """With a constant as its input, it is a matrix product, which may be turned round."""
        (x, w, bias), y = self.operands(node), node.output
        plain = x.dtype == np.float32 or (x.dtype.itemsize == 1 and not bias and self.activation == "NONE")
        if (parts := super().expand(node)) or not (plain and _swaps_sides(x, w)):
            return parts
        add = Composer(node)
        sums = add("BATCH_MATMUL", add("RESHAPE", x, [-1, w.shape[1]]), w, out=add.like(y), adj_y=True)
        sums = add("ADD", sums, add("RESHAPE", bias, [-1])) if bias else sums
        add(
            "RESHAPE", sums if self.activation == "NONE" else add(self.activation, sums), list(y.shape), out=y
        )
        return add.nodes

    def multiplies_integers(self, w: Tensor) -> bool:
        return not self.weights_only and super().multiplies_integers(w)

    def block_sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        if self.weights_only:
            return self.sums(node, x, w)
        if self.blockwise_input and (blocks := node.input(1).blocks):
            steps, scales = arithmetic.quantize_blocks(x.reshape(-1, blocks.shape[1]))
            return self.sums(node, steps * scales, w)
        steps, scales = self.quantize_input(node, x)
        return self.sums(node, steps, w) * scales


@register
class BatchMatmul(Product):
    """Two int8 inputs with an int32 output give the sums themselves."""

    name = "BATCH_MATMUL"
    adj_x: bool = False
    adj_y: bool = False
    hints = ("asymmetric_quantize_inputs",)
    arity = (2, 2)
    wide_bits = 15

    def channel_axis(self, node: Node) -> int:
        return node.input(1).rank - 1 - self.adj_y

    def shape(self, node: Node) -> Shape | None:
        x, w = checks.at_least(node.input(0), 2), checks.at_least(node.input(1), 2)
        rows, depth = x.shape[:-3:-1] if self.adj_x else x.shape[-2:]
        other, columns = w.shape[:-3:-1] if self.adj_y else w.shape[-2:]
        require(depth == other, f"cannot multiply {x} by {w}: their inner sizes are {depth} and {other}")
        return (*checks.broadcast(x.shape[:-2], w.shape[:-2]), rows, columns)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        if not self._is_plain(node):
            return super().infer(node)
        checks.same_type(checks.typed(node.input(0), "int8", "int32"), node.input(1))
        return [self.shape(node)]

    def expand(self, node: Node) -> list[Node] | None:
        if not self._is_plain(node):
            return super().expand(node) or self._turned(node)
        if node.input(0).dtype == node.output.dtype:
            return None
        add = Composer(node)
        wide = [add("CAST", tensor, out=add.tensor(np.int32)) for tensor in node.operands]
        for position, tensor in enumerate(node.operands):
            wide[position] = add("SUB", wide[position], tensor.zero_point)
        add.again(node, *wide, out=node.output)
        return add.nodes

    def _turned(self, node: Node) -> list[Node] | None:
        """A constant on the left of a few columns moves to the right, where devices pack it: (B' A')'."""
        (x, w, _), y = self.operands(node), node.output
        rows, columns = y.shape[-2:]
        if not _swaps_sides(x, w) or columns >= min(rows, _FEW_COLUMNS):
            return None
        add = Composer(node)
        turned = add(self.name, w, x, out=add.like(y), adj_x=not self.adj_y, adj_y=not self.adj_x)
        add("TRANSPOSE", turned, [*range(y.rank - 2), y.rank - 1, y.rank - 2], out=y)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [self.sums(node, *inputs)] if self._is_plain(node) else super().evaluate(node, *inputs)

    def _is_plain(self, node: Node) -> bool:
        """Whether no scale plays a part. Quantized bytes have kernels that give their sums."""
        has_kernel = node.derived and all(checks.kind(tensor) == QUANTIZED for tensor in node.operands)
        return node.output.dtype == np.int32 and not has_kernel

    def quantize_input(self, node: Node, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.adj_x:
            return arithmetic.quantize_rows(x)
        rows, scales = arithmetic.quantize_rows(x.swapaxes(-1, -2))
        return rows.swapaxes(-1, -2), scales

    def sums(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        x = x.swapaxes(-1, -2) if self.adj_x else x
        return x @ (w.swapaxes(-1, -2) if self.adj_y else w)

    def work(self, node: Node) -> int:
        return node.output.size * node.input(0).shape[-1 - self.adj_x]
