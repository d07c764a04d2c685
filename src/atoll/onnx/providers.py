"""Execution providers. atoll stands for the CPU's, and the others are the real ONNX Runtime's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence

from atoll.devices.protocol import Artifact
from atoll.onnx.real import real_folder, real_module
from atoll.store.cache import Cache

CPU = "CPUExecutionProvider"
_REMOTE = "AzureExecutionProvider"  # Every build lists it, but it runs none of ONNX's operators.

Providers = Sequence[str | tuple[str, Mapping[str, object]]] | None
ProviderOptions = Sequence[Mapping[str, object]] | None


def get_available_providers() -> list[str]:
    """Those of the real package, if it is installed. The cache spares a warm start importing it to ask."""
    if (folder := real_folder()) is None:
        return [CPU]
    cache, key = Cache(True), ["providers", folder, os.stat(os.path.join(folder, "__init__.py")).st_ctime_ns]
    if (kept := cache.get(key)) is None:
        try:
            kept = Artifact({"providers": real_module().get_available_providers()}, {})
        except ImportError:  # Such as a build for libraries that this machine lacks.
            return [CPU]
        cache.put(key, kept)
    return [name for name in kept.description["providers"] if name != _REMOTE]


def named(providers: Providers, options: ProviderOptions) -> list[str]:
    if providers is None:
        return []
    names = [each[0] if isinstance(each, tuple) and len(each) == 2 else each for each in providers]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"providers must be a list of names or of (name, options), not {providers!r}")
    if options is not None and len(options) != len(names):
        raise ValueError("provider_options must have a dict for each of the providers")
    return [str(name) for name in names if name != _REMOTE]


def accelerator(names: list[str]) -> str | None:
    """The provider that would get the model, unless that is the CPU's. Those that are missing only warn."""
    if set(names) <= {CPU}:
        return None
    available = get_available_providers()
    for name in names:
        if name not in available:
            warnings.warn(f"the provider {name!r} is not available; there are {available}", stacklevel=4)
    first = next((name for name in names if name in available), CPU)
    return None if first == CPU else first
