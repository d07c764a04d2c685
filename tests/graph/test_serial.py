"""A graph's own serial form."""

import json

import numpy as np
import pytest

import atoll
from atoll.formats.tflite import write
from atoll.graph.serial import deserialise, serialise
from tests import corpus


def through_json(graph):
    description, sections = serialise(graph)
    return deserialise(json.loads(json.dumps(description)), sections)


@pytest.mark.parametrize(
    "name",
    ["precise_gru_while_fp32", "microwakeword_okay_nabu_int8", "lstm_mnist_int8", "lyra_quantizer_fp32"],
)
def test_a_model_comes_back_whole(name):
    model = atoll.load(corpus.model(name))
    model.versions.clear()  # They are the file's, and mean nothing to atoll.
    assert write(through_json(model)) == write(model)


def test_a_graph_may_say_what_no_tflite_can():
    b = atoll.Builder()
    pool = {"filter_height": 2, "filter_width": 2, "padding": "VALID", "explicit_padding": ((1, 0), (1, 0))}
    graph = b.build(b.node("MAX_POOL_2D", b.input("x", (1, 2, 2, 1)), **pool))
    x = np.float32([-1, -2, -3, -4]).reshape(1, 2, 2, 1)
    for devices in (["cpu"], ["reference"]):
        assert atoll.compile(graph, devices=devices).run(x)[0].ravel().tolist() == [-1, -1, -1, -1]


@pytest.mark.parametrize("odd", [None, -1, 2**70, "x", [], {}, [[0]], {"graph": 9}])
def test_a_damaged_description_is_refused_or_harmless(odd):
    b = atoll.Builder()
    x = b.input("x", (None, 4), "int8", range=(-1, 1), maximum=(2, 4))
    description, sections = serialise(b.build(b.fully_connected(x, np.eye(4), range=(-1, 1))))

    def places(value, path=()):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        for key in keys:
            yield (*path, key)
            yield from places(value[key], (*path, key))

    refused = 0
    for *path, last in list(places(description)):
        changed = place = json.loads(json.dumps(description))
        for key in path:
            place = place[key]
        place[last] = odd
        try:
            atoll.compile(deserialise(changed, sections), devices=["reference"], cache=False)
        except atoll.Error:
            refused += 1
    assert refused > 30
