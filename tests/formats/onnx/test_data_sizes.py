"""Places and lengths that come from the data, whose differences are not greatest at the capacities."""

import os

import numpy as np
import pytest

import atoll
from tests.cpu.harness import NATIVE, Trial, assert_identical
from tests.formats.onnx.support import assert_as_peer, floats, parsed, peer
from tests.passes.test_bounding import FIRST_SEED
from tests.passes.varying import run_unkindly

ROWS = 100
NUMBERS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "back": -1,
    "four": 4,
    "eight": 8,
    "all": ROWS,
    "far": 2**63 - 1,
    "near": -(2**62),
}
CONSTANTS = {name: np.int64([value]) for name, value in NUMBERS.items()} | {
    "step": np.int64(1),
    "axis": np.int64(0),
    "unit": np.float32([1]),
    "column": np.int64([-1, 1]),
    "thumbnail": np.int64([1, 1, 6, 6]),
    "block": np.int64([2, 16]),
    "filters": floats(3, 4, 70) / 9,
}
PART = "p = Slice (x, a, b, zero) "
HEAD = "p = Slice (x, zero, a, zero) "
UP_TO = "p = Slice (x, zero, b, zero) "
PLACES = "i = Squeeze (a) j = Squeeze (b) r = Range (i, j, step) "
BODIES = {
    "between": "y = Slice (x, a, b, zero)",
    "from": "y = Slice (x, a, far, zero)",
    "last": "n = Neg (a) y = Slice (x, n, far, zero)",
    "trimmed": "n = Neg (a) y = Slice (x, a, n, zero)",
    "window": "e = Add (a, eight) y = Slice (x, a, e, zero)",
    "window that ends": "s = Sub (b, eight) y = Slice (x, s, b, zero)",
    "clipped window": "e = Add (a, eight) f = Min (e, all) y = Slice (x, a, f, zero)",
    "by floats": "f = Cast <to = 1> (a) g = Add (f, unit) e = Cast <to = 7> (g) y = Slice (x, a, e, zero)",
    "every other": "y = Slice (x, a, b, zero, two)",
    "backwards": "y = Slice (x, b, a, zero, back)",
    "crop": "s = Concat <axis = 0> (a, one) e = Concat <axis = 0> (b, a) y = Slice (x, s, e)",
    "two of a length": PART + "d = Sub (b, a) q = Slice (x, zero, d, zero) y = Mul (p, q)",
    "cut out": HEAD + "q = Slice (x, b, far, zero) y = Concat <axis = 0> (p, q)",
    "rolled": HEAD + "q = Slice (x, a, far, zero) r = Concat <axis = 0> (q, p) y = Add (r, x)",
    "gathered too": PART + PLACES + "q = Gather (x, r) y = Add (p, q)",
    "assigned": PART + PLACES + "h = Shape (p) c = Reshape (r, column) k = Expand (c, h) n = Neg (p) "
    "y = ScatterElements (x, k, n)",
    "padded": HEAD + "r = Sub (all, a) s = Concat <axis = 0> (zero, zero, r, zero) y = Pad (p, s)",
    "filled": "r = Sub (b, a) s = Concat <axis = 0> (r, two) y = ConstantOfShape (s)",
    "tiled": "r = Sub (b, a) s = Concat <axis = 0> (r, one) y = Tile (x, s)",
    "best": "r = Sub (b, a) y, i = TopK <axis = 0> (x, r)",
    "summed": PART + "y = ReduceSum (p, zero)",
    "resized": PART
    + 'u = Unsqueeze (p, zero) v = Unsqueeze (u, zero) y = Resize <mode = "linear"> (v, , , thumbnail)',
    "long filter": UP_TO + "q = Transpose (p) u = Unsqueeze (q, zero) y = Conv (u, filters)",
    "fixed shape": PART + "y = Reshape (p, block)",
    "fixed partner": UP_TO + "y = Add (p, x)",
}
QUICK = ("between", "window")
# Mostly shrinking, so that stale data would show, and then what a first program presumes never comes.
SPANS = [(3, 11), (0, ROWS), (20, 95), (92, ROWS), (95, 99), (7, 7), (1, 2), (9, 4), (-13, -5), (2, 10)]


def check(body, rows, *fallback):
    """Gives how many runs ONNX Runtime took."""
    model = parsed(f"g (float[{rows}, 4] x, int64[1] a, int64[1] b) => (y) {{ {body} }}", **CONSTANTS)
    session, count, trial = peer(model), 0, None
    for number, (start, stop) in enumerate(SPANS):
        length = ROWS - number % 3 * (rows == "n")
        feed = {"x": floats(length, 4), "a": np.int64([start]), "b": np.int64([stop])}
        try:
            wanted = session.run(None, feed)
        except Exception:
            continue
        trial = trial or Trial(
            model.SerializeToString(), NATIVE[0], *fallback, input_shapes={"x": (length, 4)}
        )
        assert_identical(run_unkindly(trial, list(feed.values())), wanted, 1e-4)
        count += 1
    return count


@pytest.mark.parametrize("rows", [ROWS, pytest.param("n", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in BODIES]
)
def test_it_stays_in_generated_code(name, rows):
    assert check(BODIES[name], rows) >= 2


def test_the_fixed_sizes_of_an_expansion_take_no_room():
    body = "w = Concat <axis = 0> (a, back, back) q = Equal (w, back) z = Where (q, one, w) y = Expand (x, z)"
    model = parsed(f"g (float[1, 5, 4] x, int64[1] a) => (y) {{ {body} }}", **CONSTANTS)
    feeds = [{"x": floats(1, 5, 4), "a": np.int64([count])} for count in (9, 0, 70)]
    net = assert_as_peer(model, *feeds, devices=["cpu"])
    assert len(net._opened().latest().plan.bounds.capacities) == 2  # Its wariness, and the count.


@pytest.mark.slow
def test_an_index_is_blamed_only_if_the_exact_shapes_refuse_it():
    """The loop's last window passes the edge, so a first program sums rows that are not there."""
    body = """y = Loop <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) { d = Identity (c)
        j = Mul (i, eight) e = Add (j, eight) p = Slice (x, j, e, zero) k = Shape <end = 1> (p)
        m = Add (j, k) n = Sub (m, a) r = Gather (table, n) t = Add (s, r) }> (turns, , unit)"""
    model = parsed(
        f"g (float[{ROWS}, 4] x, int64[1] a, int64 turns) => (y) {{ {body} }}",
        table=floats(ROWS),
        **CONSTANTS,
    )
    feed = {"x": floats(ROWS, 4), "a": np.int64([1]), "turns": np.array(13)}
    net = assert_as_peer(model, feed)
    with pytest.raises(atoll.InputError, match="out of range"):
        net.run(*(feed | {"a": np.int64([0])}).values())


def random_body(seed):
    """Rows are cut, joined and mixed, at places that follow from the data and from earlier lengths."""
    random, lines, places, values = np.random.default_rng(seed), [], ["a", "b", "a", "b"], ["x"]

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def node(text):
        lines.append(f"t{len(lines)} = {text}")
        return f"t{len(lines) - 1}"

    def place():
        name, other = (
            pick("Add", "Sub", "Min", "Max", "Mod", "Neg", "", "", ""),
            pick(*places, "eight", "all"),
        )
        if name:
            other = {"Neg": "", "Mod": ", eight"}.get(name, f", {other}")
            places.append(node(f"{name} ({pick(*places)}{other})"))
        return places[-1] if name else pick(*places)

    def counts(before, count, after):
        return node(f"Concat <axis = 0> ({before}{node(f'Max ({count}, zero)')}{after})")

    def window(x):
        start = place()
        return f"Slice ({x}, {start}, {node(f'Add ({start}, eight)')}, zero)"

    def filled(x):
        shape = counts("", place(), ", four")
        return f"Concat <axis = 0> ({node(f'ConstantOfShape ({shape})')}, {x})"

    def attended(x):
        scores = node(f"MatMul ({x}, {node(f'Transpose ({(other := pick(*values))})')})")
        return f"MatMul ({node(f'Tanh ({scores})')}, {other})"

    layers = [
        lambda x: f"Slice ({x}, {place()}, {place()}, zero, {pick('one', 'one', 'two', 'back')})",
        lambda x: f"Slice ({x}, {pick(f'zero, {place()}', f'{place()}, far')}, zero)",
        lambda x: f"Concat <axis = 0> ({x}, {pick(*values)})",
        lambda x: f"Pad ({x}, {counts('zero, zero, ', place(), ', zero')})",
        lambda x: f"Pad ({x}, {counts('', place(), ', zero, one, zero')})",
        lambda x: f"Add ({x}, {node(f'ReduceSum ({pick(*values)}, zero)')})",
        lambda x: f"Add ({x}, {node(f'Slice ({x}, back, near, zero, back)')})",
        lambda x: f"CumSum ({x}, axis)",
        filled,
        window,
        attended,
    ]
    for _ in range(4):
        values.append(node(pick(*layers)(values[-1])))
        places.append(node(f"Shape <end = 1> ({values[-1]})"))
    return " ".join([*lines, f"y = Identity ({values[-1]})"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + int(os.environ.get("ATOLL_FUZZ_MODELS", 6))))
def test_random_models(seed):
    assert check(random_body(seed), "n" if seed % 2 else ROWS, "reference")
