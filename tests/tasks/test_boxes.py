import itertools

import numpy as np
import pytest

from atoll import InputError, ModelError
from atoll.detections import decode_ssd, decode_yolo
from tests.tasks.detectors import grids
from tests.tasks.yolos import BOX

pytestmark = pytest.mark.usefixtures("uncompiled")

SIZE = (64, 96)
CELLS = 8 * 12 + 4 * 6 + 2 * 3
BOXES = np.float32([[[0.1, 0.2, 0.3, 0.4], [0.5, 0.5, 0.9, 1.0], [0, 0, 1, 1]]])


def ssd(classes=(16, 0, 7), scores=(0.5, 0.75, 0.9), count=2):
    return [BOXES, np.float32([classes]), np.float32([scores]), np.float32([count])]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_ssd_outputs_are_read_in_any_order_up_to_the_count(order):
    outputs = [ssd()[place] for place in order]
    found = decode_ssd(outputs)
    assert (found.classes.tolist(), found.scores.tolist()) == ([0, 16], [0.75, 0.5])
    np.testing.assert_array_equal(found.boxes, BOXES[0, [1, 0]])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (3, 2, 1, 0)])
def test_ssd_scores_that_look_like_classes_follow_the_exporters_orders(order):
    outputs = ssd(classes=(0, 1, 0), scores=(1, 0, 0))
    found = decode_ssd([outputs[place] for place in order], threshold=0.5)
    assert (found.classes.tolist(), found.scores.tolist()) == ([0], [1])


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (-3, 0), (np.nan, 0), (1e9, 3), (np.inf, 3)])
def test_ssd_count_is_bounded(count, expected):
    assert len(decode_ssd(ssd(count=count)).scores) == expected


def joined_head():
    """An object, a repeat of it, the same box in another class, and one too faint."""
    head = np.zeros((1, 7, CELLS), np.float32)
    head[0, :, 5] = [0.5, 0.25, 0.5, 0.25, 0, 0.9, 0]
    head[0, :, 2] = [0.52, 0.25, 0.5, 0.25, 0, 0.8, 0]
    head[0, :, 9] = [0.5, 0.25, 0.5, 0.25, 0, 0, 0.7]
    head[0, :, 11] = [0.1, 0.9, 0.1, 0.1, 0.2, 0, 0]
    return head


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_joined_yolo_head(pixels, transposed):
    head = joined_head()
    if pixels:
        head[0, :4] *= np.float32([[96], [64], [96], [64]])
    head = head.transpose(0, 2, 1) if transposed else head
    found = decode_yolo([head], SIZE)
    assert found.classes.tolist() == [1, 2]
    np.testing.assert_allclose(found.scores, [0.9, 0.7])
    np.testing.assert_allclose(found.boxes, [[0.125, 0.25, 0.375, 0.75]] * 2)
    assert decode_yolo([head], SIZE, across_classes=True).classes.tolist() == [1]
    assert decode_yolo([head], SIZE, overlap=0.99, limit=2).classes.tolist() == [1, 1]
    assert decode_yolo([head], SIZE, threshold=0.95).boxes.shape == (0, 4)


def test_three_anchors_to_a_cell_have_an_objectness_column():
    head = np.zeros((1, 3 * CELLS, 7), np.float32)
    head[0, 4] = [0.5, 0.5, 0.5, 0.5, 0.75, 0.25, 0.5]
    found = decode_yolo([head], SIZE)
    assert (found.classes.tolist(), found.scores.tolist()) == ([1], [0.375])


@pytest.mark.parametrize("form", ["channels first", "channels last", "anchors first"])
@pytest.mark.parametrize("logits", [False, True])
def test_anchor_grids_in_any_layout_and_order(form, logits):
    anchors = np.arange(30, 48)
    found = decode_yolo(grids(form, logits, anchors)[::-1], SIZE, anchors=anchors.reshape(3, 6))
    assert (found.classes.tolist(), found.scores.tolist()) == ([1], [pytest.approx(0.8)])
    np.testing.assert_allclose(found.boxes, [BOX], atol=1e-5)


def test_grids_beside_a_table_are_passed_over():
    assert decode_yolo([*grids("anchors first"), joined_head()], SIZE).classes.tolist() == [1, 2]


def test_end_to_end_head_gives_corners_and_a_class():
    head = np.zeros((1, 300, 6), np.float32)
    head[0, 0] = [24, 8, 72, 32, 0.5, 17]
    found = decode_yolo([head], SIZE)
    assert (found.classes.tolist(), found.boxes.tolist()) == ([17], [[0.125, 0.25, 0.5, 0.75]])


def test_a_selected_box_at_the_images_corner_is_still_in_pixels():
    head = np.zeros((1, 300, 6), np.float32)
    head[0, 0] = [0, 0, 48, 16, 0.5, 0]
    assert decode_yolo([head], SIZE).boxes.tolist() == [[0, 0, 0.25, 0.5]]


def test_the_caller_can_say_what_a_row_holds():
    found = decode_yolo([joined_head()], SIZE, head="corners", classes=1, threshold=0.1)
    np.testing.assert_allclose(found.boxes, [[0.9, 0.1, 0.1, 0.1]])


@pytest.mark.parametrize("keywords", [{"threshold": 25}, {"threshold": np.nan}, {"overlap": -1}])
def test_shares_lie_from_0_to_1(keywords):
    with pytest.raises(InputError, match="from 0 to 1"):
        decode_yolo([joined_head()], SIZE, **keywords)


def test_a_split_head_with_keypoints_or_masks():
    bins, logits = np.zeros((1, CELLS, 64), np.float32), np.full((1, CELLS, 1), -9, np.float32)
    logits[0, 3] = 9
    pose = [bins, np.ones((1, CELLS, 51), np.float32), logits]
    with pytest.raises(ModelError, match="--classes"):
        decode_yolo(pose, SIZE)
    masks = [np.zeros((1, 16, 24, 32), np.float32), np.ones((1, CELLS, 32), np.float32), logits, bins]
    for found in (decode_yolo(pose, SIZE, classes=1), decode_yolo(masks, SIZE)):
        assert found.classes.tolist() == [0]


@pytest.mark.parametrize("classes", [1, 5, 64])
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (2, 1, 0), (0, 2, 1)])
def test_split_yolo_head(classes, order):
    bins, logits = np.zeros((1, CELLS, 4, 16), np.float32), np.full((1, CELLS, classes), -200, np.float32)
    cell = 8 * 12 + 1 * 6 + 2  # At stride 16, so its centre is y = 24, x = 40.
    bins[0, cell, [0, 1, 2, 2, 3], [2, 1, 1, 2, 2]] = 200  # Left 2, top 1, right 1.5, bottom 2.
    logits[0, cell, -1] = np.log(3)
    outputs = [bins.reshape(1, CELLS, 64), logits, logits.max(axis=2, keepdims=True)]
    found = decode_yolo([outputs[place] for place in order], SIZE)
    assert found.classes.tolist() == [classes - 1]
    np.testing.assert_allclose(found.scores, [0.75], rtol=1e-6)
    np.testing.assert_allclose(found.boxes, [[8 / 64, 8 / 96, 56 / 64, 64 / 96]], rtol=1e-6)


@pytest.mark.parametrize("shapes", [[], [(1, 1001)], [(1, 4, 0)], [(1, 896, 16), (1, 896, 1)], [(1, 3)] * 4])
def test_other_outputs_are_refused(shapes):
    outputs = [np.zeros(shape, np.float32) for shape in shapes]
    with pytest.raises(ModelError, match="an SSD detector gives"):
        decode_ssd(outputs)
    with pytest.raises(ModelError, match="a YOLO detector gives"):
        decode_yolo(outputs, SIZE)
