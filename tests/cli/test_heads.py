"""`atoll run` on each kind of YOLO head."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import corpus
from tests.tasks import yolos
from tests.tasks.yolos import CELLS, NAMES

FOUND = [(1, pytest.approx(0.8, abs=0.01), 16, 8, 80, 56)]


@pytest.fixture
def command(atoll_command):
    def run(model, *options):
        Path("model").write_bytes(model)
        Image.new("RGB", (96, 64), (204,) * 3).save("a.png")
        return atoll_command("run", "model", "a.png", "--format", "jsonl", "--device", "reference", *options)

    return run


def found(outcome):
    assert outcome.code == 0, outcome.err
    keys = ("index", "score", "xmin", "ymin", "xmax", "ymax")
    return [tuple(each[key] for key in keys) for each in outcome.records[0]["detections"]]


@pytest.mark.parametrize("kind", ["centres", "corners"])
@pytest.mark.parametrize("hidden", [False, True], ids=["nodes", "values"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"pixels": True, "transposed": True},
        {"keypoints": 17},
        {"keypoints": 4, "pixels": True},
        {"masks": 32},
    ],
    ids=str,
)
def test_a_head_is_known_without_metadata(command, kind, hidden, form):
    model = yolos.model(kind, **form)
    assert found(command(yolos.opaque(model) if hidden else model)) == FOUND


def table(row, rows=CELLS, transposed=True):
    """One row that would suit several heads, and zeros."""
    values = np.zeros((1, rows, len(row)))
    values[0, 7] = row
    return values.transpose(0, 2, 1) if transposed else values


CORNERS, CENTRES = [16, 8, 80, 56], [48, 32, 64, 48]
POSE = {"task": "pose", "kpt_shape": [2, 3], **NAMES}


@pytest.mark.parametrize(
    ("outputs", "export"),
    [
        ([table([*CORNERS, 0, 0.8, 0])], {"end2end": True, **NAMES}),
        ([table([*CENTRES, 0, 0.8, 0])], {"end2end": False, **NAMES}),
        ([table([*CENTRES, 0, 0.8, 0, *[0.9] * 6])], {"end2end": False, **POSE}),
        ([table([*CORNERS, 0.8, 1], 300, False)], None),
        ([table([*CORNERS, 0.8, 1], 20, False)], {"args": {"nms": True}, **NAMES}),
        ([table([*CORNERS, 0.8, 1], CELLS, False)], {"end2end": True, **NAMES}),
        ([table([*CORNERS, 0.8, 1, *[0.9] * 6], 300, False)], {"end2end": True, **POSE}),
        ([table([*CORNERS, 0.8, 1, *[0.9] * 51], 300, False)], None),
        ([table([*CORNERS, 0.8, 1, *[3] * 32], 300, False), np.ones((1, 32, 16, 24))], None),
        ([table([*CENTRES, 0.8, 0, 1, 0], 3 * CELLS, False)], None),
        ([table([*CENTRES, 0.8, 0, 1, 0, *[3] * 32], 3 * CELLS, False), np.ones((1, 16, 24, 32))], None),
    ],
)
def test_a_head_is_known_by_its_metadata_or_shapes(command, outputs, export):
    assert found(command(yolos.constant(*outputs, export=export))) == FOUND


@pytest.mark.parametrize(
    ("row", "asked", "options"),
    [
        ([*CORNERS, 0, 0.8, 0], "--head corners", ["--head", "corners"]),
        ([*CENTRES, 0, 0.8, 0], "--head centres", ["--head", "centres"]),
        ([*CENTRES, 0.8, 0, 1], "--head objectness", ["--head", "objectness", "--std", 1]),
        ([*CENTRES, 0, 0.8, *[0.9] * 50], "--head", ["--head", "centres", "--classes", 2]),
    ],
)
def test_a_head_that_cannot_be_told_is_refused_until_it_is_named(command, row, asked, options):
    model = yolos.constant(table(row))
    refusal = command(model)
    assert (refusal.code, refusal.out) == (1, "") and asked in refusal.err
    assert found(command(model, *options)) == FOUND
    assert command(model, "--task", "raw", "--std", 255).code == 0


@pytest.mark.parametrize("extra", [[0.9] * 51, [-2, 3]])
def test_columns_that_may_not_be_classes_are_asked_about(command, extra):
    assert "--classes" in command(yolos.constant(table([*CENTRES, 0.8, *extra])), "--head", "centres").err


def test_heads_that_atoll_does_not_decode_are_refused(command):
    assert "not to be decoded" in command(yolos.model("undecoded")).err
    rotated = yolos.constant(table([*CENTRES, 0, 0.8, 0, 0.9]), export={"task": "obb", **NAMES})
    assert "rotated boxes" in command(rotated).err


def test_a_threshold_in_per_cent_is_refused(command):
    assert "for 40%, give 0.4" in command(yolos.model("centres"), "--threshold", 40).err


@pytest.mark.parametrize("stripped", [False, True])
@pytest.mark.slow
def test_a_real_yolo_whose_boxes_are_corners(atoll_command, stripped):
    data = corpus.shared("cases", "faults", "yolov10n_320_int8.tflite").read_bytes()
    Path("model").write_bytes(data.replace(b"temp_meta.txt", b"other_one.bin") if stripped else data)
    [cat, *_] = found(atoll_command("run", "model", corpus.shared("inputs", "cat.bmp"), "--format", "jsonl"))
    assert (cat[0], cat[2:]) == (2, pytest.approx((45, 40, 363, 342), abs=20))
