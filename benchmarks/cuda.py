"""The cuda device at batch 1, from host array to host array, beside PyTorch and beside the cpu device.

python -m benchmarks.cuda                   # Needs torch and torchvision.
python -m benchmarks.cuda --corpus [PART]   # Models on the GPU and on the CPU, and where plans put them.
"""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import warnings

import numpy as np

import atoll
from atoll.devices.cuda.running.gpu import open_gpu
from atoll.system.processor import processor_name, usable_cores
from benchmarks.timing import alternate, seconds
from tests import corpus
from tests.cuda.harness import on_gpu
from tests.cuda.test_models import inputs_of

ARCHITECTURES = {"mobilenet_v2_224_int8": "mobilenet_v2", "resnet50_224_int8": "resnet50"}
ROUNDS, TURN = 9, 0.02


def torch_calls(architecture):
    """PyTorch at its best: float16, norms folded, cuDNN's fastest kernels, and one graph with both copies."""
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    folded = fuse(getattr(torchvision.models, architecture)().eval()).cuda().half()
    image = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)

    def captured(layout, scripted):
        given = torch.empty(image.shape, dtype=torch.uint8).pin_memory()
        scores = torch.empty((1, 1000), dtype=torch.half).pin_memory()
        model = copy.deepcopy(folded).to(memory_format=layout)

        def prepared():
            return given.cuda(non_blocking=True).permute(0, 3, 1, 2).to(torch.half, memory_format=layout)

        if scripted:  # This joins a convolution with its bias, sum and ReLU in one call of cuDNN.
            model = torch.jit.optimize_for_inference(torch.jit.trace(model, prepared()))
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            for _ in range(5):
                model(prepared())
        stream.synchronize()
        with torch.cuda.graph(graph):
            scores.copy_(model(prepared()), non_blocking=True)
        staged, results, wait = given.numpy(), scores.numpy(), torch.cuda.current_stream().synchronize

        def call(model=model):  # The graph reads the model's weights, so it must stay.
            staged[...] = image
            graph.replay()
            wait()
            return results.copy()

        return call

    layouts = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}
    return {
        name + ", fused" * scripted: captured(layout, scripted)
        for (name, layout), scripted in itertools.product(layouts.items(), (False, True))
    }


def call_of(net):
    inputs = inputs_of(net, 0)
    return lambda: net.run(*inputs)


def medians(calls):
    return np.median(alternate(calls, ROUNDS, TURN), axis=0) * 1e3


def plan_of(net):
    return " + ".join(step.device for step in net.plan)


def beside_torch():
    for name, architecture in ARCHITECTURES.items():
        net, peers = atoll.compile(corpus.model(name), devices=["cuda", "cpu"]), torch_calls(architecture)
        ours, *theirs = medians([call_of(net), *peers.values()])
        print(f"{name} on {plan_of(net)}: {ours:.3f} ms, {min(theirs) / ours:.2f} times PyTorch's best")
        for variant, time in zip(peers, theirs, strict=True):
            print(f"  PyTorch, {variant}: {time:.3f} ms", flush=True)


def beside_the_cpu(name):
    path, host = corpus.model(name), ["cpu", "reference"]
    planned = atoll.compile(path, devices=["cuda", *host])
    others = [
        on_gpu(path, *host, cache=True),
        atoll.compile(path, devices=host, threads=1),
        atoll.compile(path, devices=host),
    ]
    chosen, whole, one, many = medians([call_of(net) for net in (planned, *others)])
    print(
        f"{name} on {plan_of(planned)}: {chosen:.3f} ms; all that it takes on the GPU {whole:.3f}; "
        f"on one core {one:.3f}; on the default threads {many:.3f}",
        flush=True,
    )


def under_load():
    """MobileNetV2 at each priority, while three threads keep the GPU busy with ResNet-50 at a low one."""
    net, other = (on_gpu(corpus.model(name), cache=True) for name in ARCHITECTURES)
    stop, inputs, others = threading.Event(), inputs_of(net, 0), inputs_of(other, 0)

    def load():
        while not stop.is_set():
            other.run(*others, priority="low")

    threads = [threading.Thread(target=load) for _ in range(3)]
    for thread in threads:
        thread.start()
    calls = [functools.partial(net.run, *inputs, priority=priority) for priority in ("high", "low")]
    high, low = np.median([[seconds(call) for call in calls] for _ in range(1000)], axis=0) * 1e3
    stop.set()
    for thread in threads:
        thread.join()
    print(f"mobilenet_v2_224_int8 under load: {high:.3f} ms at high priority, {low:.3f} ms at low")


def starts():
    """From the start of a process to its first answer, with an empty cache and then with a full one."""
    code = "import sys, atoll; n = atoll.compile(sys.argv[1]); n.run(n.allocate(n.inputs[0]))"
    for name in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"ATOLL_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, "-c", code, corpus.model(name)]
            cold, warm = (
                seconds(functools.partial(subprocess.run, command, env=environment, check=True))
                for _ in range(2)
            )
        print(f"{name} starts in {cold:.2f} s, and from the cache in {warm:.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpus", nargs="?", const="", metavar="PART", help="of the models' names")
    part = parser.parse_args().corpus
    warnings.filterwarnings("ignore", module="torch")
    print(f"{open_gpu(0).name}; {processor_name()}, {usable_cores()} cores")
    if part is None:
        beside_the_cpu("ssd_mobilenet_v1_300_uint8")
        under_load()
        beside_torch()
        starts()
    for name in corpus.cpu_models():
        if part is not None and part in name:
            beside_the_cpu(name)


if __name__ == "__main__":
    main()
