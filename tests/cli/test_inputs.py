import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import atoll
from tests.cli.models import DIGITS, TWO, echo, saved, seen

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.bmp", Image.fromarray(PIXELS), PIXELS),
        ("a.WEBP", Image.fromarray(PIXELS), PIXELS),
        ("a.tiff", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("alpha.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("palette.png", Image.fromarray(PIXELS).quantize(), PIXELS),
        ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("clear.png", Image.new("RGBA", (6, 4), (9, 9, 9, 0)), np.full((4, 6, 3), 255)),
    ],
)
def test_images_reach_the_model_as_a_viewer_shows_them(atoll_command, name, image, expected):
    image.save(name, lossless=True)
    np.testing.assert_array_equal(seen(atoll_command, echo((1, 4, 6, 3), "uint8"), name)[0][0], expected)


def test_a_photograph_is_turned_upright(atoll_command):
    upright = np.kron(np.uint8([[0, 80, 160], [240, 200, 40]]), np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("a.jpg", exif=exif, quality=100)
    np.testing.assert_array_equal(seen(atoll_command, echo((1, 16, 24), "uint8"), "a.jpg")[0][0], upright)


IMAGENET = (PIXELS / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
IMAGENET_OPTIONS = ["--mean", "123.675,116.28,103.53", "--std", "58.395,57.12,57.375"]


@pytest.mark.parametrize(
    ("model", "options", "expected", "said"),
    [
        ({}, ["--std", "255"], PIXELS / 255, "from the options"),
        ({}, ["--mean", "1,2,3"], PIXELS - np.array([1.0, 2, 3]), "(pixel - 1,2,3) / 1"),
        ({"shape": (1, 3, 4, 6)}, IMAGENET_OPTIONS, IMAGENET.transpose(2, 0, 1), "123.675"),
        ({"dtype": "int8", "range": (-1, 1)}, [], PIXELS - 128.0, "pixel - 128 (from the input's range"),
        ({"dtype": "int8", "scale": 0.01865, "zero_point": -14}, [], np.rint(IMAGENET / 0.01865) - 14, "123"),
    ],
)
def test_scaling(atoll_command, model, options, expected, said):
    Image.fromarray(PIXELS).save("a.png")
    values, err = seen(atoll_command, echo(**{"shape": (1, 4, 6, 3), **model}), "a.png", *options)
    np.testing.assert_allclose(values[0], expected, atol=1e-5)
    assert said in err


@pytest.mark.parametrize(
    ("gain", "shift", "expected"),
    [(1 / 255, 0, PIXELS / 255), (1 / 127.5, -1, PIXELS / 127.5 - 1), (2, -1, PIXELS / 127.5 - 1)],
)
def test_a_model_that_scales_pixels_itself_shows_what_it_takes(atoll_command, gain, shift, expected):
    b = atoll.Builder()
    model = saved(b, {"y": b.add(b.multiply(b.input("x", (1, 4, 6, 3)), float(gain)), float(shift))})
    Image.fromarray(PIXELS).save("a.png")
    np.testing.assert_allclose(seen(atoll_command, model, "a.png")[0][0], expected, atol=1e-6)


@pytest.mark.parametrize("command", ["run", "bench", "profile", "verify"])
@pytest.mark.parametrize(
    "model",
    [
        {},
        {"shape": (1, 3, 4, 6)},
        {"shape": (1, 4, 6, 1)},
        {"dtype": "int8", "range": (-124, 151)},
        {"dtype": "uint8", "range": (-1.65, 1.55)},
        {"dtype": "int16", "scale": 1 / 32767, "zero_point": 0},
    ],
)
def test_a_scaling_that_nothing_tells_is_asked_for(refused, command, model):
    message = refused(command, echo(**{"shape": (1, 4, 6, 3), **model}), TWO)
    assert all(choice in message for choice in ("--std 255", "--mean 127.5", " ".join(IMAGENET_OPTIONS)))


def test_a_sample_rate_that_nothing_tells_is_asked_for(refused):
    soundfile.write("a.wav", tone(16000), 16000)
    assert "--sample-rate 48000" in refused("run", echo((1, 8000)), "a.wav")


def test_a_recording_that_is_cut_short_gives_what_there_is_and_fails(atoll_command):
    soundfile.write("a.wav", tone(1000, 10), 1000)
    os.truncate("a.wav", 44 + 2 * 2500)
    outcome = atoll_command("run", echo((1000,)), "a.wav", "--sample-rate", 1000, "--format", "jsonl")
    assert (outcome.code, [record["end"] for record in outcome.records]) == (1, [1, 2, 2.5])
    assert "a.wav: stopped at 2.50 s" in outcome.err


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"),
    [
        (16000, 1, "PCM_16"),
        (44100, 2, "PCM_24"),
        (8000, 1, "PCM_U8"),
        (96000, 6, "FLOAT"),
        (11025, 2, "ULAW"),
    ],
)
def test_sounds_are_mixed_and_resampled(atoll_command, rate, channels, subtype):
    gains = 1 + np.linspace(-0.5, 0.5, channels) * (channels > 1)
    soundfile.write("a.wav", np.outer(tone(rate, 2.5), gains), rate, subtype)
    values, err = seen(atoll_command, echo((1, 8000)), "a.wav", "--sample-rate", 16000)
    np.testing.assert_allclose(values.reshape(-1)[100:-100], tone(16000, 2.5)[100:-100], atol=0.02)
    assert "16000 Hz (from the options" in err


def test_tones_too_high_for_the_model_are_removed_and_not_folded_down(atoll_command):
    soundfile.write("a.wav", 0.5 * np.sin(2 * np.pi * 15000 * np.arange(48000) / 48000), 48000)
    assert (
        np.abs(seen(atoll_command, echo((16000,)), "a.wav", "--sample-rate", 16000)[0][200:-200]).max() < 1e-3
    )


@pytest.mark.parametrize(
    ("length", "hop", "starts"),
    [
        (30, 1, [0]),
        (205, 1, [0, 100]),
        (250, 1, [0, 100, 200]),
        (200, 0.5, [0, 50, 100]),
        (620, 2.5, [0, 250, 500]),
    ],
)
def test_windows(atoll_command, length, hop, starts):
    samples = np.arange(1, length + 1, dtype=np.int16)
    soundfile.write("a.wav", samples, 100)
    values, _ = seen(atoll_command, echo((1, 100), "int16"), "a.wav", "--sample-rate", 100, "--hop", hop)
    np.testing.assert_array_equal(values, [np.pad(samples, (0, 100))[at : at + 100] for at in starts])
    assert np.load("seen.npz")["start"].tolist() == [at / 100 for at in starts]


def test_files_that_would_be_misread_are_refused(refused):
    soundfile.write("nan.wav", [0, np.nan], 16000, "FLOAT")
    soundfile.write("empty.wav", np.zeros(0), 16000)
    Path("text.wav").write_text("no sound here")
    errors = refused("run", echo((100,)), "nan.wav", "empty.wav", "text.wav", "--sample-rate", 100)
    assert all(cause in errors for cause in ("or NaN", "is empty", "cannot read the sound"))
    Image.new("F", (4, 4), 0.5).save("float.tif")
    assert "range is unknown" in refused("run", DIGITS, "float.tif")


def test_a_model_of_any_size_asks_for_one(atoll_command, refused):
    b = atoll.Builder()
    model = saved(b, {"y": b.relu(b.input("x", (1, None, None, 3)))})
    assert "--shape" in refused("run", model, TWO)
    assert seen(atoll_command, model, TWO, "--shape", "1x5x7x3", "--std", 1)[0].shape == (1, 5, 7, 3)


def test_a_model_of_features_takes_no_sound(refused):
    soundfile.write("a.wav", tone(16000), 16000)
    assert "not a waveform" in refused("run", echo((1, 490), "int8", range=(-200, 100)), "a.wav")


@pytest.mark.parametrize(
    "array", [np.eye(2), np.eye(2, dtype=">f4")[None], np.asfortranarray(np.eye(2)[None])]
)
def test_arrays_need_no_batch_or_exact_float_type(atoll_command, array):
    np.save("a.npy", array)
    assert seen(atoll_command, echo((1, 2, 2)), "a.npy")[0].tolist() == [[[1, 0], [0, 1]]]


def test_a_stack_is_run_row_by_row(atoll_command):
    np.save("a.npy", np.arange(6).reshape(3, 2))
    assert seen(atoll_command, echo((1, 2), "int32"), "a.npy")[0].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert np.load("seen.npz")["row"].tolist() == [0, 1, 2]


def test_several_inputs_by_name_or_order(atoll_command, refused):
    b = atoll.Builder()
    model = saved(b, {"y": b.subtract(b.input("left", (1,)), b.input("right", (1,)))})
    np.savez("named.npz", right=[1.0], left=[5.0])
    np.savez("ordered.npz", [7.0], [2.0])
    np.savez("other.npz", a=[1.0], b=[1.0])
    assert seen(atoll_command, model, "named.npz", "ordered.npz")[0].tolist() == [4, 5]
    assert "takes 'left', 'right', but the file holds 'a', 'b'" in refused("run", model, "other.npz")


def test_floats_are_quantized_only_on_request(atoll_command, refused):
    model = echo((2,), "int8", scale=0.5, zero_point=1)
    np.save("a.npy", [1.0, -2.0])
    assert "--quantize" in refused("run", model, "a.npy")
    assert seen(atoll_command, model, "a.npy", "--quantize")[0].tolist() == [3, -3]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([2**40, 0]), "needs int32, but got int64"),
        (np.zeros(3, np.int32), "needs shape (2,), but got (3,)"),
        (np.array([{}, {}]), "numeric arrays"),
        (np.array(["a", "b"]), "needs a NumPy array of int32"),
    ],
)
def test_arrays_that_do_not_fit(refused, array, message):
    np.save("a.npy", array)
    assert message in refused("run", echo((2,), "int32"), "a.npy")


def test_a_folder_goes_on_past_bad_files(atoll_command):
    good = ["in/2.png", "in/10.PNG", "in/deep/misnamed.jpg", os.fsdecode(b"in/\xff.png")]
    Path("in/deep").mkdir(parents=True)
    for name in good:
        Path(name).write_bytes(TWO.read_bytes())
    bad = {
        "in/3.png": TWO.read_bytes()[:200],
        "in/4.jpg": b"",
        "in/5.npy": b"\x93NUMPY",
        "in/6.npz": b"PK\3\4",
    }
    for name, data in {**bad, "in/notes.txt": b"", "in/._2.png": b""}.items():
        Path(name).write_bytes(data)
    os.mkfifo("in/pipe.png")
    Path("in/7.png").symlink_to("nowhere")
    outcome = atoll_command("run", DIGITS, "in", "absent.png", "--format", "jsonl")
    assert outcome.code == 1
    assert [(r["file"], r["classes"][0]["label"]) for r in outcome.records] == [
        (name, "two") for name in good
    ]
    errors = [line.split(": ")[1] for line in outcome.err.splitlines() if line.startswith("error")]
    assert errors == [*bad, "in/7.png", "absent.png"]
    assert "leaving out 2 other files (.png, .txt)" in outcome.err


def test_each_file_starts_from_fresh_state(atoll_command):
    b = atoll.Builder()
    one = np.ones((1, 1), np.float32)
    total = b.node("RNN", b.input("x", (1, 1)), one, one, np.zeros(1, np.float32), b.variable((1, 1)))
    np.save("a.npy", np.ones((3, 1)))
    assert seen(atoll_command, saved(b, {"y": total}), "a.npy", "a.npy")[0].ravel().tolist() == [1, 2, 3] * 2
