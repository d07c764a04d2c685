"""Names for the ways through the code generator that a plan took, so that tests can insist on them."""

from atoll.devices.cpu.generating.kernels.depthwise import Depthwise
from atoll.devices.cpu.generating.kernels.elementwise import ElementwiseKernel
from atoll.devices.cpu.generating.kernels.reduction import Reduction
from atoll.devices.cpu.generating.kernels.stencil import Stencil
from atoll.devices.cpu.generating.kernels.transform import Evaluating, Transform
from atoll.devices.fusion.expressions import Recipe


def paths_of(batches, target):
    found = set()
    for batch in batches:
        flags = {"split": batch.tasks > 1, "band": len(batch.launches) > 1}
        found.update(name for name, holds in flags.items() if holds)
        for launch in batch.launches:
            found.update(name for name, holds in _flags(launch.kernel, launch.views, target) if holds)
    return found


def _flags(kernel, views, target):
    for recipe in vars(kernel).values():
        if isinstance(recipe, Recipe):
            yield from ((function.__name__, True) for function in recipe.functions())
    if contraction := getattr(kernel, "contraction", None):
        product = contraction.product
        for name in ("floats", "words", "shorts", "bytes"):
            yield name, product._replace(group=product.group // product.fold, fold=1) == getattr(target, name)
        yield "folded", product.fold > 1
        yield "folded with an odd step", contraction.missing
        yield "folded at run time", product.fold > 1 and not contraction.padded
        yield "folded integers", product.fold > 1 and product.sums.kind == "i"
        yield "rows of padding skipped", contraction.bounds.axes
        yield "columns of padding skipped", contraction.bounds.axes > 1
        yield "a bias for each tap", contraction.corrected
        yield "small bytes", product.budget
        yield "overflow", contraction.extras
        yield "sparse steps", contraction.sparse
        yield "fused overflow", contraction.extras and isinstance(kernel, Depthwise)
        yield "run-time weights", not contraction.padded
        yield "narrow weights", views[1].dtype != product.weights
        yield "part of a vector", contraction.width % target.lanes
    if isinstance(kernel, Depthwise):
        yield "fused", kernel.contraction
        yield "ring", not kernel.contraction
        yield "byte ring", kernel.product.group > 1
        yield "ring of nine bits", kernel.terms > 1
        yield "word ring", kernel.product == target.words
        yield "one-row ring", kernel.ring_shape(target.lanes)[0] == 1
        yield "turned ring", 0 < views[-1].strides[2] < views[-1].strides[3] or views[-1].shape[2] == 1
    if isinstance(kernel, Stencil):
        yield "stencil", True
        yield "stencil along rows", not kernel.goes_down and kernel.rows.taps > 1
        yield "stencil in blocks", views[-1].shape[1] > 1
        yield "turned stencil", 0 < views[-1].strides[2] < views[-1].strides[3]
    if isinstance(kernel, Transform):
        sizes = [side.outputs for side in kernel.sides]
        for size in sizes:
            yield f"{'float' if views[0].dtype.kind == 'f' else 'integer'} winograd {size}", True
        yield "winograd pieces", any(side.pieces > 1 for side in kernel.sides)
        yield "dilated winograd", kernel.free > 3
        yield (
            "winograd edge",
            not isinstance(kernel, Evaluating)
            and any(have < size for have, size in zip(views[-1].shape[-3:-1], sizes, strict=True)),
        )
    if isinstance(kernel, Reduction):
        yield "reduced down" if kernel._plan(target.lanes, views)[2] is None else "reduced along", True
    if isinstance(kernel, ElementwiseKernel):
        walk = kernel._walk(target.lanes, views, max(view.dtype.itemsize for view in views))[1]
        yield (
            "transposed lines",
            1 < walk.rows < walk.lanes > target.lanes and views[0].strides[walk.axis] > 1,
        )
        yield (
            "transposed blocks",
            walk.rows == walk.lanes and any(v.strides[walk.axis] > 1 for v in views[:-1]),
        )
