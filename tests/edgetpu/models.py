"""Edge TPU models for tests: the corpus's, bare packages wrapped in graphs, and small invented packages."""

import hashlib

import numpy as np
from flatbuffers import flexbuffers

import atoll
from atoll.devices.edgetpu.package import ChipPackage
from atoll.devices.edgetpu.schema import SCHEMA, unwrap
from atoll.formats.tflite.saving import SavableModel
from atoll.graph import Node, Tensor
from tests import corpus

OPERATOR = "edgetpu-custom-op"


def compiled(name):
    """The path of a compiled model of the corpus."""
    path = corpus.model(f"{name}_edgetpu")
    return path if path.exists() else corpus.shared("edgetpu", "models", path.name)


def options_in(path):
    """The custom options of each compiled operator in a model, or a file that holds nothing else."""
    if path.suffix != ".tflite":
        return [path.read_bytes()]
    return [bytes(n.attributes["custom_options"]) for n in atoll.load(path).nodes if n.operator == OPERATOR]


def bare_graph(options, rows=1):
    """Only the operator, with a tensor for each layer, so that state goes in and out like any other."""
    main = ChipPackage(memoryview(unwrap(options))).main
    states = [f"{layer.name}_variable_output" for layer in main.inputs]
    ordered = sorted(main.outputs, key=lambda layer: states.index(layer.name) if layer.name in states else -1)
    inputs, outputs = (
        [Tensor(layer.name, (rows, layer.elements * layer.count), layer.dtype) for layer in layers]
        for layers in (main.inputs, ordered)
    )
    return SavableModel(
        inputs, outputs, [Node(OPERATOR, list(inputs), list(outputs), {"custom_options": options})]
    )


def noise(net, seed=0):
    random = np.random.default_rng(seed)
    sizes = [(port, int(np.prod(port.shape)) * np.dtype(port.dtype).itemsize) for port in net.inputs]
    return [np.frombuffer(random.bytes(size), port.dtype).reshape(port.shape) for port, size in sizes]


def same(ours, theirs):
    return len(ours) == len(theirs) and all(
        a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True)
    )


def data_hint(kind, name, size, offset=0, to_host=False):
    meta = {"kind": kind, "name": name}
    return {"hint": ("DataHint", {"meta": meta, "offset": offset, "size": size}), "to_host": int(to_host)}


def invented(x="x", y="y", size=16, token=7, seed=0):
    """The records of a package that takes `size` bytes and gives as many, to be edited and then `pack`ed."""
    random = np.random.default_rng(seed)

    def chunk(*buffers):
        fields = [
            {"meta": {"kind": kind, "name": name, "high": high}, "bit": 131 + 80 * i + 35 * high}
            for i, (kind, name) in enumerate(buffers)
            for high in (0, 1)
        ]
        return {"bits": random.bytes(16) + bytes(48), "fields": fields}

    instructions, end = {"hint": ("ChunkHint", {"index": 0})}, {"hint": ("InterruptHint", {})}
    layer = {"size": size, "y": 1, "x": 1, "z": size}
    caching = {
        "type": 1,
        "chunks": [chunk((2, ""))],
        "parameters": random.bytes(64),
        "hints": {"complete": True, "hints": [instructions, data_hint(2, "", 64), end]},
    }
    main = {
        "type": 2,
        "chunks": [chunk((1, x), (0, y))],
        "inputs": [{**layer, "name": x, "role": ("InputLayer", {})}],
        "outputs": [{**layer, "name": y, "role": ("OutputLayer", {})}],
        "hints": {
            "complete": True,
            "hints": [instructions, data_hint(1, x, size), data_hint(0, y, size, to_host=True), end],
        },
    }
    return [{**executable, "batch_size": 1, "token": token} for executable in (caching, main)]


def pack(executables, **header):
    """The operator's options for these executables."""
    serialized = [SCHEMA.encode(executable, "Executable", None) for executable in executables]
    nested = SCHEMA.encode({"executables": serialized}, "MultiExecutable", None)
    package = SCHEMA.encode({"min_runtime_version": 13, "executables": nested, **header}, "Package", b"DWN1")
    # The library writes only text as a string, so the package takes the place of text of its length.
    filler = b"?" * len(package)
    return bytes(flexbuffers.Dumps({"1": 0, "4": filler.decode()})).replace(filler, package)


def small(**settings):
    return bare_graph(pack(invented(**settings)))


def expected(x, y="y", size=None):
    """What a simulated chip answers to a `small` model."""
    return hashlib.shake_128(f"output/0/{y}".encode() + x.tobytes()).digest(size or x.nbytes)


def twin(size=16):
    """A model for the CPU with the ports of `small`. It gives its input, so its answers can be told apart."""
    x, y = (Tensor(name, (1, size), np.dtype(np.uint8)) for name in "xy")
    return SavableModel([x], [y], [Node("RESHAPE", [x], [y], {"new_shape": (1, size)})])
