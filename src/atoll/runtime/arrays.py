"""The arrays that callers bring for a net's inputs and outputs, and the checks on them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from atoll.compiler.ports import ALIGNMENT, Port, Shape
from atoll.devices.protocol import Buffer, Program
from atoll.errors import InputError

ANY_RANK = ()  # The signature of an input whose file does not even state its rank.
CLOSED = "the net is closed; compile it again to run it"

Array = np.ndarray | Buffer
Inputs = Sequence[Array]
Out = list[Array | None] | None
OutArgument = Sequence[Array | None] | Mapping[str, Array | None] | None


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def allocate(shape: Shape, dtype: np.dtype, alignment: int = ALIGNMENT, padding: int = 1) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    block = np.zeros(nbytes + -nbytes % padding + alignment, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % alignment)


def overlap(one: Array, other: Array) -> bool:
    """A quick test, which may err on the side of yes."""
    if isinstance(one, Buffer) or isinstance(other, Buffer):
        return one is other
    return np.may_share_memory(one, other)


def preferred_layout(programs: Sequence[Program]) -> tuple[int, int]:
    """The alignment and padding that suit them all."""
    return math.lcm(ALIGNMENT, *(p.alignment for p in programs)), math.lcm(*(p.padding for p in programs))


def names(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.alias or port.name) for port in ports) or "none"


def find(ports: Sequence[Port], name: object, what: str) -> int:
    """The position of a port, by its name in the signature or else its tensor's name."""
    for known in ([port.alias for port in ports], [port.name for port in ports]):
        if isinstance(name, str) and name in known:
            return known.index(name)
    raise InputError(f"the model has no {what} named {name!r}; it has {names(ports)}")


def ordered(ports: Sequence[Port], given: Sequence[object]) -> Sequence[object]:
    """The arguments of a run, which are arrays in order or one dict, in order."""
    if len(given) == 1 and not isinstance(given[0], np.ndarray) and isinstance(given[0], Mapping):
        placed = {find(ports, name, "input"): value for name, value in given[0].items()}
        if len(placed) < len(given[0]):
            raise InputError(f"an input is given under two names; give each of {names(ports)} once")
        missing = [port for position, port in enumerate(ports) if position not in placed]
        if missing:
            raise InputError(f"no array is given for {names(missing)}; the inputs are {names(ports)}")
        return [placed[position] for position in range(len(ports))]
    if len(given) != len(ports):
        unpack = len(given) == 1 and isinstance(given[0], list | tuple)
        remedy = "unpack a list with run(*arrays)" if unpack else "pass an array for each"
        raise InputError(
            f"the model takes {len(ports)} input{'s' * (len(ports) != 1)} ({names(ports)}), but got "
            f"{len(given)}; {remedy}, or pass one dict by name"
        )
    return given


def checked(ports: Sequence[Port], given: Sequence[object]) -> list[Array]:
    """The arguments of a run as arrays that a runner can read, in order."""
    pairs = zip(ports, ordered(ports, given), strict=True)
    return [
        value if usable(value, port) and isinstance(value, np.ndarray) else _convert(port, value)
        for port, value in pairs
    ]


def _convert(port: Port, value: object) -> Array:
    """An input as a plain, contiguous array of the port's type. No value is ever changed to fit."""
    if isinstance(value, Buffer):
        if value.dtype != port.dtype:
            raise InputError(f"input {port.name!r} needs {port.dtype}, but got a buffer of {value.dtype}")
        _check_shape(port, value.shape)
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        if len(value) == 1 and value[0].ndim == len(port.shape):
            raise InputError(f"input {port.name!r} needs an array, but got a list of one; call run(*arrays)")
        typed = True
    else:
        typed = isinstance(value, np.generic) or not isinstance(value, list | tuple | int | float | complex)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {port.name!r} needs a NumPy array: {error}") from None
    if array.dtype.kind not in "biufc":
        got = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(f"input {port.name!r} needs a NumPy array of {port.dtype}, but got {got}")
    if array.dtype.newbyteorder("=") != port.dtype and (typed or not _literal_fits(array, port)):
        remedy = f"convert it with x.astype(np.{port.dtype}) if the values fit"
        if port.scale:
            remedy = (
                f"it is quantized (scale {port.scale:.6g}, zero point {port.zero_point}), "
                "so pass real values through that input's quantize(), as in net.inputs[0].quantize(x)"
            )
        raise InputError(f"input {port.name!r} needs {port.dtype}, but got {array.dtype}; {remedy}")
    _check_shape(port, array.shape)
    array = np.require(array, port.dtype, ["C", "A", "E"])
    return array if array.dtype is port.dtype else array.view(port.dtype)


def _literal_fits(array: np.ndarray, port: Port) -> bool:
    """Python's numbers have no width, so they take the port's if that keeps their value."""
    if array.size == 0:
        return True
    if port.dtype.kind in "iu":
        limits = np.iinfo(port.dtype)
        return array.dtype.kind in "iu" and limits.min <= int(array.min()) <= int(array.max()) <= limits.max
    return np.can_cast(array.dtype, port.dtype, "same_kind")


def _check_shape(port: Port, shape: Shape) -> None:
    pattern = port.signature or port.shape
    if shape == port.shape or port.runs_on(shape) or port.signature == ANY_RANK:
        return
    if len(shape) != len(pattern) or any(
        wanted not in (-1, size) and size != compiled
        for wanted, compiled, size in zip(pattern, port.shape, shape, strict=True)
    ):
        remedy = "resize it, or compile with input_shapes= if the model allows another shape"
        if shape == port.shape[1:] and port.shape[0] == 1:
            remedy = "add the batch dimension with x[None]"
        elif sorted(shape) == sorted(port.shape):
            remedy = "transpose it into that order"
        sizes = (size if wanted != -1 else "any" for wanted, size in zip(pattern, port.shape, strict=True))
        needed = str(tuple(sizes)).replace("'", "")
        raise InputError(f"input {port.name!r} needs shape {needed}, but got {shape}; {remedy}")
    if port.maximum and any(0 <= most < size for most, size in zip(port.maximum, shape, strict=True)):
        raise InputError(
            f"input {port.name!r} takes at most shape {port.maximum}, but got {shape}; pass it in parts"
        )


def usable(array: object, port: Port) -> bool:
    """Whether a runner can read the array where it lies."""
    if type(array) is not np.ndarray or array.dtype != port.dtype:
        return False
    if array.shape != port.shape and not port.runs_on(array.shape):
        return False
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def apart(inputs: Sequence[object], out: object) -> bool:
    """A quick test that `out` is a list of arrays that overlap nothing. It may err on the side of no."""
    if type(out) is not list:
        return False
    others = [*inputs]
    for array in out:
        for other in others:
            if (
                type(array) is not np.ndarray
                or type(other) is not np.ndarray
                or np.may_share_memory(array, other)
            ):
                return False
        others.append(array)
    return True


def check_out(ports: Sequence[Port], out: object) -> list[Array | None]:
    """`out=` as a list with an array or None for each output."""
    if not isinstance(out, list | tuple):
        if isinstance(out, Mapping):
            placed = {find(ports, name, "output"): value for name, value in out.items()}
            out = [placed.get(position) for position in range(len(ports))]
        else:
            raise InputError(f"out must be a list of arrays, not {type(out).__name__}; pass out=[array]")
    if len(out) != len(ports):
        raise InputError(f"out needs an array or None for each output ({names(ports)}), but has {len(out)}")
    seen: list[tuple[Port, Array]] = []
    for port, array in zip(ports, out, strict=True):
        if array is None:
            continue
        if not isinstance(array, Array) or array.dtype != port.dtype:
            got = array.dtype if isinstance(array, Array) else type(array).__name__
            raise InputError(
                f"out for {port.name!r} must be an array of {port.dtype}, not {got}; net.allocate makes one"
            )
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise InputError(f"out for {port.name!r} is read-only; net.allocate makes one that is not")
        for other, earlier in seen:
            if overlap(array, earlier) and (array is earlier or np.shares_memory(array, earlier)):
                raise InputError(f"out for {port.name!r} overlaps that for {other.name!r}; give each its own")
        seen.append((port, array))
    return list(out)


def fit_out(port: Port, array: Array, shape: Shape, elastic: bool) -> Array:
    """The part of an `out` array that takes a result. Where shapes vary, a larger array lends its start."""
    if array.shape == shape:
        return array
    size = math.prod(shape)
    if elastic and isinstance(array, np.ndarray) and array.size >= size and array.flags.c_contiguous:
        return np.asarray(array).reshape(-1)[:size].reshape(shape)
    fault = "is too small" if math.prod(array.shape) < size else "does not fit"
    raise InputError(f"out for {port.name!r} {fault}: it has shape {array.shape}, and needs shape {shape}")
