"""`atoll exec`: run a program written for ONNX Runtime, LiteRT or pycoral on the drop-ins."""

from typing import Annotated

import typer

from atoll.cli.launching import launch

# Whatever follows the script or the module is the program's, even if it looks like an option of ours.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def execute(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [ARGS]...",
            help="A Python script, -m MODULE, or a command on the PATH, then its own arguments.",
        ),
    ],
) -> None:
    """Run an unchanged ONNX Runtime, LiteRT or pycoral program on atoll, its worker processes too."""
    launch(program)
