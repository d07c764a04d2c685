import numpy as np
import pytest

import atoll
from atoll.passes.order import specialise
from tests.running import assert_same, in_litert, on_defaults, on_reference, operators_of

NAME = "TFLite_Detection_PostProcess"
SETTINGS = {
    "max_detections": 10,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.5,
    "y_scale": 10.0,
    "x_scale": 10.0,
    "h_scale": 5.0,
    "w_scale": 5.0,
}


def detector(anchors, classes, quantized=False, background=1, **settings):
    b = atoll.Builder()
    types = [{}] * 3
    if quantized:
        types = [
            {"dtype": "uint8", "scale": s, "zero_point": z} for s, z in ((0.03, 120), (2**-8, 0), (2**-7, 0))
        ]
    encodings = b.input("encodings", (1, len(anchors), 4), **types[0])
    scores = b.input("scores", (1, len(anchors), classes + background), **types[1])
    anchors = b.constant(np.asarray(anchors, np.float32), **types[2])
    return b.build(b.several(NAME, encodings, scores, anchors, num_classes=classes, **SETTINGS | settings))


def scene(random, count, spread):
    return np.hstack(
        [random.uniform(0.5 - spread, 0.5 + spread, (count, 2)), random.uniform(0.2, 0.3, (count, 2))]
    )


@pytest.mark.parametrize("spread", [0.01, 0.4], ids=["crowded", "scattered"])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_detections": 200, "background": 0},
        {"nms_score_threshold": 0.995},
        {"nms_score_threshold": 2.0},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2, "max_detections": 30},
        {"use_regular_nms": True, "max_detections": 150, "nms_score_threshold": 0.6},
    ],
    ids=str,
)
@pytest.mark.slow
def test_against_litert(settings, quantized, spread):
    random = np.random.default_rng(2)
    graph = detector(scene(random, 700, spread), 4, quantized, **settings)
    inputs = [
        random.integers(0, 256, t.shape, np.uint8) if quantized else random.random(t.shape, np.float32)
        for t in graph.inputs
    ]
    wanted = in_litert(graph).run(*inputs)
    count = int(wanted[3][0])
    for rows in wanted[:3]:
        rows[:, count:] = 0  # LiteRT leaves them as they were.
    assert_same(on_reference(graph).run(*inputs), wanted, 1e-6)
    assert_same(on_defaults(graph).run(*inputs), wanted, 1e-6)


def test_two_classes_per_box_fill_consecutive_rows_and_unused_rows_are_zero():
    anchors = [[0.5, 0.5, 1, 1], [0.5, 0.55, 1, 1], [0.5, 10.5, 1, 1]]
    net = on_defaults(detector(anchors, 3, max_detections=3, max_classes_per_detection=2))
    net.run(np.float32([[[99] * 4, [-9] * 4, [0] * 4]]), np.ones((1, 3, 4), np.float32))
    scores = np.float32([[[0, 0.9, 0.1, 0.8], [0, 0.7, 0.6, 0.5], [0, 0.2, 0.95, 0.4]]])
    boxes, classes, best, count = net.run(np.zeros((1, 3, 4), np.float32), scores)
    assert boxes.tolist() == [[[0, 10, 1, 11]] * 2 + [[0, 0, 1, 1]] * 2 + [[0, 0, 0, 0]] * 2]
    assert classes.tolist() == [[1, 2, 0, 2, 0, 0]]
    np.testing.assert_array_equal(best, np.float32([[0.95, 0.4, 0.9, 0.8, 0, 0]]))
    assert count.tolist() == [2]


@pytest.mark.parametrize("regular", [False, True])
def test_scores_that_are_not_numbers_detect_nothing(regular):
    graph = detector(scene(np.random.default_rng(0), 100, 0.4), 2, use_regular_nms=regular)
    results = on_reference(graph).run(*(np.full(t.shape, np.nan, np.float32) for t in graph.inputs))
    assert not any(result.any() for result in results)


def test_the_usual_detector_needs_no_step_in_numpy():
    anchors = [[0.5, 0.5, 1, 1]] * 5
    assert [step.device for step in on_defaults(detector(anchors, 3, quantized=True)).plan] == ["cpu"]
    assert operators_of(specialise(detector(anchors, 3, use_regular_nms=True))).count("SUPPRESS") == 1


@pytest.mark.parametrize(
    "settings",
    [{"nms_iou_threshold": 0.0}, {"max_detections": -1}, {"h_scale": 0.0}, {"background": 2}],
    ids=str,
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(atoll.ModelError, match=NAME):
        detector([[0.5, 0.5, 1, 1]], 2, **settings)


@pytest.mark.parametrize("options", [b"", b"\xff" * 40, bytes(range(64))])
def test_damaged_options_are_refused(options):
    graph = detector([[0.5, 0.5, 1, 1]], 2)
    graph.nodes[0].attributes["custom_options"] = options
    with pytest.raises(atoll.ModelError, match=NAME):
        specialise(graph)


@pytest.mark.parametrize("limit", [0, 5, 400, None])
@pytest.mark.parametrize("sigma", [None, 0.0, 0.5])
def test_non_max_suppression(sigma, limit):
    b, random = atoll.Builder(), np.random.default_rng(3)
    tensors = [b.input("boxes", (300, 4)), b.input("scores", (300,))]
    inputs = [random.random(tensor.shape, np.float32) for tensor in tensors]  # Corners in any order.
    if limit is None:
        limit = b.input("limit", (), "int32")
        inputs.append(np.array(20, np.int32))
    name, settings = ("NON_MAX_SUPPRESSION_V4", []) if sigma is None else ("NON_MAX_SUPPRESSION_V5", [sigma])
    graph = b.build(b.several(name, *tensors, limit, 0.4, 0.2, *settings))
    litert = in_litert(graph)
    if limit == 0:
        assert [result.size for result in on_defaults(graph).run(*inputs)[:-1]] == [0] * (1 + len(settings))
    else:
        assert_same(on_defaults(graph).run(*inputs), litert.run(*inputs), 1e-6)
