"""Reading packages, and fitting them to their operators."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import atoll
from atoll.devices.edgetpu import pcie
from atoll.devices.edgetpu.package import ChipPackage
from atoll.devices.edgetpu.schema import unwrap
from atoll.devices.edgetpu.usb.streams import UsbImage
from atoll.graph import Graph, Node, Quantization, Tensor
from tests import corpus
from tests.edgetpu import models


def edited(*edits):
    """The small package's executables, with a new value at each path of keys."""
    executables = models.invented()
    for *path, last, value in edits:
        place = executables
        for key in path:
            place = place[key]
        place[last] = value
    return executables


def shape(*ranges):
    return {"ranges": [struct.unpack("<q", struct.pack("<ii", *pair))[0] for pair in ranges]}


def tiled(**changes):
    tiles = {"tile_y": [0, 0], "tile_x": [0, 0], "tile_start": [0], "local_x": [0, 4], "local_y": [0, 1]}
    layer = {"name": "y", "size": 16, "y": 2, "x": 2, "z": 4}
    return (
        1,
        "outputs",
        0,
        {**layer, "role": ("OutputLayer", {"tiles": {**tiles, "row_size": [8, 8], **changes}})},
    )


def sliced(offset=0, first=0, last=15, stride=1):
    slices = {"layouts": [{"shape": shape((first, last)), "strides": [stride]}], "offsets": [offset]}
    layer = {"name": "y", "size": 16, "y": 1, "x": 1, "z": 16, "shape": shape((0, 15))}
    return 1, "outputs", 0, {**layer, "role": ("OutputLayer", {"slices": slices})}


INPUT_HINT = (1, "hints", "hints", 1, "hint", 1)
FIELD = (1, "chunks", 0, "fields", 0)
DAMAGE = [
    ("outside its buffer", (*INPUT_HINT, "offset", 1)),
    ("outside its buffer", (*INPUT_HINT, "offset", -1)),
    ("outside its buffer", (*INPUT_HINT, "size", -1)),
    ("outside its buffer", (0, "parameters", bytes(63))),
    ("none of its layers", (*INPUT_HINT, "meta", "name", "z")),
    ("none of its layers", (*INPUT_HINT, "meta", "batch", 1)),
    ("unknown kind of buffer", (*INPUT_HINT, "meta", "kind", 4)),
    ("does not have", (1, "hints", "hints", 0, {"hint": ("ChunkHint", {"index": 1})})),
    ("outside its instructions", (*FIELD, "bit", 64 * 8 - 31)),
    ("outside its instructions", (*FIELD, "bit", -1)),
    ("no instructions", (1, "chunks", 0, "bits", b"")),
    ("batch size is 0", (1, "batch_size", 0)),
    ("limit of 16,384 buffers", (1, "batch_size", 2**31 - 1)),
    ("limit of 1,073,741,824 bytes", (1, "scratch_size", 2**31 - 1)),
    ("of one type", (0, "type", 2)),
    ("do not belong together", (0, "type", 0)),
    ("without a token", (0, "token", 0)),
    ("unknown type 3", (1, "inputs", 0, "type", 3)),
    ("larger than its buffer", (1, "inputs", 0, "z", 17)),
    ("is empty", (1, "outputs", 0, "z", -16)),
    ("outside its buffer", tiled(local_x=[0, 5])),
    ("outside its buffer", tiled(tile_start=[-1])),
    ("cut short", tiled(tile_y=[0, 1])),
    ("does not exist", tiled(tile_y=[0, -1])),
    ("outside its buffer", sliced(offset=1)),
    ("outside its buffer", sliced(last=14)),
    ("outside its buffer", sliced(stride=-1)),
    ("stray slice", sliced(last=16)),
]


def read(options):
    return ChipPackage(memoryview(unwrap(options)))


@pytest.mark.parametrize(("problem", "edit"), DAMAGE)
def test_every_offset_is_checked(problem, edit):
    for sound in (tiled(), sliced()):
        assert read(models.pack(edited(sound))).main.outputs[0].nbytes == 16
    with pytest.raises(atoll.ModelError, match=problem):
        read(models.pack(edited(edit)))


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ("needs runtime 15", lambda: models.pack(models.invented(), min_runtime_version=15)),
        ("several chips", lambda: models.pack(models.invented(), virtual_chip_id=-1)),
        ("several chips", lambda: flexbuffers.Dumps({"4": "package", "7": ["another"]})),
        ("option .8., which", lambda: flexbuffers.Dumps({"4": "package", "8": 1})),
        ("one to three", lambda: models.pack([])),
        ("do not hold one", lambda: flexbuffers.Dumps({"1": 0})),
        ("do not hold one", lambda: b"\x01"),
    ],
)
def test_what_libedgetpu_refuses_is_refused(problem, options):
    with pytest.raises(atoll.ModelError, match=problem):
        read(options())


@pytest.mark.parametrize("name", ["synthetic_batch2", "synthetic_slices"])
def test_a_mutated_package_is_refused_or_stays_inside_its_buffers(name):
    original = corpus.shared("edgetpu", "models", f"{name}.options").read_bytes()
    random, accepted = np.random.default_rng(0), 0
    for _ in range(600):
        data = bytearray(original)
        for position in random.integers(0, len(data), random.integers(1, 4)):
            data[position] = random.choice([0, 1, 0x7F, 0x80, 0xFF, random.integers(256)])
        try:
            main = read(data).main
        except atoll.ModelError:
            continue
        if sum(main.sizes.values()) < 1 << 22:
            accepted += 1
            for image in (UsbImage(main), pcie.PcieImage(main)):
                image.store([np.zeros((1, each.elements * each.count), each.word) for each in main.inputs], 0)
                image.fetch(
                    [np.empty((1, each.elements * each.count), each.word) for each in main.outputs], 0
                )
    assert 0 < accepted < 600


@pytest.mark.parametrize(
    ("problem", "change"),
    [
        ("do not fit", {"shape": (1, 15)}),
        ("do not fit", {"shape": (1, 32)}),
        ("do not fit", {"shape": (0, 16)}),
        ("holds uint8", {"dtype": np.dtype(np.int8)}),
    ],
)
def test_tensors_must_fit_the_layers(machine, problem, change):
    graph = models.small()
    vars(graph.inputs[0]).update(change)
    with pytest.raises(atoll.ModelError, match=problem):
        atoll.compile(graph, cache=False)


@pytest.mark.parametrize(
    ("type_", "wide", "narrow"),
    [
        (5, np.float32([-9, 0.74, 100, np.inf]), [0, 4, 203, 255]),
        (1, np.int16([-1, 0, 7, 255, 256, 9, 9, 9]), [0, 0, 7, 255, 255, 9, 9, 9]),
    ],
)
def test_old_models_narrow_a_wide_output(machine, type_, wide, narrow):
    machine.plug(answer=lambda *_: wide.tobytes())
    graph = models.bare_graph(
        models.pack(edited((1, "outputs", 0, "type", type_), (1, "outputs", 0, "z", len(wide))))
    )
    vars(graph.outputs[0]).update(dtype=np.dtype(np.uint8), quantization=Quantization.single(0.5, 3))
    with atoll.compile(graph) as net:
        out = net.allocate("y")
        net.run(*models.noise(net), out=[out])
        assert out.tolist() == [narrow]


def test_a_step_may_hold_several_operators_and_constants(coral):
    first, second, third = (models.small(seed=seed).nodes[0] for seed in range(3))
    constant = Tensor("c", (1, 16), np.dtype(np.uint8), data=np.arange(16, dtype=np.uint8).reshape(1, 16))
    second.inputs, third.inputs = first.outputs, [constant]
    second.output.name, third.output.name = "z", "w"
    nodes = [Node(n.operator, n.inputs, n.outputs, n.attributes) for n in (first, second, third)]
    with atoll.compile(Graph(first.inputs, [second.output, first.output, third.output], nodes)) as net:
        [x] = models.noise(net)
        z, y, w = net.run(x)
    assert [a.tobytes() for a in (y, z, w)] == [models.expected(a) for a in (x, y, constant.data)]
