"""The choices of whoever started the service."""

from __future__ import annotations

from typing import NamedTuple

from atoll.errors import ModelError
from atoll.system import host

MAX_LOOP_SECONDS = 60.0  # Or a client that waits patiently for an endless loop would keep a core for ever.
OWN_BYTES = 200_000_000  # Python, NumPy and LLVM, which the bound does not count.
LEAST_DEFAULT, MOST_DEFAULT = 100_000_000, 2_000_000_000


def default_memory() -> int:
    """Half of what the service's own code leaves, since its clients may share the machine or container."""
    return max(LEAST_DEFAULT, min((host.usable_memory() - OWN_BYTES) // 2, MOST_DEFAULT)) // 10**6 * 10**6


class ServiceSettings(NamedTuple):
    devices: list[str] | None = None
    threads: int | None = None
    max_model_bytes: int = 256_000_000
    max_models: int = 32

    def check_size(self, size: int) -> None:
        if size > self.max_model_bytes:
            raise ModelError(
                f"the model has {size:,} bytes, and the service takes at most {self.max_model_bytes:,}; "
                "raise that with `atoll serve --max-model-size`"
            )

    def limited(self, choices: dict[str, object]) -> dict[str, object]:
        """The keywords for `compile`, from those that a client chose."""
        return {
            **choices,
            "devices": self.devices,
            "threads": _at_most(choices.get("threads"), self.threads),
            "loop_timeout": _at_most(choices.get("loop_timeout"), MAX_LOOP_SECONDS),
        }


def _at_most(wanted: object, most: float | None) -> object:
    """None means no limit. A value that is no number is left for `compile` to refuse."""
    beyond = most is not None and isinstance(wanted, int | float) and wanted > most
    return most if wanted is None or beyond else wanted
