"""A stand-in for NVIDIA's driver, beneath the real bindings' types, whose GPU is the interpreter."""

import ctypes
import itertools
import mmap
import re
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cuda.bindings import driver

from atoll.devices.cuda.running import gpu
from tests.cuda.interpreter import Function, Launch

OK = driver.CUresult.CUDA_SUCCESS
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuGetError", "cuCtxGetId", "cuCtxPush", "cuCtxPop")


class Refusal(Exception):
    """Becomes a call's status."""


class Memory:
    """All allocations lie in one mapping, with gaps between. New ones hold rubbish."""

    def __init__(self):
        mapping = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_DONTFORK)  # A child has none of the real driver's memory either.
        self.bytes = np.frombuffer(mapping, np.uint8)
        self.base = self.top = self.bytes.ctypes.data
        self.sizes, self.on_host, self.written = {}, set(), set()

    def take(self, nbytes):
        address, self.top = self.top, self.top + -(-nbytes // 256) * 256 + 256
        if self.top > self.base + self.bytes.size:
            raise Refusal("OUT_OF_MEMORY")
        self.sizes[address] = nbytes
        ctypes.memset(address, 0xFF, nbytes)
        return address

    def reach(self, addresses, nbytes, writes=False, waited=True):
        """The offsets of addresses that all lie in one allocation."""
        start = max((each for each in list(self.sizes) if each <= addresses.min()), default=None)
        assert start is not None and addresses.max() + nbytes <= start + self.sizes[start], "out of bounds"
        assert waited or not (writes or start in self.written), "touched while the kernel before may run"
        if writes and start not in self.on_host:
            self.written.add(start)
        return addresses - self.base


class SimulatedDriver:
    def __init__(self, capability=90, multiprocessors=16, count=1, version=12080):
        self.capability, self.multiprocessors, self.count, self.version = (
            capability,
            multiprocessors,
            count,
            version,
        )
        self.memory, self.identity, self.failing, self.calls = Memory(), 1, {}, []
        self.priorities = []  # Of the stream of each launch.
        self._thread, self._clock = threading.local(), itertools.count()

    @contextmanager
    def installed(self):
        opened = []

        def remember(each, index, real=gpu.Gpu.__init__):
            opened.append(each)
            real(each, index)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(gpu.Gpu, "__init__", remember))
            stack.enter_context(mock.patch.object(gpu, "_opened", {}))
            for name in dir(driver):
                if name.startswith("cu") and hasattr(self, name):
                    stack.enter_context(mock.patch.object(driver, name, self._function(name)))
            try:
                yield self
            finally:
                for each in opened:
                    each.forked = True  # So that what is collected later leaves the real driver alone.

    def _function(self, name):
        def call(*arguments):
            self.calls.append(name)
            assert name.startswith(_WITHOUT_CONTEXT) or getattr(self._thread, "depth", 0), (
                f"{name} has no context"
            )
            try:
                if name in self.failing:
                    raise Refusal(self.failing[name])
                result = getattr(self, name)(*arguments)
            except Refusal as refusal:
                return getattr(driver.CUresult, f"CUDA_ERROR_{refusal}"), None
            return (OK,) if result is None else (OK, *result) if isinstance(result, tuple) else (OK, result)

        return call

    def _nothing(self, *arguments):
        pass

    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = _nothing
    cuLinkDestroy = cuStreamSynchronize = cuEventSynchronize = cuStreamWaitEvent = _nothing

    def cuInit(self, flags):
        if not self.count:
            raise Refusal("NO_DEVICE")

    def cuGetErrorString(self, status):
        return b"simulated"

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return self.count

    def cuDeviceGet(self, index):
        return index

    cuDevicePrimaryCtxRetain = cuDeviceGet

    def cuDeviceGetName(self, length, device):
        return b"Simulated GPU".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        values = {
            "MAJOR": self.capability // 10,
            "MINOR": self.capability % 10,
            "COUNT": self.multiprocessors,
        }
        return values[attribute.name.rpartition("_")[2]]

    def cuCtxGetId(self, context):
        return id(self), self.identity

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1

    def cuCtxGetStreamPriorityRange(self):
        return 0, -5

    def cuStreamCreateWithPriority(self, flags, priority):
        return SimpleNamespace(priority=priority)

    def cuEventCreate(self, flags):
        return SimpleNamespace()

    def cuEventRecord(self, event, stream):
        event.time = next(self._clock) * 1e-3

    def cuEventElapsedTime(self, start, end):
        return end.time - start.time

    def cuMemAlloc(self, nbytes):
        return self.memory.take(nbytes)

    def cuMemHostAlloc(self, nbytes, flags):
        self.memory.on_host.add(address := self.memory.take(nbytes))
        return address

    def cuMemFree(self, address):
        del self.memory.sizes[int(address)]

    cuMemFreeHost = cuMemFree

    def cuMemsetD32Async(self, address, word, count, stream):
        [start] = self.memory.reach(np.array([address]), 4 * count)
        self.memory.bytes[start : start + 4 * count].view(np.uint32)[:] = word

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    def cuLinkCreate(self, count, options, values):
        return SimpleNamespace()

    def cuLinkAddData(self, state, kind, address, nbytes, name, count, options, values):
        state.image = ctypes.create_string_buffer(
            b"// for %d\n" % self.capability + ctypes.string_at(address)
        )

    def cuLinkComplete(self, state):
        return ctypes.addressof(state.image), len(state.image)

    def cuModuleLoadData(self, address):
        text = ctypes.string_at(address).decode()
        if text.startswith("// for") and int(text.split()[2]) != self.capability:
            raise Refusal("NO_BINARY_FOR_GPU")
        if int(re.search(r"\.target sm_(\d+)", text)[1]) > self.capability:
            raise Refusal("INVALID_PTX")
        return SimpleNamespace(text=text, functions=[])

    def cuModuleGetFunction(self, module, name):
        module.functions.append(Function(module.text, name.decode()))
        return id(module.functions[-1])

    def cuGraphCreate(self, flags):
        return SimpleNamespace(nodes=[], edges=[])

    def cuGraphAddKernelNode(self, graph, before, count, node):
        function = ctypes.cast(int(node.func), ctypes.py_object).value
        pointers = (ctypes.c_void_p * len(function.parameters)).from_address(node.kernelParams)
        arguments = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        blocks, threads = node.gridDimX, node.blockDimX
        graph.nodes.append(lambda: Launch(function, blocks, threads, arguments, self.memory).run())
        return graph.nodes[-1]

    def cuGraphAddEventRecordNode(self, graph, before, count, event):
        graph.nodes.append(lambda: self.cuEventRecord(event, None))
        return graph.nodes[-1]

    def cuGraphAddDependencies(self, graph, sources, targets, *rest):
        graph.edges += zip(sources, targets, strict=True)

    cuGraphAddDependencies_v2 = cuGraphAddDependencies

    def cuGraphInstantiate(self, graph, flags):
        following = dict(graph.edges)
        order = [node for node in graph.nodes if node not in following.values()]
        assert len(order) == 1, "these nodes could run at the same time"
        while order[-1] in following:
            order.append(following[order[-1]])
        return order

    def cuGraphLaunch(self, order, stream):
        self.priorities.append(stream.priority)
        for node in order:
            node()
