"""Counting runs of tokens."""

from __future__ import annotations

from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import Integers, maps
from atoll.formats.onnx.values import Traced, stack
from atoll.graph.limits import check_shape
from atoll.operators import require
from atoll.operators.checks import MANY


@maps("TfIdfVectorizer")
def count_grams(
    x: Traced,
    *,
    max_gram_length: int = 1,
    max_skip_count: int = 0,
    min_gram_length: int = 1,
    mode: Literal["TF", "IDF", "TFIDF"] = "TF",
    ngram_counts: Integers = (),
    ngram_indexes: Integers = (),
    pool_int64s: Integers = (),
    weights: tuple[float, ...] = (),
) -> Traced:
    """The pool holds the grams of each length in turn, and `ngram_counts` says where each length starts."""
    require(
        x.rank in (1, 2) and min(ngram_indexes) >= 0, "it needs rows of tokens, and places for the counts"
    )
    check_shape("the counts", (max(ngram_indexes) + 1,), 8)
    rows, first = (x if x.rank == 2 else x.unsqueeze(0)).cast(np.int64), 0
    totals = x.writer.value(0, np.float32).broadcast([rows.shape[0], max(ngram_indexes) + 1])
    for length, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, length)
        places, first = np.array(ngram_indexes[first : first + len(grams)]), first + len(grams)
        if not (len(grams) and min_gram_length <= length <= max_gram_length):
            continue
        widest = min(max_skip_count + 1, (int(rows.shape[1]) - 1) // (length - 1)) if length > 1 else 1
        require(widest <= MANY, "it skips too far")
        for step in range(1, widest + 1):
            starts = rows.shape[1] - (length - 1) * step
            runs = stack([rows.cut(1, tap * step, starts) for tap in range(length)], -1)
            found = runs.unsqueeze(2).equals(grams).reduce("REDUCE_ALL", [3], keep=False)
            counts = found.cast(np.float32).sum(1, keep=False)
            at = x.writer.value(places).broadcast(counts.shape)
            totals = totals.apply("SCATTER_INTO", at, counts, axis=1, combine="ADD")
    totals = totals.at_most(1) if mode == "IDF" else totals
    if weights and mode != "TF":
        totals *= np.bincount(ngram_indexes, weights)
    return totals if x.rank == 2 else totals.squeeze(0)
