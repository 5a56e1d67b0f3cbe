"""The lightning indexer as a layer."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim
from jax_dsa._formats.hadamard import hadamard
from jax_dsa._formats.quantized import Quantized, quantize_fp4, quantize_fp8
from jax_dsa._ops.indexer.api import indexer_top_k
from jax_dsa._ops.top_k.merge import merge_top_k
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.compressor import Compressor, CompressorSizes
from jax_dsa.nnx._layers.config import IndexerConfig
from jax_dsa.nnx._layers.layout import Layout, check_cache, checked_tokens, filled_cache, lay_out
from jax_dsa.nnx._layers.parameters import DEFAULT_KERNEL_INIT, Parameters, Sharding, project

type Cache = dict[str, Any]
IMPLEMENTATIONS = (None, "triton", "xla")


class Selection(NamedTuple):
    """What an `Indexer` returns. Under `jit`, the parts that go unused cost nothing.

    Attributes:
        indices: int32 `[B, T, k]`: the chosen keys, ascending, and then -1.
        cache: The updated cache, if one was given.
        q: `[B, T, H, D]`, for `indexer_loss`: floats that hold the quantized values, and pass
            gradients straight through the rounding.
        keys: `[B, T // compression, D]`, likewise. None with a cache.
        weights: float32 `[B, T, H]`: each head's weight in a score.
        starts: int32 `[B, T]` or `[1, T]`: the first key that each query sees.
        ends: One past the last, likewise.
    """

    indices: jax.Array
    cache: Cache | None
    q: jax.Array
    keys: jax.Array | None
    weights: jax.Array
    starts: jax.Array
    ends: jax.Array


jax.export.register_namedtuple_serialization(Selection, serialized_name="jax_dsa.nnx.Selection")


class Indexer(nnx.Module):
    """Chooses the keys that each token attends to. No gradient reaches its inputs.

    Args:
        config: The indexer's sizes and formats.
        dtype: The dtype to compute in. The default promotes the input with the parameters.
        param_dtype: The dtype of the parameters.
        kernel_init: The initializer of the projections.
        sharding: The mesh axes over which to split the parameters' `"hidden"` axes.
        implementation: `"triton"` or `"xla"` for every op, or None for the fastest.
        rngs: The random state for the parameters.

    Raises:
        TypeError: If a configuration, a dtype or `rngs` is of the wrong kind.
        ValueError: If `sharding` or `implementation` is unknown.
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
        self.config = fields.instance("config", config, IndexerConfig)
        self.implementation = checks.one_of("implementation", implementation, IMPLEMENTATIONS)
        make = Parameters(dtype, param_dtype, kernel_init, sharding, rngs)
        self.cache_dtype = make.cache_dtype
        hidden, heads, channels = config.hidden_size, config.heads, config.head_dim
        self.wq_b = make.linear(config.q_rank, heads * channels, (None, None))
        self.weights_proj = make.linear(hidden, heads, ("hidden", None), wide=True)
        if config.compression > 1:
            sizes = CompressorSizes(
                hidden_size=hidden,
                width=channels,
                group=config.compression,
                overlap=True,
                norm_epsilon=config.norm_epsilon,
            )
            self.compressor = Compressor(sizes, make)
        else:
            self.wk = make.linear(hidden, channels, ("hidden", None))
            self.k_norm = make.norm(nnx.LayerNorm, channels, config.norm_epsilon)

    def init_cache(self, rows: Dim, length: Dim) -> Cache:
        """Makes an empty cache.

        Args:
            rows: The number of sequences, or of pages.
            length: The keys in each. A key stands for `config.compression` tokens.

        Returns:
            A dict with `"keys"`, `[rows, length, head_dim]` as floats or `Quantized`. With
            compression it also has `"recent"`, the last tokens of each row, as float32
            `[rows, 3 * compression, 4 * head_dim]`.

        Raises:
            TypeError: If a size is neither an integer nor symbolic.
            ValueError: If a size is below 1.
        """
        zero = self._quantize(jnp.zeros(self.config.head_dim, self.cache_dtype))
        cache = {"keys": filled_cache(rows, length, zero)}
        if self.config.compression > 1:
            cache["recent"] = self.compressor.init_recent(rows)
        return cache

    def __call__(
        self,
        x: ArrayLike,
        q_latent: ArrayLike,
        positions: ArrayLike | None = None,
        *,
        cache: Cache | None = None,
        page_table: ArrayLike | None = None,
        starts: ArrayLike | None = None,
        context_axis: Hashable = None,
    ) -> Selection:
        """Chooses up to `config.k` of the keys that each token sees.

        Args:
            x: Floats `[B, T, hidden_size]`: the attention's input, after its norm.
            q_latent: Floats `[B, T, q_rank]`: the attention's query latent, after its norm.
            positions: Integers `[B, T]` or `[1, T]`, as `SparseAttention` takes them. With
                compression and a cache, a sequence's tokens must be adjacent and in order.
            cache: From `init_cache`, or from the last call. It needs `positions`.
            page_table: Integers `[B, max_pages]`, to use the cache's rows as a pool of pages.
            starts: Integers `[B, T]` or `[1, T]`: the column of the first key of each token's
                sequence. With compression, it needs `page_table`.
            context_axis: Inside `shard_map`, the mesh axis that splits the cache's columns. It must
                be None with compression.

        Returns:
            A `Selection`, with the chosen keys, the new cache and the operands of `indexer_loss`.

        Raises:
            TypeError: If an array has the wrong dtype, or `cache` is not this layer's kind.
            ValueError: If a shape does not fit, or an argument lacks one that it needs.
                `page_table`, `starts` and `context_axis` all need a cache.
        """
        config = self.config
        x = checked_tokens("x", x, config.hidden_size)
        q_latent = checked_tokens("q_latent", q_latent, config.q_rank, x.shape[:2])
        check_cache(cache, self.init_cache)
        layout = lay_out(
            x,
            positions,
            config.compression,
            cache and cache["keys"],
            page_table=page_table,
            starts=starts,
            context_axis=context_axis,
        )
        return self._select(
            layout.without_padding(x), layout.without_padding(q_latent), layout, cache
        )

    def _select(
        self, x: jax.Array, q_latent: jax.Array, layout: Layout, cache: Cache | None
    ) -> Selection:
        config = self.config
        x, q_latent = lax.stop_gradient((x, q_latent))
        q = project(self.wq_b, q_latent).reshape(*x.shape[:2], config.heads, config.head_dim)
        q = self._rotate(q, layout.positions)
        weights = project(self.weights_proj, x) * (config.heads * config.head_dim) ** -0.5
        keys, recent = self._keys(x, layout, cache)

        quantized_q, quantized_keys = self._quantize(q), self._quantize(keys)
        if cache is not None:
            cache = {"keys": layout.write(cache["keys"], quantized_keys)} | recent
        chosen = indexer_top_k(
            quantized_q,
            quantized_keys if cache is None else layout.by_column(cache["keys"]),
            weights,
            config.k,
            starts=layout.starts,
            ends=layout.ends,
            offsets=layout.first_column,
            implementation=self.implementation,
        )
        if layout.context_axis is not None:
            axis_name = layout.context_axis
            chosen = merge_top_k(*chosen, axis_name=axis_name, implementation=self.implementation)
        whole_groups = _straight_through(keys, quantized_keys)[
            :, : x.shape[1] // config.compression
        ]
        return Selection(
            indices=chosen[1],
            cache=cache,
            q=_straight_through(q, quantized_q),
            keys=whole_groups if cache is None else None,
            weights=weights,
            starts=layout.starts,
            ends=layout.ends,
        )

    def _keys(self, x: jax.Array, layout: Layout, cache: Cache | None) -> tuple[jax.Array, Cache]:
        """One key a token for a cache, or else all the keys. Then the rest of the new cache."""
        group = self.config.compression
        if group == 1:
            return self._rotate(self.k_norm(project(self.wk, x)), layout.positions), {}
        recent, page_size = (cache["recent"], cache["keys"].shape[1]) if cache else (None, 0)
        keys, recent = self.compressor(x, layout, recent, page_size)
        keys = self._rotate(keys, layout.positions - (group - 1))
        return layout.packed(keys, group) if cache is None else keys, {"recent": recent}

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.config.rope(x, positions)
        return hadamard(x) if self.config.hadamard else x

    def _quantize(self, x: jax.Array) -> jax.Array | Quantized:
        if self.config.quantization is None:
            return x
        return quantize_fp8(x) if self.config.quantization == "fp8" else quantize_fp4(x)


def _straight_through(x: jax.Array, rounded: jax.Array | Quantized) -> jax.Array:
    """The rounded values, with the gradient of `x`. It never passes through a narrow format."""
    if not isinstance(rounded, Quantized):
        return x
    return rounded.dequantize(x.dtype) + (x - lax.stop_gradient(x))
