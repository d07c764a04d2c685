"""The errors that atoll raises on purpose. Anything else is a bug in atoll."""


class Error(Exception):
    """Base of all of atoll's errors."""


class ModelError(Error):
    """The model is damaged, unsupported or past a limit."""


class InputError(Error):
    """An array or option does not fit the model or the call."""


class DeviceError(Error):
    """A device is missing, busy or has failed."""


class PackageError(Error):
    """A package is damaged, or its signature does not verify."""


class DeadlineError(Error):
    """The work was stopped or refused because it could not finish in time."""


def lacking(error: ModuleNotFoundError) -> str:
    """What to say when the small wheel is asked for more than it has."""
    return (
        f"this install lacks {error.name}. The small wheel only runs signed packages, which "
        "`atoll compile --sign` makes. For the rest, `pip uninstall atoll-runtime` and install the full "
        "atoll, with llvmlite, from its wheel or with `pip install .` in a clone"
    )


class Unbounded(Exception):
    """The model cannot be compiled with this room. If some symbols are to blame, they must be fixed."""

    def __init__(self, reason: str, symbols: frozenset[int] | None = None) -> None:
        super().__init__(reason)
        self.symbols = symbols


class Misfit(Exception):
    """A run lacked room, and is repeated unseen. `short` has each size from the data that needs more."""

    def __init__(self, short: dict[int, int]) -> None:
        self.short = short
