"""Tensors, quantization, nodes, graphs and models: what every other layer speaks."""

from atoll.graph.graph import Graph, Node, State
from atoll.graph.model import Model, Signature
from atoll.graph.tensor import Quantization, Shape, Tensor

__all__ = ["Graph", "Model", "Node", "Quantization", "Shape", "Signature", "State", "Tensor"]
