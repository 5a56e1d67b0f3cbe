"""The dense loss and its gradients on the kernels, a chunk of queries at a time.

A chunk holds each key's attention and score. The kernels touch only those in the windows.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, chunk_sizes, for_each_span, put, take
from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import finite
from jax_dsa._formats.slots import Arrays
from jax_dsa.kernels.common.toolchain import require_triton

# Takes all of `q` and `keys`, since a slice would be a copy, and the `corner` in them of a chunk's
# `lse`, `starts` and `ends`. Returns that chunk's attention `[b, t, N]`.
type Weigh = Callable[..., jax.Array]


def loss(weigh: Weigh, *, memory_budget: int, **call: Any) -> Arrays:
    def add_chunk(losses: jax.Array, *spans: Span) -> jax.Array:
        return put(losses, _kernels().losses(**_comparison(weigh, call, *spans)), *spans)

    losses = jnp.zeros(call["ends"].shape, jnp.float32)
    sizes = _chunk_sizes(call, memory_budget)
    return {"loss": for_each_span(losses.shape, sizes, add_chunk, losses)}


def gradients(
    weigh: Weigh, *, deterministic: bool, memory_budget: int, wanted: frozenset[str], **call: Any
) -> Arrays:
    kernels = _kernels()
    from jax_dsa.kernels.indexer_loss import score_gradients

    def add_chunk(results: Arrays, entries: Span, queries: Span) -> Arrays:
        comparison = _comparison(weigh, call, entries, queries)
        q, weights, d_loss = take(
            [call[x] for x in ("index_q", "weights", "d_loss")], entries, queries
        )
        operands = {
            "q": finite(q),
            "keys": keys,
            "weights": finite(weights),
            "d_scores": kernels.slopes(**comparison, d_loss=d_loss),
            "starts": comparison["starts"],
            "first_entry": entries.start,
        }
        results = dict(results)
        if "d_index_keys" in wanted:
            is_new = entries.is_new[:, None] & queries.is_new
            results["d_index_keys"] = score_gradients.add_to_keys(
                results["d_index_keys"],
                **operands,
                ends=jnp.where(is_new, comparison["ends"], 0),
                in_order=deterministic,
            )
        if wanted - {"d_index_keys"}:
            parts = score_gradients.of_queries(**operands, ends=comparison["ends"])
            for name, part in zip(("d_index_q", "d_weights"), parts, strict=True):
                if name in wanted:
                    results[name] = put(results[name], part, entries, queries)
        return results

    keys = finite(call["index_keys"])  # The slopes of those who see a NaN keep it.
    like = {"d_index_q": call["index_q"], "d_weights": call["weights"]}
    like["d_index_keys"] = keys.astype(jnp.float32)
    results = {name: jnp.zeros_like(like[name]) for name in wanted}
    sizes = _chunk_sizes(call, memory_budget)
    results = for_each_span(call["ends"].shape, sizes, add_chunk, results)
    return {name: x.astype(call[name.removeprefix("d_")].dtype) for name, x in results.items()}


def _comparison(weigh: Weigh, call: dict[str, Any], entries: Span, queries: Span) -> Arrays:
    from jax_dsa.kernels.indexer.dense import dense_scores

    def chunk(*names: str) -> Arrays:
        return take({name: call[name] for name in names}, entries, queries)

    window = chunk("starts", "ends")
    corner = jnp.stack([entries.start, queries.start])
    attention = weigh(call["q"], call["keys"], corner, call["scale"], **chunk("lse"), **window)
    q, weights = take((call["index_q"], call["weights"]), entries, queries)
    scores = dense_scores(
        call["index_keys"], entries, q=q, weights=weights, **window, fill_outside=False
    )
    return {"attention": jax.lax.psum(attention, call["split_over"]), "scores": scores, **window}


def _chunk_sizes(call: dict[str, Any], budget: int) -> tuple[Dim, Dim]:
    entries, queries, heads, channels = call["index_q"].shape
    return chunk_sizes(entries, queries, 8 * call["keys"].shape[1] + 4 * heads * channels, budget)


def _kernels() -> ModuleType:
    require_triton()
    from jax_dsa.kernels.indexer_loss import divergence

    return divergence
