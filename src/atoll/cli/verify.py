"""`atoll verify`."""

from typing import Annotated

import typer
from typer import Option

from atoll.cli.options import InputOptions, ModelOptions, ModelPath, OneInput, finite, grouped
from atoll.cli.terminal import note, say


@grouped
def verify(
    path: ModelPath,
    sample: OneInput = None,
    *,
    device: Annotated[list[str] | None, Option(metavar="NAME", help="A device to check. Repeatable.")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="A target of the cpu device to check. Repeatable.")
    ] = None,
    against: Annotated[str, Option(metavar="NAME", help="The device or target to trust.")] = "reference",
    threads: Annotated[int | None, Option(min=1, metavar="N", help="Default: as many as help.")] = None,
    tolerance: Annotated[
        float, Option(min=0, callback=finite, help="For floats, as a share of a tensor's largest value.")
    ] = 1e-4,
    reading: InputOptions,
    choice: ModelOptions,
) -> None:
    """Compare devices or targets node by node.

    Names the first node that differs. With no --device or --target, checks each target that runs here.
    """
    from atoll.cli.comparison import DeviceComparison, placement
    from atoll.cli.inputs.feeder import Feeder
    from atoll.cli.model import OpenedModel
    from atoll.devices.cpu import targets_here

    trusted = placement(against, threads)
    model = OpenedModel(path, choice.keywords(), trusted)
    with model.net:
        arrays = Feeder(model, reading).one(sample)
    if sample is None:
        note("inputs: random; a real INPUT exercises the model better")
    comparison = DeviceComparison(model, choice.keywords(), arrays, trusted, tolerance)
    candidates = [(name, placement(name, threads)) for name in device or ()]
    for name in target or (() if device else targets_here()):
        candidates.append((name, placement("cpu", threads) | {"target": name}))
    agreed = True
    for name, settings in candidates:
        same, verdict = comparison.judge(settings)
        say(f"{name} {'agrees with' if same else 'DIFFERS from'} {against}: {verdict}")
        agreed &= same
    if not agreed:
        raise typer.Exit(1)
