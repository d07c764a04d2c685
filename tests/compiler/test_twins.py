"""The compile side of `fallback=`. A stand-in takes the Edge TPU's operator, and is never there."""

import io
import pickle

import numpy as np
import pytest

import atoll
from atoll.devices import edgetpu
from atoll.devices.protocol import Artifact, Cost, Device, Program
from atoll.formats.tflite import write
from atoll.graph import Node, Tensor
from tests.deployment import output_of, start

pytestmark = pytest.mark.usefixtures("folder")

x = np.float32([1, 2, 3, 4])


class Absent(Device, Program):
    name, own_operator, own_suffix = "edgetpu", "edgetpu-custom-op", "_edgetpu"

    def refusal(self, node):
        return None if node.operator == "edgetpu-custom-op" else "not its operator"

    def cost(self, node):
        return Cost(0, 0)

    def fingerprint(self, options):
        return "1"

    def compile(self, *_):
        return Artifact({}, {})

    def load(self, *_):
        return self

    def runner(self):
        return self.check

    def check(self, *_):
        raise atoll.DeviceError("no Edge TPU is plugged in")


@pytest.fixture(autouse=True)
def absent(monkeypatch):
    monkeypatch.setattr(edgetpu, "EdgeTpuDevice", Absent)


def twin(factor=2.0, size=4, dtype="float32", name="x"):
    b = atoll.Builder()
    source = b.input(name, (size,))
    return b.build({"scaled": b.multiply(source, factor), "cast": b.cast(b.add(source, 1.0), dtype)})


def compiled():
    """As Google's compiler might leave the twin, with its outputs in another order."""
    graph = twin()
    graph.outputs.reverse()
    graph.nodes = [Node("edgetpu-custom-op", [*graph.inputs], [*graph.outputs], {"custom_options": b"?"})]
    return write(graph)


def answers(net):
    return [result.tolist() for result in net.run(x)] == [[2, 3, 4, 5], [2, 4, 6, 8]]


def test_without_a_twin_the_missing_device_is_an_error():
    with pytest.raises(atoll.DeviceError, match="plugged in"):
        atoll.compile(compiled())


@pytest.mark.parametrize("devices", [None, ["edgetpu"]])
def test_the_twin_answers_in_the_models_order_and_is_pickled_with_it(devices):
    net = atoll.compile(compiled(), fallback=twin(), devices=devices)
    assert net.plan[0].device == "edgetpu" and answers(net) and net._first.spare.plan.from_cache
    assert answers(net) and answers(pickle.loads(pickle.dumps(net)))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: twin(size=5), r"input 0 has the shape \(5,\), not \(4,\)"),
        (lambda: twin(dtype="int32"), "output 0 has the dtype int32, not float32"),
        (compiled, "before its accelerator's compiler"),
    ],
)
def test_a_twin_that_does_not_match_is_refused(wrong, message):
    with pytest.raises(atoll.ModelError, match=message):
        atoll.compile(compiled(), fallback=wrong())


def test_a_twin_must_have_the_models_state():
    graph = atoll.load(compiled())
    graph.nodes[0].inputs.append(Tensor("memory", (2,), np.dtype("int8"), variable=True))
    with pytest.raises(atoll.ModelError, match=r"its states are \[\], not \['int8\[2\]'\]"):
        atoll.compile(graph, fallback=twin())


def test_a_package_holds_the_twin_and_its_code(keys, tmp_path):
    file = io.BytesIO()
    atoll.compile(compiled(), fallback=twin()).save(file, keys[0])
    assert answers(atoll.compile(file.getvalue()))
    (path := tmp_path / "model.atoll").write_bytes(file.getvalue())
    code = """
        sys.modules["llvmlite"] = None
        from tests.compiler import test_twins as twins
        twins.edgetpu.EdgeTpuDevice = twins.Absent
        net = atoll.compile(sys.argv[1], public_key=sys.argv[2].encode(), cache=False)
        print(twins.answers(net), net._first.spare.plan[0].device)
    """
    assert output_of(start(code, path, keys[1].decode())) == "True cpu"


def test_the_environment_names_twins_by_file_or_by_tensors_but_never_by_a_guess(
    tmp_path, monkeypatch, caplog
):
    (path := tmp_path / "cats_edgetpu.tflite").write_bytes(compiled())
    twin().save(tmp_path / "cats.tflite")
    twin(factor=3.0).save(tmp_path / "dogs.tflite")
    twin(factor=4.0, name="other").save(tmp_path / "other.tflite")
    monkeypatch.setenv("ATOLL_FALLBACK", str(tmp_path))
    assert answers(atoll.compile(path))
    with pytest.raises(atoll.DeviceError):
        atoll.compile(compiled())
    assert "several models" in caplog.text
    monkeypatch.setenv(
        "ATOLL_FALLBACK", ":".join(f"{tmp_path}/{n}.tflite" for n in ("other", "gone", "cats"))
    )
    assert answers(atoll.compile(compiled()))
    assert atoll.compile(tmp_path / "dogs.tflite").run(x)[0][0] == 3
