"""DeepSeek-V3.2's attention layer: latent attention over the keys that an indexer chooses."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim
from jax_dsa._ops.attention.api import sparse_mla
from jax_dsa._ops.attention.merge import merge_attention
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.caches import Cache, check_cache, filled_cache
from jax_dsa.nnx._layers.config import AttentionConfig, IndexerConfig, check_fit
from jax_dsa.nnx._layers.indexer import Indexer
from jax_dsa.nnx._layers.indexer_steps import IMPLEMENTATIONS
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
        key_up, value_up = self._up_projections(q_latent)
        q, latents = self._queries(q_latent, key_up, layout), self._latents(x, layout)
        keys: Latents
        if cache is None:
            keys = latents = layout.packed(self._rounding.as_floats(latents))
        else:
            keys = layout.write(cache["latents"], self._rounding.for_cache(latents))
            cache = cache | {"latents": keys}
        loss, are_own = None, indices is None
        columns = None if indices is None else layout.to_columns(indices)
        if self.indexer is not None:
            selection = self.indexer._select(x, q_latent, layout, cache and cache["indexer"])
            if are_own:
                columns, indices = selection.indices, layout.from_columns(selection.indices)
            cache = cache and cache | {"indexer": selection.cache}

        read = None if dense else columns
        seen = layout.chosen(read, are_visible=are_own)
        out, lse = self._attend(in_dtype_of(keys, q), keys, seen, layout)
        if with_loss:
            assert self.indexer is not None
            options = {"scale": self.scale, "deterministic": self.fixed_order}
            loss = self.indexer._loss(selection, q, latents, read, lse=lse, **options)
        out = jax.lax.collapse(jnp.einsum("bthc,chv->bthv", out, value_up), 2)
        out = layout.showing_refusals(project(self.o_proj, out))
        return AttentionResult(out, indices, cache, loss)

    @property
    def _rounding(self) -> Rounding:
        return Rounding(self.config.quantization, self.config.rope.channels)

    def _up_projections(self, q_latent: jax.Array) -> list[jax.Array]:
        """They are applied to queries and outputs, so keys and values are never expanded."""
        config = self.config
        kernel = by_heads(self.kv_b_proj.kernel[...].astype(q_latent.dtype), q_latent)
        kernel = kernel.reshape(config.kv_rank, config.heads, -1)
        return jnp.split(kernel, [config.nope_dim], axis=-1)

    def _queries(self, q_latent: jax.Array, key_up: jax.Array, layout: Layout) -> jax.Array:
        config = self.config
        q = project(self.q_b_proj, q_latent)
        q = q.reshape(*q.shape[:2], config.heads, q.shape[2] // config.heads)
        fixed, turning = jnp.split(q, [config.nope_dim], axis=-1)
        absorbed = jnp.einsum("bthn,chn->bthc", fixed, key_up)
        return jnp.concatenate([absorbed, config.rope(turning, layout.positions)], axis=-1)

    def _latents(self, x: jax.Array, layout: Layout) -> jax.Array:
        fixed, turning = jnp.split(project(self.kv_a_proj_with_mqa, x), [self.config.kv_rank], -1)
        parts = self.kv_a_layernorm(fixed), self.config.rope(turning, layout.positions)
        return jnp.concatenate(parts, axis=-1)

    def _attend(
        self, q: jax.Array, latents: Latents, seen: dict[str, Any], layout: Layout
    ) -> tuple[jax.Array, jax.Array]:
        out, lse = sparse_mla(
            q,
            layout.by_column(latents),
            **seen,
            value_dim=self.config.kv_rank,
            scale=float(self.scale),
            return_lse=True,
            deterministic=self.fixed_order,
            implementation=self.implementation,
        )
        if layout.context_axis is None:
            return out, lse
        return merge_attention(out, lse, axis_name=layout.context_axis, return_lse=True)
