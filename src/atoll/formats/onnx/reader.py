"""From the bytes of an ONNX file to a verified graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

import onnx

from atoll.errors import ModelError
from atoll.formats.onnx import tensors
from atoll.formats.onnx.joins import join_early
from atoll.formats.onnx.nodes import NodeReader, opsets_of, widened
from atoll.formats.onnx.parsing import parsed
from atoll.formats.onnx.scopes import Namespace, Refused, Typed
from atoll.formats.onnx.tensors import Unsupported, text
from atoll.formats.tflite.saving import SavableModel
from atoll.graph import Node, Tensor
from atoll.graph.verify import verify
from atoll.operators import require

_ABOUT = ("producer_name", "producer_version", "domain", "doc_string")


class OnnxModel(SavableModel):
    def save(self, path: str | os.PathLike[str]) -> None:
        raise ModelError("an ONNX model cannot be saved as .tflite; `net.save` writes a package of it")


def companions(data: bytes | memoryview) -> list[str]:
    model = parsed(data)
    stored = (each for graph in (model.graph, *model.functions) for each in tensors.stored_in(graph))
    return sorted(
        {tensors.location(each) for each in stored if tensors.is_external(each)} - {tensors.OWN_FILE}
    )


def read(data: bytes | memoryview, files: Mapping[str, memoryview]) -> SavableModel:
    """Large constants are views of these buffers."""
    proto = parsed(data)
    reader = NodeReader(proto, {**files, tensors.OWN_FILE: memoryview(data)})
    scope = Namespace(opsets_of(proto.opset_import))
    model = OnnxModel([], [], scope.nodes, text(proto.graph.name))
    reader.initializers(proto.graph, scope)
    for port in proto.graph.input:
        if not scope.knows(name := text(port.name)):  # Old files list their weights as inputs too.
            try:
                model.inputs.append(_port(port, _element_type(port)))
                scope.values[name] = widened(model.inputs[-1], _element_type(port), scope)
            except Unsupported as error:
                reader.lacking.add(str(error))
                scope.refused.add(name)
    reader.nodes(proto.graph.node, scope)
    outputs: dict[str, Tensor] = {}
    for port in proto.graph.output:
        try:
            with suppress(Refused):
                if (name := text(port.name)) not in outputs:
                    outputs[name] = _output(port, scope)
                model.outputs.append(outputs[name])
        except Unsupported as error:
            reader.lacking.add(str(error))
    # What no output depends on does no harm.
    if len(model.outputs) < len(proto.graph.output) or any(
        text(port.name) in scope.refused for port in proto.graph.input
    ):
        raise ModelError(f"the model uses what atoll does not have: {', '.join(sorted(reader.lacking))}")
    require(model.outputs, "the model has no outputs")

    model.metadata = {text(entry.key): text(entry.value).encode() for entry in proto.metadata_props}
    model.about = {name: text(getattr(proto, name)) for name in _ABOUT}
    model.about |= {
        "model_version": str(proto.model_version),
        "graph_doc_string": text(proto.graph.doc_string),
    }
    verify(model)
    model.subgraphs = model.graphs()
    join_early(model.subgraphs)
    return model


def _element_type(port: onnx.ValueInfoProto) -> int:
    kind = port.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        raise Unsupported(f"{kind.removesuffix('_type').replace('_', ' ')}s as inputs or outputs")
    return port.type.tensor_type.elem_type


def _port(port: onnx.ValueInfoProto, code: int) -> Tensor:
    """A size that the file leaves open is 1 until the caller chooses it."""
    if code not in tensors.PORTS:
        raise Unsupported(f"inputs or outputs of the type {tensors.type_name(code)}")
    declared = port.type.tensor_type
    sizes = [max(each.dim_value, -1) if each.HasField("dim_value") else -1 for each in declared.shape.dim]
    tensor = Tensor(text(port.name), tuple(map(abs, sizes)), tensors.PORTS[code])
    tensor.dynamic = not declared.HasField("shape")
    if -1 in sizes or tensor.dynamic:
        tensor.signature = tuple(sizes)
        tensor.size_names = tuple(text(each.dim_param) or None for each in declared.shape.dim)
    return tensor


def _output(port: onnx.ValueInfoProto, scope: Namespace) -> Tensor:
    """The declared shape is only what the file says. Specialising finds the true one."""
    declared, value = _element_type(port), scope.get(text(port.name))
    output = _port(port, declared or value.code)
    require(
        tensors.computed(declared or value.code) == value.tensor.dtype,
        f"the output {output.name!r:.80} is declared as {output.dtype}, but is {value.tensor.dtype}",
    )
    _finish(value, output, scope)
    return output


def _finish(value: Typed, output: Tensor, scope: Namespace) -> None:
    operator = "CAST" if output.dtype != value.tensor.dtype else "onnx.Output"
    scope.nodes.append(Node(operator, [value.tensor], [output]))
