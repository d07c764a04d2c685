"""`atoll serve --frigate`, against clients that behave as Frigate does."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import atoll
from atoll.cli import main
from atoll.formats.tflite import write
from atoll.service import residents
from tests import corpus
from tests.service.camera import Camera
from tests.tasks import detectors, yolos
from tests.tflite import models

CELLS = 16 + 4 + 1  # Of an image of 32 by 32.


@pytest.fixture
def camera():
    cameras = []

    def connect(service, *arguments, **settings):
        cameras.append(Camera(service.frigate, *arguments, **settings))
        return cameras[-1]

    yield connect
    for each in cameras:
        each.close()


def frame(value, dtype=np.uint8):
    return np.full((1, 32, 32, 3), value, dtype)


def detector(outputs, dtype="uint8"):
    """Each output is `fixed + brightness * scaled`, where a white frame has a brightness of 1."""
    b = atoll.Builder()
    zero_point = {"uint8": 0, "int8": -128}.get(dtype)
    stored = {} if zero_point is None else {"scale": 1 / 255, "zero_point": zero_point}
    image = b.input("image", (1, 32, 32, 3), dtype, **stored)
    brightness = b.mean(b.dequantize(image) if stored else image)
    parts = [(np.float32(fixed), np.float32(scaled)) for fixed, scaled in outputs]
    return write(b.build([b.add(b.multiply(brightness, scaled), fixed) for fixed, scaled in parts]))


def ssd(number, dtype="uint8"):
    """Finds an object of this class, whose score is the brightness, and a faint one that leaves the frame."""
    boxes = [[[-0.5, 0.5, 1.5, 0.75], [0.1, 0.2, 0.3, 0.4], [1, 1, 1, 1]]]
    scores = ([[0.125, 0, 0.99]], [[0, 1, 0]])
    return detector([scores, (boxes, 0), ([2], 0), ([[1, number, 5]], 0)], dtype)


def rows(*found):
    return pytest.approx(np.array([*found, *[[0] * 6] * (20 - len(found))]), abs=5e-3)


def ssd_rows(number, score):
    return rows([number, score, 0.1, 0.2, 0.3, 0.4], [1, 0.125, 0, 0.5, 1, 0.75])


def test_a_model_that_is_replaced_under_its_name_is_used_at_the_next_start(service, camera):
    for number in (3, 4, 3):
        client = camera(service, "replaced.tflite", ssd(number))
        assert client.status == {"model_saved": True, "model_loaded": True}
        assert client.detect(frame(204)) == ssd_rows(number, 0.8)


def test_the_nets_around_a_model_are_counted_with_it(service, camera, tmp_path):
    (path := tmp_path / "alone").write_bytes(ssd(8, "float32"))
    camera(service, "with nets", path.read_bytes())
    with atoll.compile(path, devices=service.devices):
        more = service.counts("with nets")["memory_bytes"] - service.counts("alone")["memory_bytes"]
    assert more > 2 * residents.NET_BYTES


def test_no_earlier_model_answers_for_one_that_did_not_load(service, camera):
    client = camera(service, "spoiled", ssd(3), timeout=0.3)
    assert not json.loads(client.ask({"model_data": True, "model_name": "spoiled"}, b"half"))["model_loaded"]
    assert client.detect(frame(204)) is None


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
def test_frames_are_converted_to_the_models_type(service, camera, dtype):
    client = camera(service, dtype, ssd(2, dtype))
    for sent in (frame(204), frame(0.8, np.float32)):
        assert client.detect(sent) == ssd_rows(2, 0.8)


def test_cameras_with_different_models_run_at_once(service, camera):
    clients = [camera(service, f"model{number % 2}", ssd(number % 2)) for number in range(6)]

    def watch(number):
        for value in range(100 + number, 250, 5):
            assert clients[number].detect(frame(value)) == ssd_rows(number % 2, value / 255)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(watch, range(6)))


def test_a_new_model_under_the_same_name_leaves_other_cameras_alone(service, camera):
    first, second = (camera(service, "same", ssd(6)) for _ in range(2))
    second.ask({"model_data": True, "model_name": "same"}, ssd(7))
    assert (first.detect(frame(255)), second.detect(frame(255))) == (ssd_rows(6, 1), ssd_rows(7, 1))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("unit", [1, 32])
def test_yolo_with_one_output(service, camera, transposed, unit):
    table = np.zeros((CELLS, 4 + 3))
    table[:4, :4] = np.array([[0.5, 0.25, 0.5, 0.25]] * 2 + [[0.75, 0.75, 0.25, 0.5]] * 2) * unit
    table[0, 6], table[1, 6], table[2, 4], table[3, 5] = 0.7, 0.9, 0.5, 0.3
    model = detector([((table.T if transposed else table)[None], 0)])
    client = camera(service, f"yolo{transposed}{unit}", model, "yologeneric")
    assert client.detect(frame(0)) == rows([2, 0.9, 0.125, 0.25, 0.375, 0.75], [0, 0.5, 0.5, 0.625, 1, 0.875])


def test_yolo_as_it_is_cut_for_the_coral(service, camera):
    bins, logits = np.zeros((1, CELLS, 4, 16)), np.full((1, CELLS, 3), -10.0)
    bins[0, 5, range(4), [1, 0, 2, 1]] = 50  # Cell 5 is centred on (1.5, 1.5) at a stride of 8.
    logits[0, 5, 1] = 0
    client = camera(service, "split", detector([(logits, 0), (bins.reshape(1, CELLS, 64), 0)]), "yologeneric")
    assert client.detect(frame(0)) == rows([1, 0.5, 1.5 / 4, 0.5 / 4, 2.5 / 4, 3.5 / 4])


@pytest.mark.parametrize(
    "stored",
    [
        {"dtype": "int8", "scale": 0.018658, "zero_point": -14},
        {"dtype": "int8", "scale": 1 / 127, "zero_point": 0},
        {"dtype": "uint8", "scale": 0.0125, "zero_point": 40},
        {"dtype": "int16", "scale": 1 / 32767, "zero_point": 0},
    ],
)
@pytest.mark.parametrize("kind", ["centres", "corners"])
@pytest.mark.slow
def test_frigate_and_the_command_line_find_the_same(service, camera, tmp_path, capsys, kind, stored):
    model = yolos.model(kind, keypoints=2, stored=stored)
    found = camera(service, "yolo", model, "yologeneric").detect(np.full((1, *yolos.SIZE, 3), 204, np.uint8))
    assert found == rows([1, 0.8, *yolos.BOX])
    (tmp_path / "model").write_bytes(model)
    Image.new("RGB", (1500, 1000), (204,) * 3).save(tmp_path / "a.png")
    with pytest.raises(SystemExit):
        main(["run", str(tmp_path / "model"), str(tmp_path / "a.png"), "--format", "jsonl"])
    [each] = json.loads(capsys.readouterr().out)["detections"]
    corners = [each[key] / (1500 if "x" in key[0] else 1000) for key in ("ymin", "xmin", "ymax", "xmax")]
    assert found[0] == pytest.approx([each["index"], each["score"], *corners], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("ssd", "an SSD without its post-processing"),
        ("yolonas", "YOLO-NAS with suppression"),
        ("yolonas", "YOLO-NAS in a batch"),
        ("yologeneric", "anchor grids"),
        ("rfdetr", "RF-DETR"),
        ("dfine", "D-FINE"),
    ],
)
def test_frigates_other_types(service, camera, model_type, name):
    client = camera(service, name, detectors.HEADS[name][0](), model_type)
    number = 0 if model_type == "rfdetr" else 1  # Frigate's labels for it start at the second class.
    assert client.detect(np.zeros((1, *yolos.SIZE, 3), np.uint8)) == rows([number, 0.8, *yolos.BOX])


@pytest.mark.slow
def test_frigate_python_and_the_command_line_agree_on_a_real_yolox(service, camera, tmp_path, capsys):
    model = corpus.shared("onnx", "files", "yolox_nano_416_fp32.onnx")
    image = Image.open(corpus.shared("inputs", "cat.bmp")).resize((416, 416))
    image.save(tmp_path / "a.png")
    planes = np.float32(image)[..., ::-1].transpose(2, 0, 1)[None].copy()
    row = camera(service, "yolox", model.read_bytes(), "yolox").detect(planes)[0]
    cat = atoll.tasks.Detector(model).run(image)[0]
    with pytest.raises(SystemExit):
        main(["run", str(model), str(tmp_path / "a.png"), "--format", "jsonl"])
    assert json.loads(capsys.readouterr().out)["detections"][0].items() <= vars(cat).items()
    assert row[:2] == pytest.approx([15, cat.score], abs=1e-5)
    assert np.rint(row[2:] * 416).tolist() == [cat.ymin, cat.xmin, cat.ymax, cat.xmax]


def test_the_services_options_speak_for_a_model_that_does_not(service, start_service, camera):
    table = np.zeros((1, 56, CELLS))
    table[0, :7, 3] = [0.25, 0.5, 0.75, 1, 0.5, 0.9, 0.9]
    pose = detector([(table, 0)])
    assert "--classes" in camera(service, "pose", pose, "yologeneric").status["error"]
    told = start_service("--head", "corners", "--classes", 1, "--mean", 127.5, "--std", 127.5)
    assert camera(told, "pose", pose, "yologeneric").detect(frame(0)) == rows([0, 0.5, 0.5, 0.25, 1, 0.75])
    assert camera(told, "float", ssd(2, "float32")).detect(frame(204)) == ssd_rows(2, 0.6)
    assert camera(told, "bytes", ssd(2)).detect(frame(204)) == ssd_rows(2, 0.8)


def test_a_real_detector(service, camera):
    client = camera(service, "real", corpus.model("ssd_mobilenet_v1_300_uint8").read_bytes())
    image = Image.open(corpus.shared("inputs", "cat.bmp")).convert("RGB").resize((300, 300), Image.BILINEAR)
    labels = corpus.shared("inputs", "coco_labels.txt").read_text().splitlines()
    found = client.detect(np.asarray(image)[None])
    assert labels[int(found[0, 0])].endswith("cat")
    assert (np.diff(found[:, 1]) <= 0).all()


def test_names_are_never_paths(service, camera, tmp_path):
    before = set(service.folder.iterdir())
    for name in (str(tmp_path / "absolute"), "../relative", "plain.tflite", "\x1b[2J\n\0", ""):
        assert camera(service, name, ssd(0)).status == {"model_saved": True, "model_loaded": True}
    assert set(service.folder.iterdir()) == before
    assert not [*tmp_path.iterdir(), *service.folder.parent.glob("relative")]
    assert "\x1b" not in service.log.read_text()
    (path := tmp_path / "there.tflite").write_bytes(ssd(0))
    assert camera(service, str(path), ssd(0)).uploads == 1


def test_bad_requests_are_refused_and_the_camera_goes_on(service, camera):
    client = camera(service, "good", ssd(4))
    for model in (b"", b"not a model at all", ssd(4)[:200], models.dense()):
        assert not camera(service, "bad", model).status["model_loaded"]
    assert "set Frigate's width" in client.detect(np.zeros((1, 64, 64, 3), np.uint8))["message"]
    assert "dtype must be" in client.detect(frame(0, np.int64))["message"]
    good = {"shape": [1, 32, 32, 3], "dtype": "uint8", "model_type": "ssd"}
    for request in (
        [good],
        [good, b"short"],
        [{**good, "model_type": "rfdetr"}, frame(0)],
        [{**good, "model_type": "yologeneric"}, frame(0)],
        [{**good, "dtype": ["O"]}, frame(0)],
        [{"model_request": True, "model_name": None}],
        [{"model_data": True, "model_name": "x" * 1000}, ssd(0)],
        [[], b""],
    ):
        assert "error" in json.loads(client.ask(*request))
    assert client.detect(frame(255)) == ssd_rows(4, 1)
    assert "Traceback" not in service.log.read_text()


def test_after_a_restart_each_camera_gets_its_own_model_back(start_service, camera):
    service = start_service()
    clients = [camera(service, f"model{number}", ssd(number), timeout=0.5) for number in range(2)]
    service.kill()
    service.start()
    for number, client in enumerate(clients):
        assert client.detect(frame(255)) is None
        client.timeout = 60
        assert client.detect(frame(255)) == ssd_rows(number, 1)


def test_a_model_of_the_services_own_and_the_limit_on_uploads(start_service, camera, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(ssd(9))
    service = start_service("--model", path, "--max-model-size", 0.01)
    assert camera(service, None, None).detect(frame(255)) == ssd_rows(9, 1)
    assert "at most 10,000" in camera(service, "large", ssd(0) + bytes(10_000)).status["error"]


@pytest.mark.skipif(bool(atoll.list_devices("edgetpu")), reason="a Coral would answer in the twin's place")
def test_a_coral_model_is_answered_by_its_twin(start_service, camera):
    name = "mobilenet_v1_025_128_uint8"
    service = start_service("--fallback", corpus.model(name))
    assert camera(service, "coral", corpus.model(f"{name}_edgetpu").read_bytes()).status["model_loaded"]
    image = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    [scores] = atoll.compile(corpus.model(f"{name}_edgetpu"), devices=service.devices).run(image)
    np.testing.assert_array_equal(scores, atoll.compile(corpus.model(name)).run(image)[0])
