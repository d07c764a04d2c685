import pickle
import shutil
import subprocess

import numpy as np
import pytest

import atoll
from atoll.devices.delegate import DelegateDevice, litert
from atoll.devices.protocol import Options
from tests import corpus
from tests.ctrl_c import ROUNDS, interruptions
from tests.deployment import X, answer, output_of, start, steps
from tests.formats.support import in_litert, noise

pytestmark = pytest.mark.usefixtures("folder")

pytest.importorskip("ai_edge_litert")

# A vendor's library at its smallest. It takes no nodes, and notes each model that LiteRT offers it.
LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
struct Delegate { void *data; int (*prepare)(void *, struct Delegate *); void *rest[8]; };
static int prepare(void *context, struct Delegate *self) {
    FILE *log = fopen(self->data, "a");
    fputs("offered\n", log);
    return fclose(log);
}
void *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    if (count != 1 || strcmp(keys[0], "log")) return report("the option log is missing"), NULL;
    struct Delegate *self = calloc(1, sizeof *self);
    self->data = strdup(values[0]), self->prepare = prepare;
    return self;
}
void tflite_plugin_destroy_delegate(void *self) { free(self); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler to build a delegate library with")
    path = tmp_path_factory.mktemp("delegate") / "libvendor.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=LIBRARY, text=True, check=True)
    return path


def test_the_library_gets_its_options_and_the_partition(library, model, tmp_path):
    log = tmp_path / "log"
    for device in (f"delegate:{library}?log={log}", DelegateDevice(library, {"log": log})):
        net = atoll.compile(model, devices=[device, "cpu"])
        assert steps(net) == [(f"delegate:{library}", "FULLY_CONNECTED", "FULLY_CONNECTED")]
        np.testing.assert_array_equal(net.run(X)[0], in_litert(model.read_bytes(), X)[0])
    pickle.loads(pickle.dumps(net))
    assert log.read_text().split() == ["offered"] * 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # LiteRT's own finaliser.
def test_a_library_that_is_missing_or_refuses_is_explained(library, model):
    with pytest.raises(atoll.DeviceError, match=r"libmissing\.so.*No such file"):
        atoll.compile(model, devices=["delegate:libmissing.so", "cpu"])
    with pytest.raises(atoll.DeviceError, match="option log is missing"):
        atoll.compile(model, devices=[f"delegate:{library}", "cpu"])


def test_litert_runs_its_steps_among_others(monkeypatch):
    b = atoll.Builder()
    x = b.node("SIN", b.input("x", (4,)))
    places = b.node("WHERE", b.node("GREATER", x, 0.0, dtype="bool"), dtype="int64")
    net = atoll.compile(b.build([x, places]), devices=["delegate", "reference"])
    assert steps(net) == [("delegate", "SIN", "GREATER"), ("reference", "WHERE")]
    calls, invoke = [], litert().Interpreter.invoke
    monkeypatch.setattr(litert().Interpreter, "invoke", lambda self: calls.append(invoke(self)))
    out = net.allocate(net.outputs[0].name)
    sines, found = net.run(np.float32([1, -1, 2, 4]), out=[out, None])
    np.testing.assert_allclose(out, np.sin([1, -1, 2, 4]), rtol=1e-6)
    assert sines is out and found.tolist() == [[0], [2]] and len(calls) == 1


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "microwakeword_okay_nabu_int8", "lstm_mnist_int8"])
def test_real_models_agree_with_the_reference_as_their_state_moves_on(name):
    nets = [atoll.compile(corpus.model(name), devices=d) for d in (["delegate", "reference"], ["reference"])]
    assert "delegate" in {step.device for step in nets[0].plan}
    for seed in range(3):
        x = noise(nets[0].inputs[0].shape, nets[0].inputs[0].dtype, seed)
        np.testing.assert_allclose(*(net.run(x)[0].astype(int) for net in nets), atol=8)


def test_it_reaches_litert_while_the_drop_in_has_its_name(model):
    code = """
        import atoll.tflite
        atoll.tflite.install()
        from ai_edge_litert.interpreter import Interpreter
        from atoll.devices.delegate import litert
        assert Interpreter is atoll.tflite.Interpreter is not litert().Interpreter
        print(*atoll.compile(sys.argv[1], devices=["delegate"]).run(X)[0][0])
    """
    np.testing.assert_allclose(np.array(output_of(start(code, model)).split(), int), answer(model)[0], atol=1)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_ctrl_c_in_a_run_or_a_load(model, rounds):
    device, graph = DelegateDevice(), atoll.load(model)
    artifact = device.compile(graph, Options())
    run = device.load(artifact, Options(), lambda: graph).runner()
    cases = [(x, run([x])[0].tolist()) for x in (X, -X)]

    def work():
        for runner in (run, device.load(artifact, Options(), lambda: graph).runner()):
            for x, right in cases:
                assert runner([x])[0].tolist() == right

    for _ in interruptions(work, rounds):
        work()


def test_a_child_forked_during_runs_has_an_interpreter_of_its_own():
    code = """
        import os, signal, threading
        from atoll.devices.delegate import DelegateDevice
        from atoll.devices.protocol import Options
        b, x = atoll.Builder(), np.ones((64, 256), np.float32)
        graph = b.build(b.fully_connected(b.input("x", x.shape), np.ones((256, 256), np.float32)))
        device, options, done = DelegateDevice(), Options(threads=2), threading.Event()
        program = device.load(device.compile(graph, options), options, lambda: graph)
        def busy():
            while not done.is_set():
                assert (program.run([x])[0] == 256).all()
        (thread := threading.Thread(target=busy)).start()
        for _ in range(5):
            if os.fork() == 0:
                signal.alarm(20)
                right = (program.run([2 * x])[0] == 512).all()
                program.close()
                sys.exit(0 if right else 1)
            print(os.wait()[1], flush=True)
        print(thread.is_alive())
        done.set()
    """
    assert output_of(start(code)).split() == ["0"] * 5 + ["True"]
