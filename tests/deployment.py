"""Small models, a device whose abilities a test decides, and a way to run another process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import atoll
from atoll.devices.protocol import Cost
from atoll.devices.reference import ReferenceDevice
from atoll.formats.tflite import write

REPOSITORY = Path(__file__).resolve().parents[1]
X = np.arange(-32, 32, dtype=np.int8).reshape(1, 64)


def dense(seed=0, units=128):
    """The bytes of an integer model, which takes any number of rows like X."""
    b = atoll.Builder()
    x = b.input("x", (None, 64), "int8", range=(-1, 1))
    weights = np.random.default_rng(seed).normal(size=(units, 64)) / 8
    hidden = b.fully_connected(x, weights, activation="relu", range=(0, 1), name="hidden")
    return write(b.build({"y": b.fully_connected(hidden, np.eye(8, units), range=(0, 1))}))


def answer(model, x=X, **settings):
    return atoll.compile(model, devices=["reference"], cache=False, **settings).run(x)[0]


def chain(*operators, size=4):
    b = atoll.Builder()
    x = b.input("x", (size,))
    for operator in operators:
        x = b.node(operator, x)
    return b.build(x)


class Accelerator(ReferenceDevice):
    """Runs in NumPy the operators that it has a cost for. A cost is seconds, or seconds and joules."""

    def __init__(self, name="accelerator", overhead=0.0, per_byte=0.0, **costs):
        self.name, self.overhead, self.per_byte, self.costs = name, Cost(overhead, overhead), per_byte, costs

    def refusal(self, node):
        return None if node.operator in self.costs else "not built in"

    def cost(self, node):
        cost = self.costs[node.operator]
        return Cost(*cost) if isinstance(cost, tuple) else Cost(cost, cost)

    def transfer(self, nbytes):
        return Cost(nbytes * self.per_byte, nbytes * self.per_byte)


def steps(net):
    return [(step.device, *step.operators) for step in net.plan]


def start(code, *arguments, **environment):
    prologue = "import sys, numpy as np, atoll\nX = np.arange(-32, 32, dtype=np.int8).reshape(1, 64)\n"
    command = [sys.executable, "-c", prologue + textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, cwd=REPOSITORY, **pipes)


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.strip()
