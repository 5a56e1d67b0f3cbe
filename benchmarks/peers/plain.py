"""The indexer as one would write it with no kernels, in chunks of queries so that it fits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Tensor = Any

_CHUNK_ELEMENTS = 1 << 29  # Of [queries, heads, keys].


def _chunk(queries: int, heads: int, keys: int) -> int:
    return max(1, min(queries, _CHUNK_ELEMENTS // (heads * keys)))


def jax_indexer(q: Any, keys: Any, weights: jax.Array, ends: jax.Array, k: int) -> jax.Array:
    key_values = keys.dequantize().astype(jnp.bfloat16)

    def select(row: tuple[jax.Array, ...]) -> jax.Array:
        query, weight, end = row
        dots = jnp.einsum("hd,nd->hn", query, key_values, preferred_element_type=jnp.float32)
        scores = (jax.nn.relu(dots) * weight[:, None]).sum(0)
        return jax.lax.top_k(jnp.where(jnp.arange(len(scores)) < end, scores, -jnp.inf), k)[1]

    rows = q.dequantize().astype(jnp.bfloat16), weights, ends
    return jax.lax.map(
        select, rows, batch_size=_chunk(len(weights), weights.shape[1], len(key_values))
    )


def torch_indexer(q: Any, keys: Any, weights: Tensor, ends: Tensor, k: int) -> Callable[[], Tensor]:
    """In bfloat16. Dequantizing is not timed."""
    import torch

    q, keys = ((x.values.float() * x.scales).bfloat16() for x in (q, keys))
    weights, positions = weights.bfloat16(), torch.arange(len(keys), device=keys.device)
    chunk = _chunk(len(q), q.shape[1], len(keys))

    def select(q: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        scores = torch.einsum("th,thn->tn", weights, (q @ keys.T).relu_())
        return scores.masked_fill_(positions >= ends[:, None], -torch.inf).topk(k, sorted=False)[1]

    chunks = list(zip(q.split(chunk), weights.split(chunk), ends.split(chunk), strict=True))
    return lambda: torch.cat([select(*rows) for rows in chunks])
