"""One-node models, and running them in atoll and in LiteRT."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

import atoll
from atoll import operators
from atoll.formats.tflite import write
from atoll.graph import Graph, Node, Quantization, Tensor

RANDOM = np.random.default_rng(7)


def reseed():
    """So that the next case does not depend on which were made before it."""
    RANDOM.bit_generator.state = np.random.default_rng(7).bit_generator.state


class Form(NamedTuple):
    """How a tensor stores its values."""

    dtype: str
    scale: float | tuple | None = None
    zero_point: int = 0
    axis: int = 0
    storage: str | None = None

    def tensor(self, data=None):
        quantization = None
        if self.scale is not None:
            scales = tuple(np.atleast_1d(np.float32(self.scale)).tolist())
            quantization = Quantization(scales, (self.zero_point,) * len(scales), self.axis)
        shape = () if data is None else data.shape
        return Tensor("", shape, np.dtype(self.dtype), quantization, data, storage=self.storage)


F32, F16, I32, I64, BOOL, C64 = map(Form, ("float32", "float16", "int32", "int64", "bool", "complex64"))


class Fed(NamedTuple):
    """An input that arrives at run time."""

    tensor: Tensor


def constant(values, form=None):
    data = np.asarray(values, form and form.dtype)
    if form is None:
        form = {"f": F32, "b": BOOL}.get(data.dtype.kind if data.size else "i", I32)
    return form.tensor(data.astype(form.dtype))


def fixed(shape, form=F32, low=None, high=None):
    """A constant of random values, by default over all of a narrow integer type's range."""
    dtype = np.dtype(form.dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        least, most = (limits.min, limits.max) if dtype.itemsize <= 2 else (max(limits.min, -99), 99)
        data = RANDOM.integers(
            least if low is None else low, most if high is None else high, shape, endpoint=True
        )
    elif dtype.kind == "b":
        data = RANDOM.random(shape) < 0.5
    else:
        data = RANDOM.uniform(-3 if low is None else low, 3 if high is None else high, shape)
        data = data + 1j * RANDOM.uniform(-3, 3, shape) if dtype.kind == "c" else data
    return constant(data, form)


def fed(shape, form=F32, low=None, high=None):
    return Fed(fixed(shape, form, low, high))


def given(values, form=None):
    return Fed(constant(values, form))


@dataclass
class Case:
    operator: str
    inputs: list  # Each is Fed, a constant, None, or values for a constant.
    outputs: list
    attributes: dict = field(default_factory=dict)
    steps: int = 1  # How far a quantized result may lie from LiteRT's.
    xnnpack: bool = False  # Compare with LiteRT's default, in place of its reference kernels.

    def __post_init__(self):
        self.inputs = [x if x is None or isinstance(x, Fed | Tensor) else constant(x) for x in self.inputs]

    def __str__(self):
        return f"{self.operator}-{next((x.tensor.dtype for x in self.inputs if isinstance(x, Fed)), '')}"

    @property
    def arrays(self):
        """A value for each of the node's inputs."""
        return [x and (x.tensor if isinstance(x, Fed) else x).data for x in self.inputs]

    @property
    def feeds(self):
        return [x.tensor.data for x in self.inputs if isinstance(x, Fed)]

    def node(self):
        inputs = [
            replace(x.tensor, data=None) if isinstance(x, Fed) else x and replace(x) for x in self.inputs
        ]
        node = Node(
            self.operator, inputs, [form.tensor() for form in self.outputs], dict(self.attributes), (0,)
        )
        for number, tensor in enumerate((*node.operands, *node.outputs)):
            tensor.name = f"t{number}"
        return node

    def model(self):
        node = self.node()
        operators.infer(node)
        node.attributes = dict(self.attributes)
        return write(Graph([t for t in node.operands if t.data is None], node.outputs, [node]))

    def evaluate(self):
        node = self.node()
        operators.infer(node)
        return operators.evaluate(node, self.arrays)

    def run(self, devices=None):
        with atoll.compile(self.model(), devices=devices, cache=False) as net:
            return net.run(*self.feeds)

    def litert(self):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.AUTO if self.xnnpack else OpResolverType.BUILTIN_REF
        interpreter = Interpreter(model_content=self.model(), experimental_op_resolver_type=kernels)
        interpreter.allocate_tensors()
        for detail, array in zip(interpreter.get_input_details(), self.feeds, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]

    def all_fed(self):
        """The same with every constant arriving at run time."""
        return replace(self, inputs=[Fed(x) if isinstance(x, Tensor) else x for x in self.inputs])


def case(operator, *inputs, out=None, steps=1, xnnpack=False, **attributes):
    """Without `out`, the one output is stored like the first input that is fed."""
    if out is None:
        first = next(x.tensor for x in inputs if isinstance(x, Fed))
        out = Form(first.dtype.name, first.quantization and first.scale, first.zero_point)
    return Case(operator, list(inputs), out if isinstance(out, list) else [out], attributes, steps, xnnpack)


def assert_agree(got, wanted, forms, steps=0):
    """Quantized results within `steps`, other integers equal, floats within rounding."""
    for a, b, form in zip(got, wanted, forms, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind in "fc":
            tolerance = 100 * np.finfo(a.dtype).eps if a.dtype != np.float16 else 2e-3
            typical = np.abs(b[np.isfinite(b) & (np.abs(b) < np.finfo(a.dtype).max)]).mean() if b.any() else 0
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * typical)
        elif form.scale is not None and steps:
            assert np.abs(a.astype(np.int64) - b).max(initial=0) <= steps
        else:
            np.testing.assert_array_equal(a, b)
