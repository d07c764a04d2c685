"""Whatever the reference runs has generated code, but for three obsolete operators."""

import zipfile

import numpy as np
import pytest

import atoll
from atoll.compiler.loading import OBSOLETE
from atoll.devices.cpu import CpuDevice
from atoll.formats import tflite
from atoll.operators import OPERATORS
from atoll.passes.order import specialise
from tests import corpus
from tests.cpu.harness import NATIVE, Trial
from tests.operators.cases import CASES
from tests.operators.harness import I32, Form, assert_agree, case, fed, given
from tests.operators.sweep import FORMS, sweep
from tests.running import on_reference

# Their sizes come from the data, so they get generated code only once those have capacities.
SIZED_BY_DATA = ("WHERE", "UNIQUE", "RANGE")


def declined(model):
    nodes = specialise(tflite.read(model)).nodes
    reasons = {node.operator: reason for node in nodes if (reason := CpuDevice().refusal(node))}
    return {name: reason for name, reason in reasons.items() if name not in OBSOLETE}


def test_the_cpu_takes_every_case():
    wanted = [each for each in CASES if not any(word in f"{each} {each.outputs}" for word in SIZED_BY_DATA)]
    assert {str(each): reasons for each in wanted if (reasons := declined(each.model()))} == {}


def test_the_sweep_has_every_stateless_operator():
    named = {each.operator for _, each in sweep(4, lambda name: name.endswith(("32", "bool", "complex64")))}
    missing = {each.operator for each in CASES} - named - OBSOLETE - {"DENSIFY"}
    assert {name for name in missing if OPERATORS[name].foldable} == set()


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMS)
def test_the_cpu_alone_equals_the_reference_in_every_operator_and_type(kind):
    for name, each in sweep(
        4, lambda name: name.endswith(f", {kind}") and not any(w in name for w in SIZED_BY_DATA)
    ):
        print(name)
        model = each.model()
        wanted = on_reference(model).run(*each.feeds)
        assert_agree(Trial(model, NATIVE[0]).run(*each.feeds), wanted, each.outputs)


@pytest.mark.slow
def test_the_cpu_takes_every_conformance_vector_and_every_model():
    with zipfile.ZipFile(corpus.shared("conformance", "nnapi-cts.zip")) as archive:
        found = {
            name: declined(archive.read(name)) for name in archive.namelist() if name.endswith(".tflite")
        }
    found |= {name: declined(corpus.model(name).read_bytes()) for name in corpus.cpu_models()}
    assert {name: reasons for name, reasons in found.items() if reasons} == {}


@pytest.mark.parametrize("name", sorted(OBSOLETE))
def test_an_obsolete_operator_gives_one_notice(name, caplog):
    each = next(each for each in CASES if each.operator == name)
    net = atoll.compile(each.model(), cache=False)
    for _ in range(2):
        np.testing.assert_array_equal(net.run(*each.feeds)[0], each.evaluate()[0])
    [notice] = caplog.messages
    assert notice.startswith(f"{name} is obsolete and runs in NumPy")


def test_any_other_node_in_numpy_gives_one_notice(caplog):
    each = case("SUM", fed((3, 4)), given([1]), keep_dims=True)
    net = atoll.compile(each.model(), cache=False)
    for _ in range(2):
        assert net.run(np.ones((3, 4), "float32"), np.int32([1]))[0].tolist() == [[4]] * 3
    [notice] = caplog.messages
    assert "runs in NumPy" in notice and "SUM" in notice


def test_a_result_of_nothing_is_a_constant():
    each = case("SUM", fed((3, 0)), [1])
    assert each.run(["cpu"])[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("alpha", "scale"), [(0.1, 0.03), (-0.5, 0.05), (0.0, 0.0001)])
def test_a_quantized_leaky_relu_has_the_same_bits_for_every_level(alpha, scale):
    x = given(np.arange(-128, 128), Form("int8", 0.05, -3))
    each = case("LEAKY_RELU", x, out=Form("int8", scale, -99), alpha=alpha)
    np.testing.assert_array_equal(each.run(["cpu"]), each.evaluate())


def test_a_range_too_long_to_be_a_constant():
    [counted] = case("RANGE", 7, 7 - 3 * 700_001, -3, out=I32).run(["cpu"])
    np.testing.assert_array_equal(counted, 7 - 3 * np.arange(700_001))


def test_zeros_too_many_to_be_a_constant():
    [zeros] = case("ZEROS_LIKE", fed((600, 600))).run(["cpu"])
    np.testing.assert_array_equal(zeros, np.zeros((600, 600), np.float32))
