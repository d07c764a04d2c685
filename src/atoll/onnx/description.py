"""What a session says of its model, and the checks of a run's arguments against that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from atoll.onnx.capi.onnxruntime_pybind11_state import InvalidArgument
from atoll.onnx.values import type_name

if TYPE_CHECKING:
    from atoll.store.outline import ModelOutline, ValueOutline


class NodeArg:
    """An input or output. A size in its `shape` is a number, or a name or None if it is free."""

    def __init__(self, outline: ValueOutline, sizes: Mapping[object, object]) -> None:
        self.name, self._dtype, shape = outline["name"], np.dtype(outline["type"]), outline["shape"]
        self._ranked = shape is not None
        self._shape = [
            cast("int | str | None", sizes.get(n, n)) if isinstance(n, str) else n for n in shape or ()
        ]

    @property
    def type(self) -> str:
        return type_name(self._dtype)

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def _is_fixed(self) -> bool:
        return self._ranked and all(isinstance(size, int) for size in self._shape)

    def _free_lengths(self) -> int:
        """How many sizes are free, beside the batch."""
        return sum(not isinstance(size, int) for size in self._shape[1:]) if self._ranked else 1

    def _checked(self, value: object) -> np.ndarray:
        """An array, a nested list or an `OrtValue`, as an array that suits this input."""
        if isinstance(value, list):
            array = np.asarray(value, self._dtype)
        elif isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif hasattr(value, "is_tensor") and hasattr(value, "numpy"):
            array = value.numpy()
        else:
            raise RuntimeError(
                f"the input {self.name!r} must be an array or a list, not {type(value).__name__}"
            )
        if array.dtype != self._dtype:
            raise InvalidArgument(
                f"the input {self.name!r} must be {self.type}, not {type_name(array.dtype)}"
            )
        fits = len(self._shape) == array.ndim and all(
            size == got or not isinstance(size, int)
            for size, got in zip(self._shape, array.shape, strict=False)
        )
        if self._shape and not fits:
            raise InvalidArgument(
                f"the input {self.name!r} must have the shape {self.shape}, not {list(array.shape)}"
            )
        # As in ONNX Runtime, a scalar may come with any rank.
        return array.reshape(()) if self._ranked and not self._shape and array.size == 1 else array


class ModelMetadata:
    def __init__(self, outline: ModelOutline) -> None:
        about = outline["about"].get
        self.graph_name, self.graph_description = outline["name"], about("graph_doc_string", "")
        self.producer_name, self.description = about("producer_name", ""), about("doc_string", "")
        self.domain, self.version = about("domain", ""), int(about("model_version", "0"))
        self.custom_metadata_map = dict(outline["metadata"])
