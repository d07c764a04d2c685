"""`atoll run`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from atoll.cli.options import (
    DEMO,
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


class Format(str, Enum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"


@grouped
def run(
    path: Annotated[
        Path | None, Argument(metavar="MODEL", help="A .tflite model or an .atoll package.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT", help="Images, sounds, .npy or .npz files, or folders of them."),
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
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="Give at most N. Default: 5 classes, 100 objects.")
    ] = None,
    threshold: Annotated[
        float | None,
        Option(callback=finite, metavar="SCORE", help="The least score. Default: 0.4 for objects."),
    ] = None,
    output: Annotated[
        list[Path] | None,
        Option(
            "--output", "-o", metavar="FILE", help="Write a .jsonl, .csv or .npz file instead. Repeatable."
        ),
    ] = None,
    style: Annotated[Format | None, Option("--format", help="How to print. Default: text.")] = None,
    draw: Annotated[
        Path | None, Option(metavar="PATH", help="Draw the findings into this image, or into this folder.")
    ] = None,
    reading: InputOptions,
    choice: ModelOptions,
    where: DeviceOptions,
) -> None:
    """Run a model on images, sounds, arrays or folders.

    With no arguments, classify a bundled sample with a small bundled model.
    """
    from atoll.cli.batch import FileRun
    from atoll.cli.inputs.feeder import Feeder
    from atoll.cli.inputs.files import find
    from atoll.cli.model import OpenedModel
    from atoll.cli.results import names, tasks
    from atoll.tasks.heads import HeadHints

    if path is None:
        path, inputs, labels = DEMO / "model.tflite", [DEMO / "sample.png"], labels or DEMO / "labels.txt"
        note(f"Running the bundled model on {inputs[0]}. For your own: atoll run MODEL INPUT")
    model = OpenedModel(path, choice.keywords(), where.keywords())
    with model.net:
        if not inputs:
            raise typer.BadParameter("name a file or folder to run the model on", param_hint="INPUT")
        hints = HeadHints(head.value if head else None, classes, expected=task is Kind.detect)
        feeder = Feeder(model, reading, hints)
        given = names.Labels.of(model, labels)
        meaning = tasks.choose(model, feeder.layout, task.value if task else None, given.classes, hints)
        meaning.trim(top, threshold)
        given.apply(meaning, label_offset)
        files, failures = find(inputs, feeder.suffixes)
        printed = style.value if style else None if output else "text"
        batch = FileRun(model, meaning, files, name_files=files != inputs[:1])
        if files:
            batch.run(feeder, printed, output or [], draw, keep=[labels, where.fallback, where.public_key])
    if failures or batch.failures:
        raise typer.Exit(1)
