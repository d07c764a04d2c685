"""float16 activations and a fused TANH, which every operator takes in one way."""

from dataclasses import replace

import numpy as np
import pytest

import atoll
from tests.cpu.harness import RUNNABLE, Trial
from tests.operators.cases import CASES
from tests.operators.harness import F16, F32, Fed, Form, assert_agree, case, fed, fixed, given


def retyped(each, old, new):
    def tensor(x):
        if isinstance(x, Fed):
            return Fed(tensor(x.tensor))
        if x is None or x.dtype != old.dtype:
            return x
        return replace(x, dtype=np.dtype(new.dtype), data=x.data.astype(new.dtype))

    outputs = [new if form == old else form for form in each.outputs]
    return replace(each, inputs=list(map(tensor, each.inputs)), outputs=outputs)


FLOAT_CASES = {
    each.operator: each
    for each in reversed(CASES)
    if any(x.dtype == np.float32 for x in each.feeds) and each.operator != "BITCAST"
}
USUAL = ("CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "MEAN", "ADD", "ARG_MAX", "PAD", "QUANTIZE", "LESS")


@pytest.mark.parametrize(
    "name", [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in FLOAT_CASES]
)
def test_float16_is_float32_rounded_once(name):
    halved = retyped(FLOAT_CASES[name], F32, F16)
    with np.errstate(over="ignore"):
        exact = retyped(halved, F16, F32).evaluate()
        wanted = [y.astype(form.dtype) for y, form in zip(exact, halved.outputs, strict=True)]
    assert_agree(halved.run(["reference"]), wanted, halved.outputs)
    with atoll.compile(FLOAT_CASES[name].model(), devices=["cpu", "reference"], cache=False) as net:
        devices = {step.device for step in net.plan}  # Those that float32 needs must do.
    assert_agree(
        halved.run([each for each in ("cpu", "reference") if each in {"cpu", *devices}]),
        wanted,
        halved.outputs,
    )


def test_float16_agrees_with_litert():
    dense = case("FULLY_CONNECTED", fed((3, 8), F16), fixed((5, 8), F16), fixed((5,), F16), xnnpack=True)
    np.testing.assert_allclose(dense.run(["cpu"])[0], dense.litert()[0], atol=0.05)


@pytest.mark.parametrize("target", RUNNABLE)
def test_every_float16_is_widened_and_rounded_as_in_numpy(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        singles = halves.astype(np.float32)
        ties = singles[:-1] / 2 + singles[1:] / 2
        near = np.concatenate(
            [singles, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [65520, 1e30, 1e-30]]
        )
        for values, form in ((halves, F32), (near.astype(np.float32), F16)):
            cast = case("CAST", given(values, Form(values.dtype.name)), out=form)
            [got], wanted = Trial(cast.model(), target).run(values), values.astype(form.dtype)
            np.testing.assert_array_equal(got, wanted)
            assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


I8, UNIT = Form("int8", 0.01, 3), Form("int8", 1 / 128)
POOL = {"filter_height": 2, "filter_width": 2, "padding": "VALID"}


@pytest.mark.parametrize("form", [F32, F16, I8], ids=lambda form: form.dtype)
@pytest.mark.parametrize(
    ("operator", "shapes", "attributes"),
    [
        ("ADD", [(3, 9), (9,)], {}),
        ("FULLY_CONNECTED", [(3, 4), (9, 4)], {}),
        ("MAX_POOL_2D", [(1, 4, 4, 3)], POOL),
    ],
)
def test_a_fused_tanh_is_applied(operator, shapes, attributes, form):
    inputs = [fed(shape, form) for shape in shapes]
    real = [given((x.tensor.data.astype(float) - x.tensor.zero_point) * x.tensor.scale, F32) for x in inputs]
    wanted = np.tanh(case(operator, *real, **attributes).evaluate()[0])
    out = UNIT if form.scale else form
    fused = case(operator, *inputs, out=out, fused_activation_function="TANH", **attributes)
    for device in ("reference", "cpu"):
        [got] = fused.run([device])
        np.testing.assert_allclose(got * (out.scale or 1), wanted, atol=1e-5 if form == F32 else 1 / 128)
