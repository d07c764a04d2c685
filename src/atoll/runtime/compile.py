"""`atoll.compile`: from a model to a net that is ready to run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO, Union

from atoll.compiler.options import checked, with_saved
from atoll.devices.protocol import Options
from atoll.runtime.net import Net
from atoll.runtime.request import Priority
from atoll.store.held import Origin
from atoll.store.source import Source

if TYPE_CHECKING:
    from atoll.graph import Graph
    from atoll.keys import Key

AnyModel = Union[Origin, Source, "Graph"]


def compile(
    source: AnyModel,
    *,
    devices: Sequence[object] | None = None,
    preference: str = "latency",
    threads: int | None = None,
    target: str | None = None,
    input_shapes: Sequence[Sequence[int] | None] | Mapping[str, Sequence[int]] | None = None,
    outputs: Iterable[str | int] | None = None,
    signature: str | None = None,
    cache: bool | str | os.PathLike[str] | BinaryIO = True,
    cache_token: str | bytes | None = None,
    public_key: Key | None = None,
    fallback: AnyModel | None = None,
    priority: Priority = "medium",
    timeout: float | None = None,
    fuse: bool = True,
    reuse_buffers: bool = True,
    loop_timeout: float | None = None,
    verbosity: int | None = None,
    **limits: int,
) -> Net:
    """Make a model ready to run.

    Args:
        source: A `Graph`, or the path, bytes or open file of a .tflite model or a .atoll package.
        devices: The only devices to use. By default an Edge TPU runs its operator, and the CPU the rest.
        preference: "latency", "throughput" or "low_power".
        threads: The most threads that one run uses. By default, the cores that this process may use.
        target: The instructions to compile for, such as "avx2". By default, the best that run here.
        input_shapes: Shapes in place of the stored ones, as a list in order or a dict by name.
        outputs: Names or numbers of the tensors to give, in place of the model's own outputs.
        signature: Which of the model's signatures to run.
        cache: True for the user's cache, False for none, a folder, or an open file.
        cache_token: Stands for the model's content in the cache, so that a hit need not read the model.
        public_key: The PEM bytes or path of the key that must have signed the package.
        fallback: The uncompiled twin of an Edge TPU model, which answers while no Edge TPU can.
        priority: "low", "medium" or "high", for runs that give none.
        timeout: The most seconds that compiling may take.
        fuse: Whether operators may share a kernel. Integer results are the same either way.
        reuse_buffers: Whether tensors may share memory. Results are the same either way.
        loop_timeout: The most seconds that one WHILE loop may take. By default only a run's timeout ends one.
        verbosity: As `set_verbosity`, for this net alone.
        limits: The other keywords of `Net`, such as `max_idle_workspaces`.
    """
    options = checked(
        devices=devices,
        preference=preference,
        threads=threads,
        target=target,
        input_shapes=input_shapes,
        outputs=outputs,
        signature=signature,
        timeout=timeout,
        fuse=fuse,
        reuse_buffers=reuse_buffers,
        loop_timeout=loop_timeout,
        verbosity=verbosity,
    )
    source, options = opened(source, options, cache, cache_token, public_key, fallback)
    return Net(source, options, None, priority=priority, **limits)


def opened(
    model: AnyModel,
    options: Options,
    cache: object = True,
    cache_token: str | bytes | None = None,
    public_key: Key | None = None,
    fallback: AnyModel | None = None,
) -> tuple[Source, Options]:
    """The model with its twin, and the options with all that a package adds to them."""
    if public_key is None:  # An open device may insist on a key.
        keys = (getattr(device, "public_key", None) for device in options.devices or ())
        public_key = next(filter(None, keys), None)
    if not isinstance(model, Source):
        model = Source(model, cache, cache_token, public_key)
    elif public_key is not None:
        model = model.verified(public_key)
    if fallback is not None:
        model = model.with_twin(fallback if isinstance(fallback, Source) else Source(fallback, model.cache))
    return model, with_saved(options, model.choices)._replace(signer=model.signer)
