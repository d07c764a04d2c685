"""Attention and rotary embeddings, the standard's and Microsoft's."""

from __future__ import annotations

import math

import numpy as np

from atoll.formats.onnx.mapping import MICROSOFT, Integers, maps
from atoll.formats.onnx.mappings.quantized import scaled_matmul
from atoll.formats.onnx.values import Traced, join, stack
from atoll.operators import require


def _heads(x: Traced, count: int) -> Traced:
    """As [batch, head, token, depth]."""
    if x.rank == 4:
        return x
    batch, tokens, depth = x.shape
    return x.reshape([batch, tokens, count, depth // count]).moveaxis(2, 1)


def _merged(x: Traced) -> Traced:
    batch, heads, tokens, depth = x.shape
    return x.moveaxis(1, 2).reshape([batch, tokens, heads * depth])


def _attended(
    q: Traced, k: Traced, v: Traced, scale: float | None, *biases: Traced | None, softcap: float = 0.0
) -> Traced:
    """Several heads of the queries may share each of the keys and values."""
    (batch, heads, tokens, depth), groups = q.shape, k.shape[1]

    def multiplied(rows: Traced, other: Traced, transposed: bool) -> Traced:
        if groups == heads:
            return rows.apply("BATCH_MATMUL", other, adj_y=transposed)
        rows = rows.reshape([batch, groups, heads // groups, tokens, rows.shape[-1]])
        product = rows.apply("BATCH_MATMUL", other.unsqueeze(2), adj_y=transposed)
        return product.reshape([batch, heads, tokens, product.shape[-1]])

    scores = multiplied(q * (scale or 1 / math.sqrt(depth)), k, True)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    for bias in filter(None, biases):
        scores = scores + bias
    return multiplied(scores.apply("SOFTMAX"), v, False)


def _hiding(hidden: Traced, like: Traced, penalty: float = -math.inf) -> Traced:
    return hidden.choose(like.beside(penalty), 0)


def _future(q: Traced, k: Traced, past: int) -> Traced:
    return _hiding(q.arange(k.shape[2]) > (q.arange(q.shape[2]) + past).unsqueeze(1), q)


@maps("Attention", partial=True)
def attention(
    q: Traced,
    k: Traced,
    v: Traced,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Traced:
    queries, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    queries = queries * 0 if scale == 0 else queries
    y = _attended(queries, k, v, scale, _future(queries, k, 0) if is_causal else None, softcap=softcap)
    return y if q.rank == 4 else _merged(y)


def _padding(mask: Traced | None, k: Traced, penalty: float) -> Traced | None:
    """From ones and zeros, or from each sequence's end and perhaps its start."""
    if mask is None:
        return None
    batch, _, tokens, _ = k.shape
    if mask.rank > 1:
        require(mask.rank <= 3, "atoll does not have masks of four axes")
        return _hiding((mask if mask.rank == 3 else mask.unsqueeze(1)).unsqueeze(1) <= 0, k, penalty)
    require(mask.size in (batch, 2 * batch), "atoll does not have masks of packed sequences")
    hidden = k.arange(tokens) >= mask.cut(0, 0, batch).along(0, 4)
    if mask.size != batch:
        hidden = hidden | (k.arange(tokens) < mask.cut(0, batch, batch).along(0, 4))
    return _hiding(hidden, k, penalty)


@maps("MultiHeadAttention", domain=MICROSOFT, types=(0, 0, 0))
def multi_head_attention(
    q: Traced,
    k: Traced,
    v: Traced,
    bias: Traced | None = None,
    mask: Traced | None = None,
    offsets: Traced | None = None,
    past_k: Traced | None = None,
    past_v: Traced | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int = 1,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Traced]:
    if bias:  # Keys and values that come split into heads have had theirs.
        depth = q.shape[2]
        q = q + bias.cut(0, 0, depth)
        if k.rank == 3:
            k, v = k + bias.cut(0, depth, depth), v + bias.cut(0, 2 * depth, v.shape[2])
    q, k, v = (_heads(each, num_heads) for each in (q, k, v))
    if past_k and past_v:
        k, v = join([past_k, k], 2), join([past_v, v], 2)
    future = _future(q, k, past_k.shape[2] if past_k else 0) if unidirectional else None
    return [_merged(_attended(q, k, v, scale, _padding(mask, k, mask_filter_value), offsets, future)), k, v]


@maps("Attention", domain=MICROSOFT, types=(0, 0))
def projected_attention(
    x: Traced,
    weights: Traced | None = None,
    bias: Traced | None = None,
    mask: Traced | None = None,
    past: Traced | None = None,
    offsets: Traced | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int = 1,
    qkv_hidden_sizes: Integers = (),
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int = 1,
) -> list[Traced]:
    x = x @ weights if weights else x
    x = x + bias if bias else x
    a, b, c = qkv_hidden_sizes or [x.shape[2] // 3] * 3
    y, k, v = multi_head_attention(
        x.cut(2, 0, a),
        x.cut(2, a, b),
        x.cut(2, a + b, c),
        None,
        mask,
        offsets,
        past and past.pick(0, 0),
        past and past.pick(0, 1),
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [y, stack([k, v], 0)] if outputs > 1 else [y]


@maps("QAttention", domain=MICROSOFT, types=(2, 2))
def quantized_attention(
    x: Traced,
    weights: Traced,
    bias: Traced,
    x_scale: Traced,
    w_scale: Traced,
    mask: Traced | None = None,
    x_zero: Traced | None = None,
    w_zero: Traced | None = None,
    past: Traced | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int = 1,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int = 1,
) -> list[Traced]:
    return projected_attention(
        scaled_matmul(x, weights, x_scale, w_scale, x_zero, w_zero),
        None,
        bias,
        mask,
        past,
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
    )


def _rotated(x: Traced, cos: Traced, sin: Traced, interleaved: bool) -> Traced:
    """`x` is split into heads, and the angles are [batch, token, pair]. Depth past those stays as it is."""
    half, cos, sin = cos.shape[-1], cos.unsqueeze(1), sin.unsqueeze(1)
    a, b = (x.cut(3, part, half, 2) if interleaved else x.cut(3, part * half, half) for part in range(2))
    turned = stack([a * cos - b * sin, a * sin + b * cos], 4 if interleaved else 3)
    return join([turned.reshape([*x.shape[:3], 2 * half]), x.cut(3, 2 * half, x.shape[3] - 2 * half)], 3)


@maps("RotaryEmbedding")
def rotary_embedding(
    x: Traced,
    cos: Traced,
    sin: Traced,
    positions: Traced | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Traced:
    cos, sin = (each.cut(-1, 0, rotary_embedding_dim // 2 or each.shape[-1]) for each in (cos, sin))
    cos, sin = (each.take(positions) if positions else each for each in (cos, sin))
    y = _rotated(_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1])), cos, sin, interleaved)
    return y if x.rank == 4 else _merged(y)


@maps("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_from(
    x: Traced,
    positions: Traced,
    cos: Traced,
    sin: Traced,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Traced:
    """One position is that of the first token."""
    if positions.rank < 2:
        positions = (x.arange(x.shape[-2], positions.dtype) + positions.single()).unsqueeze(0)
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@maps("GroupQueryAttention", domain=MICROSOFT, types=(0, 0, 0))
def group_query_attention(
    q: Traced,
    k: Traced | None = None,
    v: Traced | None = None,
    past_k: Traced | None = None,
    past_v: Traced | None = None,
    last: Traced | None = None,
    total: Traced | None = None,
    cos: Traced | None = None,
    sin: Traced | None = None,
    *,
    do_rotary: bool = False,
    kv_num_heads: int = 1,
    local_window_size: int = -1,
    num_heads: int = 1,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> list[Traced]:
    """`last` is each sequence's last position. The cache grows to `total`, unless it has that room."""
    if last is None or total is None:
        raise ValueError("the sequences' lengths are missing")
    if k and v:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    else:
        packed = _heads(q, num_heads + 2 * kv_num_heads)
        q, (k, v) = packed.cut(1, 0, num_heads), packed.cut(1, num_heads, 2 * kv_num_heads).parts(1, 2)
    tokens = q.shape[2]
    positions = (last.along(0, 2) + 1 - tokens).at_least(0) + q.arange(tokens)
    if do_rotary and cos and sin:
        q, k = (
            _rotated(each, cos.take(positions), sin.take(positions), rotary_interleaved) for each in (q, k)
        )
    if past_k and past_v:
        room = total.cast(np.int32).at_least(past_k.shape[2]).integer()
        places = positions.unsqueeze(1).unsqueeze(3).broadcast(k.shape)
        k, v = (
            past.pad({2: (0, room - past.shape[2])}).apply("SCATTER_INTO", places, new, axis=2)
            for past, new in ((past_k, k), (past_v, v))
        )
    behind = positions.unsqueeze(1).unsqueeze(3) - q.arange(k.shape[2])
    hidden = (behind < 0) | (behind >= local_window_size) if local_window_size > 0 else behind < 0
    return [_merged(_attended(q, k, v, scale, _hiding(hidden, q), softcap=softcap)), k, v]
