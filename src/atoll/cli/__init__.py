"""The `atoll` command. Its modules import NumPy, Rich and the runtime only inside the commands."""

import sys
from collections.abc import Sequence

from atoll.cli.terminal import EXPECTED, complain, explain, prepare_streams, say
from atoll.errors import InputError, lacking
from atoll.system.support import require_linux
from atoll.version import __version__


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: with 0 if all went well, 1 for a failure and 2 for bad usage."""
    prepare_streams()
    try:
        require_linux()
        try:
            from atoll.cli.app import app
        except ModuleNotFoundError as error:
            return _in_small_wheel(sys.argv[1:] if arguments is None else arguments, error)
        app(arguments, prog_name="atoll")
    except EXPECTED as error:
        complain(explain(error))
        sys.exit(1)


def _in_small_wheel(arguments: Sequence[str], missing: ModuleNotFoundError) -> None:
    from atoll.cli.launching import launch

    match arguments:
        case ["exec", *program] if program:
            launch(program)
        case ["--version"]:
            say(f"atoll {__version__}")
        case _:
            raise InputError(f"the only command here is `atoll exec PROGRAM`, since {lacking(missing)}")
