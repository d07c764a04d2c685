"""Seeded graphs that aim at each kernel of the cpu device, in families."""

import math
import zlib
from typing import NamedTuple

import numpy as np

import atoll
from tests.random_graphs import RandomGraph

# Below, at and above each size of vector and tile.
EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 11, 12, 13, 14, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65)
KINDS = ("int8", "uint8", "float32", "int16")
STYLES = ("small", "extreme", "halves", "uniform", "alike")
FOLDED = ("folded", "folded with an odd step", "folded at run time")
FAMILIES = {}


class Family(NamedTuple):
    make: object
    count: int
    paths: object  # From a target to the paths that the first `count` graphs must take on it.


def family(count, *paths, more=lambda target: ()):
    def register(make):
        FAMILIES[make.__name__] = Family(make, count, lambda target: {*paths, *more(target)} - {None, False})
        return make

    return register


class Sample(RandomGraph):
    """One graph of a family. What `turn` chooses goes round with its number, and the rest is random."""

    def __init__(self, name, number):
        self.random, self.number = np.random.default_rng([zlib.crc32(name.encode()), number]), number
        self.b = atoll.Builder()
        self.graph = self.b.build(FAMILIES[name].make(self))

    def turn(self, *choices):
        return choices[self.number % len(choices)]

    def edge(self, most=65, least=1):
        return self.pick(*(size for size in EDGES if least <= size <= most))

    def form(self, kind, most=3.0):
        """Any zero point at all, and a scale that reaches about `most`."""
        if kind not in ("int8", "uint8"):
            return {"dtype": kind, **({"scale": most / 32767} if kind == "int16" else {})}
        zero = self.pick(0, 255, 1, 127, 128, self.up_to(254), self.up_to(254)) + np.iinfo(kind).min
        return {"dtype": kind, "scale": most / self.random.uniform(100, 200), "zero_point": zero}

    def fed(self, shape, kind):
        return self.b.input(f"x{self.random.integers(2**62)}", shape, **self.form(kind))

    def stored(self, shape, style, zero):
        """Weights in the range of int8, of which `zero` stands for 0."""
        if style == "small":  # As trained weights are, with a few that fit no shortcut.
            values = self.random.normal(zero, 12, shape)
            values.flat[self.random.integers(values.size, size=3)] = -128, 127, -128
        elif style == "halves":  # Any two fit 16 bits with signed inputs, and no more do.
            values = self.random.choice([-127, 127], shape)
        elif style == "uniform":
            values = self.random.integers(-128, 128, shape)
        else:
            values = self.random.choice(
                [-128, 127], shape if style == "extreme" else shape[:1] + (1,) * (len(shape) - 1)
            )
        return np.clip(np.rint(np.broadcast_to(values, shape)), -128, 127).astype(int)

    def layer(self, method, x, shape, style=None, dynamic_range=False, **options):
        """A layer whose results mostly fall inside their range, where an error shows."""
        axis, style, kind = 3 * (method == "depthwise_conv2d"), style or self.pick(*STYLES), x.dtype.name
        count, apply = shape[axis], getattr(self.b, method)
        options = {"activation": self.pick(None, None, None, "RELU", "RELU6"), **options}
        if kind == "float32" and not dynamic_range:
            values = self.random.standard_normal(shape) * math.sqrt(count / math.prod(shape))
            halved = values.astype(np.float16 if style == "small" else np.float32).astype(np.float32)
            return apply(x, halved, self.random.standard_normal(count), **options)
        zero = self.pick(-128, 127, -37, 23, 5) if kind == "uint8" else 0
        values = self.stored(shape, style, zero)
        rows = np.moveaxis(values - zero, axis, 0).reshape(count, -1)
        sizes = np.linalg.norm(rows, axis=1) + np.abs(rows.sum(1)) + 1
        if kind == "uint8":
            weights = self.b.constant(values + 128, kind, scale=1 / sizes.max(), zero_point=zero + 128)
        else:
            weights = self.b.constant(values, "int8", scale=1 / sizes, axis=axis)
        result = self.form(kind, self.pick(4.0, 4.0, 8.0, 1.0)) if x.quantized else {}
        return apply(x, weights, self.random.standard_normal(count) / 4, **options, **result)

    def inputs(self):
        """Noise over the whole range, then all the least value, all the greatest, and a mix of those two."""
        for turn in range(4):
            yield [self._input(tensor, turn) for tensor in self.graph.inputs]

    def _input(self, tensor, turn):
        if tensor.dtype.kind == "f":
            return self.random.standard_normal(tensor.shape, np.float32) + np.float32([0, -2, 2, 0])[turn]
        low, high = np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max
        if tensor.name.startswith("below"):
            low, high = 0, int(tensor.name.split()[1]) - 1
        if turn:
            return self.random.choice([[low], [high], [low, high]][turn - 1], tensor.shape).astype(
                tensor.dtype
            )
        return self.random.integers(low, high, tensor.shape, tensor.dtype, endpoint=True)


def byte_paths(target):
    return ["bytes" if target.bytes else "small bytes" if target.small_bytes else None]


@family(8, "floats", "shorts", "rescale_wide", "part of a vector", more=byte_paths)
def dense(s):
    x = s.fed((s.edge(33), s.edge(least=7) * s.pick(1, 1, 3)), s.turn(*KINDS))
    style = s.turn(*["small"] * 4, *[None] * 4)
    return s.layer("fully_connected", x, (s.edge(least=7) * s.pick(1, 1, 2), x.shape[1]), style)


@family(9, more=lambda target: [] if target.floats.by_lane else FOLDED)
def folded(s, kind="float32"):
    depth, count = s.turn(32, 67, 129) if kind == "float32" else s.turn(60, 67, 100), s.pick(4, 6, 8, 12, 20)
    x = s.fed((1, s.edge(9, 4), s.edge(33, 11), depth), kind)
    if s.number % 4 == 3:
        return s.b.matmul(x, s.fed((depth, count), kind), **(s.form(kind, 99.0) if x.quantized else {}))
    y = s.layer("conv2d", x, (count, *s.pick((1, 1), (2, 2), (3, 1)), depth), stride=s.pick(1, 2))
    return s.layer("depthwise_conv2d", y, (1, 3, 3, count)) if s.number % 2 else y


@family(9, more=lambda target: ["folded integers"] * (target.lanes > 4))
def folded_integers(s):
    if s.number == 0:  # Its last step is three words of four.
        return s.layer("conv2d", s.fed((1, 6, 28, 60), "int8"), (4, 1, 1, 60))
    return folded(s, "int8")


@family(
    12,
    "rows of padding skipped",
    "columns of padding skipped",
    more=lambda target: [target.bytes and "a bias for each tap"],
)
def mostly_padding(s):
    """Small images, and windows that may miss them altogether."""
    shape = (s.pick(1, 2), s.up_to(9), s.edge(17), s.pick(32, 37))
    x = s.fed(shape, s.turn("float32", "int8", "uint8"))
    filters = (s.edge(33, 7), s.pick(1, 2, 3, 3, 5), s.pick(1, 3, 3, 4), shape[3])
    if s.number % 4 == 3:
        return s.layer("transpose_conv2d", x, filters, stride=s.pick(1, 2), padding="VALID")
    geometry = s.pick({"stride": 2}, {"dilation": 2}, {"dilation": s.up_to(12, 3)})
    if s.number % 5 == 0:  # Too thin for Winograd.
        x, filters, geometry = s.fed((1, 9, 17, 32), "float32"), (7, 3, 3, 32), {"dilation": s.up_to(8, 4)}
    y = s.layer("conv2d", x, filters, **geometry)
    return s.layer("depthwise_conv2d", y, (1, 3, 3, filters[0])) if s.number % 2 else y


@family(8, "floats", "shorts")
def convolution(s):
    groups, taps = s.pick(1, 1, 1, 2, 3), s.window()
    options = s.geometry()
    x = s.fed((s.pick(1, 1, 2), 13 + s.up_to(4), 18 + s.edge(17), s.edge(33) * groups), s.turn(*KINDS))
    return s.layer("conv2d", x, (s.edge(49, 7) * groups, *taps, x.shape[3] // groups), **options)


@family(3, more=lambda target: ["overflow", "fused overflow"] if target.bytes or target.small_bytes else [])
def overflow(s):
    """Weights that less their zero point take nine bits, or whose sums of pairs take seventeen."""
    x = s.fed((1, s.edge(16, 11), s.edge(25, 14), s.pick(24, 32, 47, 64)), s.turn("uint8", "uint8", "int8"))
    taps, count = s.turn((1, 1), (s.up_to(3), 2), (1, 1)), s.pick(48, 49, 64, 96)
    y = s.layer("conv2d", x, (count, *taps, x.shape[3]), "small")
    return s.turn(s.layer("depthwise_conv2d", y, (1, 3, 3, count)), y, y)


@family(2, more=lambda target: [target.bytes and "overflow"])
def shallow_overflow(s):
    """The depth is then a single step, and the extra steps are several."""
    x = s.fed((1, 6, s.edge(17, 9), s.turn(1, 3)), "uint8")
    return s.layer("conv2d", x, (s.edge(least=32), 3, s.turn(3, 1), x.shape[3]), "extreme")


@family(2, more=byte_paths)
def full_sums(s):
    """Weights that fill the 16-bit sums of a byte product to the brim."""
    x = s.b.input("x", (1, 3, 16, 64), "int8", scale=1.0, zero_point=s.pick(-128, 0, 127))
    size = s.turn(64, 127)
    values = s.random.choice([-size, size], (48, 1, 1, 64))
    return s.b.conv2d(x, s.b.constant(values, "int8", scale=1.0), scale=30.0 * size, zero_point=0)


@family(6, more=lambda target: ["lifted", "from_bits"] if target.slow_conversions else [])
def large_biases(s):
    """Sums at the edge of what floats hold, ties beside odd and even zero points, and results past int16."""
    x = s.b.input("x", (1, 5, 9, 20), "int8", scale=1.0, zero_point=s.pick(-128, 3))
    bias = s.turn(300, 2**22, 2**30) - s.random.integers(0, 200, 20)
    bias *= s.random.choice([-1, 1], 20)
    scales = np.where(np.arange(20) % 2, 2.0 ** -np.ceil(np.log2(np.abs(bias)) - 5), s.turn(0.5, 2.0**-24))
    method, shape, axis = s.turn(
        *[("conv2d", (20, 1, 1, 20), 0)] * 3, *[("depthwise_conv2d", (1, 3, 3, 20), 3)] * 3
    )
    weights = s.b.constant(s.random.integers(-1, 2, shape), "int8", scale=scales, axis=axis)
    bias = s.b.constant(bias, "int32", scale=scales, axis=0)
    return getattr(s.b, method)(x, weights, bias, scale=1.0, zero_point=s.turn(-7, 4, -128, 127))


@family(2)
def grouped(s):
    """Straight on the caller's array, whose last group ends before a whole step of the product does."""
    x = s.fed((1, 5, s.edge(17, 7), s.pick(4, 12)), s.turn("uint8", "int8"))
    return s.layer("conv2d", x, (4 * s.edge(33, 16), 1, 1, x.shape[3] // 4), "small")


@family(4, "widened")
def few_channels(s):
    """Several pixels then share a vector."""
    x = s.fed((1, s.edge(9, 5), 30 + s.edge(), s.pick(1, 2, 3, 4, 8)), s.turn(*KINDS))
    shape = (s.pick(1, 2, 3, 3, 5, 6), s.up_to(3), s.up_to(7, 3), x.shape[3])
    return s.layer("conv2d", x, shape, stride=s.pick(1, 1, 2, (1, 3)), padding=s.pick("SAME", "VALID"))


@family(4, "float winograd 2", "float winograd 4", "winograd edge")
def winograd(s):
    kind, rows = s.turn(("float32", s.up_to(24, 21)), ("float32", 2), ("int8", 23), ("uint8", s.up_to(9)))
    depth, count = (s.pick(48, 49, 63, 64) for _ in range(2))
    x = s.fed((1, rows, s.up_to(24, 21) * (1 + 2 * (rows < 3)), depth), kind)
    style = s.turn(None, None, "small", None)
    y = s.layer(
        "conv2d", x, (count, 3, 3, depth), style, padding=s.pick("SAME", "VALID") if rows > 2 else "SAME"
    )
    return s.b.add(y, s.fed(y.shape, kind), **s.form(kind, 6)) if s.chance(0.3) else y


@family(4, "float winograd 1")
def winograd_along_one_axis(s):
    kind, taps = s.turn(("float32", (1, 3)), ("float32", (3, 1)), ("int8", (1, 3)), ("uint8", (3, 1)))
    x = s.fed((1, s.up_to(24, 21), s.up_to(24, 21), s.pick(96, 97)), kind)
    return s.layer("conv2d", x, (s.pick(64, 95), *taps, x.shape[3]), None, padding=s.pick("SAME", "VALID"))


@family(4, "winograd pieces", "dilated winograd")
def winograd_long_or_dilated(s):
    kind, taps, dilation = s.turn(
        ("float32", (1, 11), (1, 3)), ("int8", (3, 3), (2, 3)), ("float32", (5, 5), 1), ("uint8", (5, 5), 1)
    )
    x = s.fed((1, s.up_to(24, 21) if taps[0] > 1 else 1, s.up_to(50, 45), s.pick(48, 49)), kind)
    return s.layer("conv2d", x, (s.pick(48, 63), *taps, x.shape[3]), None, dilation=dilation, padding="SAME")


@family(4, "sparse steps")
def mostly_zero_weights(s):
    kind = s.turn("float32", "int8", "uint8", "int16")
    x = s.fed((1, s.up_to(9), s.up_to(9), s.pick(100, 131)), kind)
    shape = (s.up_to(70), *s.pick((1, 1), (2, 1)), x.shape[3])
    weights = np.random.default_rng(shape).normal(0, 0.2, shape) * (np.arange(shape[3]) % 32 < 9)
    return s.b.conv2d(x, weights, **s.form(kind, 6))


@family(2, more=lambda target: [] if target.bytes else ["integer winograd 2", "integer winograd 4"])
def winograd_bound(s):
    """Tiles of 4 leave 25 bits for a sum. These sums only just fit in that, or only just do not."""
    depth = s.turn(114, 115)
    x = s.b.input("x", (1, 24, 24, depth), "int8", scale=1.0, zero_point=s.pick(-128, 127))
    signs = np.resize([-128, 127], (48, 1, 1, 1)).repeat(9 * depth).reshape(48, 3, 3, depth)
    weights = s.b.constant(signs, "int8", scale=1.0)
    return s.b.conv2d(x, weights, scale=2.0**25 / 120, zero_point=0)


def window_options(s):
    taps = s.pick((3, 3), (3, 3), (5, 5), (s.up_to(9), s.up_to(7)), (s.up_to(5), s.up_to(3)))
    dilation = s.pick((1, 1), (1, 1), (2, 2), (s.up_to(3), s.up_to(3)))
    spans = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    padding = s.pick("SAME", "SAME", "VALID", [[s.up_to(3, 0), s.up_to(3, 0)] for _ in spans])
    stride = s.pick(1, 1, 2, (s.up_to(4), s.up_to(4)))
    return taps, spans, {"dilation": dilation, "padding": padding, "stride": stride}


def byte_ring(target):
    return [target.bytes and "byte ring"]


@family(8, "ring", "word ring", more=byte_ring)
def depthwise(s):
    taps, spans, options = window_options(s)
    x = s.fed(
        (s.pick(1, 1, 2), spans[0] + s.up_to(9), spans[1] + s.edge(17), s.edge(least=2)), s.turn(*KINDS)
    )
    return s.layer("depthwise_conv2d", x, (1, *taps, x.shape[3] * s.pick(1, 1, 1, 2)), **options)


@family(4, more=lambda target: [(target.shuffles_bytes or target.wide_shuffles) and "ring of nine bits"])
def nine_bit_depthwise(s):
    """Less their zero point, the weights reach 254, -255 and, which two bytes do not hold, 255."""
    taps, zero = s.turn(((3, 3), 1), ((5, 7), 255), ((3, 2), 0), ((4, 3), 90))
    x = s.fed((1, s.up_to(15, 9), s.up_to(20, 13), s.edge(least=7)), "uint8")
    values = s.random.choice([0, 255, 254, 1, 77], (1, *taps, x.shape[3]))
    weights = s.b.constant(values, "uint8", scale=1 / 900, zero_point=zero)
    options = s.pick({"stride": 1}, {"stride": 2}, {"dilation": 2})
    return s.b.depthwise_conv2d(x, weights, **options, **s.form("uint8", 9.0))


@family(8, "stencil", "stencil in blocks", "turned stencil")
def float_depthwise(s):
    """On the caller's own array, with padding on any side, and with strips that overlap."""
    taps, spans, options = window_options(s)
    rows, columns, channels = spans[0] + s.up_to(9), spans[1] + s.edge(33), s.edge(33, 2)
    if s.number > 5:
        taps, options = (3, 3), {"padding": "SAME"}
        rows, columns, channels = s.turn((3, 16, 624), (30, 3, 11))
    x = s.fed((s.pick(1, 2), rows, columns, channels), "float32")
    return s.layer("depthwise_conv2d", x, (1, *taps, channels), **options)


@family(3, "stencil along rows")
def widely_dilated(s):
    x = s.fed((1, s.up_to(33, 20), s.up_to(40, 20), s.edge(65, 15)), "float32")
    return s.layer("depthwise_conv2d", x, (1, 3, 3, x.shape[3]), dilation=s.turn(7, 12, 18), padding="SAME")


@family(4, "turned ring", "one-row ring")
def signal(s):
    """One column or one row."""
    order = s.turn(1, 1, -1)
    x = s.fed((1, *(20 + s.edge(), s.pick(1, 1, 2))[::order], s.edge(least=2)), s.turn(*KINDS))
    options = {"stride": (s.up_to(3), 1)[::order], "dilation": (s.up_to(2), 1)[::order]}
    return s.layer("depthwise_conv2d", x, (1, *(s.up_to(9), 1)[::order], x.shape[3]), **options)


@family(8, "fused", more=byte_ring)
def bottleneck(s):
    (taps, spans, options), kind = window_options(s), s.turn(*KINDS)
    x = s.fed((s.pick(1, 1, 2), spans[0] + s.up_to(12), spans[1] + s.edge(25), s.edge(25)), kind)
    wide, first = s.edge(least=15) * s.pick(1, 2), s.pick((1, 1), (1, 1), (3, 3))
    y = s.layer("conv2d", x, (wide, *first, x.shape[3]))
    y = s.layer("depthwise_conv2d", y, (1, *taps, wide), **options)
    y = s.layer("conv2d", y, (x.shape[3], 1, 1, wide))
    return s.b.add(x, y, **s.form(kind, 6)) if y.shape == x.shape else y


@family(3, "split", "band")
def large(s):
    """Enough work to cut into tasks."""
    kind = s.turn("float32", "int8", "uint8")
    x = s.fed((1, 60 + s.up_to(9), 60 + s.up_to(9), s.pick(16, 17, 24)), kind)
    y = s.layer("conv2d", x, (96, 1, 1, x.shape[3]))
    y = s.layer("conv2d", y, (s.pick(32, 33), 1, 1, 96))
    y = s.layer("depthwise_conv2d", y, (1, 3, 3, y.shape[3]), stride=s.pick(1, 2))
    return s.b.max_pool2d(s.layer("conv2d", y, (24, 1, 1, y.shape[3])), 2)


@family(6, "run-time weights", "shorts")
def matmul(s):
    kind, batch = s.turn("int8", "int8", "float32", "int8", "float32", "int16"), s.pick((), (2,), (2, 3))
    rows, depth, count = s.edge(33, 4), 2 * s.edge(24) + s.number % 2, s.edge(least=7)
    turns = {"adj_x": s.chance(0.3), "adj_y": s.chance()}
    x = s.fed((*batch, *(rows, depth)[:: 1 - 2 * turns["adj_x"]]), kind)
    y = s.fed((*s.pick((), batch), *(depth, count)[:: 1 - 2 * turns["adj_y"]]), kind)
    return s.b.matmul(x, y, **turns, **s.form(kind, 6 * depth))


@family(4, "quantize_row")
def dynamic_range(s):
    if s.number % 2:
        x = s.fed((2, s.edge(9, 3), s.edge(17, 3), s.edge(33)), "float32")
        return s.layer("conv2d", x, (s.edge(), *s.window(), x.shape[3]), dynamic_range=True)
    x = s.fed((s.edge(17), s.edge() * 2), "float32")
    return s.layer("fully_connected", x, (s.edge(), x.shape[1]), dynamic_range=True)


@family(4)
def transposed_convolution(s):
    x = s.fed((1, s.edge(9), s.edge(17), s.edge(17)), s.turn(*KINDS))
    shape = (s.edge(17), s.up_to(4), s.up_to(5), x.shape[3])
    return s.layer("transpose_conv2d", x, shape, **s.geometry(dilates=False))


@family(6, "look_up", "tabulated")
def tables(s):
    kind = s.turn("int8", "uint8", "int16")
    x = s.fed((s.edge(9, 2), s.edge() * s.pick(1, 9)), kind)
    x = s.layer("fully_connected", x, (s.edge(), x.shape[1])) if s.chance() else x
    name = s.pick("GELU", "ELU", "SIN")
    y = s.b.multiply(x, s.b.sigmoid(x), **s.form(kind)) if s.chance() else s.b.node(name, x, **s.form(kind))
    return s.layer("fully_connected", y, (s.edge(), y.shape[1])) if s.chance(0.3) else y


@family(6)
def requantizing(s):
    """Between all the types, at scales where results lie on ties, or far outside int32."""
    shape = (s.edge(9), s.edge())
    x, kind = s.fed(shape, s.turn(*KINDS)), s.pick("int8", "uint8", "int16")
    form = {**s.form(kind), "scale": (x.scale or 1) * s.turn(2, 1e-9, 0.37)}
    y = s.b.quantize(x, **form)
    other = s.fed(s.pick(shape, shape[1:], (shape[0], 1)), kind)
    return [y, s.b.node(s.pick("ADD", "SUB", "MUL"), y, other, **s.form(kind, s.pick(3, 1e-8)))]


@family(8, "reduced down", "reduced along")
def reductions(s):
    kind = s.turn(*KINDS)
    x = s.fed((s.edge(5), s.edge(17), s.edge(least=15) * s.pick(1, 3)), kind)
    axes = s.turn([1], [2], [0, 1], [1, 2], [2], [0], [0, 2])
    count = math.prod(x.shape[axis] for axis in axes)
    return [
        s.b.node(s.pick("REDUCE_MAX", "REDUCE_MIN"), x, axes),
        s.pick(s.b.mean(x, axes, **s.form(kind)), s.b.sum(x, axes, **s.form(kind, 2 * count))),
        s.pick(s.b.node(s.pick("ARG_MAX", "ARG_MIN"), x, axes[-1], dtype="int32"), s.b.softmax(x)),
    ]


@family(4, "average")
def pools(s):
    x = s.fed((1, 5 + s.edge(9), 7 + s.edge(17), s.edge() * s.pick(1, 2)), s.turn(*KINDS))
    return [pool(x, s.window(), **s.geometry(dilates=False)) for pool in (s.b.max_pool2d, s.b.average_pool2d)]


@family(4)
def wide_pools(s):
    """Windows that overlap enough to be taken one axis at a time."""
    x = s.fed((s.pick(1, 2), 14 + s.up_to(5), 9 + s.edge(17), s.edge(33)), s.turn(*KINDS))
    options = {"stride": s.pick(1, (1, 2)), "padding": s.pick("SAME", "VALID")}
    return s.b.max_pool2d(x, (s.pick(5, 9), s.pick(5, 8)), **options)


@family(6)
def interleaving(s):
    """Two to four planes become the last axis, as in a channel shuffle or a channels-first input."""
    x = s.fed((s.pick(1, 3), s.turn(2, 3, 4), s.edge(least=17)), s.turn(*KINDS))
    return s.b.transpose(x, (0, 2, 1))


@family(3, "leaky")
def scales_and_slopes(s):
    """A depthwise filter of one tap and a PReLU are last steps of the convolution before them."""
    x, count = s.fed((1, 5, s.edge(17), s.edge(17)), "float32"), s.edge(33, 7)
    y = s.layer("conv2d", x, (count, 1, 1, x.shape[3]), activation=None)
    y = s.b.node("PRELU", y, np.float32(s.random.standard_normal(count)))
    return s.layer("depthwise_conv2d", y, (1, 1, 1, count))


@family(4, "transposed blocks")
def transposes(s):
    x = s.fed((s.edge(5), s.edge(least=16), s.edge(least=16)), s.turn(*KINDS))
    narrow = s.fed((s.edge(least=16), s.up_to(5, 2)), x.dtype.name)
    return [s.b.transpose(x, s.pick([0, 2, 1], [2, 0, 1], [2, 1, 0])), s.b.transpose(narrow, [1, 0])]


@family(6, "transposed lines")
def narrow_transposes(s):
    x = s.fed((s.pick(1, 2), s.pick(64, 65, 127, 200), s.edge(least=16)), s.turn("int8", "uint8", "int16"))
    return s.b.transpose(x, s.pick([0, 2, 1], [2, 0, 1]))


@family(4, "gather", "checked")
def gathers(s):
    x, axis = s.fed((s.edge(9, 2), s.edge(17, 2), s.edge(33, 2)), s.turn(*KINDS)), s.up_to(2, 0)
    indices = s.b.input(f"below {x.shape[axis]}", (s.edge(33),), s.pick("int32", "int64"))
    constant = s.random.integers(0, x.shape[axis], s.edge(33), np.int32)
    return [s.b.gather(x, indices, axis), s.b.gather(x, constant, axis)]


@family(4, "gather")
def resizes(s):
    x = s.fed((1, s.edge(9, 2), s.edge(9, 2), s.edge(33)), s.turn(*KINDS))
    options = s.pick({}, {"align_corners": True}, {"half_pixel_centers": False})
    y = s.b.resize(x, (s.edge(17), s.edge(33)), "bilinear", **options)
    ranked = s.b.argmax(y) if x.quantized and s.chance() else y
    return [ranked, s.b.resize(x, (s.edge(17), s.edge(33)), "nearest", **options)]


@family(4, "run-time weights")
def spectra(s):
    length = s.turn(s.pick(64, 256, 400), s.pick(45, 63, 225), s.pick(2, 6, 30, 98), s.pick(1, 7, 31))
    x = s.fed((s.edge(9), 1, max(length + s.pick(0, 0, -3, 5), 1)), "float32")
    return s.b.node("RFFT2D", x, [1, length], dtype="complex64")
