"""The device that hands its steps to LiteRT, and so to a vendor's delegate library."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from atoll.devices.protocol import Artifact, Control, Cost, Device, Options, Program, Runner, Timing
from atoll.devices.shelter import sheltered
from atoll.errors import DeviceError, ModelError

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import Interpreter

    from atoll.graph import Graph, Node


@functools.cache
def litert() -> ModuleType:
    """The real `ai_edge_litert.interpreter`, even while the drop-in has taken that name."""
    return sheltered(_import_litert)  # An extension module cannot be imported anew after half an import.


def _import_litert() -> ModuleType:
    try:
        path = import_module("ai_edge_litert").__path__
        spec = PathFinder.find_spec("ai_edge_litert.interpreter", path)
        if spec is None or spec.loader is None:
            raise ImportError("it is not installed")
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise DeviceError(f"delegates need LiteRT ({error}); `pip install ai-edge-litert`") from None
    return module


class DelegateDevice(Device):
    """`library` may end in options, as in "libvendor.so?backend=npu&level=2". Without one, LiteRT runs alone.

    Nothing tells what a vendor's library costs. The user asked for it, so it counts as free.
    """

    def __init__(
        self, library: str | os.PathLike[str] = "", options: Mapping[str, object] | None = None
    ) -> None:
        self.library, _, query = os.fspath(library).partition("?")
        pairs = (pair.partition("=") for pair in query.split("&") if pair)
        self.options: dict[str, object] = {key: value for key, _, value in pairs} | dict(options or {})
        self.name = f"delegate:{self.library}" if self.library else "delegate"

    def refusal(self, node: Node) -> str | None:
        from atoll.graph import Graph
        from atoll.operators import operator_of

        operator, interpreter = operator_of(node), litert()
        if any(tensor.dynamic or not tensor.size for tensor in (*node.operands, *node.outputs)):
            return "a tensor is empty or of unknown size"
        if node.subgraphs:
            return "atoll runs branches and loops itself, so that they can be stopped"
        if operator.updates(node):
            return "atoll keeps a model's state itself"
        if node.operator == "edgetpu-custom-op":
            return None if self.library else "it needs libedgetpu"
        if node.derived and len({t.dtype for t in (*node.operands[:1], node.output) if t.quantized}) > 1:
            # LiteRT accepts mixtures that no converter writes, as in recurrent cells, and gets them wrong.
            return "atoll made it, with types that LiteRT is not known to mix correctly"
        inputs = [tensor for tensor in dict.fromkeys(node.operands) if tensor.data is None]
        try:
            plain = interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            model = _written(Graph(inputs, node.outputs, [node]))
            interpreter.Interpreter(
                model_content=model, experimental_op_resolver_type=plain
            ).allocate_tensors()
        except (ModelError, ValueError, RuntimeError) as error:
            return f"LiteRT cannot run it: {' '.join(str(error).split())[:200]!r}"
        return None

    def cost(self, node: Node) -> Cost:
        return Cost(0.0, 0.0)

    def fingerprint(self, options: Options) -> str:
        litert()
        return str(getattr(import_module("ai_edge_litert"), "__version__", ""))

    def compile(self, graph: Graph, options: Options, control: Control | None = None) -> Artifact:
        origins = [origin for node in graph.nodes for origin in node.origins]
        return Artifact({"origins": origins}, {"model": np.frombuffer(_written(graph), np.uint8)})

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        make = functools.partial(self._interpreter, artifact.sections["model"].tobytes(), options.threads)
        return DelegateProgram(self.name, make, tuple(artifact.description["origins"]))

    def _interpreter(self, model: bytes, threads: int) -> Interpreter:
        module = litert()
        try:
            delegates = [module.load_delegate(self.library, self.options)] if self.library else []
            interpreter = module.Interpreter(
                model_content=model, experimental_delegates=delegates, num_threads=threads
            )
            interpreter.allocate_tensors()
        except (OSError, AttributeError, ValueError, RuntimeError) as error:
            raise DeviceError(f"{self.name!r} cannot be used: {error}") from None
        return interpreter


class DelegateProgram(Program):
    """One interpreter, which runs take in turn, since each would hold the model on the accelerator anew."""

    def __init__(self, name: str, make: Callable[[], Interpreter], origins: tuple[int, ...]) -> None:
        self._name, self._make, self._origins = name, make, origins
        self._closed = False
        self._interpreter = interpreter = make()
        self._inputs = [details["index"] for details in interpreter.get_input_details()]
        self._outputs = [details["index"] for details in interpreter.get_output_details()]
        self._turn = threading.Lock()
        _programs.add(self)

    def forget_threads(self) -> None:
        """In a forked child, which makes its own interpreter when it first runs.

        The parent's is never freed there, which would wait for its threads and close its accelerator.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._interpreter))
        self._interpreter, self._turn = None, threading.Lock()

    def runner(self) -> Runner:
        return self.run

    def run(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None = None,
        control: Control | None = None,
    ) -> list[np.ndarray]:
        if control is not None:
            control.check()
        with self._turn:
            if self._closed:
                raise DeviceError(f"{self._name!r} has been closed")
            interpreter = self._interpreter = self._interpreter or self._make()
            try:
                for index, array in zip(self._inputs, inputs, strict=True):
                    interpreter.set_tensor(index, array)
                interpreter.invoke()
                results = [np.asarray(interpreter.get_tensor(index)) for index in self._outputs]
            except (ValueError, RuntimeError) as error:
                raise DeviceError(f"{self._name!r} failed: {error}") from None
        for position, out in enumerate(outputs or ()):
            if out is not None:
                out[...] = results[position]
                results[position] = out
        return results

    def profile(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[Timing]]:
        start = time.perf_counter()
        results = self.run(inputs)
        return results, [Timing(self._name, self._origins, time.perf_counter() - start)]

    def close(self) -> None:
        with self._turn:
            self._closed, self._interpreter = True, None


_programs: weakref.WeakSet[DelegateProgram] = weakref.WeakSet()


def _after_fork() -> None:
    for program in _programs:
        program.forget_threads()


os.register_at_fork(after_in_child=_after_fork)


def _written(graph: Graph) -> bytes:
    from atoll.formats.tflite import write
    from atoll.graph import Graph

    return write(Graph(graph.inputs, graph.outputs, graph.nodes))  # Its state is inputs and outputs by now.
