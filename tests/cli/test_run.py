import csv
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import atoll
from tests import corpus
from tests.cli.models import DIGITS, TWO, echo, fixed


def test_no_arguments_classify_the_bundled_sample(atoll_command):
    outcome = atoll_command("run")
    assert (outcome.code, outcome.out.split()[1]) == (0, "two")
    assert "s on cpu" in outcome.out


def test_help_imports_nothing_heavy():
    code = "import sys, atoll.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "PIL", "llvmlite", "atoll.runtime", "av"} & set(loaded.split())


ANSWERS = {
    name: entry["known_answers"][0]
    for name, entry in corpus.manifest().items()
    if "input" in entry.get("known_answers", [{}])[0]
}
# One of each kind of input and output, to keep this quick.
NAMES = [
    "deeplabv3_mnv2_dm05_513_uint8",
    "mlperf_resnet8_fp32",
    "mlperf_vww_int8",
    "mobilenet_v2_224_int8",
    "movenet_lightning_192_int8",
    "selfie_segmentation_fp16",
    "ssd_mobilenet_v1_300_uint8",
    "yamnet_int8",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_known_answers(atoll_command, name):
    model, answer = corpus.model(name), ANSWERS[name]
    sample = corpus.shared("inputs", answer["input"])
    labels = ["--labels", corpus.shared("inputs", answer["labels"])] if "labels" in answer else []
    options = ["--std", 1] if name == "mlperf_resnet8_fp32" else []  # Nothing in that one says so.
    [record] = atoll_command("run", model, sample, *labels, *options, "--format", "jsonl").records
    first, *rest = list(record.values())[-1]
    if "top1_index" in answer:
        assert first["index"] == answer["top1_index"]
        assert first["label"] == (answer["top1_label"] if labels else f"class {first['index']}")
        assert first["score"] == pytest.approx(answer["score"], abs=0.06)
    elif "largest_foreground_label" in answer:
        assert rest[0]["label"] == answer["largest_foreground_label"]
        assert rest[0]["share"] == pytest.approx(answer["share_of_pixels"], abs=0.01)
    elif "nose_y_x" in answer:
        with Image.open(sample) as image:
            position = first["y"] / image.height, first["x"] / image.width
        assert (first["label"], position) == ("nose", pytest.approx(answer["nose_y_x"], abs=0.02))
    else:
        assert (first["index"], first["share"]) == (
            1,
            pytest.approx(answer["share_of_pixels_above_half"], 0.01),
        )


def test_a_detectors_labels_are_counted_too(atoll_command, refused):
    names = corpus.shared("inputs", "coco_labels.txt").read_text().splitlines()
    command = "run", corpus.model("ssd_mobilenet_v1_300_uint8"), corpus.shared("inputs", "cat.bmp")
    Path("more.txt").write_text("\n".join(["???", *names]))
    Path("fewer.txt").write_text("\n".join(name for name in names if name != "n/a"))
    assert atoll_command(*command, "--labels", "more.txt").out.split()[1] == "cat"
    assert "80 labels, but the model has 90 classes" in refused(*command, "--labels", "fewer.txt")


def ssd():
    return fixed([[[0.25, 0.5, 0.75, 1.1], [0, 0, 1, 1]]], [[3, 1]], [[0.75, 0.25]], [2])


def yolo():
    head = np.zeros((1, 8, 21))
    head[0, :, 7] = [0.8, 0.5, 0.6, 0.5, 0, 0, 0, 0.75]
    return fixed(head)


@pytest.mark.parametrize("model", [ssd, yolo])
def test_boxes_are_in_the_pictures_pixels_and_drawn_there(atoll_command, model):
    Image.new("RGB", (400, 200)).save("a.png")
    atoll_command(
        "run", model(), "a.png", "--fit", "stretch", "--draw", "b.png", "-o", "r.jsonl", "-o", "r.csv"
    )
    found = {"index": 3, "label": "class 3", "score": 0.75, "xmin": 200, "ymin": 50, "xmax": 400, "ymax": 150}
    assert json.loads(Path("r.jsonl").read_text())["detections"] == [found]
    assert Path("r.csv").read_text().splitlines()[1:] == ["a.png,,,,3,class 3,0.75,200,50,400,150"]
    with Image.open("b.png") as drawing:
        assert drawing.getbbox() == (200, 50, 400, 151)


def test_a_run_that_finds_nothing_says_so(atoll_command):
    outcome = atoll_command("run", ssd(), TWO, "--threshold", 0.9, "-o", "r.csv", "--format", "text")
    assert "no detections" in outcome.out
    assert Path("r.csv").read_text().splitlines()[1] == f"{TWO},,,,,,,,,,"


def test_masks_are_drawn_into_a_folder_that_mirrors_the_inputs(atoll_command):
    scores = np.zeros((1, 8, 8, 2))
    scores[0, 4:, 4:, 1] = 1
    for name in ("in/a/x.png", "in/b/x.png"):
        Path(name).parent.mkdir(parents=True)
        Image.new("RGB", (400, 200)).save(name)
    for _ in range(2):  # The second run must not take the drawings for inputs.
        outcome = atoll_command("run", fixed(scores), "in", "--draw", "in/out")
        assert outcome.out.count("25.0%  class 1") == 2
    assert sorted(map(str, Path("in/out").rglob("*.png"))) == ["in/out/a/x.drawn.png", "in/out/b/x.drawn.png"]
    with Image.open("in/out/a/x.drawn.png") as drawing:
        assert drawing.crop((0, 50, 400, 200)).getbbox() == (200, 50, 400, 150)


def test_text_from_files_stays_text(atoll_command):
    labels = ["=1+1", "\x1b[2Jgone", '[bold]"a", b']
    Path("labels.txt").write_text("\n".join(labels))
    shutil.copy(TWO, name := "@a\x1b\n.png")
    model, outputs = fixed([[0.5, 0.3, 0.2]]), ("-o", "r.csv", "-o", "r.jsonl", "--format", "text")
    outcome = atoll_command("run", model, name, "no\x1b.png", "--labels", "labels.txt", *outputs)
    assert "\x1b" not in outcome.out + outcome.err
    assert '[bold]"a", b' in outcome.out
    rows = list(csv.DictReader(Path("r.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["'=1+1", "\\x1b[2Jgone", labels[2]]
    assert rows[0]["file"] == "'@a\\x1b\\n.png"
    assert [found["label"] for found in json.loads(Path("r.jsonl").read_text())["classes"]] == labels


def test_raw_outputs(atoll_command):
    np.save("a.npy", [1.5, np.nan])
    atoll_command("run", echo((2,), name="../y"), "a.npy", "-o", "r.npz", "-o", "r.jsonl", "-o", "new/r.csv")
    assert np.load("r.npz").files == ["___y", "file"]
    assert json.loads(Path("r.jsonl").read_text())["outputs"] == [{"name": "../y", "values": [1.5, None]}]
    assert Path("new/r.csv").read_text().splitlines()[1:] == ["a.npy,,,,../y,0,1.5", "a.npy,,,,../y,1,nan"]


@pytest.mark.parametrize(
    "options", [("--draw", "a.png"), ("--draw", "link.png"), ("-o", "l.csv"), ("-o", "./a.npz")]
)
def test_inputs_are_never_overwritten(refused, options):
    shutil.copy(TWO, "a.png")
    os.link("a.png", "link.png")
    np.savez("a.npz", np.zeros((1, 32, 32, 3), np.uint8))
    Path("l.csv").write_text("x\n" * 10)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "another" in refused("run", DIGITS, "a.png", "a.npz", "--labels", "l.csv", *options)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["b.png", "b.jpg", "b.webp"])
def test_a_drawing_replaces_only_an_earlier_drawing(atoll_command, refused, name):
    assert [atoll_command("run", DIGITS, TWO, "--draw", name).code for _ in range(2)] == [0, 0]
    assert "also an input" in refused("run", DIGITS, name, "--draw", name)
    Image.new("RGB", (8, 8)).save(name)
    assert "not one of atoll's drawings" in refused("run", DIGITS, TWO, "--draw", name)


def test_a_fallback_is_named_when_it_answers(atoll_command, monkeypatch):
    monkeypatch.setattr(atoll.Net, "on_fallback", True)
    assert atoll_command("run").out.endswith("on the CPU fallback\n")


def test_a_run_that_fails_leaves_earlier_results(refused):
    Path("r.csv").write_text("earlier")
    assert "absent.png" in refused("run", DIGITS, "absent.png", "-o", "r.csv", "-o", "r.npz")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("r.csv", "earlier")]


@pytest.mark.parametrize("command", ["run", "bench", "inspect", "profile", "verify", "compile"])
@pytest.mark.parametrize("data", [None, b"", DIGITS.read_bytes()[:3000], TWO.read_bytes()], ids=range(4))
def test_a_bad_model_is_one_line(refused, command, data):
    if data is not None:
        Path("bad.tflite").write_bytes(data)
    [line] = refused(command, "bad.tflite", *[TWO] * (command == "run")).splitlines()
    assert line.startswith("error: ") and "bad.tflite" in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--std", "0"], "non-zero --std"),
        (["--mean", "1,2"], "3 channels"),
        (["--mean", "nan"], "--mean"),
        (["--threshold", "50"], "for 50%, give 0.5"),
        (["--threshold", "-0.1"], "from 0 to 1"),
        (["--head", "corners"], "does not suit"),
        (["--shape", "big"], "not a shape"),
        (["--target", "z80"], "z80"),
        (["--device", "abacus"], "abacus"),
        (["--tensor", "nothing"], "no tensor"),
        (["--task", "detect"], "does not suit"),
        (["--labels", "absent.txt"], "absent.txt: No such file"),
        (["-o", "r.xlsx"], ".jsonl, .csv or .npz"),
        (["--draw", "b.png", "--task", "raw"], "--draw needs"),
        (["--public-key", "absent.pub"], "absent.pub"),
        (["."], "holds no file ending in"),
    ],
)
def test_bad_options(refused, options, message):
    assert message in refused("run", DIGITS, TWO, *options)


def test_a_terminal_shows_progress_and_a_pipe_gets_only_results():
    terminal, inside = pty.openpty()
    command = [sys.executable, "-m", "atoll", "run", DIGITS, TWO, TWO, TWO, "--format", "jsonl"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=inside, env=environment) as process:
        os.close(inside)
        shown = b""
        with suppress(OSError), open(terminal, "rb", buffering=0) as screen:
            while chunk := screen.read(4096):
                shown += chunk
        assert [json.loads(line)["file"] for line in process.stdout] == [str(TWO)] * 3
    assert b"100%" in shown
