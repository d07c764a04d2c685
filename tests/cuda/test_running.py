"""Plans, priorities, caching and failures."""

import gc
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import atoll
from atoll.cli.devices import doctor
from atoll.devices.cpu import CpuDevice
from atoll.devices.cuda import CudaDevice
from atoll.errors import DeadlineError, DeviceError, InputError
from atoll.formats.tflite import write
from atoll.system import nvidia
from tests import corpus
from tests.cuda.harness import on_both, on_gpu
from tests.running import assert_same, noise, on_reference


def network(size=8, channels=16):
    b, random = atoll.Builder(), np.random.default_rng(0)
    x = b.input("x", (1, size, size, channels), "int8", scale=0.02, zero_point=3)
    weights = random.normal(0, 0.3 / channels**0.5, (channels, 3, 3, channels))
    return b.build(b.conv2d(x, weights, scale=0.05, zero_point=-4))


SMALL, LARGE = network(), network(24, 64)
RUN = """
import sys, numpy, atoll
net = atoll.compile(sys.argv[1], devices=sys.argv[2:] or None)
net.run(numpy.zeros(net.inputs[0].shape, net.inputs[0].dtype))
"""


def devices_of(net):
    return [step.device for step in net.plan]


def assert_right(net, graph, seed=0, **options):
    inputs = noise(graph, seed)
    assert_same(net.run(*inputs, **options), on_reference(graph).run(*inputs))


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def by_default(monkeypatch):
    """As on a machine with a GPU."""
    monkeypatch.setattr(nvidia, "has_gpu", lambda: True)


def test_a_small_model_stays_on_the_cpu_and_never_starts_the_driver(simulate, by_default):
    driver = simulate()
    net = atoll.compile(SMALL)
    assert devices_of(net) == ["cpu"] and "cuda would" in net.plan[0].reason
    assert not driver.calls


def test_a_large_model_goes_to_the_gpu_in_one_launch(simulate, by_default):
    driver = simulate()
    net = atoll.compile(LARGE)
    assert devices_of(net) == ["cuda"]
    assert_right(net, LARGE)
    driver.calls.clear()
    assert_right(net, LARGE, 1)
    work = [name for name in driver.calls if not name.startswith("cuCtx")]
    assert work == ["cuGraphLaunch", "cuStreamSynchronize"]


def test_a_detector_leaves_its_boxes_to_the_cpu(simulate):
    simulate()
    net = atoll.compile(corpus.model("ssd_mobilenet_v1_300_uint8"), devices=["cuda", "cpu"], cache=False)
    assert devices_of(net) == ["cuda", "cpu"]
    assert net.plan[0].operators.count("DEPTHWISE_CONV_2D") == 13 and "ARG_MAX" in net.plan[1].operators


def test_without_a_gpu_a_start_imports_nothing_of_it(tmp_path):
    (path := tmp_path / "large.tflite").write_bytes(write(LARGE))
    code = RUN + "print([name for name in sys.modules if 'cuda' in name.split('.')])"
    assert python(code, path, CUDA_VISIBLE_DEVICES="").strip() == "[]"


def test_a_warm_start_needs_no_llvm(tmp_path, real_gpu):
    (path := tmp_path / "large.tflite").write_bytes(write(LARGE))
    code = RUN + "print(net.plan[0].device, 'llvmlite' in sys.modules)"
    assert [python(code, path).split() for _ in range(2)] == [["cuda", "True"], ["cuda", "False"]]


def test_the_running_half_imports_no_llvm():
    pytest.importorskip("cuda.bindings", reason="needs the bindings of the cuda extra")
    code = "import sys, atoll.devices.cuda.running.program; print('llvmlite' in sys.modules)"
    assert python(code).strip() == "False"


@on_both
def test_the_cache_keeps_machine_code(gpu, tmp_path):
    atoll.compile(write(SMALL), devices=["cuda"], cache=tmp_path)
    with mock.patch.object(CudaDevice, "compile", side_effect=AssertionError):
        net = atoll.compile(write(SMALL), devices=["cuda"], cache=tmp_path)
    assert_right(net, SMALL)
    assert [layout for _, layout in net.weights] == ["fragments"]


@pytest.mark.parametrize(("name", "maker"), [("cuda", {"capability": 86}), ("cuda:sm_87", {"count": 0})])
@pytest.mark.parametrize(("capability", "compiles"), [(86, False), (90, False), (75, True)])
def test_a_signed_package_runs_on_later_cards(name, maker, capability, compiles, simulate, keys, tmp_path):
    (private, public), path = keys, tmp_path / "small.atoll"
    simulate(**maker)
    atoll.compile(SMALL, devices=[name], cache=False).save(path, private_key=private)
    simulate(capability)
    with mock.patch.object(CudaDevice, "compile", autospec=True, side_effect=CudaDevice.compile) as compiled:
        net = atoll.compile(path, public_key=public, devices=["cuda"], cache=False)
    assert compiled.called == compiles
    assert_right(net, SMALL)


def test_a_package_of_the_default_devices_also_serves_machines_without_a_gpu(simulate, keys, tmp_path):
    simulate()
    with mock.patch.object(nvidia, "has_gpu", return_value=True):
        atoll.compile(LARGE).save(tmp_path / "large.atoll", private_key=keys[0])
    for present, device in (True, CudaDevice), (False, CpuDevice):
        with (
            mock.patch.object(nvidia, "has_gpu", return_value=present),
            mock.patch.object(device, "compile", side_effect=AssertionError),
        ):
            net = atoll.compile(tmp_path / "large.atoll", public_key=keys[1], cache=False)
        assert devices_of(net) == [device.name]


def test_priorities_are_those_of_streams(simulate):
    driver, net = simulate(), on_gpu(SMALL)
    for priority in ("high", "medium", "low", None):
        assert_right(net, SMALL, priority=priority)
    high, medium, low, usual = driver.priorities
    assert high < medium == usual < low


@on_both
@pytest.mark.parametrize("preference", ["latency", "low_power"])
def test_threads_run_at_once(preference, gpu):
    net = on_gpu(SMALL, preference=preference)
    priorities = ("high", "medium", "low")
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda seed: assert_right(net, SMALL, seed, priority=priorities[seed % 3]),
                range(12 if gpu else 300),
            )
        )


@on_both
def test_out_is_filled_and_results_stay_as_they_were(gpu):
    net, [first], [second] = on_gpu(SMALL), noise(SMALL, 1), noise(SMALL, 2)
    out = net.allocate(net.outputs[0])
    [kept] = net.run(first)
    assert net.run(second, out=[out])[0] is out
    assert_same([kept, out], [on_reference(SMALL).run(each)[0] for each in (first, second)])


@on_both
def test_a_bad_index_fails_one_run(gpu):
    b = atoll.Builder()
    net = on_gpu(b.build(b.gather(b.input("x", (5,)), b.input("i", (2,), "int32"), 0)))
    x = np.arange(5, dtype=np.float32)
    with pytest.raises(InputError, match="out of range"):
        net.run(x, np.int32([1, 2**30]))
    assert net.run(x, np.int32([4, 2]))[0].tolist() == [4, 2]


@on_both
def test_a_deadline_is_noticed(gpu):
    net = on_gpu(SMALL)
    with pytest.raises(DeadlineError):
        net.run(*noise(SMALL), timeout=1e-7)
    assert_right(net, SMALL)


@on_both
def test_a_profile_names_the_nodes(gpu):
    assert "CONV_2D" in str(on_gpu(SMALL).profile(runs=2))


def test_closing_frees_all_memory(simulate):
    driver, net = simulate(), on_gpu(SMALL)
    assert_right(net, SMALL)
    assert driver.memory.sizes
    net.close()
    gc.collect()
    assert not driver.memory.sizes


@pytest.mark.parametrize("selector", ["x", "-1", "sm_53", "0:", "0sm_80"])
def test_a_bad_name(selector):
    with pytest.raises(DeviceError, match="names no GPU"):
        atoll.compile(SMALL, devices=[f"cuda:{selector}"])


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ({"count": 0}, "cuda", "no GPU number 0"),
        ({"count": 2}, "cuda:2", "the driver shows 2"),
        ({"capability": 53}, "cuda", "compute capability 5.3"),
        ({"version": 11040}, "cuda", "CUDA 11"),
    ],
)
def test_an_unsuitable_gpu(settings, name, message, simulate):
    simulate(**settings)
    with pytest.raises(DeviceError, match=message):
        atoll.compile(SMALL, devices=[name], cache=False)


def test_a_missing_driver(simulate):
    driver = simulate()
    driver.cuInit = mock.Mock(side_effect=RuntimeError("libcuda.so.1"))
    with pytest.raises(DeviceError, match="driver is not installed"):
        atoll.compile(SMALL, devices=["cuda"], cache=False)


def test_the_doctor_names_each_gpu_or_what_is_wrong(simulate, by_default, capsys):
    simulate(87, count=2)
    doctor()
    assert "cuda:1: Simulated GPU, 16 multiprocessors, code for sm_80" in capsys.readouterr().out
    assert [each.name for each in atoll.list_devices("cuda")] == ["cuda"]
    simulate(53)
    doctor()
    assert "atoll needs 6.1" in capsys.readouterr().out


def test_a_child_does_not_touch_the_gpu(simulate):
    driver, net = simulate(), on_gpu(SMALL)
    assert_right(net, SMALL)
    driver.calls.clear()
    if not (child := os.fork()):
        try:
            for attempt in (lambda: assert_right(net, SMALL), lambda: on_gpu(SMALL)):
                with pytest.raises(DeviceError, match="after a fork"):
                    attempt()
            net.close()
            os._exit(len(driver.calls))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_right(net, SMALL)


def test_a_child_ends_without_the_handlers_of_its_parent():
    code = """
import ctypes, os, sys
from atoll.system.nvidia import skip_inherited_exit_handlers
libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)
if not (child := os.fork()):
    skip_inherited_exit_handlers()
    print("flushed")
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
os._exit(0)
"""
    assert python(code).split() == ["flushed", "7"]


def test_missing_bindings():
    code = """
import sys, atoll
sys.modules["cuda.bindings"] = None
b = atoll.Builder()
try:
    atoll.compile(b.build(b.relu(b.input("x", (4,)))), devices=["cuda"], cache=False)
except atoll.DeviceError as error:
    print(error)
"""
    assert "pip install cuda-bindings" in python(code)


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cuInit", "SYSTEM_DRIVER_MISMATCH", "DRIVER_MISMATCH"),
        ("cuMemAlloc", "OUT_OF_MEMORY", "no memory left"),
        ("cuMemHostAlloc", "OUT_OF_MEMORY", "no memory left"),
        ("cuStreamSynchronize", "ECC_UNCORRECTABLE", "ECC_UNCORRECTABLE"),
        ("cuGraphLaunch", "LAUNCH_FAILED", "LAUNCH_FAILED"),
    ],
)
def test_a_failure_is_an_error_or_else_the_cpu_answers(call, status, message, simulate, by_default, caplog):
    driver = simulate()
    driver.failing[call] = status
    with pytest.raises(DeviceError, match=message):
        assert_right(atoll.compile(LARGE, devices=["cuda", "cpu"], cache=False), LARGE)
    with caplog.at_level(logging.WARNING, "atoll"):
        net = atoll.compile(LARGE, cache=False)
        for seed in range(2):
            assert_right(net, LARGE, seed)
    assert [message in record.getMessage() for record in caplog.records] == [True]


def test_the_gpu_answers_again_once_it_has_memory(simulate, by_default):
    driver, net = simulate(), atoll.compile(LARGE, cache=False)
    driver.failing["cuMemAlloc"] = "OUT_OF_MEMORY"
    assert_right(net, LARGE)
    assert not driver.priorities
    driver.failing.clear()
    assert_right(net, LARGE)
    assert driver.priorities


def test_a_context_that_was_reset(simulate):
    driver, net = simulate(), on_gpu(SMALL)
    assert_right(net, SMALL)
    driver.identity += 1
    with pytest.raises(DeviceError, match="context was lost"):
        assert_right(net, SMALL)
    assert_right(on_gpu(SMALL), SMALL)


REAL_FAILURES = {
    "reset": "driver.cuDevicePrimaryCtxReset(0)",
    "fault of another library": """
with open_gpu(0):
    text = b".version 6.0\\n.target sm_61\\n.address_size 64\\n.visible .entry k() { trap; }\\0"
    kernel = driver.cuModuleGetFunction(driver.cuModuleLoadData(text)[1], b"k")[1]
    driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    assert driver.cuCtxSynchronize()[0]
""",
    "fork": """
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
""",
}


@pytest.mark.parametrize("failure", REAL_FAILURES)
def test_real_failures_never_end_the_process(failure, real_gpu, tmp_path):
    (path := tmp_path / "large.tflite").write_bytes(write(LARGE))
    code = f"""
import faulthandler, os, sys, numpy, atoll
faulthandler.enable()
from atoll.devices.cuda.running.gpu import driver, open_gpu
strict, lenient = atoll.compile(sys.argv[1], devices=["cuda"]), atoll.compile(sys.argv[1])
x = numpy.ones(strict.inputs[0].shape, "int8")
before = strict.run(x), lenient.run(x)
{REAL_FAILURES[failure]}
try:
    strict.run(x)
except atoll.DeviceError:
    print(lenient.plan[0].device, numpy.array_equal(lenient.run(x), before[0]))
strict.close(), lenient.close()
"""
    assert python(code, path).split() == ["cuda", "True"]


def test_really_too_much_memory(real_gpu):
    from atoll.devices.cuda.running.buffer import CudaBuffer
    from atoll.devices.cuda.running.gpu import open_gpu

    with pytest.raises(DeviceError, match="no memory left"):
        CudaBuffer(open_gpu(0), (1 << 42,), np.uint8)
    assert_right(on_gpu(SMALL), SMALL)
