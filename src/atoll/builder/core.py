"""Tensors and nodes of any operator, each checked as it is added."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from atoll import operators
from atoll.builder import quantization
from atoll.errors import InputError, ModelError
from atoll.formats.tflite.saving import SavableModel
from atoll.formats.tflite.writer import custom_options
from atoll.graph import Node, Shape, Signature, Tensor
from atoll.graph.graph import live
from atoll.graph.tensor import TYPES
from atoll.graph.verify import verify, verify_tensor
from atoll.operators.arithmetic import quantize
from atoll.operators.definition import ResultType

Operand = Tensor | ArrayLike  # Plain values become constants.
Size = int | Sequence[int]  # One number, or a height and a width.

RESULT_OPTIONS = ("name", "shape", "dtype", "scale", "zero_point", "range")
_SMALL = 1024  # Elements in the largest value that is worked out while building, in case it is a shape.


def is_flexible(tensor: Tensor, axis: int) -> bool:
    """Whether the size along this axis may differ from the one in `shape`."""
    return tensor.signature is not None and tensor.signature[axis] == -1


def integers(what: str, value: object, least: int = 0) -> tuple[int, ...]:
    array = np.asarray(value)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < least)):
        raise ModelError(f"{what} must be whole numbers of at least {least}, not {value!r}")
    return tuple(array.tolist())


def _takes_options(operator: operators.Operator) -> bool:
    """Whether its attributes are a run of bytes that only it understands."""
    return "custom_options" in operator.defaults or not type(operator).__module__.startswith("atoll.")


def _may_change_state(node: Node) -> bool:
    return not node.outputs or bool(node.subgraphs) or any(tensor.variable for tensor in node.operands)


def _dtype(dtype: DTypeLike | None) -> np.dtype:
    try:
        if dtype is not None and np.dtype(dtype) in TYPES.values():
            return np.dtype(dtype)
    except TypeError:
        pass
    raise ModelError(f"{dtype!r} is not a tensor type; use one such as 'float32', 'int8' or 'int32'")


class Core:
    """What every other method of the builder is made of."""

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._tensors: dict[str, Tensor] = {}
        self._values: dict[Tensor, np.ndarray] = {}  # Of shape arithmetic, at the inputs' default sizes.

    def input(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        *,
        maximum: Sequence[int | None] | None = None,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        range: tuple[float, float] | None = None,
    ) -> Tensor:
        """Add an input. A dimension of None or -1 is dynamic.

        `maximum` is the largest shape that the net will take, and the one that it is checked with here. A
        dynamic dimension without a maximum is checked at size 1.
        """
        stated = integers("a shape", [-1 if size is None else size for size in shape], -1)
        most = (
            stated
            if maximum is None
            else integers("a maximum", [-1 if n is None else n for n in maximum], -1)
        )
        if len(most) != len(stated) or any(-1 != n != m != -1 for n, m in zip(stated, most, strict=True)):
            raise ModelError(
                f"the maximum {list(most)} must have the fixed sizes of the shape {list(stated)}"
            )
        most = tuple(max(pair) for pair in zip(stated, most, strict=True))
        tensor = self._tensor("input", name, dtype, scale, zero_point, range)
        tensor.shape = tuple(1 if size == -1 else size for size in most)
        if -1 in stated:
            tensor.signature, tensor.maximum = stated, None if most == stated else most
        self._inputs.append(self._keep(tensor))
        return tensor

    def variable(self, shape: Sequence[int], dtype: DTypeLike = "float32", **options: Any) -> Tensor:
        """Add the state of a recurrent operator, which starts at zero and lasts from run to run."""
        tensor = self._tensor("variable", dtype=dtype, **options)
        tensor.shape, tensor.variable = integers("a shape", shape), True
        return self._keep(tensor)

    def constant(
        self, value: object, dtype: DTypeLike | None = None, *, axis: int = 0, **options: Any
    ) -> Tensor:
        """Add a copy of a value. Python's numbers become int32 or float32, and so does NumPy's float64.

        With a scale or a range, real values are quantized and integers are taken as already stored. Several
        scales lie along `axis`.
        """
        try:
            array = np.array(value)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biufc":
            raise ModelError(f"expected a tensor or an array of numbers, not {type(value).__name__}")
        if dtype is None:
            python = not isinstance(value, np.ndarray | np.generic)
            narrower = {
                "float64": "float32",
                "complex128": "complex64",
                "int64": "int32" if python else "int64",
            }
            dtype = "int32" if python and not array.size else narrower.get(array.dtype.name, array.dtype.name)
        tensor = self._tensor("constant", dtype=dtype, axis=axis + array.ndim * (axis < 0), **options)
        tensor.shape = array.shape
        if tensor.quantization and array.dtype.kind == "f":
            if not np.isfinite(array).all():
                raise ModelError("a constant that is not finite cannot be quantized")
            verify_tensor(tensor)
            array = quantize(array, tensor)
        with np.errstate(all="ignore"):
            tensor.data = array.astype(tensor.dtype, order="C")
        if tensor.dtype.kind in "biu" and not np.array_equal(tensor.data, array):
            raise ModelError(
                f"these values are not all {tensor.dtype}; give a scale or a range to quantize them"
            )
        tensor.data.flags.writeable = False
        return self._keep(tensor)

    def node(self, operator: str, *inputs: Operand | None, **options: Any) -> Tensor:
        """Add any operator that has one output, with its inputs in TFLite's order.

        An input is a tensor, a value for `constant`, or None to leave it out. `name`, `dtype`, `scale`,
        `zero_point` and `range` describe the output, and any other option is an attribute. `shape` is for
        an operator that cannot work it out, where it is not the first input's.
        """
        result = {key: options.pop(key) for key in RESULT_OPTIONS if key in options}
        return self.several(operator, *inputs, outputs=[result], **options)[0]

    def several(
        self,
        operator: str,
        *inputs: Operand | None,
        outputs: Sequence[Mapping[str, Any]] | None = None,
        **attributes: object,
    ) -> list[Tensor]:
        """Like `node`, for any number of outputs. `outputs` may give each a dict of `name` and so on."""
        takes_options = _takes_options(operators.lookup(operator))
        node = Node(operator, [None if x is None else self.tensor(x) for x in inputs], [], attributes)
        if takes_options:
            node.attributes = {"custom_options": custom_options(attributes)}
        else:
            node.attributes = {key: _plain(key, value) for key, value in attributes.items()}
        self._add_outputs(node, outputs)
        stated = [tensor.shape for tensor in node.outputs]
        self._infer(node)
        for tensor, shape, given in zip(node.outputs, stated, outputs or [{}] * len(stated), strict=True):
            if "shape" in given and not tensor.dynamic and tensor.shape != shape:
                raise ModelError(f"{operator} gives {tensor!r}, not the shape {list(shape)}")
            verify_tensor(tensor)
        self._nodes.append(node)
        return [self._keep(tensor) for tensor in node.outputs]

    def tensor(self, value: object) -> Tensor:
        """A tensor of this builder as it is, or any other value as a constant."""
        if not isinstance(value, Tensor):
            return self.constant(value)
        if self._tensors.get(value.name) is not value:
            raise ModelError(f"{value!r} belongs to another builder or graph")
        return value

    def build(self, outputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor]) -> SavableModel:
        """The graph that computes these outputs, which a dict also names. The builder stays usable."""
        if not isinstance(outputs, Mapping):
            listed = [self.tensor(each) for each in ([outputs] if isinstance(outputs, Tensor) else outputs)]
            named = {tensor.name: tensor for tensor in listed}
        else:
            named = {name: self.tensor(each) for name, each in outputs.items()}
            listed = list(named.values())
        nodes = live(self._nodes, listed, _may_change_state)
        if not listed and not nodes:
            raise ModelError("a graph needs at least one output")

        copies = {tensor: replace(tensor) for tensor in self._tensors.values()}
        for name, tensor in named.items():
            if self._tensors.get(name, tensor) is not tensor:
                raise ModelError(f"the name {name!r} is taken by {self._tensors[name]!r}")
            if tensor not in self._inputs:
                copies[tensor].name = name
        graph = SavableModel([copies[t] for t in self._inputs], [copies[t] for t in listed], [], self.name)
        for position, node in enumerate(nodes):
            inputs = [tensor and copies[tensor] for tensor in node.inputs]
            written = [copies[tensor] for tensor in node.outputs]
            graph.nodes.append(Node(node.operator, inputs, written, dict(node.attributes), (position,)))
        graph.signatures["serving_default"] = Signature(
            graph, {t.name: t for t in graph.inputs}, {name: copies[t] for name, t in named.items()}
        )
        verify(graph)
        graph.numbered[graph] = list(graph.tensors())
        for number, tensor in enumerate(graph.numbered[graph]):
            tensor.index = number
        return graph

    def _tensor(
        self,
        kind: str,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        range: Sequence[float] | None = None,
        axis: int = 0,
        pending: Sequence[Tensor] = (),
    ) -> Tensor:
        """A new tensor, which is not the builder's until `_keep`."""
        siblings = {tensor.name for tensor in pending}
        if name is None:
            first = len(self._tensors) + len(pending)
            candidates = (f"{kind}_{number}" for number in builtins.range(first, 2 * first + 1))
            name = next(each for each in candidates if each not in self._tensors and each not in siblings)
        elif not isinstance(name, str) or name in self._tensors or name in siblings:
            raise ModelError(f"a name must be a string that no other tensor has, not {name!r}")
        dtype = _dtype(dtype)
        return Tensor(name, (), dtype, quantization.choose(dtype, scale, zero_point, range, axis))

    def _add_outputs(self, node: Node, outputs: Sequence[Mapping[str, Any]] | None) -> None:
        operator = operators.check_attributes(replace(node))
        usual = operator.result_types(node)
        for position, given in enumerate([{}] * len(usual) if outputs is None else outputs):
            if unknown := given.keys() - RESULT_OPTIONS:
                raise ModelError(
                    f"an output has no option {min(unknown)!r}; it has {', '.join(RESULT_OPTIONS)}"
                )
            kind = usual[min(position, len(usual) - 1)] if usual else ResultType(np.dtype(np.float32))
            options = {"dtype": kind.dtype, **given}
            shape = options.pop("shape", node.operands[0].shape if node.operands else ())
            tensor = self._tensor(node.operator.lower(), pending=node.outputs, **options)
            tensor.shape = integers("a shape", shape)
            tensor.quantization = tensor.quantization or operator.result_quantization(tensor.dtype, kind)
            verify_tensor(tensor)
            node.outputs.append(tensor)

    def _keep(self, tensor: Tensor) -> Tensor:
        verify_tensor(tensor)
        self._tensors[tensor.name] = tensor
        return tensor

    def _infer(self, node: Node) -> None:
        """Check the node and shape its outputs, as specialising will for the inputs' default sizes."""
        inputs = [replace(t, data=self._values[t]) if t in self._values else t for t in node.inputs if t]
        known = dict(zip(node.operands, inputs, strict=True))
        trial = replace(node, inputs=[tensor and known[tensor] for tensor in node.inputs])
        operators.infer(trial)
        values = operators.fold(trial)
        small = all(not t.dynamic and t.size <= _SMALL for t in node.outputs)
        constant = bool(inputs) and all(tensor.data is not None for tensor in inputs)
        if values is None and small and constant and operators.lookup(node.operator).foldable:
            try:
                values = operators.evaluate(trial, [t.data if t else None for t in trial.inputs])
            except InputError as error:
                raise ModelError(str(error)) from None
        if values is not None:
            self._values.update(zip(node.outputs, values, strict=True))
        if any(tensor.signature for tensor in inputs):
            for tensor, other in zip(node.outputs, _shapes_if_larger(trial), strict=True):
                signature = tuple(n if other[i : i + 1] == (n,) else -1 for i, n in enumerate(tensor.shape))
                tensor.signature = signature if -1 in signature else None


def _shapes_if_larger(node: Node) -> list[Shape]:
    """The outputs' shapes when every dynamic dimension grows, which shows the ones that follow."""

    def grown(tensor: Tensor | None, least: int) -> Tensor | None:
        if tensor is None or tensor.signature is None:
            return tensor
        factors = [
            max(2, least // max(n, 1)) if is_flexible(tensor, i) else 1 for i, n in enumerate(tensor.shape)
        ]
        return replace(tensor, shape=tuple(map(mul, tensor.shape, factors)), data=None)

    # Multiples keep a size divisible. A small one should outgrow any stride, unless that passes a limit.
    for least in (64, 0):
        outputs = [replace(tensor) for tensor in node.outputs]
        with suppress(ModelError):
            operators.infer(replace(node, inputs=[grown(t, least) for t in node.inputs], outputs=outputs))
            return [() if tensor.dynamic else tensor.shape for tensor in outputs]
    return [()] * len(node.outputs)


def _plain(name: str, value: object) -> Any:
    """An attribute in the form that a loaded model has it."""
    if name.endswith("_type") and name != "kernel_type" and isinstance(value, str | type):
        return _dtype(value)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(value) if isinstance(value, list) else value
