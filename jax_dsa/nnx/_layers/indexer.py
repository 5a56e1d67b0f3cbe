"""The lightning indexer as a layer."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core.dims import Dim
from jax_dsa.nnx._layers import compact_state, fields
from jax_dsa.nnx._layers.caches import Cache, check_cache, present, state_sizes
from jax_dsa.nnx._layers.config import IndexerConfig, check_fit
from jax_dsa.nnx._layers.indexer_steps import IndexerSteps, Selection
from jax_dsa.nnx._layers.layout import Layout, checked_tokens, lay_out
from jax_dsa.nnx._layers.own_pages import PageAxis, on_own_pages
from jax_dsa.nnx._layers.parameters import (
    DEFAULT_KERNEL_INIT,
    Parameters,
    Sharding,
)
from jax_dsa.nnx._layers.runs import earlier_in_run, places


class Indexer(IndexerSteps):
    """Chooses the keys that each token attends to. No gradient reaches its inputs.

    Args:
        config: The indexer's sizes and formats.
        dtype: The dtype to compute in. The default promotes the input with the parameters.
        param_dtype: The dtype of the matrices. The other parameters are always float32.
        kernel_init: The initializer of the projections.
        sharding: The mesh axes over which to split the parameters' `"hidden"` and `"rank"` axes.
        implementation: `"triton"` or `"xla"` for every op, or None for the fastest.
        rngs: The random state for the parameters.

    Raises:
        TypeError: If a configuration, a dtype or `rngs` is of the wrong kind.
        ValueError: If `sharding` or `implementation` is unknown, or if the config is that of a V4.1
            indexer, which exists only as a part of `CompressedAttention`.
    """

    def __init__(
        self,
        config: IndexerConfig,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        sharding: Sharding | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        fields.instance("config", config, IndexerConfig)
        check_fit(config, key_source="input", candidate_blocks=None, uses_candidates=False)
        make = Parameters(dtype, param_dtype, kernel_init, sharding, rngs)
        super().__init__(config, make, implementation)

    def init_cache(
        self, rows: Dim, length: Dim, *, sequences: Dim | None = None, drafts: int = 8
    ) -> Cache:
        """Makes an empty cache.

        Args:
            rows: The number of sequences, or of pages.
            length: The keys in each. A key stands for `config.compression` tokens.
            sequences: With compression and pages, the number of sequences to keep state for. The
                default keeps it for each row or page.
            drafts: How many tokens a sequence must be able to go back, as after rejected drafts.

        Returns:
            A dict with `"keys"`, `[rows, length, head_dim]` as floats or `Quantized`. With
            compression it also has `"recent"`, the float32 state from which the next keys are
            made. Its first axis counts the rows, or the sequences.

        Raises:
            TypeError: If a size is neither an integer nor symbolic.
            ValueError: If a size is below 1, or `drafts` is negative.
        """
        config, (states, drafts) = self.config, state_sizes(rows, sequences, drafts)
        cache = {"keys": self._empty_keys(rows, length)}
        if config.compression == 1:
            return cache
        if sequences is None and drafts < compact_state.GROUPS * config.compression:
            return cache | {
                "recent": compact_state.empty(rows, config.compression, config.head_dim)
            }
        return cache | {"recent": self.compressor.init_state(states, drafts)}

    def __call__(
        self,
        x: ArrayLike,
        q_latent: ArrayLike,
        positions: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        cache: Cache | None = None,
        page_table: ArrayLike | None = None,
        starts: ArrayLike | None = None,
        sequences: ArrayLike | None = None,
        context_axis: Hashable = None,
        page_axis: PageAxis = None,
    ) -> Selection:
        """Chooses up to `config.k` of the keys that each token sees.

        Args:
            x: Floats `[B, T, hidden_size]`: the attention's input, after its norm.
            q_latent: Floats `[B, T, q_rank]`: the attention's query latent, after its norm.
            positions: Integers `[B, T]` or `[1, T]`, as `SparseAttention` takes them. With
                compression and a cache, a sequence's tokens must be adjacent and in order, unless
                `segment_ids` are given.
            segment_ids: Integers `[B, T]` or `[1, T]`, as `SparseAttention` takes them.
            cache: From `init_cache`, or from the last call. It needs `positions`.
            page_table: Integers `[B, max_pages]`, to use the cache's rows as a pool of pages.
            starts: Integers `[B, T]` or `[1, T]`: the column of the first key of each token's
                sequence. With compression, it needs `page_table`.
            sequences: With `page_table`, the number under which each row's state is kept, as
                integers `[B]`, or with `starts` each token's, as `[B, T]`. A number that the cache
                does not have marks padding. Without compression there is no state to keep.
            context_axis: Inside `shard_map`, the mesh axis that splits the cache's columns. With
                compression and pages, it needs `sequences`.
            page_axis: The mesh axis over which the batch and the cache's rows are both split.
                `page_table` and `sequences` then number what a row's own device has, from 0.

        Returns:
            A `Selection`, with the chosen keys, the new cache and the operands of `indexer_loss`.

        Raises:
            TypeError: If an array has the wrong dtype, or `cache` is not this layer's kind.
            ValueError: If a shape does not fit, or an argument lacks one that it needs.
                `page_table`, `starts`, `sequences` and `context_axis` all need a cache, and
                `page_axis` needs `page_table`.
        """
        config = self.config
        x = checked_tokens("x", x, config.hidden_size)
        q_latent = checked_tokens("q_latent", q_latent, config.q_rank, x.shape[:2])
        makers = partial(self.init_cache, drafts=0), partial(self.init_cache, sequences=1)
        check_cache(cache, *makers, rings="recent")
        placing: dict[str, Any] = {
            "segment_ids": segment_ids,
            "page_table": page_table,
            "starts": starts,
            "sequences": sequences,
        }
        if page_axis is not None:
            placing |= {"x": x, "q_latent": q_latent, "positions": positions, "cache": cache}
            return on_own_pages(
                Indexer.__call__, self, page_axis, placing, context_axis=context_axis
            )
        layout = lay_out(
            x,
            positions,
            config.compression,
            cache and cache["keys"],
            **placing,
            context_axis=context_axis,
            state=cache and cache.get("recent"),
        )
        chosen = self._select(
            layout.without_padding(x), layout.without_padding(q_latent), layout, cache
        )
        chosen = chosen._replace(weights=layout.showing_refusals(chosen.weights))
        if segment_ids is None or cache is not None or config.compression > 1:
            return chosen
        return _along_the_row(chosen, layout)

    def _select(
        self, x: jax.Array, q_latent: jax.Array, layout: Layout, cache: Cache | None
    ) -> Selection:
        x, q_latent = lax.stop_gradient((x, q_latent))
        stored, state = (cache["keys"], cache.get("recent")) if cache else (None, None)
        keys, state = self._keys(x, layout, stored, state)
        chosen, _ = self._choose(x, q_latent, keys, layout)
        if chosen.keys is not None:
            return chosen._replace(keys=chosen.keys[:, : x.shape[1] // layout.compression])
        return chosen._replace(cache=present(keys=keys, recent=state))


def _along_the_row(chosen: Selection, layout: Layout) -> Selection:
    """The caller's own attention has its keys where the tokens lie, and not in their order."""
    in_a_row = earlier_in_run(chosen.ends - 1, chosen.starts)
    has_window = (layout.positions >= 0) & (in_a_row == layout.earlier)
    place = places(layout.positions)
    return chosen._replace(
        indices=layout.from_columns(chosen.indices),
        keys=layout.as_given(chosen.keys),
        starts=place - in_a_row,
        ends=jnp.where(has_window, place + 1, 0),
    )
