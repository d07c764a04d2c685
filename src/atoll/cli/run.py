"""`atoll run`."""

from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from atoll.cli.options import (
    DEMO,
    AnchorsOption,
    ClassesOption,
    DeviceOptions,
    HeadOption,
    InputOptions,
    ModelOptions,
    finite,
    grouped,
)
from atoll.cli.terminal import note


class Kind(str, Enum):
    classify = "classify"
    detect = "detect"
    segment = "segment"
    pose = "pose"
    raw = "raw"


class Activation(str, Enum):
    sigmoid = "sigmoid"
    softmax = "softmax"


class Format(str, Enum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"


@grouped
def run(
    path: Annotated[
        Path | None, Argument(metavar="MODEL", help="A .tflite or .onnx model, or an .atoll package.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT",
            help="Images, videos, sounds, .npy or .npz files, folders, a camera's URL, or - for a pipe.",
        ),
    ] = None,
    *,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="Class names, as text, CSV, JSON or YAML. Default: the model's own."),
    ] = None,
    label_offset: Annotated[
        int | None, Option(metavar="N", help="Class 0 is label N, where the counts differ.")
    ] = None,
    task: Annotated[Kind | None, Option(help="What the outputs mean. Default: by their shapes.")] = None,
    head: HeadOption = None,
    classes: ClassesOption = None,
    anchors: AnchorsOption = None,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="Give at most N. Default: 5 classes, 100 objects.")
    ] = None,
    threshold: Annotated[
        float | None,
        Option(callback=finite, metavar="SCORE", help="The least score. Default: 0.4 for objects."),
    ] = None,
    overlap: Annotated[
        float | None,
        Option(
            callback=finite, metavar="SHARE", help="Drop a box that overlaps a better one more. Default: 0.4."
        ),
    ] = None,
    activation: Annotated[
        Activation | None, Option(help="Turn a classifier's logits into probabilities.")
    ] = None,
    events: Annotated[
        bool, Option("--events", help="Join each class's neighbouring windows, from a start to an end.")
    ] = False,
    fps: Annotated[
        float | None,
        Option(min=1e-6, callback=finite, metavar="N", help="Look at N frames a second. Default: all."),
    ] = None,
    duration: Annotated[
        float | None,
        Option(min=1e-6, callback=finite, metavar="SECONDS", help="Stop each video or sound after so long."),
    ] = None,
    output: Annotated[
        list[Path] | None,
        Option(
            "--output", "-o", metavar="FILE", help="Write a .jsonl, .csv or .npz file instead. Repeatable."
        ),
    ] = None,
    style: Annotated[Format | None, Option("--format", help="How to print. Default: text.")] = None,
    draw: Annotated[
        Path | None, Option(metavar="PATH", help="Draw the findings into this image, video or folder.")
    ] = None,
    reading: InputOptions,
    choice: ModelOptions,
    where: DeviceOptions,
) -> None:
    """Run a model on images, videos, cameras, sounds, arrays or folders.

    With no arguments, classify a bundled sample with a small bundled model.
    """
    from atoll.cli.batch import FileRun
    from atoll.cli.inputs.feeder import Feeder
    from atoll.cli.inputs.files import Address, find, parsed
    from atoll.cli.model import OpenedModel
    from atoll.cli.results.reports import Report
    from atoll.errors import InputError
    from atoll.tasks.events import THRESHOLD

    if path is None:
        path, inputs, labels = (
            DEMO / "model.tflite",
            [str(DEMO / "sample.png")],
            labels or DEMO / "labels.txt",
        )
        note(f"Running the bundled model on {inputs[0]}. For your own: atoll run MODEL INPUT")
    named = list(map(parsed, inputs or ()))
    if any(isinstance(each, Address) and not each.is_pipe for each in named[:-1]):
        raise typer.BadParameter("a camera never ends, so give each a command of its own", param_hint="INPUT")
    given = {
        "labels": labels,
        "label_offset": label_offset,
        "head": head and head.value,
        "classes": classes,
        "anchors": anchors,
        "top": top,
        "threshold": threshold,
        "overlap": overlap,
        "activation": activation and activation.value,
    }
    model = OpenedModel(path, choice.keywords(), where.keywords())
    with closing(model.task):
        if not named:
            raise typer.BadParameter("name a file or folder to run the model on", param_hint="INPUT")
        settings = model.task.settings(reading.settings().having(given))
        if events and settings.threshold is None:
            settings = settings.having({"threshold": THRESHOLD})
        feeder = Feeder(model, reading, settings, detects=task is Kind.detect, fps=fps)
        report = Report(model.task, task.value if task else "classify" if events else None, settings)
        if events and (report.key != "classes" or draw):
            raise InputError("--events joins a classifier's results, and draws nothing")
        files, failures = find(named, feeder.suffixes)
        printed = style.value if style else None if output else "text"
        batch = FileRun(model, report, files, name_files=files != named[:1], until=duration, events=events)
        if files:
            batch.run(feeder, printed, output or [], draw, keep=[labels, where.fallback, where.public_key])
    if failures or batch.failures:
        raise typer.Exit(1)
