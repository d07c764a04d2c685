"""From a graph's nodes to kernels on views, fusing as it goes.

A device subclasses `Lowering` to supply its kernels and `Layer` to supply its sums of products, and adds
its own `Rules` to the common ones.
"""

# Importing these registers their rules.
from atoll.devices.fusion.lowering import elementwise, gathers, moves, reductions  # noqa: F401
