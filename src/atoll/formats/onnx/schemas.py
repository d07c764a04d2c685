"""What the standard says of a node: its attributes, its outputs' types, and its function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

import onnx
from onnx import AttributeProto, TensorProto, defs

from atoll.errors import ModelError
from atoll.formats.onnx.tensors import Unsupported
from atoll.operators import require

NEWEST = defs.onnx_opset_version()

# Attributes that are inputs to a mapping, with their positions. Most became inputs in a later opset.
_AXES = {"axes": 1}
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
AS_INPUTS: dict[str, dict[str, int]] = {
    **{f"Reduce{kind}": _AXES for kind in _REDUCTIONS},
    "Squeeze": _AXES,
    "Unsqueeze": _AXES,
    "Clip": {"min": 1, "max": 2},
    "ConstantOfShape": {"value": 1},
    "DFT": {"axis": 2},
    "Dropout": {"ratio": 1},
    "Pad": {"pads": 1, "value": 2},
    "Slice": {"starts": 1, "ends": 2, "axes": 3},
    "Split": {"split": 1},
    "TopK": {"k": 1},
    "Upsample": {"scales": 1},
}
# Attributes that name the first output's type.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# An output whose type is otherwise open has that of the first of these inputs that is there, or the last.
_OPEN: dict[str, tuple[tuple[int, ...], int]] = {
    "Bernoulli": ((0,), 0),
    "ConstantOfShape": ((1,), TensorProto.FLOAT),
    "DequantizeLinear": ((1,), 0),
    "EyeLike": ((0,), 0),
    "Multinomial": ((), TensorProto.INT32),
    "QuantizeLinear": ((2,), TensorProto.UINT8),
    "RandomNormalLike": ((0,), 0),
    "RandomUniformLike": ((0,), 0),
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SplitToSequence"), ((0,), 0)),
}


@cache
def schema_of(operator: str, version: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(operator, version, "")
    except defs.SchemaError:
        return None


@cache
def _declared(schema: defs.OpSchema) -> dict[str, defs.OpSchema.Attribute]:
    return schema.attributes


def check_attributes(schema: defs.OpSchema, attributes: Mapping[str, AttributeProto]) -> None:
    declared = _declared(schema)
    for name, attribute in attributes.items():
        if name not in declared:
            raise Unsupported(f"{schema.name} with the attribute {name!r:.80}")
        require(attribute.type == int(declared[name].type), f"its attribute {name} is of the wrong type")
    for name, each in declared.items():
        require(name in attributes or not each.required, f"it lacks the attribute {name}")


def defaults(schema: defs.OpSchema) -> dict[str, AttributeProto]:
    return {name: each.default_value for name, each in _declared(schema).items() if each.default_value.type}


@cache
def _signature(schema: defs.OpSchema) -> tuple[list[str], list[str], dict[str, int]]:
    """The type variable of each input and output, and the one type of those that allow only one."""
    inputs, outputs = ([each.type_str for each in side] for side in (schema.inputs, schema.outputs))
    allowed = {each.type_str: list(each.types) for each in schema.outputs}
    codes = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
    return inputs, outputs, {name: codes.get(only[0], 0) for name, only in allowed.items() if len(only) == 1}


def output_types(
    schema: defs.OpSchema, inputs: Sequence[int], attributes: Mapping[str, AttributeProto], count: int
) -> list[int]:
    """An input that was left out has the type 0."""
    taken, given, fixed = _signature(schema)
    bound = {name: code for name, code in reversed(list(zip(taken, inputs, strict=False))) if code} | fixed
    positions, otherwise = _OPEN.get(schema.name, ((), TensorProto.FLOAT))
    otherwise = next((inputs[at] for at in positions if at < len(inputs) and inputs[at]), otherwise)
    types = [bound.get(given[min(position, len(given) - 1)], otherwise) for position in range(count)]
    for name in TYPE_ATTRIBUTES:
        if name in attributes and attributes[name].i:
            types[0] = attributes[name].i
    return types


def function_of(
    schema: defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[int], version: int
) -> onnx.FunctionProto | None:
    """The standard's own definition of a node in terms of other operators, if it has one."""
    require(schema.min_input <= len(inputs) <= schema.max_input, f"it cannot take {len(inputs)} inputs")
    require(all(inputs[: schema.min_input]), "an input is missing")
    require(schema.min_output <= len(node.output) <= schema.max_output, "it has the wrong number of outputs")

    def fitting(versions: list[int]) -> int:
        return max((each for each in versions if each <= version), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:
        types = [
            onnx.helper.make_tensor_type_proto(code, None) if code else onnx.TypeProto() for code in inputs
        ]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                fitting(versions), node.SerializeToString(), [each.SerializeToString() for each in types]
            )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(f"{str(error)!r:.300}") from None
    elif versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(fitting(versions))
    else:
        return None
    return onnx.FunctionProto.FromString(body) if body else None
