"""What an operator is, and the families that devices build their kernels around."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Node, Quantization, Shape
from atoll.operators import attributes
from atoll.operators.attributes import Activation
from atoll.operators.checks import ANY, FLOAT

# What a formula computes with: a NumPy array, a value of generated code, or a Python number beside either.
Numbers = Any
Kind = TypeVar("Kind", bound="Operator")


def require(condition: object, message: str) -> None:
    """Refuse a node. The caller of `infer` adds which node it was."""
    if not condition:
        raise ModelError(message)


class ResultType(NamedTuple):
    dtype: np.dtype
    quantization: Quantization | None = None


class Operator:
    """The one home of an operator's attributes, checks, types, shapes and meaning.

    Its annotated fields are its attributes. `registry.operator_of` gives an instance with a node's values.
    """

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, object]] = {}  # Of every attribute. It is made from the fields.
    hints: ClassVar[tuple[str, ...]] = ()  # What a node may also say, which cannot change atoll's result.
    kinds: ClassVar[tuple[str, ...]] = ()  # The types of data that it takes, as `checks.kind` names them.
    internal: ClassVar[bool] = False  # Only expansions use it: it is no operator of TFLite's.
    arity: ClassVar[tuple[int, int] | None] = None  # How many inputs must be there, and how many may.
    results: ClassVar[int | None] = None  # How many outputs there are. None leaves a count to `infer`.
    parameters: ClassVar[tuple[int, ...]] = ()  # The inputs whose values `infer` reads if they are constant.
    # True if `infer` and `evaluate` cope with `dynamic` tensors. Otherwise they never meet one: such a node
    # is checked at each run, against the arrays that came.
    accepts_dynamic: ClassVar[bool] = False
    foldable: ClassVar[bool] = True  # False if it may neither run at compile time nor be merged with a twin.
    # For outputs whose types nobody states:
    gives: ClassVar[tuple[str | None, ...]] = (None,)  # The type of each. None is that of the input
    typed_like: ClassVar[int] = 0  # at this position.
    fixed_range: ClassVar[tuple[float, float] | None] = None  # Of a quantized result, without its upper end.
    keeps_range: ClassVar[bool] = True  # False if that input's quantization might silently clip the result.

    def __init_subclass__(cls) -> None:
        cls.defaults = attributes.declared(cls)

    def having(self: Kind, values: Mapping[str, object]) -> Kind:
        """The same operator with these attributes, which have been checked."""
        if not self.defaults:
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), **{name: values[name] for name in self.defaults if name in values})
        return bound

    @property
    def activation(self) -> str:
        """The one that is fused into it."""
        return "NONE"

    @property
    def computes_floats(self) -> bool:
        """Whether float16 values are widened for it. An operator that takes any type only moves them."""
        return FLOAT in self.kinds and self.kinds != ANY

    def result_types(self, node: Node) -> Sequence[ResultType]:
        """The usual type of each output, for a node that has none yet."""
        like = node.optional(self.typed_like)
        inherited = ResultType(like.dtype, like.quantization) if like else ResultType(np.dtype(np.float32))
        return [inherited if name is None else ResultType(np.dtype(name)) for name in self.gives]

    def result_quantization(self, dtype: np.dtype, usual: ResultType) -> Quantization | None:
        """For an output of this type, whose quantization was left open."""
        if dtype.kind not in "iu" or usual.quantization is None:
            return None
        if self.fixed_range and dtype.itemsize > 1:
            return Quantization.single(2**-15)
        if self.fixed_range:
            scale = (self.fixed_range[1] - self.fixed_range[0]) / 256
            return Quantization.single(scale, np.iinfo(dtype).min - round(self.fixed_range[0] / scale))
        if not self.keeps_range or dtype != usual.dtype:
            raise ModelError(f"a quantized {self.name} needs its result's range, or its scale and zero_point")
        return usual.quantization

    def infer(self, node: Node) -> Sequence[Shape | None]:
        """Check everything that `evaluate` and generated code rely on, and give each output's shape.

        A shape is None where it depends on values that are not constant.
        """
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """The meaning, in NumPy. For integers this defines the bits that every device must give.

        An input that was left out is None.
        """
        raise NotImplementedError

    def expand(self, node: Node) -> list[Node] | None:
        """Simpler nodes that write the same outputs with the same bits, or None to stay whole."""
        return None

    def fold(self, node: Node) -> Sequence[np.ndarray] | None:
        """The outputs, if the inputs' shapes alone settle them."""
        return None

    def updates(self, node: Node) -> Mapping[int, Shape]:
        """The position and shape of each input that the operator updates in place.

        Specialising makes the node pure: it appends one output for each, which takes the new value.
        """
        return {}

    def work(self, node: Node) -> int:
        """Multiply-adds, or else the elements of the largest tensor that is not constant."""
        return max((t.size for t in (*node.operands, *node.outputs) if t.data is None), default=0)


class Activated(Operator):
    fused_activation_function: Activation = "NONE"  # TANH takes a `detour`, so others see only clamps.

    @property
    def activation(self) -> str:
        return self.fused_activation_function


class Math(Protocol):
    """What a formula may call, beside + - * / unary minus, comparisons and & | ^ ~ on its values.

    Arguments are values or Python numbers, which take the type of the value beside them.
    """

    def minimum(self, a: Numbers, b: Numbers) -> Numbers: ...
    def maximum(self, a: Numbers, b: Numbers) -> Numbers: ...
    def where(self, condition: Numbers, a: Numbers, b: Numbers) -> Numbers: ...
    def abs(self, x: Numbers) -> Numbers: ...
    def floor(self, x: Numbers) -> Numbers: ...
    def ceil(self, x: Numbers) -> Numbers: ...
    def rint(self, x: Numbers) -> Numbers: ...
    def sqrt(self, x: Numbers) -> Numbers: ...
    def floor_divide(self, a: Numbers, b: Numbers) -> Numbers: ...
    def exp(self, x: Numbers) -> Numbers: ...
    def log(self, x: Numbers) -> Numbers: ...
    def logistic(self, x: Numbers) -> Numbers: ...
    def tanh(self, x: Numbers) -> Numbers: ...
    def erf(self, x: Numbers) -> Numbers: ...
    def normal_share(self, x: Numbers) -> Numbers: ...  # Of the standard normal distribution, below x.
    def sin(self, x: Numbers) -> Numbers: ...
    def cos(self, x: Numbers) -> Numbers: ...
    def power(self, a: Numbers, b: Numbers) -> Numbers: ...


class Elementwise(Operator):
    """One scalar formula over inputs that broadcast, evaluated by NumPy or by the vector language.

    Quantized inputs enter as `float32(stored - zero_point) * scale`. A quantized output leaves as
    `zero_point + even(result * (float32(1) / scale))`, saturated. Each step is rounded to float32.
    """

    # True if the formula uses only operations that IEEE 754 rounds one way. Any other formula is evaluated
    # in float64 on quantized tensors, so that processors agree, and devices take it from a table.
    exact: ClassVar[bool] = True

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        """The result on real values, a fused activation included."""
        raise NotImplementedError


class Selection(Operator):
    """Each output is a strided view of one input, so a device can often avoid the copy."""

    source: ClassVar[int] = 0  # The position of that input. The others are parameters.

    def views(self, node: Node, x: np.ndarray) -> Sequence[np.ndarray]:
        """For each output, a view of `x` whose elements in row-major order are the output's.

        `x` may have any strides and no memory behind it. So use only what never copies or reads: basic
        indexing that keeps an array, transposing, broadcasting, and reshaping that splits axes.
        """
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        views = self.views(node, inputs[self.source])
        return [view.reshape(tensor.shape) for view, tensor in zip(views, node.outputs, strict=True)]


class Assembly(Operator):
    """The output is put together from copies, so a device can often have producers write in place."""

    def pieces(
        self, node: Node, out: np.ndarray, *inputs: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pairs of a view of `out` and what goes there, which together cover `out` once.

        The second is a view of an input, of the same shape, or a new 0-d array to fill with. As in
        `Selection.views`, the arrays may have no memory behind them.
        """
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        out = np.empty(node.output.shape, node.output.dtype)
        for target, source in self.pieces(node, out, *inputs):
            target[...] = source
        return [out]
