"""The tasks that take frames."""

import asyncio
import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import CancelledError, wait

import av
import numpy as np
import onnx
import pytest
from PIL import Image

import atoll
from atoll.cli.options import DEMO
from atoll.tasks import Classifier, Detector, Embedder, PoseEstimator, Segmenter
from atoll.tasks.grids import ssd_anchors
from tests import corpus
from tests.tasks import yolos
from tests.tasks.detectors import BOX, HEADS, fixed, grids, one_of
from tests.tasks.yolos import CELLS, NAMES, SIZE

BRIGHT = np.full((*SIZE, 3), 204, np.uint8)
QUICK = {"devices": ["reference"]}


def boxes(findings):
    return [
        (each.index, round(each.score, 2), (each.xmin, each.ymin, each.xmax, each.ymax)) for each in findings
    ]


@pytest.fixture(scope="module")
def digits():
    with Classifier(DEMO / "model.tflite", labels=DEMO / "labels.txt", top=2) as classifier:
        yield classifier


def test_a_picture_gives_named_findings(digits):
    best, other = digits.run(DEMO / "sample.png")
    assert (best.index, best.label) == (2, "two") and best.score > 0.9 > other.score


def test_a_future_gives_the_same_and_the_frame_may_be_reused(digits):
    frame = np.array(Image.open(DEMO / "sample.png").convert("RGB"))
    expected, future = digits.run(frame), digits.submit(frame, priority="low", timeout=30)
    frame[:] = 0

    async def awaited():
        return await future

    assert asyncio.run(awaited()) == expected
    with pytest.raises(atoll.DeadlineError):
        digits.submit(frame, timeout=0).result()


def test_a_newer_frame_replaces_one_that_waits(digits, monkeypatch):
    monkeypatch.setattr(digits.net._queue(), "_slots", lambda: 0)
    older, newer = (digits.submit(BRIGHT, replace="camera") for _ in range(2))
    assert wait([older], timeout=30).done and older.cancelled() and not newer.done()
    assert newer.cancel()
    with pytest.raises(CancelledError):
        newer.result()


def test_a_task_can_be_pickled(digits):
    assert pickle.loads(pickle.dumps(digits)).run(DEMO / "sample.png") == digits.run(DEMO / "sample.png")


def in_new_process(code, *arguments):
    """Which of the heavy modules it loads."""
    heavy = "'llvmlite', 'atoll.builder', 'atoll.formats.tflite.reader', 'av'"
    code = f"import sys, atoll.tasks; {code}; print(*({{{heavy}}} & set(sys.modules)))"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    ).stdout.split()


def test_a_warm_start_parses_and_compiles_nothing(digits):
    code = "print(atoll.tasks.Classifier(sys.argv[1], top=2).run(sys.argv[2])[0].index)"
    assert in_new_process(code, DEMO / "model.tflite", DEMO / "sample.png") == ["2"]


@pytest.mark.slow
def test_a_signed_package_holds_all_of_a_task(digits, tmp_path):
    from atoll.cli import main

    with pytest.raises(SystemExit):
        main(["keygen", str(tmp_path / "a.key")])
    digits.save(tmp_path / "a.atoll", tmp_path / "a.key")
    code = (
        "sys.modules['llvmlite'] = None; sys.stderr = sys.stdout;"
        "task = atoll.tasks.Classifier(sys.argv[1], public_key=sys.argv[2], cache=False);"
        "found = task.run(sys.argv[3]); print(found[0].label, len(found))"
    )
    assert in_new_process(code, tmp_path / "a.atoll", tmp_path / "a.pub", DEMO / "sample.png")[:2] == [
        "two",
        "2",
    ]


@pytest.mark.slow
def test_the_small_wheel_decodes_boxes_and_says_what_it_runs_slowly(digits, tmp_path):
    from atoll.cli import main

    with pytest.raises(SystemExit):
        main(["keygen", str(tmp_path / "a.key")])
    digits.net.save(tmp_path / "a.atoll", tmp_path / "a.key")
    code = (
        "sys.modules['llvmlite'] = None; sys.stderr = sys.stdout; import numpy as np, atoll.detections;"
        "task = atoll.tasks.Classifier(sys.argv[1], public_key=sys.argv[2], cache=False);"
        "outputs = [np.ones(shape) for shape in ((1, 2, 4), (1, 2), (1, 2), 1)];"
        "print(task.run(sys.argv[3])[0].index, len(atoll.detections.decode_ssd(outputs).scores), '.')"
    )
    said = " ".join(in_new_process(code, tmp_path / "a.atoll", tmp_path / "a.pub", DEMO / "sample.png"))
    assert "runs slowly" in said and "2 1 ." in said


def test_a_package_keeps_settings_until_others_are_given():
    Detector(yolos.model("centres"), labels=["a", "b", "c"], threshold=0.9, **QUICK).save(
        file := io.BytesIO()
    )
    assert Detector(file.getvalue(), **QUICK).run(BRIGHT) == []
    assert [each.label for each in Detector(file.getvalue(), threshold=0.5, **QUICK).run(BRIGHT)] == ["b"]


def test_boxes_come_back_through_the_letterbox_and_the_region():
    table = np.zeros((1, 7, CELLS))
    table[0, :, 7] = [48, 32, 64, 16, 0, 0.8, 0]
    detector = Detector(yolos.constant(table, export={"end2end": False, **NAMES}), **QUICK)
    wide = np.zeros((100, 960, 3), np.uint8)
    assert boxes(detector.run(wide)) == [(1, 0.8, (160, 0, 800, 100))]
    assert boxes(detector.run(wide, region=(100, 20, 292, 84))) == [(1, 0.8, (132, 36, 260, 68))]
    assert detector.run(wide)[0].label == "b"


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head(name, device):
    model, keywords = HEADS[name]
    detector = Detector(model(), devices=[device], **keywords)
    assert boxes(detector.run(BRIGHT)) == [(1, 0.8, BOX)]
    assert {step.device for net in detector._model.helpers for step in net.plan} == {device}


def test_grids_need_their_anchors():
    with pytest.raises(atoll.ModelError, match=r"18 numbers with --anchors .* yolov5 or yolov7"):
        Detector(fixed(*grids()), **QUICK)
    with pytest.raises(atoll.InputError, match="anchors are yolov5"):
        Detector(fixed(*grids()), anchors="tiny", **QUICK)


def test_a_detr_whose_last_class_is_nothing():
    logits = one_of(9, [-9, np.log(4), 0], -9)
    logits[logits.max(-1) < 0] = [-2, -1, 5]
    findings = Detector(fixed(one_of(9, [0.5, 0.5, 2 / 3, 0.75]), logits), **QUICK).run(BRIGHT)
    assert boxes(findings) == [(1, 0.8, BOX)]


def test_an_rf_detr_is_read_by_its_metadata():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        detr (float[1, 3, 64, 96] input) => (
            float[1, 9, 4] dets, float[1, 9, 3] labels, float[1, 9, 4, 6] masks
        ) {
            brightness = ReduceMean<keepdims = 0>(input)
            dets = Identity(boxes)
            labels = Add(logits, brightness)
            masks = Mul(cells, brightness)
        }""")
    constants = {
        "boxes": one_of(9, [0.5, 0.5, 2 / 3, 0.75]),
        "logits": one_of(9, [-9, np.log(4) - 3, -9], -9),
        "cells": np.ones((1, 9, 4, 6)),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(v), n) for n, v in constants.items()
    )
    export = {"means": [0.5] * 3, "stds": [0.1] * 3, "pixel_scale": 1 / 255, "num_classes": 2}
    export["class_id_to_name"] = {0: "a", 1: "b"}
    onnx.helper.set_model_props(model, {"rfdetr_inference": json.dumps(export)})
    findings = Detector(model.SerializeToString(), **QUICK).run(BRIGHT)
    assert (boxes(findings), findings[0].label) == ([(1, 0.8, BOX)], "b")


def test_a_list_of_objects_may_have_any_length():
    b = atoll.Builder()
    brightness = b.mean(b.cast(b.input("image", (1, *SIZE, 3), "uint8"), "float32"), (0, 1, 2, 3))
    seen = b.node("WHERE", b.node("GREATER", brightness, np.float32([100, 220])))
    rows = b.node("GATHER_ND", np.float32([[0, *BOX, 0.8, 1], [0, *BOX, 0.5, 2]]), seen)
    detector = Detector(b.build(rows), **QUICK)
    assert [len(detector.run(np.full_like(BRIGHT, value))) for value in (255, 0, 204)] == [2, 0, 1]


def test_an_onnx_export_of_any_size_is_read_by_its_metadata():
    table = np.zeros((1, 7, CELLS), np.float32)
    table[0, :, 7] = [48, 32, 64, 48, 0, 1, 0]
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        yolo (float[n, 3, h, w] images) => (float[n, 7, cells] output) {
            brightness = ReduceMean<keepdims = 0>(images)
            lowered = Pow(brightness, powers)
            output = Mul(table, lowered)
        }""")
    constants = {"table": table, "powers": np.float32([[0]] * 4 + [[1]] * 3)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in constants.items())
    export = {"stride": "32", "imgsz": "[64, 96]", "names": "{0: 'a', 1: 'b', 2: 'c'}", "end2end": "False"}
    onnx.helper.set_model_props(model, {"task": "detect", **export})
    findings = Detector(model.SerializeToString(), **QUICK).run(BRIGHT)
    assert (boxes(findings), findings[0].label) == ([(1, 0.8, BOX)], "b")


def test_a_yolos_keypoints():
    [person] = PoseEstimator(yolos.model("centres", keypoints=17), **QUICK).run(
        BRIGHT.repeat(2, 0).repeat(2, 1)
    )
    assert [(p.label, p.x, p.y, p.score) for p in person.keypoints[::16]] == [
        ("nose", 80, 48, 0.95),
        ("right ankle", 80, 48, 0.95),
    ]


@pytest.mark.parametrize("last", [False, True])
def test_a_yolos_masks_end_at_their_boxes(last):
    table, prototypes = np.zeros((1, 9, CELLS)), np.zeros((1, 2, 16, 24))
    table[0, :, 7], prototypes[0, 0], prototypes[0, 1, :, 10:] = [48, 32, 64, 48, 0, 0.8, 0, -1, 2], 1, 1
    model = yolos.constant(
        table, prototypes.transpose(0, 2, 3, 1) if last else prototypes, export={"end2end": False, **NAMES}
    )
    findings = Segmenter(model, **QUICK).run(BRIGHT)
    assert (
        Image.fromarray(findings[0].mask).getbbox() == (40, 8, 80, 56) and findings[0].mask.sum() == 40 * 48
    )
    assert findings.draw(BRIGHT).getpixel((60, 45)) != findings.draw(BRIGHT).getpixel((30, 45)) == (204,) * 3
    assert Detector(model, **QUICK).run(BRIGHT)[0].mask is None


def test_segments_leave_out_a_letterboxs_padding():
    scores = np.zeros((1, 16, 24, 2))
    scores[0, :8, 12:, 1] = 1
    rest, corner = Segmenter(fixed(scores), fit="letterbox", **QUICK).run(np.zeros((64, 192, 3), np.uint8))
    assert (rest.share, corner.share, Image.fromarray(corner.mask).getbbox()) == (
        0.75,
        0.25,
        (96, 0, 192, 32),
    )


def test_one_persons_keypoints_and_an_embedding():
    [person] = PoseEstimator(fixed([[[[0.25, 0.5, 0.9]] * 16 + [[0.5, 0.75, 0.9]]]]), **QUICK).run(BRIGHT)
    assert boxes([person]) == [(0, 0.9, (48, 16, 72, 32))] and len(person.keypoints) == 17
    assert Embedder(fixed([[3, 0, -4]]), **QUICK).run(BRIGHT) == pytest.approx([0.6, 0, -0.8])


def test_logits_become_probabilities_where_asked():
    model = fixed([[0, np.log(3)]])
    for activation, expected in [("sigmoid", [0.75, 0.5]), ("softmax", [0.75, 0.25])]:
        assert [
            each.score for each in Classifier(model, activation=activation, **QUICK).run(BRIGHT)
        ] == expected


@pytest.mark.parametrize("pixels", ["bgr", "bgra", "grey", "nv12", "nv21", "yuv420"])
def test_findings_are_drawn_on_any_frame(digits, pixels):
    red = av.VideoFrame.from_ndarray(np.full((64, 96, 3), (200, 0, 0), np.uint8), "rgb24")
    frame = red.to_ndarray(
        format={"bgr": "bgr24", "grey": "gray", "yuv420": "yuv420p", "nv21": "nv12"}.get(pixels, pixels)
    )
    if pixels == "nv21":
        frame[64:] = frame[64:, ::-1].copy()
    drawing = digits.run(frame, pixels).draw(frame, pixels)
    assert drawing.getpixel((95, 63)) == pytest.approx((60,) * 3 if pixels == "grey" else (200, 0, 0), abs=4)
    assert drawing.getpixel((0, 0)) != drawing.getpixel((95, 63))


@pytest.mark.parametrize(
    ("task", "keywords", "message"),
    [
        (Detector, {}, "gives an SSD's"),
        (Segmenter, {}, "a Segmenter needs"),
        (PoseEstimator, {}, "keypoints"),
        (Classifier, {"threshold": 50}, "give 0.5"),
        (Classifier, {"threshold": "high"}, "finite number"),
        (Classifier, {"top": 0}, "from 1 up"),
        (Classifier, {"overlap": 0.5}, "takes no overlap="),
        (Classifier, {"fit": "zoom"}, "one of stretch"),
        (Classifier, {"mean": "grey"}, "must be numbers"),
        (Classifier, {"labels": ["one"]}, "1 labels, but the model has 10"),
        (Classifier, {"activation": "softmax"}, "probabilities already"),
    ],
)
def test_bad_settings(task, keywords, message):
    with pytest.raises(atoll.Error, match=message):
        task(DEMO / "model.tflite", **keywords)


def test_the_usual_anchors_are_those_that_an_ssd_holds():
    stored = atoll.load(corpus.model("ssd_mobilenet_v1_300_uint8")).nodes[-1].inputs[2]
    real = (stored.data.astype(float) - stored.zero_point) * stored.scale
    np.testing.assert_allclose(ssd_anchors((300, 300), 1917)[[1, 0, 3, 2]].T, real, atol=stored.scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "cat"),
    [
        (("models", "ssd_mobilenet_v1_300_uint8.tflite"), 16),
        (("onnx", "files", "yolox_nano_416_fp32.onnx"), 15),
    ],
)
def test_a_real_detector_boxes_the_cat_in_a_wide_frame_of_any_format(parts, cat):
    wide = Image.new("RGB", (1920, 1080), (90, 110, 100))
    wide.paste(Image.open(corpus.shared("inputs", "cat.bmp")).resize((1280, 852)), (600, 150))
    frame, detector = av.VideoFrame.from_image(wide), Detector(corpus.shared(*parts))
    names = {
        "rgb": "rgb24",
        "bgr": "bgr24",
        "rgba": "rgba",
        "grey": "gray",
        "nv12": "nv12",
        "yuv420": "yuv420p",
    }
    for pixels, name in names.items():
        index, _, box = boxes(detector.run(frame.to_ndarray(format=name), pixels))[0]
        assert (index, box) == (cat, pytest.approx((705, 245, 1510, 1000), abs=60)), pixels
