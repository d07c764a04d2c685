"""The type of a model's input or output, which is all that the nodes beside it depend on."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from atoll.compiler.ports import Port


class PortKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    scale: float | None = None
    zero_point: int | None = None

    @classmethod
    def of(cls, port: Port, shape: tuple[int, ...] | None = None) -> PortKind:
        return cls(port.shape if shape is None else shape, port.dtype.name, port.scale, port.zero_point)
