"""A model of one node for every operator and type, at any size.

`tests.operators.sweep` has those that one table describes. The rest are here: narrow weights beside float
activations, operators with a state, custom options or a subgraph, and StableHLO's.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from atoll import ModelError
from atoll.formats.tflite import write
from atoll.graph import Graph
from tests.operators import test_detection, test_mediapipe, test_recurrent
from tests.operators import test_stablehlo as hlo
from tests.operators.harness import F32, I32, I64, Case, Form, case, constant, fed, fixed, given, reseed
from tests.operators.sweep import CHANNELS, FORMS, sweep
from tests.operators.test_audio import custom
from tests.running import noise

Makers = dict[str, Callable[[], Case | Graph]]


def narrow_weights(side: int, storage: str) -> Makers:
    image, rows = (1, side, side, CHANNELS), 4 * side

    def weights(shape: tuple[int, ...], axis: int = 0):
        most = 7 if storage == "int4" else 127
        form = Form("int8", (0.01,) * shape[axis], 0, axis, storage if storage == "int4" else None)
        return fixed(shape, form, -most, most)

    def layer(name: str, x: tuple[int, ...], shape: tuple[int, ...], axis: int = 0, **attributes) -> Case:
        return case(name, fed(x), weights(shape, axis), fixed((shape[axis],)), **attributes)

    return {
        "CONV_2D": lambda: layer("CONV_2D", image, (CHANNELS, 3, 3, CHANNELS), padding="SAME"),
        "DEPTHWISE_CONV_2D": lambda: layer(
            "DEPTHWISE_CONV_2D", image, (1, 3, 3, CHANNELS), 3, padding="SAME"
        ),
        "FULLY_CONNECTED": lambda: layer("FULLY_CONNECTED", (rows, rows), (side, rows)),
        "FULLY_CONNECTED of one row": lambda: layer("FULLY_CONNECTED", (1, rows), (rows, rows)),
        "BATCH_MATMUL": lambda: case(
            "BATCH_MATMUL", fed((CHANNELS, side, side)), fixed((side, side), Form("int8", 0.01), -127)
        ),
        "TRANSPOSE_CONV": lambda: case(
            "TRANSPOSE_CONV",
            [1, 2 * side, 2 * side, 4],
            weights((4, 2, 2, CHANNELS)),
            fed(image),
            stride_h=2,
            stride_w=2,
        ),
        "EMBEDDING_LOOKUP": lambda: case(
            "EMBEDDING_LOOKUP", fed((rows,), I32, 0, rows - 1), weights((rows, rows)), out=F32
        ),
    }


def stablehlo(side: int, form: Form) -> Makers:
    rows = 4 * side
    x, places = partial(fed, (rows, rows), form), partial(fed, (rows, 1), I32, 0, rows - 1)
    window = {"window_dimensions": (3, 3), "window_strides": (2, 2)}
    return {
        "STABLEHLO_GATHER": lambda: hlo.gather(x(), places(), [1], [0], [0], 1, [1, rows]),
        "STABLEHLO_SCATTER": lambda: hlo.scatter(x(), places(), x(), [1], [0], [0], 1),
        "STABLEHLO_SCATTER adding": lambda: hlo.scatter(x(), places(), x(), [1], [0], [0], 1, "ADD"),
        "STABLEHLO_PAD": lambda: hlo.pad(x(), fixed((), form), [1, 2], [2, 1], [1, 0]),
        "STABLEHLO_REDUCE_WINDOW": lambda: hlo.window(x(), fixed((), form), "MAXIMUM", **window),
    } | {
        name: lambda name=name: case(name, x(), x())
        for name in (f"STABLEHLO_{each}" for each in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", "AND", "OR"))
    }


def recurrent(side: int, kind: str) -> Makers:
    def svdf() -> Graph:
        m, integer = test_recurrent.Model(kind, depth=4 * side), kind == "integer"
        time = m.weights(4 * side, 8, dtype="int16" if integer else "int8")
        wide = {"dtype": "int16", "scale": 2**-12}
        state = m.variable((m.x.shape[0], 32 * side), **(wide if integer else {}))
        result = {"dtype": "int8", "scale": 0.01, "zero_point": -128} if integer else {}
        inputs = m.x, m.weights(4 * side, 4 * side), time, m.bias(4 * side), state
        return m.build(m.node("SVDF", *inputs, rank=1, fused_activation_function="RELU", **result))

    makers = {
        "SVDF": svdf,
        "LSTM": partial(test_recurrent.lstm, kind, depth=side * side),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": partial(test_recurrent.lstm, kind, 4 * side),
    }
    if kind != "integer":
        makers["RNN"] = partial(test_recurrent.rnn, kind, None, side * side)
        makers["UNIDIRECTIONAL_SEQUENCE_RNN"] = partial(test_recurrent.rnn, kind, 4 * side)
        for cell in ("RNN", "LSTM"):
            both = partial(test_recurrent.bidirectional, cell, kind, True, False, None, 4 * side)
            makers[f"BIDIRECTIONAL_SEQUENCE_{cell}"] = both
    return makers


def floats(side: int) -> Makers:
    image, rows, count = (1, side, side, CHANNELS), 4 * side, side * side * CHANNELS
    pooling = test_mediapipe.pooling(test_mediapipe.VALID, (2, 2))
    bands = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000, "filterbank_channel_count": 40}
    return {
        "RANDOM_UNIFORM": lambda: case("RANDOM_UNIFORM", list(image), out=F32, seed=1),
        "RANDOM_STANDARD_NORMAL": lambda: case("RANDOM_STANDARD_NORMAL", list(image), out=F32, seed=1),
        "MULTINOMIAL": lambda: case("MULTINOMIAL", fed((rows, rows)), 4, out=I64, seed=1),
        "STABLEHLO_RNG_BIT_GENERATOR": lambda: random_bits(count),
        "AudioSpectrogram": lambda: custom(
            "AudioSpectrogram", fed((count + 480, 1)), window_size=480, stride=160, magnitude_squared=True
        ),
        "Mfcc": lambda: custom(
            "Mfcc", fed((1, 8 * side, 257), low=0), constant([16000]), **bands, dct_coefficient_count=13
        ),
        "Convolution2DTransposeBias": lambda: case(
            "Convolution2DTransposeBias",
            fed(image),
            fixed((4, 2, 2, CHANNELS)),
            fixed((4,)),
            custom_options=struct.pack("<3i", test_mediapipe.SAME, 2, 2),
        ),
        "MaxPoolingWithArgmax2D": lambda: case(
            "MaxPoolingWithArgmax2D", fed(image), out=[F32, F32], custom_options=pooling
        ),
    }


def random_bits(count: int) -> Graph:
    each = case("STABLEHLO_RNG_BIT_GENERATOR", given([5, 7], Form("uint64")), out=[Form("uint64"), I32])
    node = each.node()
    node.outputs[0].shape, node.outputs[1].shape = (2,), (count,)
    return Graph(list(node.operands), node.outputs, [node])


def detections(side: int, quantized: bool) -> Makers:
    anchors = test_detection.scene(np.random.default_rng(0), side * side // 8, 0.4)
    make = partial(test_detection.detector, anchors, 90, quantized)
    return {
        test_detection.NAME: make,
        f"{test_detection.NAME} of many": partial(make, max_detections=200),
        f"{test_detection.NAME} by class": partial(make, use_regular_nms=True),
    }


def models(side: int, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes, list[np.ndarray]]]:
    """The name, the file and the inputs of each that atoll takes."""
    for name, each in sweep(side, wanted):
        yield name, each.model(), each.feeds
    groups = [
        *((f"{storage} weights", narrow_weights(side, storage)) for storage in ("int8", "int4")),
        *((kind, stablehlo(side, form)) for kind, form in FORMS.items() if not form.scale),
        *((kind, recurrent(side, kind)) for kind in test_recurrent.TOLERANCES),
        ("float32", floats(side) | detections(side, False)),
        ("quantized uint8", detections(side, True)),
    ]
    for kind, makers in groups:
        for operator, make in makers.items():
            if wanted(name := f"{operator}, {kind}"):
                reseed()
                made = make()
                if isinstance(made, Graph):
                    yield name, write(made), noise(made)
                    continue
                try:
                    model = made.model()
                except ModelError:
                    continue
                yield name, model, made.feeds
