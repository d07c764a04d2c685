"""RNN, GRU and LSTM. The inputs' share of the gates is one product for all steps, and the rest a scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import MICROSOFT, maps
from atoll.formats.onnx.mappings import elementwise, quantized
from atoll.formats.onnx.mappings.products import dense
from atoll.formats.onnx.repeats import repeat
from atoll.formats.onnx.values import Traced, stack
from atoll.operators import require

Direction = Literal["forward", "reverse", "bidirectional"]
Floats = tuple[float, ...]
Activation = Callable[[Traced], Traced]
# From the inputs' share of the gates, the states, the shared values and the activations, to the new states.
Cell = Callable[[Traced, list[Traced], list[Traced], list[Activation]], list[Traced]]

# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Traced], Floats]] = {
    "relu": (lambda x: x.apply("RELU"), ()),
    "tanh": (Traced.tanh, ()),
    "sigmoid": (Traced.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (elementwise.softplus, ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * (beta * x).tanh(), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: elementwise.hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda alpha, x: elementwise.leaky_relu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: elementwise.thresholded_relu(x, alpha=alpha), (1.0,)),
    "elu": (lambda alpha, x: elementwise.elu(x, alpha=alpha), (1.0,)),
}


def activations_of(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    given = iter(alphas), iter(betas)
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"atoll does not have the activation {name!r:.80}")
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, *(next(each, usual) for each, usual in zip(given, defaults, strict=False)))


def _clipped(x: Traced, clip: float | None) -> Traced:
    return x if clip is None else x.clip(-clip, clip)


def _run(
    cell: Cell,
    prepare: Callable[[int], tuple[Traced, list[Traced]]],
    size: int,
    lengths: Traced | None,
    initial: Sequence[Traced | None],
    functions: list[Activation],
    direction: Direction,
    layout: bool,
) -> list[Traced]:
    """`prepare` gives one direction's shares of the gates, as [time, batch, gate], and its shared values."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    count, results = len(functions) // len(ways), []

    def step(
        own: list[Activation], rows: list[Traced], states: list[Traced], shared: list[Traced]
    ) -> tuple[Traced, list[Traced]]:
        after = cell(rows[0], states, shared, own)
        if len(rows) == 1:
            return after[0], after
        return rows[1].choose(after[0], 0), [
            rows[1].choose(*pair) for pair in zip(after, states, strict=True)
        ]

    for way, reverse in enumerate(ways):
        gates, shared = prepare(way)
        steps, batch, _ = gates.shape
        states = [each.pick(int(layout), way) if each else gates.full([batch, size], 0) for each in initial]
        sequences = [gates]
        if lengths and not (isinstance(steps, int) and lengths.holds(steps)):
            sequences.append(gates.arange(steps).along(0, 3) < lengths.cast(np.int32).along(1, 3))
        own = functions[way * count : (way + 1) * count]
        rows, states = repeat(partial(step, own), sequences, states, shared, reverse)
        results.append([rows, *states])
    every, *last = zip(*results, strict=True)
    rows = stack(every, 1)
    return [rows.moveaxis(2, 0) if layout else rows, *(stack(each, int(layout)) for each in last)]


def _usual(names: tuple[str, ...], usual: tuple[str, ...], direction: Direction) -> tuple[str, ...]:
    every = usual * (2 if direction == "bidirectional" else 1)
    return names[: len(every)] or every


def _both_biases(bias: Traced | None, way: int) -> Traced | None:
    return bias and Traced.__add__(*bias.pick(0, way).parts(0, 2))


@maps("RNN")
def rnn(
    x: Traced,
    w: Traced,
    r: Traced,
    bias: Traced | None = None,
    lengths: Traced | None = None,
    hidden: Traced | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: bool = False,
) -> list[Traced]:
    def prepare(way: int) -> tuple[Traced, list[Traced]]:
        return dense(x.moveaxis(int(layout), 0), w.pick(0, way), _both_biases(bias, way)), [r.pick(0, way)]

    def cell(gates: Traced, states: list[Traced], shared: list[Traced], f: list[Activation]) -> list[Traced]:
        return [f[0](_clipped(gates + dense(states[0], shared[0]), clip))]

    functions = [
        *activations_of(_usual(activations, ("Tanh",), direction), activation_alpha, activation_beta)
    ]
    return _run(cell, prepare, r.shape[-1], lengths, [hidden], functions, direction, layout)


@maps("GRU")
def gru(
    x: Traced,
    w: Traced,
    r: Traced,
    bias: Traced | None = None,
    lengths: Traced | None = None,
    hidden: Traced | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: bool = False,
    linear_before_reset: bool = False,
) -> list[Traced]:
    size = r.shape[-1]

    def prepare(way: int) -> tuple[Traced, list[Traced]]:
        inputs, own = x.moveaxis(int(layout), 0), r.pick(0, way)
        if not linear_before_reset:
            gates = dense(inputs, w.pick(0, way), _both_biases(bias, way))
            return gates, [own.cut(0, 0, 2 * size), own.cut(0, 2 * size, size)]
        biases = bias.pick(0, way).parts(0, 2) if bias else []
        return dense(inputs, w.pick(0, way), *biases[:1]), [own, *biases[1:]]

    def cell(gates: Traced, states: list[Traced], shared: list[Traced], f: list[Activation]) -> list[Traced]:
        [before] = states
        own = dense(before, *shared) if linear_before_reset else dense(before, shared[0])
        keep, reset = f[0](_clipped(gates.cut(1, 0, 2 * size) + own.cut(1, 0, 2 * size), clip)).parts(1, 2)
        recalled = (
            reset * own.cut(1, 2 * size, size) if linear_before_reset else dense(reset * before, shared[1])
        )
        new = f[1](_clipped(gates.cut(1, 2 * size, size) + recalled, clip))
        return [(1 - keep) * new + keep * before]

    names = _usual(activations, ("Sigmoid", "Tanh"), direction)
    functions = [*activations_of(names, activation_alpha, activation_beta)]
    return _run(cell, prepare, size, lengths, [hidden], functions, direction, layout)


@maps("LSTM")
@maps("DynamicQuantizeLSTM", domain=MICROSOFT, types=(0, 0, 0))
def lstm(
    x: Traced,
    w: Traced,
    r: Traced,
    bias: Traced | None = None,
    lengths: Traced | None = None,
    hidden: Traced | None = None,
    memory: Traced | None = None,
    peepholes: Traced | None = None,
    w_scale: Traced | None = None,
    w_zero: Traced | None = None,
    r_scale: Traced | None = None,
    r_zero: Traced | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: bool = False,
    layout: bool = False,
) -> list[Traced]:
    """Quantized weights lie the other way round, with a column for each gate."""

    def prepare(way: int) -> tuple[Traced, list[Traced]]:
        inputs, offsets = x.moveaxis(int(layout), 0), _both_biases(bias, way)
        peeps = peepholes.pick(0, way).parts(0, 3) if peepholes else []
        if not (w_scale and w_zero and r_scale and r_zero):
            return dense(inputs, w.pick(0, way), offsets), [r.pick(0, way), *peeps]
        gates = quantized.dynamic_matmul(
            inputs, w.pick(0, way), w_scale.pick(0, way), w_zero.pick(0, way), offsets
        )
        own, zero = quantized.signed(r.pick(0, way).transpose(1, 0), r_zero.pick(0, way))
        return gates, [own.labelled(quantized.quantization(r_scale.pick(0, way), zero)), *peeps]

    def cell(gates: Traced, states: list[Traced], shared: list[Traced], f: list[Activation]) -> list[Traced]:
        (before, kept), (weights, *peeps) = states, shared
        admit, emit, retain, new = (gates + dense(before, weights)).parts(1, 4)
        if peeps:
            admit, retain = admit + peeps[0] * kept, retain + peeps[2] * kept
        admit = f[0](_clipped(admit, clip))
        retain = 1 - admit if input_forget else f[0](_clipped(retain, clip))
        kept = retain * kept + admit * f[1](_clipped(new, clip))
        return [f[0](_clipped(emit + peeps[1] * kept if peeps else emit, clip)) * f[2](kept), kept]

    names = _usual(activations, ("Sigmoid", "Tanh", "Tanh"), direction)
    functions, size = (
        [*activations_of(names, activation_alpha, activation_beta)],
        r.shape[1 if r_scale else 2],
    )
    return _run(cell, prepare, size, lengths, [hidden, memory], functions, direction, layout)
