"""The devices that one compile may use, and what happens when one of them fails at it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from atoll import logs
from atoll.devices import registry
from atoll.devices.protocol import Device, Options
from atoll.errors import DeadlineError, DeviceError, Error, InputError, Unbounded, lacking
from atoll.system.support import obstacle

Result = TypeVar("Result")


class DeviceFailure(Exception):
    """A device failed to judge, compile or load its part of a model."""

    def __init__(self, name: str, error: Exception) -> None:
        self.name = name
        self.error = error


@contextmanager
def failures_of(name: str) -> Iterator[None]:
    """Say which device an exception came from."""
    try:
        yield
    except (DeadlineError, DeviceFailure, Unbounded):
        raise
    except Exception as error:
        raise DeviceFailure(name, error) from error


class Candidates:
    """Devices by the names that they were asked for by. An explicit list is strict."""

    def __init__(self, wanted: Iterable[object] | None) -> None:
        self.strict = wanted is not None
        self._devices: dict[str, Device] = {}
        if wanted is None:
            self.names = registry.default_names()
            return
        # An open handle prints as its device's name.
        listed = [each if isinstance(each, Device) else str(each) for each in wanted]
        self.names = [each.name if isinstance(each, Device) else each for each in listed]
        if not self.names or len(set(self.names)) < len(self.names):
            raise InputError(f"devices must list at least one device, and each only once, not {self.names}")
        self._devices = dict(zip(self.names, map(registry.make_device, listed), strict=True))
        if len(self.names) > 1 and (name := self.taker_of_models()):
            raise InputError(
                f"{name!r} takes the whole model and chooses the devices, so list no other beside it"
            )

    def __getitem__(self, name: str) -> Device:
        if name not in self._devices:
            with failures_of(name):
                self._devices[name] = registry.make_device(name)
        return self._devices[name]

    def taker_of_models(self) -> str | None:
        return next((name for name, device in self._devices.items() if device.takes_models), None)

    def like(self, name: str) -> str | None:
        """The candidate that loads what was compiled under this name, perhaps on another machine."""
        same_kind = (each for each in self.names if registry.kind_of(each) == registry.kind_of(name))
        return name if name in self.names else next(same_kind, None)

    def for_operators(self, operators: set[str]) -> list[str]:
        """Those worth asking. A model that awaits its shapes has nothing to run, only an error to give."""
        if operators == {"AWAITS_SHAPES"}:
            return ["reference"]
        return [name for name in self.names if self.strict or self[name].own_operator in (None, *operators)]

    def key(self, options: Options) -> list[object] | None:
        """What the cache must know of the devices, or None if one of them cannot be cached.

        Nothing tells when another package's code has changed, so its device opts in with a fingerprint.
        """
        key: list[object] = [self.strict, self.names]
        for name in self.names:
            if self.strict or name not in registry.SETTLED:  # A warm start then imports only what runs.
                kind = type(self[name])
                with failures_of(name):
                    fingerprint = self[name].fingerprint(options)
                if not fingerprint and not kind.__module__.startswith("atoll."):
                    return None
                key.append([kind.__module__, kind.__qualname__, fingerprint])
        return key

    def without_failures(self, work: Callable[[], Result]) -> Result:
        """Do the work, and again without each optional accelerator that fails at it.

        The rest have nothing to fall back on but NumPy, at a hundredth of the speed, so their failures raise.
        """
        while True:
            try:
                return work()
            except DeviceFailure as failure:
                name, error = failure.name, failure.error
                if self.strict or name in registry.SETTLED:
                    if isinstance(error, Error):
                        raise error from error.__cause__
                    if isinstance(error, ModuleNotFoundError):
                        cause = obstacle() or f"this model must be compiled, and {lacking(error)}"
                        raise DeviceError(cause) from error
                    remedy = "reinstall atoll" if isinstance(error, ImportError) else "please report this"
                    raise DeviceError(
                        f"the device {name!r} failed on this model: {error!r}; {remedy}"
                    ) from error
                self.names.remove(name)
                message = "the device %r failed, so the model falls back to slower ones: %r"
                logs.logger("compiler").warning(message, name, error)
