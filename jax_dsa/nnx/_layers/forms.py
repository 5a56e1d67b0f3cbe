"""The two forms of latent attention, and which queries of a call take which.

The absorbed form applies the up-projection to queries and outputs, and reads k latents a query. The
expanded form applies it to the latents. A key then costs under half as much, but neighbouring
queries share theirs, so each pays for all that it sees.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.expanded_mla.api import has_kernels
from jax_dsa.nnx._layers.config import AttentionConfig
from jax_dsa.nnx._layers.indexer_steps import Selection
from jax_dsa.nnx._layers.layout import Layout
from jax_dsa.nnx._layers.rounding import Latents

_FEWEST_QUERIES = 256
_MOST_KEYS_PER_QUERY = 2  # Expanded keys then take about the memory of absorbed queries.
_SPLIT_MULTIPLE = 1024


class Queries(NamedTuple):
    """All that attention and the loss know of each token. Every array is `[B or 1, T, ...]`."""

    latent: jax.Array
    rotation: Rotation
    seen: dict[str, Any]
    scoring: Selection | None  # Without its keys, and only if the loss is wanted.


def count_expanded(
    config: AttentionConfig, q_latent: jax.Array, keys: Latents, k: Dim, layout: Layout
) -> int:
    """How many of the first queries should take the expanded form, if each reads `k` keys."""
    tokens, count, dtype = q_latent.shape[1], keys.shape[1], q_latent.dtype
    widths = config.nope_dim, config.rope.channels, config.value_dim
    if (
        any(map(is_symbolic_dim, (tokens, count, k)))
        or not has_kernels(widths, dtype)
        or not (isinstance(keys, QuantizedLatents) or keys.dtype == dtype)
        or layout.page_table is not None
        or layout.context_axis is not None
        or not _FEWEST_QUERIES <= tokens <= count <= _MOST_KEYS_PER_QUERY * tokens
    ):
        return 0
    # A query that sees so many keys costs the same in both forms.
    reach = k * (2 * config.kv_rank + config.rope.channels) // sum(widths)
    split = reach // _SPLIT_MULTIPLE * _SPLIT_MULTIPLE
    if not layout.is_cached and _can_split(q_latent) and 0 < 3 * split <= 2 * tokens:
        return split
    return tokens if count - tokens // 2 <= reach else 0


def in_two_parts[T](
    early: Callable[[Queries], T],
    late: Callable[[Queries], T],
    queries: Queries,
    count: int,
    layout: Layout,
) -> T:
    """With no cache, the first `count` tokens in order see only the first `count` keys."""
    queries = layout.in_order(queries)
    first = early(jax.tree.map(lambda x: x[:, :count], queries))
    rest = late(jax.tree.map(lambda x: x[:, count:], queries))
    return layout.as_given(jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), first, rest))


def _can_split(tokens: jax.Array) -> bool:
    """Whether `tokens[B, T, D]` are known to lie on one device along `T`."""
    sharding = jax.typeof(tokens).sharding
    auto_sizes = (sharding.mesh.shape[axis] for axis in sharding.mesh.auto_axes)
    return sharding.spec[1] is None and all(size == 1 for size in auto_sizes)
