"""Running a graph on any target that this machine has or can stand in for, in the least kind memory.

ATOLL_TARGETS names the targets to test. The first of them must then be the one that atoll chooses here.
"""

import ctypes
import mmap
import os
from unittest import mock

import numpy as np

import atoll
from atoll.devices.cpu import CpuDevice, targets_here
from atoll.devices.cpu.generating import generator
from atoll.devices.cpu.generating.lowering.widening import Widened
from atoll.devices.cpu.generating.targets import TARGETS
from atoll.devices.cpu.running.program import CpuProgram
from atoll.system import memory
from atoll.system.processor import NEEDS
from tests.cpu.emulation import stand_in
from tests.cpu.paths import paths_of

NATIVE = targets_here()
EMULATED = [n for n in NEEDS if "avx2" in NEEDS[n][1] and n not in NATIVE and "avx2" in NATIVE]
CHOSEN = os.environ.get("ATOLL_TARGETS", "").split()
RUNNABLE = CHOSEN or EMULATED + NATIVE


def target_class(name):
    return TARGETS[name] if name in NATIVE else stand_in(name)


def guarded(array, at_end=True):
    """A copy that ends, or else starts, at a page which cannot be read or written."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
    for start in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0)
    copy = np.ndarray(array.shape, array.dtype, memory, page + (size - array.nbytes) * at_end)
    copy[...] = array
    return copy


class Watched(CpuDevice):
    """The cpu device, with guards around its weights and workspaces. It remembers what it planned."""

    def __init__(self):
        self.paths, self.workspaces = set(), []

    def compile(self, graph, options, control=None):
        def plan(*arguments, real=generator.schedule):
            planned = real(*arguments)
            self.paths |= paths_of(planned[0], arguments[1])
            return planned

        with (
            mock.patch.dict(TARGETS, {options.target: target_class(options.target)}),
            mock.patch.object(generator, "schedule", plan),
            mock.patch.object(Widened, "emit", autospec=True, side_effect=Widened.emit) as widened,
        ):
            artifact = super().compile(graph, options, control)
        self.paths.update(["widened"] * widened.called)
        return artifact

    def runs(self, artifact):
        return True

    def load(self, artifact, options, graph):
        def guarded_memory(nbytes):
            self.workspaces.append(guarded(np.full(nbytes, 0xFF, np.uint8)))
            return self.workspaces[-1]

        class Program(CpuProgram):
            def runner(self):
                with mock.patch.object(memory, "private_memory", guarded_memory):
                    return super().runner()

        sections = {
            name: guarded(data) if "weights" in name else data for name, data in artifact.sections.items()
        }
        self.weight_bytes = sum(data.nbytes for name, data in sections.items() if "weights" in name)
        return Program(artifact._replace(sections=sections), options)


class Trial:
    def __init__(self, source, target, *others, threads=1, **settings):
        self.device, self.runs = Watched(), 0
        devices = [self.device, *others]
        self.net = atoll.compile(
            source, devices=devices, target=target, threads=threads, cache=False, **settings
        )

    def run(self, *inputs):
        """From run to run the guards change ends, and the workspace holds NaN, a large number or infinity."""
        self.runs += 1
        for workspace in self.device.workspaces:
            workspace.view(np.uint32)[:] = (0xFF800000, 0xFFFFFFFF, 0x7F7F7F7F)[self.runs % 3]
        blanks = [np.full(port.shape, 0x55, port.dtype) for port in self.net.outputs]
        out, copies = ([guarded(array, self.runs % 2) for array in each] for each in (blanks, inputs))
        results = self.net.run(*copies, out=out)
        assert [copy.tobytes() for copy in copies] == [array.tobytes() for array in inputs]
        return results


def assert_identical(got, wanted, tolerance=2e-5):
    """Integers have the same bits. Floats are within a share of the largest, for the order of their sums."""
    for one, other in zip(got, wanted, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        if other.dtype.kind in "fc":
            most = np.abs(other[np.isfinite(other)]).max(initial=0)
            np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * most)
        else:
            np.testing.assert_array_equal(one, other)
