"""ONNX Runtime's `InferenceSession`: the same calls, results and types of exception."""

from __future__ import annotations

import os
from _thread import allocate_lock
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

import atoll
from atoll import logs
from atoll.compiler.options import MAX_THREADS
from atoll.dropins.settings import from_environment, public_key
from atoll.errors import Error, InputError, ModelError
from atoll.onnx import handover
from atoll.onnx.binding import IOBinding
from atoll.onnx.capi import onnxruntime_pybind11_state as errors
from atoll.onnx.description import ModelMetadata, NodeArg
from atoll.onnx.options import RunOptions, SessionOptions
from atoll.onnx.providers import CPU, ProviderOptions, Providers, accelerator, named
from atoll.onnx.real import real_folder, real_module
from atoll.onnx.values import OrtValue
from atoll.store.outline import outline_of
from atoll.store.source import Source
from atoll.system.files import write_whole
from atoll.system.forks import survive_fork

if TYPE_CHECKING:
    from atoll.runtime.net import Net

Feed = Mapping[str, object]
Names = Sequence[str] | None


class InferenceSession:
    """Runs an ONNX model on a `Net`. What atoll cannot run goes to the real ONNX Runtime, if it is there."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **others: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"the model must be a path or bytes, not {type(path_or_bytes).__name__}")
        # Clients read these, though they are private in ONNX Runtime too.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options, self._keywords = sess_options or SessionOptions(), others
        self.forget_threads()
        survive_fork(self)
        self._open(providers, provider_options)

    def forget_threads(self) -> None:
        self._changing = allocate_lock()

    def run(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        net, names = self._net, self._input_names
        if (
            net is None
            or len(input_feed) != len(names)
            or (run_options is not None and run_options.terminate)
        ):
            return self._run_checked(output_names, input_feed, run_options)
        # The net checks the arrays itself. Only what it refuses needs a closer look.
        try:
            results = net.run(*[input_feed[name] for name in names])
            return [results[self._positions[name]] for name in output_names] if output_names else results
        except (KeyError, Error):
            pass
        return self._run_checked(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        if self._real:
            return self._real.run_with_ort_values(output_names, input_dict_ort_values, run_options)
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[np.ndarray], object, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls back with the results, the user's data and the text of any error."""
        import threading

        def work() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        feed = dict(input_feed)
        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        if self._real:
            return cast(IOBinding, handover.Forwarded(self._real.io_binding()))
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if self._real and isinstance(iobinding, handover.Forwarded):
            return self._real.run_with_iobinding(iobinding, run_options)
        if iobinding._session is not self:
            raise ValueError("the binding belongs to another session")
        try:
            if not iobinding._places:
                raise ValueError("no output is bound")
            iobinding._fill(self.run(list(iobinding._places), iobinding._inputs, run_options))
        except (ValueError, errors.InvalidArgument, errors.Fail) as error:
            raise RuntimeError(str(error)) from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._real.get_overridable_initializers() if self._real else []

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        if self._real or set(named(providers, provider_options)) - {CPU}:
            self._open(providers, provider_options)

    def disable_fallback(self) -> None:
        if self._real:
            self._real.disable_fallback()

    def enable_fallback(self) -> None:
        if self._real:
            self._real.enable_fallback()

    def end_profiling(self) -> str:
        """The name of the profile's file. atoll writes none: `atoll profile` shows where the time goes."""
        return self._real.end_profiling() if self._real else ""

    # Loading.

    def _open(self, providers: Providers, provider_options: ProviderOptions) -> None:
        names = named(providers, provider_options)
        self._asked = providers, provider_options
        self._source: Source | None = None  # Set once the file has proved to be a model.
        self._net: Net | None = None
        self._real: handover.Forwarded | None = None
        self._input_names: list[str] = []
        self._providers: list[str] = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        if self._model_path is not None and not os.path.exists(self._model_path):
            raise errors.NoSuchFile(f"there is no file {self._model_path!r}")
        if provider := accelerator(names):
            return self._hand_over(self._real_session(), f"the program asks for {provider}")
        try:
            self._load(only_cpu=names == [CPU])
        except (OSError, Error) as error:
            if not real_folder() or not isinstance(error, ModelError | InputError):
                damaged = isinstance(error, ModelError) and self._source is None
                raise (errors.InvalidProtobuf if damaged else errors.Fail)(str(error)) from None
            self._hand_over(self._real_session(), str(error))

    def _load(self, only_cpu: bool) -> None:
        options, origin = self._sess_options, self._model_path or self._model_bytes or b""
        self._source = source = Source(origin, public_key=public_key())
        if calls := options._unsupported():
            raise ModelError(f"atoll does not have SessionOptions.{calls[0]}")
        threads = min(options.intra_op_num_threads, MAX_THREADS)
        self._settings: dict = {"threads": threads if threads > 0 else None}
        self._settings |= ({"devices": ["cpu", "reference"]} if only_cpu else {}) | from_environment()
        if source.is_package:  # It has code for shapes of its own.
            self._net = atoll.compile(source, **self._settings)
        outline = outline_of(source)
        sizes = options._sizes()
        self._inputs_meta = [NodeArg(each, sizes) for each in outline["inputs"]]
        self._outputs_meta = [NodeArg(each, sizes) for each in outline["outputs"]]
        self._model_meta = ModelMetadata(outline)
        self._input_names = [each.name for each in self._inputs_meta]
        self._positions = {each.name: position for position, each in enumerate(self._outputs_meta)}
        # With free sizes, compiling waits for the first run, which tells what they are like.
        if all(each._is_fixed() for each in self._inputs_meta):
            shapes = [cast(list[int], each.shape) for each in self._inputs_meta] if sizes else None
            self._net = net = self._net or atoll.compile(source, input_shapes=shapes, **self._settings)
            for each, port in zip(self._outputs_meta, net.outputs, strict=True):
                each._shape = each._shape if port.dynamic else list(port.shape)
        if path := options.optimized_model_filepath:
            _copy_model(source, path)

    def _real_session(self) -> handover.Forwarded:
        arguments = self._model_path or self._model_bytes, self._sess_options, *self._asked
        return handover.Forwarded(handover.call(real_module().InferenceSession, *arguments, **self._keywords))

    def _hand_over(self, real: handover.Forwarded, reason: str) -> None:
        self._inputs_meta, self._outputs_meta = real.get_inputs(), real.get_outputs()
        self._model_meta = real.get_modelmeta()
        self._providers, self._provider_options = real.get_providers(), real.get_provider_options()
        self._real, self._net = real, None
        name = logs.printable(self._model_path or "a model")
        logs.logger("onnx").warning("%s runs on ONNX Runtime, and not on atoll: %s", name, reason)

    # Running, with the checks that give ONNX Runtime's exceptions.

    def _require(self, side: str, name: str, error: type[Exception] = RuntimeError) -> None:
        known = self._outputs_meta if side == "output" else self._inputs_meta
        if all(each.name != name for each in known):
            raise error(f"the model has no {side} {name!r}; it has {[each.name for each in known]}")

    def _run_checked(self, wanted: Names, feed: Feed, run_options: RunOptions | None) -> list[np.ndarray]:
        if self._real:
            return self._real.run(wanted, feed, run_options)
        if missing := [name for name in self._input_names if name not in feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        if isinstance(wanted, str):
            raise TypeError(f"output_names must be a list, such as [{wanted!r}]")
        for name in wanted or ():
            self._require("output", name, errors.InvalidArgument)
        arrays = [each._checked(feed[each.name]) for each in self._inputs_meta]
        if run_options is not None and run_options.terminate:
            raise errors.Fail("the run was stopped, since its options say terminate")
        try:
            for name in feed:  # Another name may be a weight's, which only ONNX Runtime can override.
                self._require("input", name, InputError)
            results = self._compiled(arrays).run(*arrays)
        except Error as error:
            if not real_folder() or not isinstance(error, ModelError | InputError):
                raise (errors.InvalidArgument if isinstance(error, InputError) else errors.Fail)(
                    str(error)
                ) from None
            with self._changing:
                real = self._real or self._real_session()
                answer = real.run(wanted, feed, run_options)  # If this fails too, the inputs were at fault.
                if not self._real:
                    self._hand_over(real, str(error))
            return answer
        return [results[self._positions[name]] for name in wanted] if wanted else results

    def _compiled(self, arrays: list[np.ndarray]) -> Net:
        free = max((each._free_lengths() for each in self._inputs_meta), default=0)

        def start(shapes: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
            assert self._source is not None
            self._net = self._net or atoll.compile(
                self._source, input_shapes=shapes, shapes_vary=free > 0, **self._settings
            )
            return shapes

        with self._changing:
            shapes: Sequence[Sequence[int]] = [array.shape for array in arrays]
            if free == 1 and self._source and not self._net:
                # Each process brings another length. Starting from the same one, they all find the program
                # for every length in the cache. A picture's size mostly stays, and is worth code of its own.
                shapes = self._source.remember("first shapes", partial(start, shapes))
            start(shapes)
            assert self._net is not None
            return self._net


def _copy_model(source: Source, path: str) -> None:
    """atoll keeps what it optimizes in its cache, so the model that a program asks for is the one it gave."""
    model, files, *_ = source.contents()
    for name, data in {
        path: model,
        **{os.path.join(os.path.dirname(path), n): files[n] for n in files},
    }.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        write_whole(name, [cast(memoryview, data)], 0o666, durable=True)
