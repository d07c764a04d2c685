"""What the caller chose of a model: its signature, its inputs' shapes and the tensors to give."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import index

from atoll.errors import InputError, ModelError
from atoll.graph import Graph, Model, Shape, Signature, Tensor
from atoll.graph.verify import verify, verify_tensor
from atoll.passes.simplifier import blank

InputShapes = Sequence[Sequence[int] | None] | Mapping[str, Sequence[int] | None]
Outputs = Iterable[str | int | Tensor]


class Choices:
    def __init__(
        self, model: Model, signature: str | None, shapes: InputShapes | None, outputs: Outputs | None
    ) -> None:
        self._key, self._entry = _entry(model, signature)
        source = self._entry.graph
        verify(source)
        wanted = source.outputs if outputs is None else _outputs(self._entry, outputs)
        self.graph = Graph(
            source.inputs, wanted, source.nodes, source.name
        )  # The source, with those outputs.
        self.partial = not set(source.outputs) <= set(wanted)
        self._shapes = _shapes(self._entry, shapes)
        # Whether the file itself says that it leaves sizes open, and the caller has chosen none.
        self.open = not self._shapes and any(tensor.size_names is not None for tensor in source.inputs)
        self.inputs = [_input(tensor, self._shapes.get(tensor, tensor.shape)) for tensor in source.inputs]

    def named(self, graph: Graph) -> Model:
        """A specialised graph with the signature that was chosen, in terms of its own tensors."""
        model, old = Model.of(graph), self.graph
        for tensor in model.outputs[: len(old.outputs)]:
            tensor.signature = _signature(tensor, tensor.shape)
        if self._key is not None:
            new = dict(zip(old.inputs, model.inputs, strict=False))
            new.update(zip(old.outputs, model.outputs, strict=False))
            sides = self._entry.inputs, self._entry.outputs
            names = [{name: new[tensor] for name, tensor in side.items() if tensor in new} for side in sides]
            model.signatures = {self._key: Signature(model, *names)}
        return model

    def explained(self, error: ModelError) -> Exception:
        return _explained(error, self.graph.inputs, self._shapes)


def _entry(model: Model, key: str | None) -> tuple[str | None, Signature]:
    if key is None:
        own = ((name, entry) for name, entry in model.signatures.items() if entry.graph is model)
        return next(own, (None, Signature(model, {}, {})))
    if not isinstance(key, str) or key not in model.signatures:
        raise InputError(f"the model has no signature {key!r}; it has {list(model.signatures) or 'none'}")
    return key, model.signatures[key]


def _outputs(entry: Signature, outputs: Outputs) -> list[Tensor]:
    graph = entry.graph
    tensors = list(graph.tensors())
    known: dict[object, Tensor] = {t.name: t for t in (*reversed(tensors), *reversed(graph.outputs))}
    known |= {t.index: t for t in tensors if t.index is not None} | {t: t for t in tensors}
    known.update(entry.outputs.items())
    chosen = (
        [outputs] if isinstance(outputs, str | Tensor) or not isinstance(outputs, Iterable) else [*outputs]
    )
    for name in chosen:
        if not (isinstance(name, str | Tensor) or hasattr(name, "__index__")) or name not in known:
            raise InputError(f"the model has no tensor {name!r}; `atoll inspect` lists its tensors")
    if not chosen:
        raise InputError("outputs is empty; name at least one tensor")
    return [known[name] for name in chosen]


def _shapes(entry: Signature, given: InputShapes | None) -> dict[Tensor, Shape]:
    """The shapes that the caller chose, by input."""
    inputs = entry.graph.inputs
    pairs: Iterable[tuple[Tensor, Sequence[int] | None]]
    if given is None:
        return {}
    if isinstance(given, Mapping):
        known = {tensor.name: tensor for tensor in inputs} | entry.inputs
        for name in given:
            if name not in known:
                raise InputError(f"the model has no input {name!r}; its inputs are {list(known)}")
        pairs = ((known[name], shape) for name, shape in given.items())
    elif isinstance(given, Sequence) and len(given) == len(inputs):
        pairs = zip(inputs, given, strict=True)
    else:
        raise InputError(
            f"input_shapes must be a dict by name, or a list with one shape for each of the model's "
            f"{len(inputs)} inputs, such as {[list(tensor.shape) for tensor in inputs]}"
        )
    return {tensor: _shape(tensor, shape) for tensor, shape in pairs if shape is not None}


def _shape(tensor: Tensor, given: Sequence[int]) -> Shape:
    try:
        shape = tuple(map(index, given))
    except TypeError:
        raise InputError(f"the shape of {tensor.name!r} must be a list of integers, not {given!r}") from None
    most = tensor.maximum
    if most is not None and (
        len(most) != len(shape) or any(0 <= m < n for m, n in zip(most, shape, strict=True))
    ):
        raise InputError(f"the shape {list(shape)} of {tensor.name!r} passes its maximum, {list(most)}")
    try:
        verify_tensor(replace(tensor, shape=shape))
    except ModelError as error:
        raise InputError(str(error)) from None
    return shape


def _input(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.dtype.kind not in "biufc":
        raise ModelError(
            f"the input {tensor.name!r} holds strings, handles or lists; atoll runs only numbers"
        )
    signature = () if tensor.dynamic and tensor.signature == () else _signature(tensor, shape)  # Of any rank.
    return replace(blank(tensor), shape=shape, signature=signature, maximum=tensor.maximum, dynamic=False)


def _signature(tensor: Tensor, shape: Shape) -> Shape | None:
    """The dimensions that were free stay free, and the others take their new sizes."""
    if tensor.signature is None or len(tensor.signature) != len(shape):
        return None
    return tuple(-1 if old < 0 else new for old, new in zip(tensor.signature, shape, strict=True))


def _explained(error: ModelError, inputs: list[Tensor], shapes: dict[Tensor, Shape]) -> Exception:
    """Blame the shapes if the caller changed them, or if the stored ones look like placeholders."""
    changed = {tensor.name: list(shape) for tensor, shape in shapes.items() if shape != tensor.shape}
    open_ended = [tensor for tensor in inputs if tensor not in shapes and _is_placeholder(tensor)]
    message = str(error)
    for tensor in open_ended:
        free = list(tensor.signature or tensor.shape)
        message += (
            f". If the stored shape {list(tensor.shape)} is a placeholder, the input {tensor.name!r} needs a "
            f"shape: pass input_shapes={{{tensor.name!r}: {free}}} with its real sizes"
        )
    return InputError(f"with the input shapes {changed}, {message}") if changed else ModelError(message)


def _is_placeholder(tensor: Tensor) -> bool:
    """Converters store 1 for a size that they do not know, and old ones do not say which those are."""
    if tensor.signature is None:
        return tensor.rank == 4 and max(tensor.shape[1:3]) <= 1
    return -1 in tensor.signature
