"""A graph's way to PTX, from top to bottom."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np

from atoll.devices.cuda.cards import Card, Region, Slot
from atoll.devices.cuda.generating import layers  # noqa: F401  # It registers its rules.
from atoll.devices.cuda.generating.context import RULES, CudaLowering
from atoll.devices.cuda.generating.grid import LONGEST, Access, Argument, Grid, alignment_of
from atoll.devices.cuda.generating.threads import TARGETS, Pascal
from atoll.devices.cuda.generating.transfer import transfers
from atoll.devices.fusion import llvm
from atoll.devices.fusion.kernel import Kernel, Launch, Layout
from atoll.devices.fusion.language import I64, U8, ir
from atoll.devices.fusion.lowering import graphs
from atoll.devices.fusion.lowering.context import Shared
from atoll.devices.fusion.lowering.placement import Placement
from atoll.devices.fusion.lowering.tensors import held_as
from atoll.devices.fusion.lowering.windows import settle_padding
from atoll.devices.fusion.memory import Arena, Memory
from atoll.devices.fusion.views import View
from atoll.devices.protocol import Artifact, Control, Options
from atoll.errors import DeviceError
from atoll.graph import Graph, Node
from atoll.passes.algebra import multiply_fewer_values

log = logging.getLogger("atoll.cuda")

Key = tuple[Grid, tuple[Argument, ...]]
_KERNELS_A_MODULE = 4  # Neither LLVM nor the driver can be interrupted, so they get a little at a time.


def refusal(node: Node) -> str | None:
    if any(tensor.dtype in (np.float64, np.complex128) for tensor in (*node.operands, *node.outputs)):
        return "the GPU's kernels have no float64"
    return graphs.refusal(RULES, node)


def lower(graph: Graph, card: Card, options: Options, control: Control) -> CudaLowering:
    """Every launch of a run, in order."""
    graph = settle_padding(multiply_fewer_values(graph) if options.fuse else graph)
    inputs, outputs = ([held_as(tensor) for tensor in side] for side in (graph.inputs, graph.outputs))
    table = View.new((Slot.ARRAYS + len(inputs) + len(outputs),), I64, base=Region.TABLE)
    target = TARGETS[card.generation]
    shared = Shared(target, options.fuse, control, table.slice(0, Slot.FAULT, 1))
    low = CudaLowering(shared, Placement(graph, outputs, RULES, target, options.fuse), card)
    shared.launches += transfers(table.slice(0, Slot.ARRAYS, len(inputs)), inputs, inward=True)
    graphs.lower_nodes(low, RULES, graph, inputs, outputs)
    shared.launches += transfers(
        table.slice(0, Slot.ARRAYS + len(inputs), len(outputs)), outputs, inward=False
    )
    return low


def generate(graph: Graph, card: Card, options: Options, control: Control) -> Artifact:
    low = lower(graph, card, options, control)
    launches = low.shared.launches
    # As if a first launch and a last used them, so that nothing else ever takes the place of filled storage.
    filled = Launch(Kernel(0), [View(storage, U8, (storage.nbytes,), (1,)) for storage in low.fills], "", ())
    memory = Memory([[each] for each in (filled, *launches, filled)], Arena(), options.reuse_buffers)
    keys = [_key(launch, memory) for launch in launches]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if options.verbosity >= 2:
        for launch, key in zip(launches, keys, strict=True):
            kernel, shape = key[0], list(launch.views[-1].shape)
            log.debug(
                "kernel%d: %d x %d %s %s for %s",
                numbers[key],
                kernel.blocks,
                kernel.threads,
                type(kernel).__name__,
                shape,
                launch.label,
            )
    modules = list(_modules(list(numbers), TARGETS[card.generation], options.verbosity, control))
    weights, listing = memory.weights()
    description = {
        "generation": card.generation,
        "modules": len(modules),
        "launches": [
            {
                "module": numbers[key] // _KERNELS_A_MODULE,
                "kernel": f"kernel{numbers[key]}",
                "blocks": key[0].blocks,
                "threads": key[0].threads,
                "arguments": [[_region(view), memory.offset(view)] for view in launch.views],
                "label": launch.label,
                "origins": list(launch.origins),
            }
            for launch, key in zip(launches, keys, strict=True)
        ],
        "arena": memory.arena,
        "fills": [[memory.offset(view), view.size, low.fills[view.buffer]] for view in filled.views],
        "inputs": [[tensor.dtype.str, list(tensor.shape)] for tensor in graph.inputs],
        "outputs": [[tensor.dtype.str, list(tensor.shape)] for tensor in graph.outputs],
        "faults": low.shared.faults,
        "weights": listing,
    }
    code = {f"ptx{place}": np.frombuffer(text.encode() + b"\0", U8) for place, text in enumerate(modules)}
    return Artifact(description, {**code, "weights": weights})


def _region(view: View) -> int:
    if view.buffer.base is not None:
        return view.buffer.base
    return Region.ARENA if view.buffer.data is None else Region.WEIGHTS


def _key(launch: Launch, memory: Memory) -> Key:
    assert isinstance(launch.kernel, Grid)
    if any(view.buffer.nbytes > LONGEST * view.dtype.itemsize for view in launch.views):
        raise DeviceError(f"once padded, a tensor of {launch.label} is too large for the cuda device")
    return launch.kernel, tuple(
        Argument(Layout.of(view), alignment_of(memory.offset(view)), view.buffer.data is not None)
        for view in launch.views
    )


def _modules(keys: list[Key], target: type[Pascal], verbosity: int, control: Control) -> Iterator[str]:
    for start in range(0, len(keys), _KERNELS_A_MODULE):
        module = ir.Module()
        for number, (kernel, arguments) in enumerate(keys[start : start + _KERNELS_A_MODULE], start):
            control.check()
            v = target(module, f"kernel{number}", len(arguments), kernel.threads)
            kernel.write(v, [Access.of(v, place, argument) for place, argument in enumerate(arguments)])
            v.finish()
        if verbosity >= 3:
            log.debug("IR:\n%s", module)
        text = llvm.assembly(module, target)
        if verbosity >= 4:
            log.debug("PTX:\n%s", text)
        yield text
