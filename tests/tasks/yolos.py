"""Small models that end as YOLOs do, and find one object whose score is the image's brightness."""

import io
import json
import zipfile

import numpy as np

import atoll
from atoll.formats.tflite import write
from atoll.tasks.grids import cell_centres

SIZE = (64, 96)
CELLS = 8 * 12 + 4 * 6 + 2 * 3
CELL = 8 * 12 + 6 + 2  # At stride 16, so its centre is y = 24, x = 40.
BOX = [8 / 64, 16 / 96, 56 / 64, 80 / 96]  # Top, left, bottom and right.
NAMES = {"names": {"0": "a", "1": "b", "2": "c"}}


def model(kind, *, keypoints=0, masks=0, pixels=False, transposed=False, stored=None, export=None):
    """`kind` is "centres", "corners" or "undecoded". The object is of class 1, of three."""
    b = atoll.Builder()
    image = b.input("image", (1, *SIZE, 3), **stored or {})
    brightness = b.mean(b.dequantize(image) if stored else image, (0, 1, 2, 3))
    zero = b.multiply(brightness, 0.0)

    def layer(values):
        return b.relu(b.add(zero, np.float32(values)))

    def signed(values):
        return b.subtract(zero, -np.float32(values))

    y, x, stride = cell_centres(SIZE, CELLS)
    unit = np.float32([[1], [1]] if pixels else [[96], [64]])
    grid = np.float32(np.stack([x, y]) * stride / unit)[None]
    before, after = np.full((2, 1, 2, CELLS), 6.0)
    before[0, :, CELL], after[0, :, CELL] = (24, 16), (40, 32)
    first, second = b.subtract(grid, layer(before / unit)), b.add(grid, layer(after / unit))
    if kind == "centres":
        first, second = b.multiply(b.add(first, second), 0.5), b.subtract(second, first)
    parts = [first, second]
    if kind == "undecoded":
        flat = b.conv2d(layer(np.ones((1, 4, CELLS, 1))), np.ones((1, 1, 1, 1), np.float32))
        parts = [b.reshape(flat, (1, 4, CELLS))]
    # The logit of the brightness, near 0.8, at the object, and a low one elsewhere.
    chosen = np.zeros((1, 3, CELLS), np.float32)
    chosen[0, 1, CELL] = 1
    logit = b.add(b.multiply(b.subtract(brightness, 0.8), 6.25), float(np.log(4)) + 9)
    parts.append(b.node("LOGISTIC", b.subtract(b.multiply(logit, chosen), 9.0)))
    if keypoints:
        points = np.concatenate([grid, np.full((1, 1, CELLS), 0.95)], axis=1)
        parts.append(layer(np.tile(points, (1, keypoints, 1))))
    random = np.random.default_rng(0)
    if masks:
        parts.append(signed(random.uniform(-2, 2, (1, masks, CELLS))))
    table = b.concatenate(parts, axis=1)
    outputs = [b.transpose(table, (0, 2, 1)) if transposed else table]
    if masks:
        outputs.insert(0, signed(random.uniform(-1, 1, (1, 16, 24, masks))))
    return with_export(write(b.build(outputs)), export)


def constant(*outputs, export=None):
    """A model with nothing in its structure to go by, like one that was compiled for the Edge TPU."""
    b = atoll.Builder()
    zero = b.multiply(b.mean(b.input("image", (1, *SIZE, 3)), (0, 1, 2, 3)), 0.0)
    return with_export(write(b.build([b.add(zero, np.float32(values)) for values in outputs])), export)


def opaque(data, export=None):
    """A model that always gives what this one gives for a bright image."""
    with atoll.compile(data, devices=["reference"], cache=False) as net:
        return constant(*net.run(np.full((1, *SIZE, 3), 0.8, np.float32)), export=export)


def with_export(data, export):
    file = io.BytesIO(data)
    if export:
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("metadata.json", json.dumps(export))
    return file.getvalue()
