"""The dense loss of each query, or its slopes, from its keys' attention and scores."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._formats.slots import Arrays
from jax_dsa.kernels.common.launch import launch, read_size, read_window


def losses(**comparison: jax.Array) -> jax.Array:
    loss = jax.ShapeDtypeStruct(comparison["ends"].shape, jnp.float32)
    return _compare(comparison | {"d_loss": None}, loss=loss)["loss"]


def slopes(*, scores: jax.Array, **comparison: jax.Array) -> jax.Array:
    """Replaces the scores in the windows by their gradient, given `d_loss`."""
    return _compare(comparison, scores=scores, loss=None)["scores"]


def _compare(inputs: dict[str, Any], **outputs: Any) -> Arrays:
    entries, queries, columns = inputs["attention"].shape
    return launch(
        compare_rows,
        tasks=entries * queries,
        inputs=inputs,
        sizes={"rows": entries * queries, "columns": columns},
        outputs=outputs,
        KEYS=1024,
        num_warps=4,
    )


@triton.jit
def compare_rows(
    attention: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    d_loss: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scores: tl.tensor,
    loss: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """A task is a query, and walks its window twice: first for what normalises each side."""
    columns = read_size(columns)
    for row in range(tl.program_id(0), read_size(rows), tl.num_programs(0)):
        start, end = read_window(starts, ends, row, columns)
        place = tl.cast(row, tl.int64) * columns
        totals, powers = tl.zeros([KEYS], tl.float32), tl.zeros([KEYS], tl.float32)
        tops = tl.full([KEYS], -3e38, tl.float32)
        for first in range(start // KEYS * KEYS, end, KEYS):
            column = first + tl.arange(0, KEYS)
            is_seen = (column >= start) & (column < end)
            totals += tl.load(attention + place + column, is_seen, 0)
            score = tl.load(scores + place + column, is_seen, -float("inf"))
            new_tops = tl.maximum(tops, score)
            powers = powers * tl.exp(tops - new_tops) + tl.exp(score - new_tops)
            tops = new_tops
        total, top = tl.sum(totals), tl.max(tops)
        lse = top + tl.log(tl.sum(powers * tl.exp(tops - top)))

        terms = tl.zeros([KEYS], tl.float32)
        for first in range(start // KEYS * KEYS, end, KEYS):
            column = first + tl.arange(0, KEYS)
            is_seen = (column >= start) & (column < end)
            target = tl.load(attention + place + column, is_seen, 0) / total
            log_softmax = tl.load(scores + place + column, is_seen, 0) - lse
            if loss is None:
                slope = (tl.exp(log_softmax) - target) * tl.load(d_loss + row)
                tl.store(scores + place + column, tl.where(total == 0, 0, slope), is_seen)
            else:
                terms += tl.where(target == 0, 0, target * (tl.log(target) - log_softmax))
        if loss is not None:
            tl.store(loss + row, tl.where(total == 0, 0, tl.sum(terms)))
