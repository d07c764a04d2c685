import math

import numpy as np
import pytest

import atoll
from atoll.passes.order import specialise
from tests.passes.support import checked_passes, launches
from tests.running import assert_same, noise, on_defaults, on_reference, operators_of

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Network:
    """Layers on channels-last images, or on channels-first ones as converters write them."""

    def __init__(self, first):
        self.b, self.first, self.random = atoll.Builder(), first, np.random.default_rng(0)
        self.channel, self.height, self.width = (1, 2, 3) if first else (3, 1, 2)

    def enter(self, x):
        return self.b.transpose(x, FIRST) if self.first else x

    def leave(self, x):
        return self.b.transpose(x, LAST) if self.first else x

    def listed(self, batch, height, width, channel):
        return [batch, channel, height, width] if self.first else [batch, height, width, channel]

    def by_channel(self, x):
        values = self.random.uniform(0.5, 1, x.shape[self.channel])
        return values[:, None, None] if self.first else values

    def conv(self, x, channels, size=1, **options):
        weights = self.random.normal(0, 0.2, (channels, size, size, x.shape[self.channel]))
        return self.enter(self.b.conv2d(self.leave(x), weights, **options))

    def residual(self, x):
        return self.b.relu(self.b.add(x, self.conv(self.b.node("PRELU", x, self.by_channel(x)), 16, 3)))

    def excitation(self, x):
        pooled = self.b.mean(x, (self.height, self.width), keep_dims=True)
        return self.b.multiply(x, self.b.sigmoid(self.conv(self.b.relu(self.conv(pooled, 4)), 16)))

    def split(self, x):
        a, b = self.b.split(x, 2, self.channel)
        return self.b.concatenate([a, b, self.conv(b, 8, 3)], self.channel)

    def pad(self, x):
        padded = self.b.pad(x, self.listed((0, 0), (1, 1), (2, 0), (0, 0)))
        return self.enter(
            self.b.depthwise_conv2d(self.leave(padded), np.ones((1, 3, 3, 16)), padding="VALID")
        )

    def focus(self, x):
        def every_other(row, column):
            begins, strides = self.listed(0, row, column, 0), self.listed(1, 2, 2, 1)
            return self.b.node("STRIDED_SLICE", x, begins, list(x.shape), strides)

        return self.b.concatenate([every_other(*at) for at in np.ndindex(2, 2)], self.channel)

    def normalize(self, x):
        centred = self.b.subtract(x, self.b.mean(x, self.channel, keep_dims=True))
        variance = self.b.mean(self.b.multiply(centred, centred), self.channel, keep_dims=True)
        return self.b.multiply(centred, self.b.node("RSQRT", variance))

    def softmax(self, x):
        return self.enter(self.b.softmax(self.leave(x)))

    def resize(self, x):
        return self.b.add(x, self.enter(self.b.resize(self.b.max_pool2d(self.leave(x), 2), (12, 10))))

    def build(self, layer):
        x = self.conv(self.enter(self.b.input("x", (2, 12, 10, 3))), 16, 3)
        return self.b.build(self.leave(self.conv(getattr(self, layer)(x), 8)))


@pytest.mark.parametrize(
    "layer", ["residual", "excitation", "split", "pad", "focus", "normalize", "softmax", "resize"]
)
def test_a_channels_first_network_has_the_launches_of_its_twin(layer):
    graph = Network(first=True).build(layer)
    assert "TRANSPOSE" not in operators_of(checked_passes(graph))
    assert launches(graph) == launches(Network(first=False).build(layer))


def test_a_flattened_image_is_not_turned():
    net = Network(first=True)
    image = net.b.relu(net.conv(net.enter(net.b.input("x", (2, 5, 4, 3))), 6))
    y = net.b.fully_connected(net.b.reshape(image, (2, -1)), net.random.normal(size=(7, 120)))
    assert "TRANSPOSE" not in operators_of(checked_passes(net.b.build(y)))


def convolve_1d(b, x, channels):
    rows = b.transpose(b.node("EXPAND_DIMS", x, 2), LAST)
    y = b.transpose(b.conv2d(rows, np.ones((channels, 1, 3, x.shape[1]))), FIRST)
    return b.node("SQUEEZE", y, squeeze_dims=(2,))


def transposed(graph):
    return [node.input(0).shape for node in graph.nodes if node.operator == "TRANSPOSE"]


def test_sequences_are_turned_only_where_they_come_and_go():
    b = atoll.Builder()
    x = b.input("x", (1, 8, 20))
    for _ in range(3):
        x = b.add(x, convolve_1d(b, b.tanh(x), 8))
    assert len(transposed(checked_passes(b.build(x)))) == 2


def test_heads_are_joined_before_they_are_turned():
    net = Network(first=True)
    x = net.enter(net.b.input("x", (1, 8, 8, 4)))
    heads = [net.b.reshape(net.conv(x, 6, stride=stride), (1, 6, -1)) for stride in (1, 2, 4)]
    assert transposed(checked_passes(net.b.build(net.b.concatenate(heads, 2)))) == [(1, 84, 6)]


def test_a_transpose_stays_where_it_is_cheapest():
    b = atoll.Builder()
    small, large = b.input("small", (3, 4)), b.input("large", (50, 4, 3))
    graph = b.build(b.add(large, b.relu(b.transpose(small, (1, 0)))))
    assert transposed(checked_passes(graph)) == [(3, 4)]


def test_a_branch_is_arranged_too():
    net, b = Network(first=True), atoll.Builder()
    branch = net.build("residual")
    condition, x = b.input("condition", (), "bool"), b.input("x", branch.inputs[0].shape)
    graph = b.build(b.node("IF", condition, x, then_subgraph=branch, else_subgraph=branch))
    [node] = specialise(graph).nodes
    assert [transposed(each) for each in node.subgraphs] == [[], []]
    inputs = [np.True_, *noise(branch)]
    assert_same(on_reference(graph).run(*inputs), on_reference(branch).run(inputs[1]))


class Tangle:
    """A random graph of moves, formulas and reductions, with transposes all through it."""

    def __init__(self, seed):
        self.random, self.b = np.random.default_rng(seed), atoll.Builder()
        self.like = {"dtype": "int8", "scale": 0.05, "zero_point": 3} if seed % 2 else {"dtype": "float32"}
        self.result = self.like if seed % 2 else {}
        tensors = [self.b.input("x", self.random.choice([1, 2, 3, 4, 6], self.pick(2, 3, 4, 4)), **self.like)]
        while len(tensors) < 14:
            x = tensors[-1] if self.random.random() < 0.7 else self.pick(*tensors)
            try:
                y = self.step(x, self.pick(*tensors))
            except atoll.ModelError:
                continue
            tensors += [y] if y.rank and 0 < y.size < 3000 else []
        self.graph = self.b.build([tensors[-1], *(t for t in tensors[1:-1] if self.random.random() < 0.1)])

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def step(self, x, other):
        b, pick, random = self.b, self.pick, self.random
        axis, order = int(random.integers(-x.rank, x.rank)), random.permutation(x.rank).tolist()
        counts = random.integers(0, 2, x.rank)
        masks = {name: int(random.integers(2**x.rank)) for name in ("begin_mask", "shrink_axis_mask")}
        count = int(random.integers(x.rank)) + 1
        shape = [pick(1, size) for size in x.shape[axis:]]
        depth = math.prod(x.shape[axis:])
        factors = [pick(1, 2, 3, depth), -1, 1]
        return pick(
            *[lambda: b.transpose(x, order)] * 8,
            lambda: b.add(x, other, **self.result),
            lambda: b.multiply(b.constant(random.normal(size=shape), **self.like), x, **self.result),
            lambda: b.subtract(x, b.mean(x, axis, keep_dims=pick(True, False)), **self.result),
            lambda: b.node("REDUCE_MAX", x, order[:2], keep_dims=pick(True, False)),
            lambda: b.reshape(x, [*x.shape[:axis], *random.permutation(factors)[: pick(2, 3)]]),
            lambda: b.reshape(x, [-1, *x.shape[axis:]]),
            lambda: b.concatenate([x, pick(x, other)], axis),
            lambda: b.node("PACK", x, pick(x, other), axis=axis),
            lambda: pick(*b.split(x, 2, axis)),
            lambda: pick(*b.several("SPLIT_V", x, [1, -1], axis, num_splits=2)),
            lambda: pick(*b.several("UNPACK", x, axis=axis, num=x.shape[axis])),
            lambda: b.pad(x, random.integers(0, 2, (x.rank, 2)), pick("CONSTANT", "SYMMETRIC"), pick(0, 1)),
            lambda: b.node("SLICE", x, counts, [-1] * x.rank),
            lambda: b.node("STRIDED_SLICE", x, counts[:count], [5] * count, counts[:count] + 1, **masks),
            lambda: b.node("TILE", x, counts + 1),
            lambda: b.node("BROADCAST_TO", x, [2, *(size if size > 1 else 3 for size in x.shape)]),
            lambda: b.node("REVERSE_V2", x, [axis]),
            lambda: b.node("CUMSUM", x, axis),
            lambda: b.gather(x, pick(0, [1, 0, 1]), axis),
            lambda: b.gather(x, b.argmax(x, axis), axis),
            lambda: b.fully_connected(
                b.reshape(x, (-1, depth)), random.normal(size=(3, depth)), **self.result
            ),
            lambda: b.softmax(x, **self.result),
            lambda: b.max_pool2d(x, 2, stride=1, padding="SAME"),
        )()


def test_random_graphs_keep_their_results_and_lose_transposes():
    before = after = 0
    for seed in range(200):
        graph = Tangle(seed).graph
        before, after = before + len(transposed(graph)), after + len(transposed(checked_passes(graph, seed)))
    assert after < before * 0.6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_in_generated_code(seed):
    graph = Tangle(seed).graph
    assert_same(on_defaults(graph).run(*noise(graph)), on_reference(graph).run(*noise(graph)), 1e-4)
