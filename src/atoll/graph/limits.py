"""The most that a model may ask for. Anything larger is refused before it is allocated."""

import math

from atoll.errors import ModelError
from atoll.graph.tensor import Shape

MAX_FILE_BYTES = 16 << 30
MAX_RANK = 10  # The most that the NNAPI conformance tests use.
MAX_ELEMENTS = 1 << 28  # In an input or a computed tensor: 1 GiB of float32.
MAX_TENSOR_BYTES = (1 << 31) - 1  # In any tensor, so that offsets within one fit an int32.
MAX_LIVE_BYTES = 4 << 30  # In the inputs, state and computed tensors that are needed at one time.
MAX_CONSTANT_BYTES = 16 << 30  # In the constants of one graph.
MAX_EXPANSION = 256  # Unpacked constants may take this many times the file's size, plus FREE_EXPANSION.
FREE_EXPANSION = 64 << 20
MAX_NODES = 200_000  # A branch or loop body counts once for each node that uses it.
MAX_TENSORS = 1_000_000
MAX_WORK = 1 << 40  # Multiply-adds in one node.
MAX_PADDED = 1 << 26  # Elements of a window's padded input, if that is over 16 times the input.
MAX_CAPACITY = 1 << 22  # Along an axis whose size varies. A longer one is compiled for its exact size.
MAX_NESTING = 16  # Branches and loops within one another.


def check_shape(what: object, shape: Shape, itemsize: int = 1, *, constant: bool = False) -> None:
    """Refuse a tensor of this shape if it is past a limit. `what` names it in the error."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise ModelError(f"{what} has a negative dimension")
    # An empty tensor's other dimensions count too, since strides and loops are made from them.
    elements = math.prod(map(int, filter(None, shape)))
    if elements > MAX_ELEMENTS and not constant:
        raise ModelError(f"{what} has {elements:,} elements; the limit is {MAX_ELEMENTS:,}")
    if elements * itemsize > MAX_TENSOR_BYTES:
        raise ModelError(f"{what} takes {elements * itemsize:,} bytes; the limit is {MAX_TENSOR_BYTES:,}")
