"""Small models, each with one of the traits that an interpreter must handle."""

import numpy as np

from atoll import Builder
from atoll.formats.tflite import write
from atoll.graph import Graph, Model, Node, Signature, Tensor
from atoll.graph.tensor import RESOURCE

FLOAT = np.dtype("float32")


def weights(*shape):
    return np.random.default_rng(sum(shape)).uniform(-0.5, 0.5, shape).astype(FLOAT)


def dense(depth=2):
    """Takes [any, 4] and [3], and gives [any, 3]."""
    b = Builder()
    x, offset = b.input("x", (None, 4)), b.input("offset", (3,))
    for layer in range(depth):
        x = b.tanh(b.fully_connected(x, weights(4, 4), weights(4)), name=f"hidden{layer}")
    return write(b.build({"y": b.add(b.fully_connected(x, weights(3, 4), weights(3)), offset)}))


def recurrent():
    """Its state is a variable tensor."""
    b = Builder()
    x, scale = b.input("x", (1, 2)), b.input("scale", (None, 1))
    cell = (weights(3, 2), weights(3, 3), weights(3), b.variable((1, 3)))
    hidden = b.node("RNN", x, *cell, fused_activation_function="TANH", name="hidden")
    return write(b.build({"y": b.multiply(hidden, scale)}))


def data_dependent():
    b = Builder()
    x = b.input("x", (5,))
    return write(b.build({"places": b.node("WHERE", b.node("GREATER", x, np.float32(0), name="positive"))}))


def echo():
    """One output is its input, and the other is listed twice."""
    x, y = Tensor("x", (2,), FLOAT), Tensor("y", (2,), FLOAT)
    return write(Graph([x], [y, x, y], [Node("NEG", [x], [y])]))


def counter():
    """Three signatures share a resource variable: `add` adds to it, `store` sets it and `read` scales it."""

    def tensors(*names):
        handle = Tensor("total", (), RESOURCE)
        first = Node("VAR_HANDLE", [], [handle], {"shared_name": "total", "container": ""})
        return first, handle, *(Tensor(name, (2,), FLOAT) for name in names)

    first, handle = tensors()
    start = Tensor("start", (2,), FLOAT, data=np.float32([10, 20]))
    initialise = Graph([], [], [first, Node("ASSIGN_VARIABLE", [handle, start], [])])

    def signature(x, y, nodes):
        once = Node("CALL_ONCE", [], [], {"init_subgraph": initialise})
        return Signature(Model([x], [y], [once, *nodes]), {"x": x}, {"y": y})

    first, handle, x, old, new, y = tensors("x", "old", "new", "y")
    nodes = [first, Node("READ_VARIABLE", [handle], [old]), Node("ADD", [old, x], [new])]
    add = signature(x, y, [*nodes, Node("ASSIGN_VARIABLE", [handle, new], []), Node("NEG", [new], [y])])

    first, handle, x, square, y = tensors("x", "square", "y")
    nodes = [first, Node("SQUARE", [x], [square]), Node("ASSIGN_VARIABLE", [handle, square], [])]
    store = signature(x, y, [*nodes, Node("NEG", [x], [y])])

    first, handle, x, old, y = tensors("x", "old", "y")
    x.shape, x.signature, y.shape, y.signature = (1, 2), (-1, 2), (1, 2), (-1, 2)
    read = signature(x, y, [first, Node("READ_VARIABLE", [handle], [old]), Node("MUL", [old, x], [y])])

    add.graph.signatures = {"add": add, "store": store, "read": read}
    return write(add.graph)


def loop():
    """Counts up to its input, so a large one runs for ever."""
    condition, body, main = Builder(), Builder(), Builder()
    more = condition.node("LESS", condition.input("i", (), "int64"), condition.input("n", (), "int64"))
    step = [body.add(body.input("i", (), "int64"), np.int64(1)), body.input("n", (), "int64")]
    parts = {"cond_subgraph": condition.build(more), "body_subgraph": body.build(step)}
    return write(main.build(main.several("WHILE", np.int64(0), main.input("n", (), "int64"), **parts)[0]))


def placeholder():
    """Its stored shape, [1, 1], cannot be cut into pairs. It works out the pairs' shape as it runs."""
    b = Builder()
    x = b.input("x", (1, None), maximum=(1, 8))
    shape = b.node("FLOOR_DIV", b.node("SHAPE", x), np.int32([1, 2]))
    graph = b.build({"pairs": b.node("RESHAPE", x, b.concatenate([shape, np.int32([2])]))})
    graph.inputs[0].shape, graph.inputs[0].maximum = (1, 1), None
    return write(graph)
