"""One subgraph's tensors, with LiteRT's rules on when they may be resized, set, run and read."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

import atoll
from atoll.errors import Error
from atoll.runtime.arrays import allocate
from atoll.tflite.model import SharedModel, describe

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from atoll import Net, Stream
    from atoll.graph import Tensor
    from atoll.tflite.model import TensorOutline

Shape = tuple[int, ...]
Buffers = dict[int | None, np.ndarray]  # By a port's `index`, which those of a .tflite always have.
Details = dict[str, Any]  # LiteRT's plain dicts, which clients index as they please.

# Each inner tensor that is read costs a compilation. A client that reads more than this wants them all.
MAX_WATCHED = 4
_SEQUENCES = (list, tuple)
_UNALLOCATED = "call allocate_tensors() first"


class _Allocation:
    """The stream and the buffers for one set of input shapes."""

    def __init__(self, net: Net, stream: Stream, buffers: Buffers, last_inputs: list[np.ndarray]) -> None:
        self.net, self.stream, self.buffers, self.last_inputs = net, stream, buffers, last_inputs
        self.initial = self.stream.state
        self.has_run = False
        inputs = [buffers[port.index] for port in stream.inputs]
        outputs: list[np.ndarray | None] = []
        for port in stream.outputs:
            if not port.dynamic and port.index not in buffers:
                buffers[port.index] = allocate(port.shape, port.dtype)
            # An output may repeat another, or be an input.
            repeats = any(buffers.get(port.index) is array for array in (*inputs, *outputs))
            outputs.append(None if port.dynamic or repeats else buffers[port.index])
        self.dynamic = [(place, port.index) for place, port in enumerate(stream.outputs) if port.dynamic]
        self.call = self.stream.bind(inputs, outputs)
        # Memoryviews copy small arrays in a third of NumPy's time.
        pairs = zip(last_inputs, inputs, strict=False)
        self.copies = [(kept.data.cast("B"), live.data.cast("B")) for kept, live in pairs if live.size]


class Subgraph:
    """Inner tensors are fused away, until one is asked for.

    The subgraph is then compiled with that tensor as a further output, and its last run is repeated from the
    inputs and the state that it began with.

    Ctrl-C may end a call anywhere. So `_ready` is cleared before anything changes, and is set last.
    """

    def __init__(self, model: SharedModel, number: int) -> None:
        outline = model.subgraphs[number]
        self._model, self._number = model, number
        self._count: int = outline["count"]
        self._inputs: list[int] = outline["inputs"]
        self._outputs: list[int] = outline["outputs"]
        self._records: dict[int, TensorOutline] = dict(outline["records"])
        self._variables: dict[int, str] = dict(outline["variables"])
        self._has_inner = self._count > len(self._records)
        self._shapes: dict[int, Shape] = {i: tuple(self._records[i]["shape"]) for i in self._inputs}
        self._others: list[Subgraph] = []  # The first subgraph holds the rest.
        self._watched: list[int] = []
        self._latest: _Allocation | None = None
        self._ready: _Allocation | None = None  # The latest, unless an input has been resized since.
        self._why_not_ready = _UNALLOCATED
        self._buffers: Buffers = {}
        self._views: list[weakref.ref[np.ndarray]] = []

    def _details(self, index: int) -> Details:
        record = self._record(index)
        buffer = self._buffers.get(index)
        shape = self._shapes.get(index, record["shape"]) if buffer is None else buffer.shape
        scales, zero_points = record["scales"], record["zero_points"]
        return {
            "name": record["name"],
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(record["signature"] or shape, np.int32),
            "dtype": np.dtype(record["dtype"]).type,
            "quantization": (scales[0], zero_points[0]) if len(scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(scales, np.float32),
                "zero_points": np.array(zero_points, np.int32),
                "quantized_dimension": record["axis"],
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int] | np.ndarray, strict: bool = False
    ) -> None:
        """Give an input another shape. With `strict`, only sizes of -1 in its signature may change."""
        if self._views:
            raise _view_held()
        sizes = tensor_size.tolist() if type(tensor_size) is np.ndarray else tensor_size
        if not isinstance(sizes, _SEQUENCES) or tuple(sizes) != self._shapes.get(input_index):
            self._resize(operator.index(input_index), np.array(sizes, np.int32), strict)

    def _resize(self, index: int, size: np.ndarray, strict: bool) -> None:
        if size.ndim != 1:
            raise ValueError(f"a shape is a list of sizes, but this has {size.ndim} dimensions")
        shape = tuple(size.tolist())
        if not 0 <= index < self._count or (shape and min(shape) < 0):
            raise RuntimeError(f"cannot resize tensor {index} of {self._count} to {list(shape)}")
        if index not in self._shapes:
            if index in self._outputs or self._tensor(index).data is None:
                return  # Its shape follows from the inputs'.
            raise RuntimeError(f"cannot resize tensor {index}: it is a constant")
        pattern = self._records[index]["signature"] or self._shapes[index]
        if strict and (len(pattern) != len(shape) or any(map(_contradicts, pattern, shape))):
            raise RuntimeError(
                f"cannot resize tensor {index} to {list(shape)}: a strict resize changes only the sizes "
                f"that are -1 in {list(pattern)}"
            )
        if shape != self._shapes[index]:
            self._ready, self._why_not_ready = None, _UNALLOCATED
            self._buffers = {number: kept for number, kept in self._buffers.items() if number != index}
            self._shapes[index] = shape

    def allocate_tensors(self) -> None:
        """Compile for the inputs' shapes, unless that is done or in the cache."""
        if self._views:
            raise _view_held()
        if self._ready is not None:
            return
        shapes = tuple(self._shapes.values())
        try:
            net, stream = self._stream(self._latest.net if self._latest else None, shapes, self._watched)
        except RuntimeError as error:
            self._why_not_ready = str(error)
            if self._has_placeholder():
                return
            raise
        inputs = {port.index: allocate(port.shape, port.dtype) for port in stream.inputs}
        last = [allocate(port.shape, port.dtype) for port in stream.inputs if self._has_inner]
        allocation = _Allocation(net, stream, inputs, last)
        for index in self._inputs:
            if index in self._buffers:  # It was not resized, so it keeps its value.
                allocation.buffers[index][...] = self._buffers[index]
        if self._latest:
            self._latest.stream.close()
        self._latest = allocation
        self._buffers = allocation.buffers
        self.reset_all_variables()
        self._ready = allocation

    def _has_placeholder(self) -> bool:
        """Whether LiteRT would allocate shapes that cannot run, for the client to resize them next.

        It checks a model that computes its own shapes only when that runs.
        """
        records = [(self._records[index], shape) for index, shape in self._shapes.items()]
        unset = any(
            -1 in record["signature"][1:] and record["shape"] == [*shape] for record, shape in records
        )
        return unset and "SHAPE" in self._model.operators

    def invoke(self) -> None:
        allocation = self._ready
        if self._views:
            raise _view_held()
        if allocation is None:
            raise RuntimeError(f"cannot invoke: {self._why_not_ready}")
        if allocation.initial and self._model.holder is not allocation.stream:
            self._model.lend(allocation.stream, allocation.initial)
        if allocation.copies:
            for kept, live in allocation.copies:
                kept[:] = live
        allocation.has_run = False
        try:
            results = allocation.call()
        except Error as error:
            raise RuntimeError(str(error)) from error
        allocation.has_run = True
        if allocation.dynamic:
            allocation.buffers.update({index: results[place] for place, index in allocation.dynamic})

    def reset_all_variables(self) -> None:
        """Reset the state of recurrent operators. As in LiteRT, resource variables stay."""
        for name in self._variables.values():
            self._model.variables().pop(name, None)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        """Copy a value, of the tensor's own type and shape, into an input."""
        try:
            buffer = self._buffers[tensor_index]
            fits = value.dtype is buffer.dtype and value.shape == buffer.shape  # type: ignore[union-attr]
        except (KeyError, AttributeError):
            fits = False
        if not fits:
            value = np.asarray(value)
            buffer = self._place_for(self._checked(tensor_index), value)
        buffer[...] = value

    def _place_for(self, index: int, value: np.ndarray) -> np.ndarray:
        if index not in self._buffers and index not in self._variables:
            remedy = self._why_not_ready if index in self._records else "it is not one of the inputs"
            raise ValueError(f"cannot set tensor {index}: {remedy}")
        buffer = self._buffers[index] if index in self._buffers else self._find(index)
        if value.shape != buffer.shape or value.dtype.newbyteorder("=") != buffer.dtype:
            raise ValueError(
                f"cannot set tensor {index}, {self._record(index)['name']!r}: it is {buffer.dtype} of shape "
                f"{list(buffer.shape)}, but the value is {value.dtype} of shape {list(value.shape)}"
            )
        return buffer

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of any tensor's value. As in LiteRT, one with no dimensions comes as a scalar."""
        if subgraph_index:
            return self._subgraph(subgraph_index).get_tensor(tensor_index)
        buffer = self._buffers.get(tensor_index)
        if buffer is None:
            buffer = self._find(tensor_index)
        return buffer.copy() if buffer.ndim else buffer[()]

    def _subgraph(self, number: int) -> Subgraph:
        if not 0 <= operator.index(number) <= len(self._others):
            raise ValueError(f"there is no subgraph {number}; the model has {1 + len(self._others)}")
        return self._others[number - 1] if number else self

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives a live view of a tensor. Drop the view before the next `invoke`."""
        return partial(self._view, tensor_index)

    def _view(self, index: int) -> np.ndarray:
        buffer = self._buffers.get(index)
        if buffer is None:
            buffer = self._find(index)
        if not buffer.ndim:
            return buffer[()]
        # Slices of an array over a memoryview refer to that array, so it lives as long as any of them.
        view = np.asarray(buffer.data)
        try:
            self._views.append(weakref.ref(view, self._views.remove))
            return view
        finally:
            del view  # A traceback that kept it would bar every run.

    def _find(self, index: int) -> np.ndarray:
        """The value of a tensor that has no buffer."""
        index = self._checked(index)
        tensor = self._tensor(index)
        if tensor.data is not None and not tensor.variable:
            return tensor.data
        if self._latest is None or index in self._inputs:
            raise ValueError(f"tensor {index} has no value: {self._why_not_ready}")
        name = self._variables.get(index)
        if name is not None and name in self._latest.initial:
            return self._model.variables().setdefault(name, self._latest.initial[name].copy())
        if index not in (*self._outputs, *self._watched):
            self._watch(index, self._latest)
        if index not in self._buffers:
            raise ValueError(f"tensor {index} has no value, since its size depends on the data; invoke first")
        return self._buffers[index]

    def _watch(self, index: int, old: _Allocation) -> None:
        nodes = self._model.graph.subgraphs[self._number].nodes
        made = [t.index for node in nodes for t in node.outputs if t.dtype.kind in "biufc"]
        inner = [number for number in made if number is not None and number not in self._outputs]
        if index not in inner:
            raise ValueError(f"tensor {index} has no value: no operator writes numbers to it")
        watched = [*self._watched, index] if len(self._watched) < MAX_WATCHED else inner
        shapes = tuple(port.shape for port in old.stream.inputs)
        new = _Allocation(*self._stream(None, shapes, watched), old.buffers.copy(), old.last_inputs)
        if old.has_run:
            new.stream.state = {k: v for k, v in old.stream.previous_state.items() if k in new.initial}
            for port, result in zip(new.stream.outputs, new.stream.run(*old.last_inputs), strict=True):
                if port.dynamic:
                    new.buffers.setdefault(port.index, result)
                elif port.index not in old.buffers:
                    new.buffers[port.index][...] = result
            new.has_run = True
        found: Buffers = {number: new.buffers[number] for number in watched if number in new.buffers}
        ready, buffers = (new, new.buffers) if self._ready is old else (None, {**self._buffers, **found})
        # One call, which Ctrl-C cannot split.
        vars(self).update(_watched=watched, _latest=new, _ready=ready, _buffers=buffers)

    def _stream(self, net: Net | None, shapes: tuple[Shape, ...], watched: list[int]) -> tuple[Net, Stream]:
        """One net serves every shape, and decides what to compile."""
        try:
            net = net or self._compile(shapes, watched)
            return net, net._resized(shapes)
        except Error as error:
            raise RuntimeError(str(error)) from error

    def _compile(self, shapes: tuple[Shape, ...], watched: list[int]) -> Net:
        # What equals the default is left out, so that the cache serves the drop-in and the API alike.
        settings: dict[str, Any] = dict(self._model.settings)
        if [list(shape) for shape in shapes] != [self._records[index]["shape"] for index in self._inputs]:
            settings["input_shapes"] = shapes
            if any(-1 in self._records[index]["signature"][1:] for index in self._inputs):
                settings["shapes_vary"] = True
        if watched:
            settings["outputs"] = [*self._outputs, *watched]
        if self._number:
            keys = (key for key, entry in self._model.signatures.items() if entry["subgraph"] == self._number)
            settings["signature"] = next(keys)
        return atoll.compile(self._model.source, **settings)

    def _checked(self, index: SupportsIndex) -> int:
        index = operator.index(index)
        if not 0 <= index < self._count:
            raise ValueError(f"there is no tensor {index}; the subgraph has {self._count}")
        return index

    def _tensor(self, index: int) -> Tensor:
        return (model := self._model.graph).numbered[model.subgraphs[self._number]][index]

    def _record(self, index: int) -> TensorOutline:
        return self._records.get(index) or describe(self._tensor(self._checked(index)))


def _contradicts(fixed: int, size: int) -> bool:
    return fixed not in (-1, size)


def _view_held() -> RuntimeError:
    return RuntimeError(
        "there is at least 1 reference to internal data in the interpreter, as an array from tensor() or a "
        "slice of one; keep the function that tensor() returns, and not its result"
    )
