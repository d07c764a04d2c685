"""The Fourier transform of real rows, as two rounds of small matrix products on the common tile."""

from __future__ import annotations

import numpy as np

from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I64
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.layers import Weights
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.operators import lookup
from atoll.operators.selections import Relabel
from atoll.operators.spectra import factors


def _multiplied(low: Lowering, inputs: View, rank: int, matrices: np.ndarray) -> Sums:
    weights = Weights(matrices.astype(F32), np.zeros(matrices.shape[:2], F32))
    return Sums(low, low.target.floats, inputs, rank, weights)


@lowers("RFFT2D")
def real_transform(low: Lowering, node: Node) -> None:
    """With n = inner * a + b and k = p + outer * q, sum first over a for each (b, p), then over b.

    The samples are real, so the first sums for p and outer - p are conjugates, and only half are made.
    """
    x, y = node.input(0), node.output
    length = int(np.ravel(node.input(1).data)[1])  # type: ignore[arg-type]
    (outer, inner), rows, bins = factors(length), y.size // y.shape[-1], y.shape[-1]
    used = min(x.shape[-1], length)
    samples = low.fit(low.view(x).slice(x.rank - 2, 0, 1).slice(x.rank - 1, 0, used), (rows, used))
    depth = ceiling(used, inner)
    if used % inner:
        padded = View.new((rows, depth * inner), F32)
        low.clear(padded.slice(1, used, depth * inner - used))
        low.store(samples, padded.slice(1, 0, used))
        samples = padded

    # The `outer` real numbers that hold the first sums: the cosines' for p up to outer / 2, then the sines'.
    half, p = outer // 2 + 1, np.arange(outer)
    turns = 2 * np.pi / outer * np.outer(p, np.arange(depth))
    first = np.concatenate([np.cos(turns[:half]), -np.sin(turns[1 : outer - half + 1])])
    columns = samples.blocks(1, 0, depth, inner).transpose([0, 2, 1]).inserted(1, outer, 1)
    matrix = low.constant(first.astype(F32)).inserted(0, rows).inserted(2, 1)
    parts = low.temporary(Sums(low, low.target.floats, matrix, 2, columns), (rows, outer, inner))

    # The sums for each p give the bins p + outer * q, and by symmetry the bins -p + outer * (q + 1).
    real_only = _real_part_only(low, y)
    spectrum, pairs = View.new((rows, bins + outer), F32 if real_only else I64), outer - half
    for start, stop, signs in ((0, 1, (1,)), (1, pairs + 1, (1, -1)), (pairs + 1, half, (1,))):
        if start == stop:
            continue
        count, sign = ceiling(bins - start, outer), np.array(signs)[:, None, None]
        numbers = sign * p[start:stop, None, None, None] + outer * (np.arange(count)[:, None] + (sign < 0))
        twiddles = np.exp(-2j * np.pi / length * (numbers * np.arange(inner) % length))
        rotated = np.stack([twiddles, 1j * sign * twiddles][: len(signs)], axis=3)
        matrices = np.stack([rotated.real, rotated.imag][: 2 - real_only], axis=3)
        inputs = parts.slice(1, start, stop - start).spliced(2, (len(signs), (half - 1) * inner), (inner, 1))
        sums = View.new((rows, stop - start, len(signs), count), spectrum.dtype)
        floats = View(sums.buffer, F32, (sums.buffer.nbytes // 4,), (1,))
        low.store(_multiplied(low, inputs, 1, matrices.reshape(stop - start, -1, len(signs), inner)), floats)
        for place, step in enumerate(signs):
            axes = [spectrum.axes[0], (count, outer), (stop - start, step)]
            source = sums.spliced(2, shift=place * count).transpose([0, 2, 1])
            low.store(source, spectrum.with_axes(axes, step * start + outer * (step < 0)))
    low.define(y, spectrum.slice(1, 0, bins))


def _real_part_only(low: Lowering, tensor: Tensor) -> bool:
    """Whether nothing reads a complex tensor's imaginary part. It is then held as float32."""
    readers = low.placement.consumers[tensor]
    if tensor in low.placement.homes or not low.placement.fuse:
        return False
    return all(
        (reader.operator in ("REAL", "CAST") and reader.output.dtype.kind != "c")
        or (isinstance(lookup(reader.operator), Relabel) and _real_part_only(low, reader.output))
        for reader in readers
    )
