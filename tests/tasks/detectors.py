"""Small models that end as each family of detector does, and find one object of class 1 at `BOX`."""

import numpy as np

import atoll
from atoll.formats.tflite import write
from atoll.tasks.grids import ANCHORS, cell_centres, ssd_anchors
from tests.tasks import yolos
from tests.tasks.yolos import CELL, CELLS, SIZE

BOX = (16, 8, 80, 56)


def fixed(*outputs, sizes=False, whole=()):
    """Takes plain pixels, and always gives these arrays."""
    b = atoll.Builder()
    image = b.cast(b.input("image", (1, *SIZE, 3), "uint8"), "float32")
    zero = b.multiply(b.mean(image, (0, 1, 2, 3)), 0.0)
    results = [b.add(zero, np.float32(each)) for each in outputs]
    for place in whole:
        results[place] = b.cast(results[place], "int64")
    if sizes:  # As D-FINE: classes, boxes in the size that it is given, and scores.
        size = b.cast(b.input("size", (1, 2), "int64"), "float32")
        results[:2] = b.cast(results[0], "int64"), b.multiply(results[1], b.concatenate([size, size]))
    return write(b.build(results))


def one_of(count, row, rest=0.0):
    table = np.full((1, count, len(row)), rest, float)
    table[0, 5] = row
    return table


def anchored():
    x, y, width, height = ssd_anchors(SIZE, 138)[:, 5]
    codes = [
        10 * (0.5 - y) / height,
        10 * (0.5 - x) / width,
        5 * np.log(0.75 / height),
        5 * np.log(2 / 3 / width),
    ]
    return fixed(one_of(138, [9, -9, np.log(4)], -9), one_of(138, codes))


def offsets():
    y, x, stride = cell_centres(SIZE, CELLS)[:, CELL]
    table = np.zeros((1, CELLS, 8))
    table[0, CELL] = [48 / stride - x + 0.5, 32 / stride - y + 0.5, np.log(4), np.log(3), 0.8, 0, 1, 0]
    return fixed(table)


def grids(form="channels first", logits=False, anchors=ANCHORS["yolov7"]):
    """The object is in the second row and third column at a stride of 16, under its second anchor."""
    levels = [np.full((1, 3, 64 // stride, 96 // stride, 8), 1e-4) for stride in (8, 16, 32)]
    sizes = np.sqrt(np.array([64, 48]) / anchors[8:10]) / 2
    levels[1][0, 1, 1, 2] = [0.75, 0.75, *sizes, 0.9, 0.1, 0.8 / 0.9, 0.1]
    levels = [np.log(level / (1 - level)) if logits else level for level in levels]
    if form == "channels first":
        return [level.transpose(0, 1, 4, 2, 3).reshape(1, 24, *level.shape[2:4]) for level in levels]
    if form == "channels last":
        return [level.transpose(0, 2, 3, 1, 4).reshape(1, *level.shape[2:4], 24) for level in levels]
    return levels


def sixth():
    table = one_of(CELLS, [48, 32, 64, 48, 1, 0, 0.8, 0])
    table[0, :5, :4] = table[0, 6:, :4] = 40, 40, 8, 8
    table[..., 4] = 1
    return yolos.constant(table)


def ultralytics_detr(*scores):
    export = {"head": "RTDETRDecoder", **yolos.NAMES}
    return yolos.constant(one_of(300, [0.5, 0.5, 2 / 3, 0.75, *scores]), export=export)


HEADS = {
    "anchor grids": (lambda: fixed(*grids()), {"anchors": "yolov7"}),
    "YOLOv6": (sixth, {}),
    "YOLOv7 with suppression": (lambda: fixed([[0, *BOX, 1, 0.8], [0, *BOX, 2, 0.1]]), {}),
    "YOLO-NAS in a batch": (
        lambda: fixed([[1]], [[BOX, [-1] * 4]], [[0.8, -1]], [[1, -1]], whole=(0, 3)),
        {},
    ),
    "RT-DETR": (lambda: ultralytics_detr(0, 0.8, 0), {}),
    "RT-DETR with its selection": (lambda: ultralytics_detr(0.8, 1), {}),
    "an SSD without its post-processing": (anchored, {}),
    "YOLOX": (offsets, {"head": "offsets"}),
    "YOLO-NAS": (lambda: fixed(one_of(CELLS, BOX), one_of(CELLS, [0, 0.8, 0])), {}),
    "YOLO-NAS with suppression": (lambda: fixed([[0, *BOX, 0.8, 1], [0, *BOX, 0.1, 2]]), {}),
    "RF-DETR": (
        lambda: fixed(one_of(100, [0.5, 0.5, 2 / 3, 0.75]), one_of(100, [-9, np.log(4), -9], -9)),
        {},
    ),
    "D-FINE": (lambda: fixed([[1, 2]], [[[1 / 6, 1 / 8, 5 / 6, 7 / 8]] * 2], [[0.8, 0.1]], sizes=True), {}),
    "YOLOv8": (lambda: yolos.model("centres", pixels=True, stored={"dtype": "int8", "range": (0, 1)}), {}),
}
