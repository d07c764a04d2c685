"""The nodes of a file's graphs and functions, as atoll's. Calls are inlined, and every tensor gets a type."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto

from atoll.errors import ModelError
from atoll.formats.onnx import mappings, schemas, tensors  # noqa: F401
from atoll.formats.onnx.control import CONTROL
from atoll.formats.onnx.draws import DRAWS, drawn
from atoll.formats.onnx.idioms import Idioms
from atoll.formats.onnx.mapping import STANDARD, Mapped, TypeRule
from atoll.formats.onnx.scopes import Namespace, Refused, Typed, literal
from atoll.formats.onnx.tensors import Unsupported, text
from atoll.graph import Node, Tensor, limits
from atoll.operators import OPERATORS, require

_DEEPEST = 64  # Calls and subgraphs within one another.
_OPTIONALS = ("OptionalHasElement", "OptionalGetElement")
_LITERALS = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
}


def domain_of(given: str | bytes) -> str:
    return STANDARD if given in ("", "ai.onnx") else text(given)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


class NodeReader:
    def __init__(self, model: onnx.ModelProto, files: Mapping[str, memoryview]) -> None:
        self.lacking: set[str] = set()
        self._files = files
        self._functions = {(domain_of(f.domain), text(f.name), f.overload): f for f in model.functions}
        self._count, self._idioms = 0, Idioms()

    def graph(self, proto: onnx.GraphProto, scope: Namespace, inputs: Sequence[Typed]) -> list[Typed]:
        """A subgraph's outputs, given its inputs."""
        self.initializers(proto, scope)
        ports = [name for port in proto.input if (name := text(port.name)) not in scope.values]
        require(len(ports) == len(inputs), f"its subgraph takes {len(ports)} inputs, not {len(inputs)}")
        scope.values.update(zip(ports, inputs, strict=True))
        self.nodes(proto.node, scope)
        return [scope.get(text(port.name)) for port in proto.output]

    def initializers(self, proto: onnx.GraphProto, scope: Namespace) -> None:
        stored = [(each.name, each) for each in proto.initializer]
        for name, each in (*stored, *((each.values.name, each) for each in proto.sparse_initializer)):
            try:
                scope.values[text(name)] = self._stored(each, text(name), scope)
            except Unsupported as error:
                self.lacking.add(str(error))
                scope.refused.add(text(name))

    def nodes(self, protos: Sequence[NodeProto], scope: Namespace) -> None:
        require(scope.depth <= _DEEPEST, f"functions and subgraphs are nested more than {_DEEPEST} deep")
        for proto in _in_order(protos, scope):
            self._count += 1
            require(self._count <= 2 * limits.MAX_NODES, "with its functions inlined, it has too many nodes")
            names = [text(name) for name in proto.output]
            try:
                results = self._node(proto, names, scope)
                require(len(results) >= len(names), f"it has {len(results)} outputs, not {len(names)}")
                scope.values.update((name, each) for name, each in zip(names, results, strict=False) if name)
            except (Unsupported, Refused) as error:
                self.lacking.update(error.args)
                scope.refused.update(names)
            except ModelError as error:
                if scope.depth > 2:
                    raise
                where = f"{_printable(text(proto.op_type))}, writing {''.join(names[:1])!r:.80}"
                raise ModelError(f"the node ({where}): {error}") from None

    def _node(self, proto: NodeProto, names: list[str], scope: Namespace) -> Sequence[Typed | None]:
        domain, name = domain_of(proto.domain), text(proto.op_type)
        attributes = _attributes(proto, scope)
        if (function := self._functions.get((domain, name, proto.overload))) is not None:
            return self._call(function, proto, attributes, scope)
        schema = schemas.schema_of(name, _version(scope)) if domain == STANDARD else None
        operator = OPERATORS.get(f"{domain}.{name}")
        if not isinstance(operator, Mapped) or (schema is None and operator.types is None):
            operator = None
        if operator is None and not (schema and _is_built_in(schema)):
            raise Unsupported(_printable(name if domain == STANDARD else f"{domain}.{name}"))
        require(names, "it has no outputs")
        inputs = [scope.find(text(each)) for each in proto.input]
        if schema is not None:
            schemas.check_attributes(schema, attributes)
        if name in DRAWS and domain == STANDARD:
            inputs = (
                [self._constant(attributes.pop("shape"), name, scope)] if "shape" in attributes else inputs
            )
            inputs = drawn(name, inputs, attributes, scope)
        if operator is not None and not (schema and _is_built_in(schema) and _exceeds(proto, operator)):
            return self._mapped(operator, schema, inputs, names, attributes, scope)
        assert schema is not None
        if name == "Constant":
            require(len(attributes) == 1, "it needs one value")
            return [self._constant(next(iter(attributes.values())), scope.prefix + names[0], scope)]
        if name == "SequenceEmpty":
            return [literal([], attributes["dtype"].i if "dtype" in attributes else TensorProto.FLOAT)]
        if name in _OPTIONALS:  # A value that is there is a tensor, since there are no others.
            given = inputs[0] if inputs else None
            return [literal(given is not None, TensorProto.BOOL) if name == "OptionalHasElement" else given]
        if name in CONTROL:
            results = CONTROL[name](self.graph, scope, inputs, attributes)
            for result, label in zip(results, names, strict=False):
                result.tensor.name = scope.prefix + label
            return results
        whole = NodeProto(op_type=name, input=proto.input, output=proto.output, attribute=attributes.values())
        codes = [each.code if each else 0 for each in inputs]
        if (function := schemas.function_of(schema, whole, codes, _version(scope))) is None:
            raise Unsupported(f"{name} with these types and attributes")
        return self._call(function, proto, schemas.defaults(schema) | attributes, scope)

    def _call(
        self,
        function: onnx.FunctionProto,
        proto: NodeProto,
        given: dict[str, AttributeProto],
        scope: Namespace,
    ) -> list[Typed | None]:
        require(len(proto.input) <= len(function.input), "it has more inputs than its function")
        arguments = {text(each.name): each for each in function.attribute_proto} | given
        prefix = f"{scope.prefix}{''.join(map(text, proto.output[:1]))}/"[-200:]
        opsets = scope.opsets | opsets_of(function.opset_import)
        inner = Namespace(opsets, None, scope.nodes, arguments, prefix, scope.depth + 1)
        inner.values = dict.fromkeys(map(text, function.input))
        inner.values.update(zip(inner.values, [scope.find(text(each)) for each in proto.input], strict=False))
        self.nodes(function.node, inner)
        pairs = zip(function.output, proto.output, strict=False)
        return [inner.get(text(name)) if wanted else None for name, wanted in pairs]

    def _mapped(
        self,
        operator: Mapped,
        schema: onnx.defs.OpSchema | None,
        inputs: list[Typed | None],
        names: list[str],
        attributes: dict[str, AttributeProto],
        scope: Namespace,
    ) -> list[Typed | None]:
        label, wanted = operator.name.removeprefix(f"{STANDARD}."), len(names)
        while len(names) > 1 and not names[-1]:
            names = names[:-1]
        for name, position in schemas.AS_INPUTS.get(label, {}).items():
            if name in attributes:
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = self._constant(attributes.pop(name), name, scope)
        codes = [each.code if each else 0 for each in inputs]
        if schema is not None:
            types = schemas.output_types(schema, codes, attributes, len(names))
        else:
            types = [_type(each, codes) for each in operator.types or ()][: len(names)]
        if len(types) < len(names):
            raise Unsupported(f"{label} with {len(names)} outputs")
        results = [Typed.new(scope.prefix + name, code) for name, code in zip(names, types, strict=False)]

        values = {name: _value(each) for name, each in attributes.items()}
        for name in values.keys() - operator.defaults.keys():
            if name not in schemas.TYPE_ATTRIBUTES:
                raise Unsupported(f"{label} with the attribute {name!r:.80}")
            del values[name]
        implied = {
            "version": scope.opsets.get(STANDARD, 0),
            "outputs": len(results),
            "result": results[0].tensor.dtype,
            "source_type": tensors.type_name(codes[0] if codes else 0),
            "result_type": tensors.type_name(types[0]),
        }
        values |= {name: value for name, value in implied.items() if name in operator.defaults}
        operands = [each.tensor if each else None for each in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        scope.nodes.append(Node(operator.name, operands, [each.tensor for each in results], values))
        self._idioms.note(scope.nodes)
        return [*results, *[None] * (wanted - len(names))]

    def _constant(self, attribute: AttributeProto, name: str, scope: Namespace) -> Typed:
        if attribute.type in _LITERALS:
            return literal(_value(attribute), _LITERALS[attribute.type])
        if attribute.type not in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            raise Unsupported("the type string")
        return self._stored(onnx.helper.get_attribute_value(attribute), name, scope)

    def _stored(self, proto: TensorProto | onnx.SparseTensorProto, name: str, scope: Namespace) -> Typed:
        if isinstance(proto, TensorProto):
            tensor, code = tensors.constant(proto, name, self._files), proto.data_type
        else:
            tensor, code = tensors.densified(proto, name, self._files), proto.values.data_type
        return widened(tensor, code, scope)


def widened(tensor: Tensor, code: int, scope: Namespace) -> Typed:
    """A port or a constant, in the type that it is computed in."""
    if tensor.dtype != np.float16:
        return Typed(tensor, code)
    return scope.add("CAST" if tensor.data is None else "DEQUANTIZE", [Typed(tensor, code)])


def _version(scope: Namespace) -> int:
    require(STANDARD in scope.opsets, "the file does not say which opset it uses")
    version = scope.opsets[STANDARD]
    if not 1 <= version <= schemas.NEWEST:
        raise Unsupported(f"opset {version} (the newest that is known is {schemas.NEWEST})")
    return version


def _is_built_in(schema: onnx.defs.OpSchema) -> bool:
    """Whether an operator needs no mapping."""
    has_function = schema.has_function or schema.has_context_dependent_function
    return schema.name in ("Constant", "SequenceEmpty", *CONTROL, *_OPTIONALS) or has_function


def _exceeds(proto: NodeProto, operator: Mapped) -> bool:
    """Whether a node is more than the usual case, which is all that some mappings take."""
    if not operator.partial:
        return False
    unknown = any(each.name not in operator.defaults for each in proto.attribute)
    return unknown or any(proto.input[operator.allowed :]) or any(proto.output[1:])


def _type(rule: TypeRule, inputs: list[int]) -> int:
    for each in rule if isinstance(rule, tuple) else [rule]:
        if isinstance(each, str):
            return TensorProto.DataType.Value(each.upper())
        if each < len(inputs) and inputs[each]:
            return inputs[each]
    raise ModelError("an input is missing")


def _attributes(proto: NodeProto, scope: Namespace) -> dict[str, AttributeProto]:
    """With those that refer to the call's filled in."""
    found = {}
    for attribute in proto.attribute:
        name = text(attribute.name)
        if name.startswith("__"):  # A tool's own note.
            continue
        if not attribute.ref_attr_name:
            found[name] = attribute
        elif (given := scope.arguments.get(text(attribute.ref_attr_name))) is not None:
            found[name] = AttributeProto()
            found[name].CopyFrom(given)
            found[name].name = name
    return found


def _value(attribute: AttributeProto) -> object:
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return attribute.i if attribute.type == AttributeProto.INT else attribute.f
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return tuple(attribute.ints if attribute.type == AttributeProto.INTS else attribute.floats)
        case AttributeProto.STRING:
            return text(attribute.s)
        case AttributeProto.STRINGS:
            return tuple(map(text, attribute.strings))
    raise ModelError(f"its attribute {text(attribute.name)!r:.80} is of the wrong type")


def _printable(name: str) -> str:
    return name[:200] if name.isprintable() else repr(name[:200])


def _in_order(protos: Sequence[NodeProto], scope: Namespace) -> Iterator[NodeProto]:
    """The file's order, but for nodes that come before what they read. Editing tools leave files so."""
    written = {text(name) for proto in protos for name in proto.output} - {""}
    waiting: dict[str, list[NodeProto]] = {}
    for first in protos:
        ready = [first]
        while ready:
            proto = ready.pop()
            lacking = next(
                (name for name in _reads(proto) if name in written and not scope.knows(name)), None
            )
            if lacking is not None:
                waiting.setdefault(lacking, []).append(proto)
                continue
            yield proto
            for name in proto.output:
                ready += reversed(waiting.pop(text(name), []))
    require(not waiting, f"the file is damaged: {min(waiting, default='')!r:.80} depends on itself")


def _reads(proto: NodeProto) -> Iterator[str]:
    yield from map(text, proto.input)
    for attribute in proto.attribute:
        if attribute.type == AttributeProto.GRAPH:
            graph = attribute.g
            own = {text(each.name) for each in (*graph.input, *graph.initializer)}
            own.update(text(name) for node in graph.node for name in node.output)
            used = (*(name for node in graph.node for name in _reads(node)), *(p.name for p in graph.output))
            yield from (name for name in map(text, used) if name not in own)
