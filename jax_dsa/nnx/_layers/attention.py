"""DeepSeek-V3.2's attention layer: latent attention over the keys that an indexer chooses."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.attention.api import sparse_mla
from jax_dsa._ops.attention.merge import merge_attention
from jax_dsa._ops.expanded_mla.api import expanded_mla
from jax_dsa._ops.up_projection.api import absorb_queries, expand_values
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.caches import Cache, check_cache, filled_cache
from jax_dsa.nnx._layers.config import AttentionConfig, IndexerConfig, check_fit
from jax_dsa.nnx._layers.forms import Queries, count_expanded, in_two_parts
from jax_dsa.nnx._layers.indexer import Indexer
from jax_dsa.nnx._layers.indexer_steps import IMPLEMENTATIONS, keeps_all
from jax_dsa.nnx._layers.layout import Layout, checked_selection, checked_tokens, lay_out
from jax_dsa.nnx._layers.own_pages import PageAxis, on_own_pages
from jax_dsa.nnx._layers.parameters import (
    DEFAULT_KERNEL_INIT,
    Parameters,
    RMSNorm,
    Sharding,
    by_heads,
    project,
)
from jax_dsa.nnx._layers.rounding import Latents, Rounding, in_dtype_of


class AttentionResult(NamedTuple):
    """What `SparseAttention` returns.

    Attributes:
        out: `[B, T, hidden_size]`, with 0 for padding.
        indices: int32 `[B, T, k]`: the chosen keys, which later layers may share. They count along
            `T`, or with a cache, along its row or the page table's. They are None if a layer with
            no indexer was given none.
        cache: The updated cache, if one was given.
        indexer_loss: float32 `[B, T]`, with 0 for padding, if it was asked for.
    """

    out: jax.Array
    indices: jax.Array | None
    cache: Cache | None
    indexer_loss: jax.Array | None


jax.export.register_namedtuple_serialization(
    AttentionResult, serialized_name="jax_dsa.nnx.AttentionResult"
)


class SparseAttention(nnx.Module):
    """The attention of DeepSeek-V3.2 and GLM-5, for training, prefill and decode.

    Args:
        config: The layer's sizes.
        indexer: The indexer's config, or None for a layer that takes another layer's `indices`.
        dtype: The dtype to compute in. The default promotes the input with the parameters. The GPU
            kernels take bfloat16 and float16.
        param_dtype: The dtype of the matrices. The other parameters are always float32.
        kernel_init: The initializer of the projections.
        sharding: The mesh axes over which to split the parameters' `"heads"`, `"hidden"` and
            `"rank"` axes. Several of them may name the same mesh axis.
        deterministic_gradients: Whether the keys' gradients repeat bit for bit, which is slower.
        implementation: `"triton"` or `"xla"` for every op, or None for the fastest.
        rngs: The random state for the parameters.

    Raises:
        TypeError: If a configuration, a dtype or `rngs` is of the wrong kind.
        ValueError: If `sharding` or `implementation` is unknown, or if the indexer compresses or
            has another `hidden_size` or `q_rank`.
    """

    def __init__(
        self,
        config: AttentionConfig,
        indexer: IndexerConfig | None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        sharding: Sharding | None = None,
        deterministic_gradients: bool = False,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = fields.instance("config", config, AttentionConfig)
        self.implementation = checks.one_of("implementation", implementation, IMPLEMENTATIONS)
        # Not `deterministic`, which Flax's `eval()` and `train()` overwrite.
        self.fixed_order = checks.flag("deterministic_gradients", deterministic_gradients)
        make = Parameters(dtype, param_dtype, kernel_init, sharding, rngs)
        self.cache_dtype = make.cache_dtype
        hidden, heads, q_rank, kv_rank = (
            config.hidden_size,
            config.heads,
            config.q_rank,
            config.kv_rank,
        )
        key_dim = config.nope_dim + config.rope.channels
        self.scale = key_dim**-0.5 if config.scale is None else config.scale
        self.latent_dim = kv_rank + config.rope.channels

        self.q_a_proj = make.linear(hidden, q_rank, ("hidden", "rank"))
        self.q_a_layernorm = make.norm(RMSNorm, q_rank, config.norm_epsilon)
        self.q_b_proj = make.linear(q_rank, heads * key_dim, ("rank", "heads"))
        self.kv_a_proj_with_mqa = make.linear(hidden, self.latent_dim, ("hidden", "rank"))
        self.kv_a_layernorm = make.norm(RMSNorm, kv_rank, config.norm_epsilon)
        up_dim = config.nope_dim + config.value_dim
        self.kv_b_proj = make.linear(kv_rank, heads * up_dim, ("rank", "heads"))
        self.o_proj = make.linear(heads * config.value_dim, hidden, ("heads", "hidden"))
        self.indexer: Indexer | None = nnx.data(None)
        if indexer is not None:
            check_fit(indexer, hidden_size=hidden, q_rank=q_rank, compression=1)
            self.indexer = Indexer(indexer, implementation=implementation, **vars(make))

    def init_cache(self, rows: Dim, length: Dim) -> Cache:
        """Makes an empty cache.

        Args:
            rows: The number of sequences, or of pages.
            length: The tokens in each. With `context_axis`, it counts those of one device.

        Returns:
            A dict with `"latents"`, `[rows, length, kv_rank + rope.channels]`. They are
            `QuantizedLatents` if the config quantizes them and has the published widths, and
            otherwise floats in `dtype` or else `param_dtype`. If the layer has an indexer,
            `"indexer"` holds that one's cache.

        Raises:
            TypeError: If a size is neither an integer nor symbolic.
            ValueError: If a size is below 1.
        """
        zero = self._rounding.for_cache(jnp.zeros(self.latent_dim, self.cache_dtype))
        latents = filled_cache(rows, length, zero)
        if self.indexer is None:
            return {"latents": latents}
        return {"latents": latents, "indexer": self.indexer.init_cache(rows, length)}

    def __call__(
        self,
        x: ArrayLike,
        positions: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        cache: Cache | None = None,
        page_table: ArrayLike | None = None,
        starts: ArrayLike | None = None,
        context_axis: Hashable = None,
        page_axis: PageAxis = None,
        indices: ArrayLike | None = None,
        dense: bool = False,
        with_loss: bool = False,
    ) -> AttentionResult:
        """Attends causally from each token of `x[B, T, hidden_size]`.

        Args:
            x: The layer's input, after its norm.
            positions: Integers `[B, T]`: each token's place in its sequence, and negative for
                padding. The default is `0..T-1`. Without `segment_ids` or a cache, a token starts
                a new sequence unless its position is one more than that of the token before it.
                With a cache, where several tokens claim a column, all but that of the longest run
                of consecutive positions are padding. Here, in `segment_ids` and in `starts`,
                `[1, T]` serves every row.
            segment_ids: Integers `[B, T]`. The tokens of a row that have the same id are one
                sequence, wherever they lie, and 0 is padding. `positions` give their order, which
                is otherwise that of the row. With a cache, several sequences in a row need
                `starts` as well, or the row's output is NaN.
            cache: From `init_cache`, or from the last call. The tokens are written to it at their
                positions, and see all that it holds up to there. Row `b` belongs to sequence `b`.
            page_table: Integers `[B, max_pages]`, to use the cache's rows as a pool of pages.
            starts: Integers `[B, T]`, to keep several sequences in one row of the cache or of the
                page table: the column where each token's sequence begins.
            context_axis: Inside `shard_map`, the mesh axis that splits the cache's columns.
            page_axis: The mesh axis over which the batch and the cache's rows are both split. Each
                row of `page_table` then numbers the pages of its own device, from 0.
            indices: Integers `[B, T, k]`: a selection from another layer or an earlier draft step,
                which replaces the indexer's. Keys that a token does not see are left out.
            dense: Whether to attend to every visible key, as the indexer's warm-up does.
            with_loss: Whether to work out the indexer's loss, over the keys that were attended to.

        Returns:
            An `AttentionResult`, with the output, the chosen keys, the new cache and the loss.

        Raises:
            TypeError: If an array has the wrong dtype, or `cache` is not this layer's kind.
            ValueError: If a shape does not fit, or the arguments do not go together. A cache needs
                `positions`, and `page_table`, `starts` and `context_axis` need a cache. `page_axis`
                needs `page_table`. `with_loss` needs an indexer and no cache. A layer with no
                indexer needs `indices` or `dense`.
        """
        x = checked_tokens("x", x, self.config.hidden_size)
        dense, with_loss = checks.flag("dense", dense), checks.flag("with_loss", with_loss)
        check_cache(cache, self.init_cache)
        if with_loss and (cache is not None or self.indexer is None):
            raise ValueError("with_loss must be False with a cache or with no indexer, got True")
        if indices is not None:
            indices = checked_selection("indices", indices, x)
        elif self.indexer is None and not dense:
            raise ValueError("indices must be given to a layer with no indexer, got None")
        placing: dict[str, Any] = {
            "segment_ids": segment_ids,
            "page_table": page_table,
            "starts": starts,
        }
        if page_axis is not None:
            placing |= {"x": x, "positions": positions, "cache": cache, "indices": indices}
            static = {"context_axis": context_axis, "dense": dense}
            return on_own_pages(SparseAttention.__call__, self, page_axis, placing, **static)
        stored = cache and cache["latents"]
        layout = lay_out(x, positions, 1, stored, **placing, context_axis=context_axis)

        x = layout.without_padding(x)
        q_latent = self.q_a_layernorm(project(self.q_a_proj, x))
        rotation = self.config.rope._at(layout.positions)
        latents = self._latents(x, rotation)
        keys: Latents
        if cache is None:
            keys = layout.packed(self._rounding.as_floats(latents))
        else:
            keys = layout.write(cache["latents"], self._rounding.for_cache(latents))
            cache = cache | {"latents": keys}
        scoring, index_keys, are_own = None, None, indices is None
        columns = None if indices is None else layout.to_columns(indices)
        if self.indexer is not None:
            selection = self.indexer._select(x, q_latent, layout, cache and cache["indexer"])
            if are_own:
                columns, indices = selection.indices, layout.from_columns(selection.indices)
                dense = dense or keeps_all(columns.shape[2], keys, layout)
            if with_loss:
                scoring, index_keys = selection._replace(keys=None), selection.keys
            cache = cache and cache | {"indexer": selection.cache}

        seen = layout.chosen(None if dense else columns, are_visible=are_own)
        out, loss = self._attend(
            Queries(q_latent, rotation, seen, scoring), keys, index_keys, layout
        )
        return AttentionResult(layout.showing_refusals(out), indices, cache, loss)

    @property
    def _rounding(self) -> Rounding:
        return Rounding(self.config.quantization, self.config.rope.channels)

    def _latents(self, x: jax.Array, rotation: Rotation) -> jax.Array:
        fixed, turning = jnp.split(project(self.kv_a_proj_with_mqa, x), [self.config.kv_rank], -1)
        return jnp.concatenate([self.kv_a_layernorm(fixed), rotation(turning)], axis=-1)

    def _attend(
        self, queries: Queries, keys: Any, index_keys: jax.Array | None, layout: Layout
    ) -> tuple[jax.Array, jax.Array | None]:
        """The layer's output and any loss, with each query in the form that is cheaper for it."""
        config, indices, count = self.config, queries.seen["indices"], 0
        if self.implementation is None and not self.fixed_order:
            k = keys.shape[1] if indices is None else indices.shape[2]
            count = count_expanded(config, queries.latent, keys, k, layout)
        up = by_heads(self.kv_b_proj.kernel[...].astype(queries.latent.dtype), queries.latent)
        up = up.reshape(config.kv_rank, config.heads, -1)

        def attend(queries: Queries, is_expanded: bool) -> tuple[jax.Array, jax.Array | None]:
            q_latent, rotation, seen, scoring = queries
            q = project(self.q_b_proj, q_latent)
            q = q.reshape(*q.shape[:2], config.heads, q.shape[2] // config.heads)
            absorbed = absorb_queries(q, up, rotation, self.implementation)
            if is_expanded:
                latents = keys.dequantize(q.dtype) if isinstance(keys, QuantizedLatents) else keys
                latents = latents if layout.is_cached else latents[:, :count]
                out, lse = expanded_mla(q, latents, up, rotation, **seen, scale=float(self.scale))
            else:
                out, lse = self._over_latents(absorbed, keys, up, seen, layout)
            out = project(self.o_proj, jax.lax.collapse(out, 2))
            if scoring is None or self.indexer is None:
                return out, None
            options: Any = {"lse": lse, "scale": self.scale, "deterministic": self.fixed_order}
            scoring = scoring._replace(keys=index_keys)
            return out, self.indexer._loss(scoring, absorbed, keys, seen["indices"], **options)

        if count in (0, queries.latent.shape[1]):
            return attend(queries, is_expanded=count > 0)
        return in_two_parts(
            partial(attend, is_expanded=True),
            partial(attend, is_expanded=False),
            queries,
            count,
            layout,
        )

    def _over_latents(
        self, q: jax.Array, latents: Latents, up: jax.Array, seen: dict[str, Any], layout: Layout
    ) -> tuple[jax.Array, jax.Array]:
        means, lse = sparse_mla(
            in_dtype_of(latents, q),
            layout.by_column(latents),
            **seen,
            value_dim=self.config.kv_rank,
            scale=float(self.scale),
            return_lse=True,
            deterministic=self.fixed_order,
            implementation=self.implementation,
        )
        if layout.context_axis is not None:
            means, lse = merge_attention(means, lse, axis_name=layout.context_axis, return_lse=True)
        dtype = jnp.promote_types(means.dtype, up.dtype)
        operands = means.astype(dtype), up.astype(dtype), self.config.value_dim
        return expand_values(*operands, self.implementation), lse
