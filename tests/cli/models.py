"""Small models whose outputs show what the command line gave them."""

import numpy as np

import atoll
from atoll.cli.options import DEMO

DIGITS, TWO = DEMO / "model.tflite", DEMO / "sample.png"


def saved(builder, outputs, name="m.tflite"):
    builder.build(outputs).save(name)
    return name


def echo(shape, dtype="float32", name="y", **quantization):
    b = atoll.Builder()
    x = b.input("x", shape, dtype, **quantization)
    return saved(b, {name: b.reshape(x, [size or -1 for size in shape])})


def fixed(*outputs):
    """Takes the plain pixels of a 32x32 image, and always gives these values."""
    b = atoll.Builder()
    image = b.dequantize(b.input("x", (1, 32, 32, 3), "uint8", scale=1.0, zero_point=0))
    zero = b.multiply(b.mean(image, (0, 1, 2, 3)), 0.0)
    return saved(b, [b.add(zero, np.float32(values)) for values in outputs])


def seen(atoll_command, model, *arguments):
    """The output of an `echo` model, and what was said of it."""
    outcome = atoll_command("run", model, *arguments, "--task", "raw", "-o", "seen.npz")
    assert outcome.code == 0, outcome.err
    with np.load("seen.npz") as arrays:
        return arrays["y"], outcome.err
