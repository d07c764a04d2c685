"""What a model declares of itself, in the types of JSON. Once cached or packaged, it needs no reader."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from atoll.store.source import Source

if TYPE_CHECKING:
    from atoll.graph import Model, Tensor

    # Only for the checker, since making these classes would lengthen every start.
    class ValueOutline(TypedDict):
        name: str
        type: str
        shape: list[int | str | None] | None

    class ModelOutline(TypedDict):
        name: str
        inputs: list[ValueOutline]
        outputs: list[ValueOutline]
        about: dict[str, str]
        metadata: dict[str, str]


def outline_of(source: Source) -> ModelOutline:
    """Through the cache, so that a warm start parses no model."""
    return source.remember("session", lambda: _outline(source.model()))


def _outline(model: Model) -> ModelOutline:
    return {
        "name": model.name,
        "inputs": list(map(_declared, model.inputs)),
        "outputs": list(map(_declared, model.outputs)),
        "about": model.about,
        "metadata": {key: value.decode(errors="replace") for key, value in model.metadata.items()},
    }


def _declared(tensor: Tensor) -> ValueOutline:
    sizes = zip(tensor.signature or tensor.shape, tensor.size_names or [None] * tensor.rank, strict=True)
    shape = [name if size < 0 else size for size, name in sizes]
    return {"name": tensor.name, "type": tensor.dtype.str, "shape": None if tensor.dynamic else shape}
