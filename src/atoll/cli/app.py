"""The list of commands."""

from typing import Annotated

import typer

from atoll.cli import devices, execute, inspection, measure, packages, run, serve, status, verify
from atoll.version import __version__

app = typer.Typer(
    help="Run, inspect and deploy .tflite and ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"atoll {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


# Help lists the commands in this order.
app.command()(run.run)
app.command()(measure.bench)
app.command()(inspection.inspect)
app.command()(measure.profile)
app.command()(verify.verify)
app.command("compile")(packages.compile_model)
app.command()(packages.keygen)
app.command()(devices.devices)
app.command()(devices.doctor)
app.command()(devices.firmware)
app.command()(devices.check_coral)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)
app.command()(serve.serve)
app.command()(status.status)
