"""Random operators. The draw is a node of its own from the start, since it has state that passes must see."""

from __future__ import annotations

import struct

from onnx import AttributeProto, TensorProto

from atoll.errors import ModelError
from atoll.formats.onnx.scopes import Namespace, Typed, literal

_UNIFORM, _NORMAL = "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"
DRAWS = {
    "Bernoulli": _UNIFORM,
    "Multinomial": "MULTINOMIAL",
    "RandomNormal": _NORMAL,
    "RandomNormalLike": _NORMAL,
    "RandomUniform": _UNIFORM,
    "RandomUniformLike": _UNIFORM,
}


def drawn(
    name: str, inputs: list[Typed | None], attributes: dict[str, AttributeProto], scope: Namespace
) -> list[Typed | None]:
    """The node's one input, and the numbers that its mapping is to scale. It takes the draw's attributes."""
    if len(inputs) != 1 or (x := inputs[0]) is None:
        raise ModelError("it needs one input")
    seeds = {}
    if "seed" in attributes:  # Two seeds of zero would mean none.
        seeds = {"seed": struct.unpack("<i", struct.pack("<f", attributes.pop("seed").f))[0], "seed2": 1}
    if name == "Multinomial":
        count = literal(attributes.pop("sample_size").i if "sample_size" in attributes else 1)
        logits = scope.add("CAST", [x], TensorProto.FLOAT)
        return [x, scope.add(DRAWS[name], [logits, count], TensorProto.INT64, **seeds)]
    shape = (
        x if name in ("RandomNormal", "RandomUniform") else scope.add("onnx.Shape", [x], TensorProto.INT64)
    )
    return [x, scope.add(DRAWS[name], [shape], TensorProto.FLOAT, **seeds)]
