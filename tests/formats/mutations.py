"""Ways to damage a model: in its bytes, or in its fields while it stays a well-formed file."""

import contextlib
import math
import struct

import numpy as np

from atoll.formats.flatbuffer import NO_MEMBER
from atoll.formats.tflite.schema import BUILTINS, IDENTIFIER, OPTIONS, SCHEMA, TYPES

SMALL = [0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
INTEGERS = [
    *SMALL,
    -1,
    -1,
    -2,
    -5,
    127,
    128,
    255,
    256,
    -129,
    1000,
    65536,
    1 << 24,
    1 << 30,
    2**31 - 1,
    -(2**31),
]
FLOATS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1e-45,
    1e-38,
    1e-20,
    1e-6,
    1e6,
    1e20,
    3e38,
    math.inf,
    -math.inf,
    math.nan,
]
USUAL_TYPES = ["FLOAT32", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL", "FLOAT16"]


def mutate(data, random):
    if random.random() < 0.2:
        return mutate_bytes(data, random)
    model = SCHEMA.decode(memoryview(data), "Model")
    for _ in range(random.choice([1, 1, 1, 2, 2, 3, 5])):
        # An earlier change may have removed what this one looks for.
        with contextlib.suppress(IndexError, ValueError):
            random.choice(CHANGES)(Editor(model, random))
    return SCHEMA.encode(model, "Model", IDENTIFIER)


def mutate_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4, 16])):
        at, how = random.randrange(len(data) - 4), random.random()
        if how < 0.03:
            return bytes(data[:at])
        if how < 0.4:
            struct.pack_into("<i", data, at & ~3, random.choice(INTEGERS))
        else:
            data[at] = random.randrange(256) if how < 0.7 else data[at] ^ 1 << random.randrange(8)
    return bytes(data)


class Editor:
    """Each `change_` method makes one change to one node, or to a tensor of it."""

    def __init__(self, model, random):
        self.model, self.random, self.pick = model, random, random.choice
        self.graph = self.pick(model["subgraphs"])
        self.tensors = self.graph["tensors"] or []
        self.node = self.pick(self.graph["operators"] or [])
        self.index = self.pick([i for i in (*self.node["inputs"], *self.node["outputs"]) if i >= 0])
        self.tensor = self.tensors[self.index]

    def value(self, kind):
        if kind[0] == "[":
            return [self.value(kind[1:-1]) for _ in range(self.random.randrange(6))]
        choices = {"bool": [False, True], "float": FLOATS, "string": ["", "\x1b"], "bytes": [b""]}
        return self.pick(SCHEMA.enums.get(kind) or choices.get(kind, INTEGERS))

    def values(self, tensor):
        """A plain constant's values, or None."""
        raw, dtype = self.model["buffers"][tensor["buffer"]]["data"], TYPES[tensor["type"]]
        return np.frombuffer(raw, dtype).copy() if raw and dtype.kind in "biufc" else None

    def store(self, tensor, values):
        self.model["buffers"].append({"data": values.tobytes()})
        tensor["buffer"] = len(self.model["buffers"]) - 1

    def reshape(self, tensor, shape):
        """Constants and per-channel scales follow the shape, so that the change gets past the reader."""
        values, size, parameters = self.values(tensor), math.prod(shape), tensor["quantization"]
        tensor.update(shape=shape, shape_signature=None)
        if values is not None and 0 <= size < 1 << 20:
            self.store(tensor, np.resize(values, size))
        if parameters and len(parameters["scale"] or ()) > 1:
            count = min(shape[parameters["quantized_dimension"]], 1 << 12)
            parameters.update({k: np.resize(parameters[k], count).tolist() for k in ("scale", "zero_point")})

    def retype(self, tensor, kind):
        values = self.values(tensor)
        tensor["type"] = kind
        if values is not None and TYPES[kind].kind in "biufc":
            with np.errstate(all="ignore"):
                self.store(tensor, values.real.astype(TYPES[kind]))

    def change_dimension(self):
        shape = list(self.tensor["shape"] or ())
        shape[self.random.randrange(len(shape))] = self.pick(INTEGERS)
        self.reshape(self.tensor, shape)

    def change_dimension_everywhere(self):
        old, new = self.pick(self.tensor["shape"] or ()), self.pick(SMALL)
        for tensor in self.tensors:
            if old in (tensor["shape"] or ()):
                self.reshape(tensor, [new if size == old else size for size in tensor["shape"]])

    def change_rank(self):
        shape = list(self.tensor["shape"] or ())
        at = self.random.randint(0, len(shape))
        shape[at : at + self.pick([0, 1, 9])] = self.pick([[], [1], [2], [1] * 4, [1] * 7])
        self.reshape(self.tensor, shape)

    def change_signature(self):
        self.tensor["shape_signature"] = [self.pick([-1, size]) for size in self.tensor["shape"] or ()]

    def change_type(self):
        self.retype(self.tensor, self.pick(self.pick([USUAL_TYPES, list(TYPES)])))

    def change_type_everywhere(self):
        old, new = self.tensor["type"], self.pick(self.pick([USUAL_TYPES, list(TYPES)]))
        for tensor in self.tensors:
            if tensor["type"] == old:
                self.retype(tensor, new)

    def change_quantization(self):
        axis = self.random.randrange(len(self.tensor["shape"] or "1"))
        count = self.pick([0, 1, 1, 1, min((self.tensor["shape"] or [1])[axis], 1 << 12)])
        self.tensor["quantization"] = {
            "scale": [self.pick(FLOATS[2:-3] if count > 1 else FLOATS) for _ in range(count)],
            "zero_point": [self.pick([0, 0, 1, 127, -128, 255, 32767, 2**31 - 1])] * count,
            "quantized_dimension": axis,
        }

    def change_constant(self):
        tensor = self.pick(
            [self.tensors[i] for i in self.node["inputs"] if self.values(self.tensors[i]) is not None]
        )
        values = self.values(tensor)
        new = np.array(self.pick(FLOATS if values.dtype.kind in "fc" else [*INTEGERS, 2**63 - 1, -(2**63)]))
        with np.errstate(all="ignore"):
            values[self.pick([self.random.randrange(values.size)] * 3 + [slice(None)])] = new.astype(
                values.dtype
            )
        self.store(tensor, values)

    def change_constant_to_input(self):
        index = self.pick([i for i in self.node["inputs"] if self.values(self.tensors[i]) is not None])
        self.tensors[index]["buffer"] = 0
        self.graph["inputs"] = [*self.graph["inputs"], index]

    def change_input_to_constant(self):
        index = self.pick(self.graph["inputs"])
        self.graph["inputs"] = [i for i in self.graph["inputs"] if i != index]
        self.model["signature_defs"] = None
        size = min(math.prod(self.tensors[index]["shape"] or ()), 1 << 16)
        self.store(self.tensors[index], np.resize(np.uint8([self.pick(SMALL), 0, 0, 0]), 8 * size))

    def change_attribute(self):
        table, options = self.node["builtin_options"] or NO_MEMBER
        field = self.pick(SCHEMA.fields(table))
        options[field.name] = self.value(field.kind)

    def change_custom_options(self):
        self.node["custom_options"] = mutate_bytes(self.node["custom_options"] or b"", self.random)

    def change_operator(self):
        code = self.random.randrange(BUILTINS.index("STABLEHLO_LOGISTIC"))
        self.model["operator_codes"].append({"builtin_code": code})
        self.node["opcode_index"] = len(self.model["operator_codes"]) - 1
        table = OPTIONS.get(BUILTINS[code], ("", ""))[1]
        if table != (self.node["builtin_options"] or [""])[0]:
            self.node["builtin_options"] = (table, {}) if table and self.random.random() < 0.5 else None

    def change_wiring(self):
        owner, side = (
            self.pick([self.node, self.node, self.graph]),
            self.pick(["inputs", "inputs", "outputs"]),
        )
        indices, other = list(owner[side]), self.random.randrange(-1, len(self.tensors))
        at = self.random.randint(0, len(indices))
        indices[at : at + self.pick([0, 1, 1])] = self.pick([[], [-1], [other], [other]])
        owner[side] = indices

    def change_variable(self):
        self.tensor["is_variable"] = not self.tensor["is_variable"]


CHANGES = [method for name, method in vars(Editor).items() if name.startswith("change_")]
CHANGES += [Editor.change_attribute, Editor.change_constant, Editor.change_dimension_everywhere]
