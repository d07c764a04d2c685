"""The options that several commands share."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from atoll.tasks.pixels import Scaling
    from atoll.tasks.settings import TaskSettings

DEMO = Path(__file__).parents[1] / "demo"

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A .tflite or .onnx model, or an .atoll package.")]
OneInput = Annotated[
    Path | None,
    Argument(metavar="INPUT", help="An image, sound, .npy or .npz file. Default: random values."),
]


class Preference(str, Enum):
    latency = "latency"
    throughput = "throughput"
    low_power = "low_power"


class HeadKind(str, Enum):
    centres = "centres"
    corners = "corners"
    objectness = "objectness"
    offsets = "offsets"
    selected = "selected"


class Fit(str, Enum):
    stretch = "stretch"
    letterbox = "letterbox"
    corner = "corner"
    crop = "crop"


class Colours(str, Enum):
    rgb = "rgb"
    bgr = "bgr"


HeadOption = Annotated[
    HeadKind | None, Option(help="What a row of a YOLO's output holds, if the model does not say.")
]
ClassesOption = Annotated[
    int | None, Option(min=1, metavar="N", help="How many classes a YOLO has, if the model does not say.")
]
AnchorsOption = Annotated[
    str | None,
    Option(metavar="NAME|W,H,...", help="For a YOLO that ends in grids: yolov5, yolov7, or its own sizes."),
]
MeanOption = Annotated[
    str | None, Option(metavar="M|R,G,B", help="Give the model (pixel - mean) / std, for pixels 0 to 255.")
]
StdOption = Annotated[str | None, Option(metavar="S|R,G,B", help="See --mean.")]


class ViewKeywords(TypedDict):
    """What to compile, as `atoll.compile` takes it."""

    input_shapes: dict[str, list[int]] | list[list[int]] | None
    signature: str | None
    outputs: list[int | str] | None


class DeviceKeywords(TypedDict, total=False):
    """Where to run it, as `atoll.compile` takes it."""

    devices: list[str] | None
    target: str | None
    threads: int | None
    preference: str
    fallback: Path | None
    public_key: Path | None
    cache: bool


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number")
    return value


@dataclass
class ModelOptions:
    """What to compile."""

    shape: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]1x96x96x3", help="An input's shape. Repeat it for each input."),
    ] = None
    signature: Annotated[str | None, Option(metavar="NAME", help="Which of the model's signatures.")] = None
    tensor: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="A tensor, by name or number, to give in place of the outputs. Repeatable."
        ),
    ] = None

    def keywords(self) -> ViewKeywords:
        outputs: list[int | str] = [int(name) if name.isdecimal() else name for name in self.tensor or ()]
        return {"input_shapes": self._shapes(), "signature": self.signature, "outputs": outputs or None}

    def _shapes(self) -> dict[str, list[int]] | list[list[int]] | None:
        names, shapes = [], []
        for text in self.shape or ():
            name, _, sizes = text.rpartition("=")
            if not re.fullmatch(r"\d{1,10}( *[x,] *\d{1,10})*", sizes := sizes.strip("[]() ")):
                raise typer.BadParameter(f"{text!r} is not a shape such as 1x96x96x3", param_hint="--shape")
            names.append(name)
            shapes.append([int(size) for size in re.split("[x,]", sizes)])
        if any(names) and not all(names):
            raise typer.BadParameter("name every shape's input, or none", param_hint="--shape")
        return dict(zip(names, shapes, strict=True)) if any(names) else shapes or None


@dataclass
class DeviceOptions:
    """Where and how to run it."""

    device: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Use only this device, such as cpu, reference or edgetpu. Repeatable."),
    ] = None
    target: Annotated[
        str | None, Option(metavar="NAME", help="An instruction set, such as avx2. Default: the best here.")
    ] = None
    threads: Annotated[int | None, Option(min=1, metavar="N", help="Default: as many as help.")] = None
    preference: Annotated[Preference, Option(help="What the plan favours.")] = Preference.latency
    fallback: Annotated[Path | None, Option(metavar="MODEL", help="The CPU twin of an Edge TPU model.")] = (
        None
    )
    public_key: Annotated[
        Path | None, Option(metavar="FILE", help="Run a package's code only if this key verifies it.")
    ] = None
    cache: Annotated[bool, Option(help="Whether to keep and reuse compiled code.")] = True

    def keywords(self) -> DeviceKeywords:
        return {
            "devices": self.device or None,
            "target": self.target,
            "threads": self.threads,
            "preference": self.preference.value,
            "fallback": self.fallback,
            "public_key": self.public_key,
            "cache": self.cache,
        }


@dataclass
class InputOptions:
    """How files become arrays, where the model's metadata does not say or is to be overruled."""

    mean: MeanOption = None
    std: StdOption = None
    fit: Annotated[
        Fit | None, Option(help="How a frame meets the model's size. Default: as it was trained.")
    ] = None
    smooth: Annotated[
        bool | None, Option(help="Whether to average when shrinking. Default: yes, except for detectors.")
    ] = None
    colours: Annotated[Colours | None, Option(help="The order that the model takes. Default: rgb.")] = None
    sample_rate: Annotated[
        int | None, Option(min=1, max=10**6, metavar="HZ", help="The rate that the model expects.")
    ] = None
    hop: Annotated[
        float | None,
        Option(min=1e-6, callback=finite, metavar="SECONDS", help="Between windows. Default: one window."),
    ] = None
    quantize: Annotated[
        bool, Option("--quantize", help="Take float arrays as the real values of a quantized input.")
    ] = False

    def settings(self) -> "TaskSettings":
        from atoll.tasks.settings import TaskSettings

        mean, std = scaling(self.mean, self.std) or (None, None)
        return TaskSettings(
            mean=mean,
            std=std,
            fit=self.fit.value if self.fit else None,
            smooth=self.smooth,
            colours=self.colours.value if self.colours else None,
            sample_rate=self.sample_rate,
            hop=self.hop,
        )


def scaling(mean: str | None, std: str | None) -> "Scaling | None":
    """What --mean and --std say."""
    from atoll.tasks.pixels import Scaling

    if mean is None and std is None:
        return None
    return Scaling(_numbers(mean or "0", "--mean"), _numbers(std or "1", "--std"))


def _numbers(text: str, option: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise typer.BadParameter(f"{text!r} is neither one number nor a list with commas", param_hint=option)
    return numbers


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, and hand the command the filled dataclass."""
    own = inspect.signature(command).parameters
    classes = {name: p.annotation for name, p in own.items() if isinstance(p.annotation, type)}
    groups = {name: group for name, group in classes.items() if is_dataclass(group)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in fields.get(name, {name: own[name]}).values()
    ]

    @wraps(command)
    def expanded(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded
