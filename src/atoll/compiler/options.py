"""The caller's choices, checked and put in the one form that keys the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from operator import index
from typing import Any

from atoll import logs
from atoll.devices.protocol import Options, Shapes
from atoll.errors import InputError, PackageError
from atoll.system.processor import resolve_target, usable_cores

PREFERENCES = ("latency", "throughput", "low_power")
MAX_THREADS = 1024


def checked(**given: Any) -> Options:
    """Options from keywords in any of the forms that `atoll.compile` takes, or from the fields of others."""
    options = Options(**given)
    threads, outputs = given.get("threads"), given.get("outputs")
    automatic = threads is None or options.automatic_threads
    if options.preference not in PREFERENCES:
        raise InputError(f"preference must be one of {', '.join(PREFERENCES)}, not {options.preference!r}")
    if not automatic and not (hasattr(threads, "__index__") and 1 <= options.threads <= MAX_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    if not isinstance(options.signature, str | None):
        raise InputError(f"signature must be a name, not {options.signature!r}")
    verbosity = logs.verbosity() if given.get("verbosity") is None else options.verbosity
    return options._replace(
        target=None if options.target is None else resolve_target(str(options.target)),
        threads=usable_cores() if automatic else index(options.threads),
        automatic_threads=automatic,
        fuse=bool(options.fuse),
        reuse_buffers=bool(options.reuse_buffers),
        loop_timeout=_seconds("loop_timeout", options.loop_timeout),
        timeout=_seconds("timeout", options.timeout),
        verbosity=logs.checked_verbosity(verbosity),
        input_shapes=shapes_of(options.input_shapes),
        outputs=None if outputs is None else list(map(_tensor, as_list(outputs))),
        devices=None if options.devices is None else tuple(as_list(options.devices)),
    )


def with_saved(options: Options, saved: Mapping[str, object]) -> Options:
    """These options, with what they leave open as a package was saved."""
    if not saved or options.signature not in (None, saved["signature"]):
        return options
    given = options._asdict()
    try:
        return checked(**given | {name: value for name, value in saved.items() if given[name] is None})
    except InputError as error:
        raise PackageError(f"the package's manifest is damaged: {error}") from None


def as_list(given: object) -> list[object]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def shapes_of(given: Any) -> Shapes | None:
    def shape(sizes: Iterable[int] | None) -> list[int] | None:
        return None if sizes is None else [index(size) for size in sizes]

    try:
        if isinstance(given, Mapping):
            return {str(name): shape(sizes) for name, sizes in given.items()}
        return None if given is None else [shape(sizes) for sizes in given]
    except TypeError:
        raise InputError(
            f"input_shapes must be a list with one shape for each input, such as [[1, 224, 224, 3]], "
            f"or a dict of shapes by name, not {given!r:.200}"
        ) from None


def _tensor(given: object) -> str | int:
    given = getattr(given, "name", given)
    if isinstance(given, str):
        return given
    if not hasattr(given, "__index__"):
        raise InputError(f"outputs must be names or numbers of tensors, not {given!r:.200}")
    return given.__index__()


def _seconds(name: str, given: float | None) -> float:
    """A length of time, in which None is no limit."""
    if given is not None and not (isinstance(given, Real) and float(given) >= 0):
        raise InputError(f"{name} must be a number of seconds that is not negative, not {given!r}")
    return math.inf if given is None else float(given)
