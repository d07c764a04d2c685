"""What a model is given for each kind of frame."""

import tracemalloc

import av
import numpy as np
import pytest
from PIL import Image

import atoll
from atoll.tasks.images import ImageInput
from atoll.tasks.model import TaskModel
from atoll.tasks.pixels import image_layout
from atoll.tasks.settings import TaskSettings

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(0, 256, (54, 96, 3), np.uint8)
SOFT = np.asarray(Image.fromarray(NOISE[:2, :3] // 2 + 60).resize((192, 108), Image.BILINEAR))


def seeing(shape=(1, 16, 24, 3), **settings):
    b = atoll.Builder()
    net = atoll.compile(b.build(b.reshape(b.input("x", shape, "uint8"), shape)), devices=["reference", "cpu"])
    image = ImageInput(
        TaskModel(net), image_layout(shape), None, TaskSettings(**{"smooth": False, **settings})
    )
    return lambda *arguments: image.prepare(*arguments)[0][0][0].astype(int)


@pytest.fixture(scope="module")
def see():
    return seeing()


def bilinear(frame, size=(16, 24)):
    for axis, count in enumerate(size):
        length = frame.shape[axis]
        places = (np.arange(count) + 0.5) * length / count - 0.5
        frame = np.apply_along_axis(
            lambda line, at=places: np.interp(at, range(len(line)), line), axis, frame
        )
    return frame


@pytest.mark.parametrize("size", [(54, 96), (16, 24), (7, 5), (1, 1), (2, 3), (1, 96), (54, 1)])
def test_any_size_is_resized_bilinearly(see, size):
    frame = NOISE[: size[0], : size[1]]
    assert np.abs(see(frame) - bilinear(frame)).max() <= (0 if size == (16, 24) else 2)


def test_every_way_to_hold_the_same_pixels_gives_the_same_bits(see, tmp_path):
    wider = np.pad(NOISE, ((3, 2), (5, 1), (0, 1)))
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    for given in [
        (NOISE[..., ::-1].copy(), "bgr"),
        (NOISE[..., ::-1], "BGR"),
        (wider[3:-2, 5:-1], "rgba"),
        (wider[3:-2, 5:-1, :3], "rgb"),
        (wider[3:-2, 5:-1, [2, 1, 0, 3]], "bgra"),
        (wider, "rgba", (5, 3, 101, 57)),
        (np.asfortranarray(NOISE),),
        (NOISE[::-1].copy()[::-1],),
        (Image.fromarray(NOISE), "bgr"),
        (tmp_path / "a.png",),
        (av.VideoFrame.from_ndarray(NOISE, "rgb24"),),
    ]:
        np.testing.assert_array_equal(see(*given), see(NOISE))
    np.testing.assert_array_equal(see(NOISE[..., 0], "grey"), see(NOISE[..., [0, 0, 0]]))


def test_yuv_gives_the_colours_that_it_was_made_from(see):
    frame = av.VideoFrame.from_ndarray(SOFT, "rgb24")
    planar = frame.to_ndarray(format="yuv420p")
    u, v = planar[108:].reshape(2, 54, 96)
    nv12, nv21 = (np.vstack([planar[:108], np.dstack(pair).reshape(54, 192)]) for pair in ((u, v), (v, u)))
    assert np.abs(see(planar, "yuv420") - see(SOFT)).max() <= 4
    for given in [(nv12, "nv12"), (nv21, "nv21"), (np.pad(nv12, ((0, 0), (0, 64)))[:, :192], "nv12")]:
        np.testing.assert_array_equal(see(*given), see(planar, "yuv420"))
    assert np.abs(see(nv12, "nv12", (33, 21, 150, 99)) - see(SOFT[21:99, 33:150])).max() <= 4


@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (5, 1), (5, 2)])
def test_a_decoded_frame_says_which_yuv_it_holds(see, colorspace, color_range):
    frame = av.VideoFrame.from_ndarray(SOFT, "rgb24").reformat(
        format="yuv420p", dst_colorspace=colorspace, dst_color_range=color_range
    )
    frame.colorspace, frame.color_range = colorspace, color_range
    assert np.abs(see(frame) - see(SOFT)).max() <= 4


def test_fits(see):
    boxed, cornered, cropped = (seeing(fit=fit)(NOISE[:32]) for fit in ("letterbox", "corner", "crop"))
    assert np.abs(boxed[4:12] - bilinear(NOISE[:32], (8, 24))).max() <= 2
    assert (boxed[:4] == 114).all() and (boxed[12:] == 114).all()
    np.testing.assert_array_equal(cornered, np.roll(boxed, -4, axis=0))
    np.testing.assert_array_equal(cropped, see(NOISE[:32, 24:72]))
    assert (seeing(fit="letterbox")(NOISE[:, :27])[:, [7, 16]] == 114).all()


def test_smoothing_averages_every_pixel():
    frame = RANDOM.integers(0, 256, (16 * 6, 24 * 4, 3), np.uint8)
    assert np.abs(seeing(smooth=True)(frame) - frame.reshape(16, 6, 24, 4, 3).mean((1, 3))).max() <= 1.5


def test_a_model_may_take_bgr(see):
    np.testing.assert_array_equal(seeing(colours="bgr")(NOISE), see(NOISE)[..., ::-1])


def test_a_large_frame_is_neither_copied_nor_compiled_for(see, monkeypatch):
    monkeypatch.setattr(atoll.Net, "_load", None)
    frames = [
        (np.zeros((1080, 1920, 3), np.uint8)[:, 9:, ::-1], "rgb"),
        (np.zeros((1620, 1920), np.uint8), "nv12"),
    ]
    tracemalloc.start()
    for given in frames:
        see(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((NOISE / 255,), "uint8 pixels"),
        ((NOISE[:0],), "empty"),
        ((NOISE[..., 0],), 'pixels="grey" or "nv12"'),
        ((NOISE[None],), "height, width, 3 or 4"),
        ((NOISE.transpose(2, 0, 1),), "height, width, 3 or 4"),
        ((NOISE, "nv12"), "both even"),
        ((NOISE[:53, :, 0], "nv12"), "both even"),
        ((NOISE, "cmyk"), "one of rgb"),
        ((NOISE, "rgb", (50, 0, 10, 10)), "holds no pixel"),
        ((NOISE, "rgb", (0, 0, np.nan, 1)), "a region is"),
        ((None,), "not NoneType"),
        (("absent.png",), "No such file"),
        ((__file__,), "not an image"),
    ],
)
def test_bad_frames(see, given, message):
    with pytest.raises(atoll.InputError, match=message):
        see(*given)
