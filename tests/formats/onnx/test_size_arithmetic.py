"""However a model works out a size from its input's, the result needs no room and no program of its own."""

import numpy as np
import pytest

from atoll.graph.sizes import Size
from tests.formats.onnx.support import assert_as_peer, floats, parsed
from tests.passes.varying import open_instances

NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "back": -1, "near": -(2**62)}
CONSTANTS = {name: np.int64([value]) for name, value in NUMBERS.items()} | {
    "pairs": np.int64([-1, 2]),
    "rest": np.zeros(4, np.int64),
    "seven": np.float32(7),
    "half": np.float32(0.5),
    "more": np.float32(1.5),
    "tenth": np.float32(0.1),
    "filters": floats(2, 2, 3),
}
LENGTH = "n = Shape <start = 2> (x)  f = Cast <to = 1> (n) "
ROUNDINGS = {
    "up": "q = Div(f, seven)  r = Ceil(q)",
    "down": "q = Div(f, more)  r = Floor(q)",
    "towards zero": "r = Mul(more, f)",
    "to the nearest": "q = Div(f, seven)  p = Add(q, half)  r = Floor(p)",
    "up from a difference": "q = Mul(f, half)  p = Sub(q, half)  r = Ceil(p)",
}
PAD = """c = Concat <axis = 0> (two, m, rest)  a = Reshape(c, pairs)  b = Slice(a, back, near, zero, back)
    t = Transpose(b)  margins = Reshape(t, back)  padded = Pad <mode = "{}"> (x, margins)
    y = Conv(padded, filters)"""
HALVED = "Conv <strides = [2], pads = [1, 1]>"
RESHAPES = {
    "strides in a row": f"""a = {HALVED} (x, filters)  b = {HALVED} (a, filters)  s = Add(n, three)
        m = Div(s, four)  shape = Concat <axis = 0> (back, m)  y = Reshape(b, shape)""",
    "a range as long": """a = Conv(x, filters)  k = Shape <start = 2> (a)  l = Squeeze(k)  o = Squeeze(zero)
        i = Squeeze(one)  r = Range(o, l, i)  g = Gather <axis = 2> (a, r)
        shape = Concat <axis = 0> (back, k)  y = Reshape(g, shape)""",
    "patches": """q = Mul(f, half)  r = Ceil(q)  m = Cast <to = 7> (r)  rows = Mul(m, two)
        shape = Concat <axis = 0> (rows, two)  y = Reshape(x, shape)""",
}


def plan_at(text, lengths, *other_inputs):
    ports = ", int64[1] m" * bool(other_inputs)
    model = parsed(f"g (float[1, 2, length] x{ports}) => (y) {{ {LENGTH} {text} }}", **CONSTANTS)
    feeds = [{"x": floats(1, 2, length)} for length in lengths]
    feeds = [feed | {"m": np.int64([m])} for feed, m in zip(feeds, other_inputs, strict=False)] or feeds
    net = assert_as_peer(model, *feeds, devices=["cpu"], input_shapes={"x": (1, 2, lengths[0])}, cache=False)
    [instance] = open_instances(net)
    assert len(net._variants()._kept) == 1
    return instance.latest().plan


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_rounded_quotient_is_no_size_from_the_data(name):
    text = f"{ROUNDINGS[name]}  m = Cast <to = 7> (r)  y = ConstantOfShape(m)"
    assert not plan_at(text, range(64, 6, -1)).bounds.room


@pytest.mark.slow
def test_a_product_that_float32_rounds_is_left_to_the_run():
    assert plan_at(
        "r = Mul(f, tenth)  m = Cast <to = 7> (r)  y = ConstantOfShape(m)", range(64, 9, -1)
    ).bounds.room


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_pad_to_whole_strides_may_add_nothing(mode):
    text = "q = Div(f, seven)  r = Ceil(q)  w = Mul(r, seven)  e = Sub(w, f)  m = Cast <to = 7> (e) "
    assert not plan_at(text + PAD.format(mode), [20, 30, 21, 64, 63, 9]).bounds.room


@pytest.mark.slow
def test_one_margin_from_the_data_leaves_the_others_fixed():
    assert len(plan_at(PAD.format("constant"), [20, 30, 21], 5, 0, 40).bounds.room) == 2  # With its wariness.


@pytest.mark.slow
@pytest.mark.parametrize("name", RESHAPES)
def test_a_size_that_is_reached_in_two_ways_is_one(name):
    plan = plan_at(RESHAPES[name], [20, 30, 64, 22, 6])
    assert not plan.bounds.room
    assert plan[0].operators.count("GATHER") == (name == "a range as long")


@pytest.mark.slow
def test_the_last_part_of_a_split_may_be_as_long_as_the_others():
    plan_at("a, b, y = Split <axis = 2, num_outputs = 3> (x)", [20, 30, 64, 63, 62, 9])


def test_quotients_in_a_row_are_one():
    n = Size.symbol(0, 1, 1000)
    assert ((n + 3) // 4 + 1) // 2 == (n + 7) // 8
    assert (((n - 10) // 5 + 1) - 3) // 2 + 1 == (n - 10) // 10
