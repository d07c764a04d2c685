"""What exporters write around sizes that vary runs in generated code, with one program for all sizes."""

import numpy as np
import pytest

import atoll
from tests.formats.onnx.support import REFERENCE, assert_as_peer, floats, parsed

NUMBERS = {"last": [-1], "far": [1 - 2**63], "first": [0], "both": [0, 1], "one": [1], "two": [2], "none": []}
NUMBERS |= {
    "eights": [1, 1, 8, 8],
    "zeros": [0] * 4,
    "all": [2**63 - 1],
    "zero": 0,
    "three": 3,
    "end": -1,
    "box": 2,
}
CONSTANTS = {name: np.int64(value) for name, value in NUMBERS.items()} | {
    "yes": np.True_,
    "row": floats(4),
    "level": np.float32(0.3),
    "scales": np.float32([1, 1, 1.5, 0.75]),
    "filters": floats(3, 2, 3, 3),
}
OF_ROWS = {
    "flip": "y = Slice(x, last, far, first, last)",
    "scan": """s, y = Scan <num_scan_inputs = 1, body = b (float[] a, float[] r) => (float[] c, float[] d) {
        c = Add(a, r)  d = Tanh(c) }> (row, x)""",
    "loop": """k = Size(x)  y = Loop <body = b (int64 i, bool c) => (bool d, float[] r) {
        d = Identity(c)  f = Cast <to = 1> (i)  r = Mul(x, f) }> (k, yes)""",
    "loop of numbers": """k = Size(x)  y = Loop <body = b (int64 i, bool c) => (bool d, float[] r) {
        d = Identity(c)  r = Cast <to = 1> (i) }> (k, yes)""",
    "list": """k = Size(x)  e = SequenceEmpty <dtype = 1> ()
        s = Loop <body = b (int64 i, bool c, seq(float[]) a) => (bool d, seq(float[]) o) {
            d = Identity(c)  f = Cast <to = 1> (i)  m = Mul(x, f)  o = SequenceInsert(a, m) }> (k, yes, e)
        y = ConcatFromSequence <axis = 1> (s)""",
    "pieces that differ in length": """k = Shape <end = 1> (x)  e = SequenceConstruct(x)
        s = Loop <body = b (int64 i, bool c, seq(float[]) a) => (bool d, seq(float[]) o) {
            d = Identity(c)  j = Unsqueeze(i, first)  m = Mod(j, two)  n = Add(m, one)
            p = Slice(x, first, n, one)  o = SequenceInsert(a, p) }> (k, yes, e)
        y = ConcatFromSequence <axis = -1> (s)""",
    **{
        f"rows that a branch keeps, {way}": """k = Shape <end = 1> (x)  e = SequenceEmpty()
        s = Loop <body = b (int64 i, bool c, seq(float[]) a) => (bool d, seq(float[]) o) {
            d = Identity(c)  r = Gather(x, i)  v = Gather(r, zero)  p = Less(v, level)  q = Greater(i, zero)
            w = And(p, q)  m = Unsqueeze(r, first)
            o = If(w) <then_branch = t () => (seq(float[]) u) { u = SequenceInsert(a, m) },
                else_branch = f () => (seq(float[]) z) { z = Identity(a) }> }> (k, yes, e)"""
        f" y = ConcatFromSequence <axis = 0, new_axis = {new}> (s)"
        for new, way in enumerate(["joined", "stacked"])
    },
    "suppression in a loop": """g = Gather <axis = 1> (x, zero)
        rest, y = Loop <body = b (int64 i, bool c, float[] a, float[] k) => (bool d, float[] o, float[] l) {
            h = Slice(a, first, one)  l = Concat <axis = 0> (k, h)  t = Slice(a, one, all)  s = Sub(t, h)
            m = Abs(s)  p = Greater(m, level)  o = Compress(t, p)  n = Size(o)  d = Greater(n, zero)
        }> ("", yes, g, row)""",
    "repeat_interleave": """k = Shape <end = 1> (x)  g = Gather <axis = 1> (x, zero)  h = Abs(g)
        v = Div(h, level)  counts = Cast <to = 7> (v)  ones = ConstantOfShape <value = int64[1] {1}> (k)
        each = SplitToSequence(counts, ones)  rows = SplitToSequence(x, ones)  e = SequenceEmpty()
        s = Loop <body = b (int64 i, bool c, seq(float[]) a) => (bool d, seq(float[]) o) {
            d = Identity(c)  count = SequenceAt(each, i)  r = SequenceAt(rows, i)  u = Unsqueeze(r, one)
            w = Concat <axis = 0> (last, count, last)  q = Equal(w, end)  z = Where(q, one, w)
            m = Expand(u, z)  p = Squeeze(m, first)  o = SequenceInsert(a, p) }> (k, yes, e)
        y = ConcatFromSequence <axis = 0> (s)""",
    "assignment by blocks": """k = Shape <end = 1> (x)  n = Squeeze(k)  t = Add(n, box)  m = Div(t, three)
        step = Sub(three, box)  places = Range(zero, n, step)
        y = Loop <body = b (int64 i, bool c, float[] a) => (bool d, float[] o) {
            d = Identity(c)  j = Mul(i, three)  s = Unsqueeze(j, first)  e = Add(s, three)
            p = Slice(x, s, e)  v = Tanh(p)  q = Slice(places, s, e)  u = Unsqueeze(q, one)
            o = ScatterND(a, u, v) }> (m, yes, x)""",
    "chunks": """s = SplitToSequence <axis = 1> (x, three)  a = SequenceAt(s, zero)
        b = SequenceAt(s, end)  y = Mul(a, b)""",
    "squeeze": """h = Shape <end = 1> (x)  c = Equal(h, one)  y = If(c) <
        then_branch = a () => (float[] u) { u = Squeeze(x, first) },
        else_branch = b () => (float[] v) { v = Identity(x) }>""",
    "suppression in a branch": """s = Gather <axis = 1> (x, zero)  p = Greater(s, level)  q = NonZero(p)
        boxes = Gather(x, q)  scores = Gather(s, q)  k = Size(q)  e = Equal(k, zero)
        kept = If(e) <then_branch = a () => (int64[] u) { u = Identity(none) },
            else_branch = b () => (int64[] v) {
                t = Unsqueeze(scores, first)  i = NonMaxSuppression(boxes, t, all, level)
                v = Gather <axis = 1> (i, box) }>
        y = Gather <axis = 1> (boxes, kept)""",
    "suppression to a limit": """b = Unsqueeze(x, first)  s = Transpose <perm = [0, 2, 1]> (b)
        h = Shape <end = 1> (x)  m = Div(h, three)  i = NonMaxSuppression(b, s, m, level)
        y = Cast <to = 1> (i)""",
}
HALVING = "kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1"
OF_IMAGES = {
    "pool and back": f'p = MaxPool <{HALVING}> (x)  s = Shape(x)  y = Resize <mode = "linear"> (p, , , s)',
    "nearest and back": f"p = AveragePool <{HALVING}> (x)  s = Shape(x)  y = Resize (p, , , s)",
    "to one size": """s = Mul(eights, two)  t = Slice(s, two, all)
        y = Resize <mode = "cubic", axes = [2, 3]> (x, , , t)""",
    "by a fraction": 'y = Resize <mode = "linear"> (x, , scales)',
    "padded average": "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)",
    "same convolution": 'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, filters)',
    "same pool": 'y = MaxPool <auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]> (x)',
    "pad to a multiple": """s = Shape(x)  m = Mod(s, eights)  d = Sub(eights, m)  f = Mod(d, eights)
        p = Concat <axis = 0> (zeros, f)  y = Pad(x, p)""",
}


def model(port, text):
    return parsed(f"g ({port} x) => (float[] y) {{ {text} }}", **CONSTANTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_ROWS | OF_IMAGES)
def test_one_program_serves_every_size(name):
    if name in OF_ROWS:
        given, xs = model("float[n, 4]", OF_ROWS[name]), [floats(5, 4), floats(30, 4), -abs(floats(3, 4))]
    else:
        given, xs = model("float[1, 2, h, w]", OF_IMAGES[name]), [floats(1, 2, n, n + 3) for n in (9, 14, 11)]
    feeds = [{"x": x} for x in xs]
    net = assert_as_peer(given, *feeds, devices=["cpu"], cache=False, input_shapes=[xs[0].shape])
    assert [bool(instance.plan.open) for _, instance in net._variants()._kept] == [True]


@pytest.mark.parametrize(
    "text",
    [
        """s = SplitToSequence <axis = 1, keepdims = 0> (x)  t = SequenceErase(s, box)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (t)""",
        """s = SplitToSequence <axis = 1> (x, box)  k = SequenceLength(s)  j = Sub(k, box)
        y = SequenceAt(s, j)""",
        "p = Concat <axis = 0> (one, two)  s = SplitToSequence(x, p)  y = SequenceAt(s, end)",
        """n = Neg(x)  s = SequenceConstruct(x, x)  t = SequenceInsert(s, n, end)
        y = ConcatFromSequence <axis = 0> (t)""",
        """p = Slice(x, first, one, one)  s = SequenceConstruct(x, p)  t = SequenceInsert(s, p)
        y = ConcatFromSequence <axis = 1> (t)""",
        """s = SequenceConstruct(x)  n = Neg(x)  t = SequenceInsert(s, n)  a = SequenceAt(t, end)
        j = ConcatFromSequence <axis = 0> (t)  y = Concat <axis = 0> (j, a)""",
        """s = SequenceConstruct(x)  m = ReduceMax <keepdims = 0> (x)  c = Greater(m, level)
        p = Slice(x, first, one)
        t = If(c) <then_branch = a () => (seq(float[]) u) { u = SequenceInsert(s, p) },
            else_branch = b () => (seq(float[]) v) { v = Identity(s) }>
        y = ConcatFromSequence <axis = 0> (t)""",
        "y = Relu <__note = 1> (x)  unread = Cast <to = 8> (x)",
    ],
)
def test_sequences_and_leftovers(text):
    assert_as_peer(model("float[3, 4]", text), {"x": floats(3, 4)}, **REFERENCE)


def test_a_ragged_sequence_is_refused():
    ragged = model("float[3, 4]", "s = SplitToSequence(x, box)  y = ConcatFromSequence <axis = 0> (s)")
    with pytest.raises(atoll.ModelError, match="does not have sequences of tensors that differ in shape"):
        atoll.compile(ragged.SerializeToString(), **REFERENCE)


def test_an_input_with_no_stated_rank_stays_free():
    feeds = [{"x": floats(*shape)} for shape in [(5, 4), (9, 4), (2, 3, 4)]]
    assert_as_peer(model("float[]", "y = Softmax(x)"), *feeds, input_shapes=[(5, 4)], **REFERENCE)
