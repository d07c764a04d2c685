"""Checks that many operators share. Each raises ModelError and says what was needed and what came.

They run for every node, several times in a compile, so they build a message only when they fail.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Quantization, Shape, Tensor
from atoll.graph.verify import verify_blocks

# Kinds of data. Any type that is not an integer is a kind of its own, under NumPy's name.
QUANTIZED = "quantized"
INTEGER = "integer"
FLOAT = "float32"
BOOL = "bool"
FLOATS = (FLOAT, "float16", "float64")
COMPLEX = ("complex64", "complex128")
REALS = (*FLOATS, QUANTIZED)
NUMBERS = (*REALS, INTEGER)
ANY = (*NUMBERS, BOOL, *COMPLEX)

MANY = 2**16  # The most inputs or outputs of one node.

_FLOAT32 = np.finfo(np.float32)


@cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out slowly each time.


def kind(tensor: Tensor) -> str:
    """Integers of 32 bits or more count as plain, whatever scale a converter left on them."""
    if tensor.dtype.kind not in "iu":
        return _name(tensor.dtype)
    return QUANTIZED if tensor.quantized and tensor.dtype.itemsize <= 2 else INTEGER


def expect(
    tensor: Tensor, kinds: Collection[str], rank: int | None = None, *, axis: int | None = None
) -> Tensor:
    """Check a tensor's kind, its rank and its quantization, which may vary along `axis` alone."""
    found = kind(tensor)
    if found not in kinds:
        raise ModelError(f"{tensor} is {found}, but must be {' or '.join(kinds)}")
    if rank is not None:
        ranked(tensor, rank)
    if found == QUANTIZED:
        quantization(tensor, axis)
    return tensor


def quantization(tensor: Tensor, axis: int | None = None, shape: Shape | None = None) -> None:
    """Check that scales vary along `axis` or not at all. For an output, `shape` is the one it will have."""
    found, shape = scales(tensor), tensor.shape if shape is None else shape
    if found.per_channel:
        if axis is None:
            raise ModelError(f"{tensor} has a scale for each channel, but must have one in all")
        if found.axis != axis:
            raise ModelError(f"{tensor} has its scales along axis {found.axis}, not {axis}")
        fits = 0 <= found.axis < len(shape) and shape[found.axis] == len(found.scales)
        if not fits:
            raise ModelError(f"{tensor} has {len(found.scales)} scales, which do not fit axis {found.axis}")


def scales(tensor: Tensor) -> Quantization:
    """Check the scales and zero points themselves."""
    found = tensor.quantization
    if found is None:
        raise ModelError(f"{tensor} has no scale and zero point")
    if found.blocks:
        raise ModelError(f"{tensor} has a scale for each block, so it must be dequantized first")
    if not 0 < len(found.scales) == len(found.zero_points):
        raise ModelError(f"{tensor} needs one zero point for each scale")
    # Converters give a channel of all zeros the scale 0. A lone scale must have a reciprocal.
    least, most = 0.0 if found.per_channel else float(_FLOAT32.tiny), float(_FLOAT32.max)
    if not all(least <= scale <= most for scale in found.scales):
        raise ModelError(f"{tensor} needs a positive, finite scale")
    limits = np.iinfo(tensor.dtype)
    fits = limits.min <= min(found.zero_points) and max(found.zero_points) <= limits.max
    if not fits:
        raise ModelError(f"{tensor} has a zero point outside the range of its type")
    return found


def in_blocks(tensor: Tensor) -> bool:
    """Whether it has a scale for each block, and then check those."""
    if tensor.blocks:
        verify_blocks(tensor, tensor.blocks)
    return tensor.blocks is not None


def same_type(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise ModelError(f"{other} must have the type of {first}")


def same_kind(first: Tensor, *others: Tensor) -> None:
    """The others have the first's type, and are quantized if it is."""
    same_type(first, *others)
    for other in others:
        expect(other, [kind(first)])


def typed(tensor: Tensor, *dtypes: str) -> Tensor:
    if _name(tensor.dtype) not in dtypes:
        raise ModelError(f"{tensor} must be {' or '.join(dtypes)}")
    return tensor


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape != tuple(shape):
        raise ModelError(f"{tensor} must have the shape {list(shape)}")
    return tensor


def ranked(tensor: Tensor, rank: int) -> Tensor:
    if tensor.rank != rank:
        raise ModelError(f"{tensor} must have rank {rank}")
    return tensor


def at_least(tensor: Tensor, rank: int) -> Tensor:
    if tensor.rank < rank:
        raise ModelError(f"{tensor} must have rank {rank} or more")
    return tensor


def index_type(tensor: Tensor) -> Tensor:
    return typed(tensor, "int32", "int64", "int16")


def integers(tensor: Tensor, count: int | None = None) -> list[int] | None:
    """A parameter's values, flattened, or None if it is not constant."""
    index_type(tensor)
    if count is not None and tensor.size != count:
        raise ModelError(f"{tensor} must hold {count} values")
    if tensor.size > MANY:
        raise ModelError(f"{tensor} holds too many values for a parameter")
    return None if tensor.data is None else values(tensor)


def values(tensor: Tensor) -> list[int]:
    """The values of a parameter that is known to be constant."""
    assert tensor.data is not None
    return tensor.data.ravel().tolist()


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def positive(**attributes: int) -> list[int]:
    for name, value in attributes.items():
        if value <= 0:
            raise ModelError(f"{name} must be positive, not {value}")
    return list(attributes.values())


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        others = set(sizes) - {1}
        if len(others) > 1:
            raise ModelError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        result.append(others.pop() if others else 1)
    return tuple(result)
