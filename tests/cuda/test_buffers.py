"""Arrays that stay on the GPU, and lending them through DLPack."""

import ctypes
import gc

import numpy as np
import pytest

import atoll
from atoll.errors import InputError
from tests.cuda.harness import on_both, on_gpu
from tests.cuda.test_running import SMALL, assert_right
from tests.running import assert_same, noise, on_reference


def buffers_of(net):
    return [net.allocate(port, device="cuda") for port in (net.inputs[0], net.outputs[0])]


@on_both
def test_each_side_may_be_on_the_gpu_or_on_the_host(gpu):
    net = on_gpu(SMALL)
    source, target = buffers_of(net)
    assert not source.numpy().any()
    for seed, (reads, writes) in enumerate([(True, True), (False, True), (True, False), (False, False)]):
        [x] = noise(SMALL, seed)
        source.write(x if reads else np.zeros_like(x))
        [y] = net.run(source if reads else x, out=[target if writes else None])
        assert (y is target) == writes
        assert_same([y.numpy() if writes else y], on_reference(SMALL).run(x))


def test_a_run_between_buffers_copies_nothing_through_the_host(simulate):
    driver, net = simulate(), on_gpu(SMALL)
    source, target = buffers_of(net)
    net.run(source, out=[target])
    driver.calls.clear()
    net.run(source, out=[target])
    assert [name for name in driver.calls if "Ctx" not in name] == ["cuGraphLaunch", "cuStreamSynchronize"]


@on_both
def test_a_size_that_ends_inside_a_chunk(gpu):
    b = atoll.Builder()
    net = on_gpu(b.build(b.relu(b.input("x", (5,)))))
    source, target = buffers_of(net)
    source.write(np.float32([-1, 2, -3, 4, 5]))
    kept = net.run(source, out=[target])[0].copy()
    target.write(np.zeros(5, np.float32))
    assert kept.numpy().tolist() == [0, 2, 0, 4, 5]


@on_both
def test_a_net_on_the_cpu_takes_them_too(gpu):
    (source, target), [x] = buffers_of(on_gpu(SMALL)), noise(SMALL)
    source.write(x)
    atoll.compile(SMALL, devices=["cpu"]).run(source, out=[target])
    assert_same([target.numpy()], on_reference(SMALL).run(x))


def test_only_the_right_array_can_be_written(simulate):
    simulate()
    source, _ = buffers_of(on_gpu(SMALL))
    for wrong in (np.zeros(3, np.int8), np.zeros(source.shape, np.float32)):
        with pytest.raises(InputError, match=r"holds int8\[1, 8, 8, 16\]"):
            source.write(wrong)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code_and_bits", ctypes.c_uint8 * 2),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


@pytest.mark.parametrize(
    ("version", "name", "start"), [(None, b"dltensor", 0), ((1, 0), b"dltensor_versioned", 32)]
)
def test_the_capsule_describes_the_memory_and_keeps_it(version, name, start, simulate):
    if version and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy writes only capsules without a version")
    driver = simulate(count=2)
    source, _ = buffers_of(on_gpu(SMALL, selector="1"))
    capsule, address = source.__dlpack__(stream=1, max_version=version), source.address
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = DLTensor.from_address(read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name) + start)
    assert tuple(tensor.device) == source.__dlpack_device__() == (2, 1)
    assert (tensor.data, tensor.shape[: tensor.rank], tensor.code_and_bits[:]) == (
        address,
        [1, 8, 8, 16],
        [0, 8],
    )
    with pytest.raises(BufferError):
        source.__dlpack__(dl_device=(1, 0))
    del source
    gc.collect()
    assert address in driver.memory.sizes
    del capsule
    assert address not in driver.memory.sizes


def test_torch_shares_them(real_gpu):
    torch = pytest.importorskip("torch")
    net, [x] = on_gpu(SMALL), noise(SMALL)
    source, target = buffers_of(net)
    theirs, result = torch.from_dlpack(source), torch.from_dlpack(target)
    assert (theirs.data_ptr(), theirs.device.type, theirs.dtype) == (source.address, "cuda", torch.int8)
    assert_right(net, SMALL)
    staged, busy = torch.from_numpy(x).cuda(), torch.ones(8192, 8192, device="cuda")
    busy @ busy  # The copy is queued behind this, and the run must wait for both.
    theirs.copy_(staged)
    net.run(source, out=[target])
    assert_same([result.cpu().numpy()], on_reference(SMALL).run(x))
