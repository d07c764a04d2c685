"""From a 1080p frame to boxes, on one thread: `python -m benchmarks.tasks [MODEL ...]`.

The targets are at most 10% more than the bare model, and 3x LiteRT or 2x ONNX Runtime with OpenCV's glue.
Eight frames take turns, so that none is in a near cache.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from atoll.tasks import Detector
from atoll.tasks.grids import cell_centres
from atoll.tasks.heads import Head
from atoll.tasks.pixels import Scaling, layout_of
from benchmarks.timing import alternate
from tests import corpus

MODELS = (
    "models/ssd_mobilenet_v1_300_uint8.tflite",
    "cases/faults/yolov10n_320_int8.tflite",
    "onnx/files/yolox_nano_416_fp32.onnx",
)
WIDTH, HEIGHT = 1920, 1080
THRESHOLD, OVERLAP = 0.15, 0.4  # Low enough that some boxes pass.

Run = Callable[[np.ndarray], list[np.ndarray]]


def frames(pixels: str) -> list[np.ndarray]:
    bgr = cv2.resize(cv2.imread(str(corpus.shared("inputs", "cat.bmp"))), (WIDTH, HEIGHT))
    planar = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    nv12 = np.vstack([planar[:HEIGHT], planar[HEIGHT:].reshape(2, -1).T.reshape(-1, WIDTH)])
    return [(bgr if pixels == "bgr" else nv12).copy() for _ in range(8)]


def peer(path: Path) -> tuple[str, Run]:
    if path.suffix == ".onnx":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        return "ONNX Runtime", lambda image: session.run(None, {name: image})
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    first = interpreter.get_input_details()[0]["index"]
    wanted = [details["index"] for details in interpreter.get_output_details()]

    def run(image: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(first, image)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in wanted]

    return "LiteRT", run


class Glue:
    """What a careful user writes: it resizes first, scales through a table, and decodes only what passes."""

    def __init__(self, detector: Detector, run: Run) -> None:
        self.run, self.head, self.ports = run, detector._reader.head, detector.net.outputs
        self.layout, port = layout_of(detector.net.inputs), detector.net.inputs[0]
        scaling: Scaling | None = detector._input.preparation.scaling
        levels = np.arange(256)
        if scaling:
            self.table = port.quantize((levels - scaling.mean[0]) / scaling.std[0])
        else:
            self.table = None if port.dtype == np.uint8 else (levels - 128).astype(np.int8)
        if self.head.kind not in ("ssd", "centres", "corners", "offsets"):
            raise SystemExit(f"there is no glue here for a head of the kind {self.head.kind!r}")

    def __call__(self, frame: np.ndarray, pixels: str) -> list[float]:
        """The scores of the objects."""
        (height, width), head = self.layout.size, self.head
        if pixels == "nv12":
            frame = cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_NV12)
        rows = height if head.fit == "stretch" else round(HEIGHT * width / WIDTH)
        top = (height - rows) // 2 if head.fit == "letterbox" else 0
        image = cv2.resize(frame, (width, rows))
        image = image if head.colours == "bgr" else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        if rows < height:
            image = cv2.copyMakeBorder(
                image, top, height - rows - top, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3
            )
        image = np.stack(cv2.split(image)) if self.layout.planar else image
        if self.table is not None:
            image = cv2.LUT(image.reshape(-1, width), self.table).reshape(image.shape)
        outputs = self.run(image[None])
        if head.kind == "ssd":
            return [score for score in outputs[head.places[2]][0].tolist() if score >= THRESHOLD]
        return suppressed(head, self.ports[head.places[0]].dequantize(outputs[head.places[0]])[0])


def suppressed(head: Head, table: np.ndarray) -> list[float]:
    table, first = table.T if head.transposed else table, 4 + (head.kind == "offsets")
    classes = table[:, first : first + head.classes]
    scores = classes.max(axis=1) * table[:, 4] if first == 5 else classes.max(axis=1)
    passed = np.flatnonzero(scores >= THRESHOLD)
    places, sizes = table[passed, :2], table[passed, 2:4]
    if head.kind == "offsets":
        cells = cell_centres(head.size, len(table))[:, passed].T
        places, sizes = (places + cells[:, 1::-1] - 0.5) * cells[:, 2:], np.exp(sizes) * cells[:, 2:]
    boxes = np.hstack([places, sizes - places] if head.kind == "corners" else [places - sizes / 2, sizes])
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores[passed], classes[passed].argmax(axis=1), 0, OVERLAP)
    return scores[passed][list(kept)].tolist()


def in_turn(
    look: Callable[[np.ndarray, str], object], given: list[np.ndarray], pixels: str
) -> Callable[[], object]:
    turns = cycle(given)
    return lambda: look(next(turns), pixels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    print("| Model | Frame | Bare ms | Task ms | More | Peer | Peer ms | Speed | Best scores |")
    print("|---|---|--:|--:|--:|---|--:|--:|---|")
    for path in arguments.models or [corpus.shared(name) for name in MODELS]:
        detector, (name, run) = (
            Detector(path, threshold=THRESHOLD, threads=1, devices=["cpu", "reference"]),
            peer(path),
        )
        glue = Glue(detector, run)
        for pixels in ("bgr", "nv12"):
            given = frames(pixels)
            bare = partial(detector.net.run, *detector._input.prepare(given[0], pixels)[0])
            calls = [bare, in_turn(detector.run, given, pixels), in_turn(glue, given, pixels)]
            times = alternate(calls, arguments.rounds, turn=0.1)
            alone, ours, theirs = np.median(times, axis=0) * 1e3
            more, speed = np.median(times[:, 1:] / times[:, :2], axis=0)
            scores = [each.score for each in detector.run(given[0], pixels)], glue(given[0], pixels)
            best = " and ".join(f"{max(each, default=0):.2f}" for each in scores)
            print(
                f"| `{path.stem}` | {pixels} | {alone:.2f} | {ours:.2f} | {more - 1:.1%} | {name} "
                f"| {theirs:.2f} | {speed:.2f} | {best} |"
            )


if __name__ == "__main__":
    main()
