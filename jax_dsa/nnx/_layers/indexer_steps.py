"""The parameters and steps of every model's indexer, for the layers that own one."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jax_dsa._core import checks
from jax_dsa._core.checkpoint_names import ATTENTION
from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._formats.candidates import Candidates
from jax_dsa._formats.quantized import Quantized, quantize_fp4, quantize_fp8
from jax_dsa._formats.windows import clipped, inside
from jax_dsa._ops.indexer.api import indexer_candidates, indexer_top_k
from jax_dsa._ops.indexer_loss.api import indexer_loss
from jax_dsa._ops.top_k.merge import merge_top_k
from jax_dsa.nnx._layers.caches import Cache, filled_cache
from jax_dsa.nnx._layers.compressor import Compressor, CompressorSizes
from jax_dsa.nnx._layers.config import IndexerConfig
from jax_dsa.nnx._layers.layout import Layout
from jax_dsa.nnx._layers.parameters import (
    LayerNorm,
    Parameters,
    RMSNorm,
    project,
)
from jax_dsa.nnx._layers.rounding import straight_through

type Keys = jax.Array | Quantized
IMPLEMENTATIONS = (None, "triton", "xla")
_FEW_CANDIDATES = 4  # Scoring a query's own candidates costs up to about 3.5 times as much a key.


class Selection(NamedTuple):
    """What an `Indexer` returns. Under `jit`, the parts that go unused cost nothing.

    Attributes:
        indices: int32 `[B, T, k]`: the chosen keys, oldest first, and then -1.
        cache: The updated cache, if one was given.
        q: `[B, T, H, D]`, for `indexer_loss`: floats that hold the quantized values, and pass
            gradients straight through the rounding.
        keys: `[B, T // compression, D]`, likewise. None with a cache.
        weights: float32 `[B, T, H]`: each head's weight in a score.
        starts: int32 `[B, T]` or `[1, T]`: the first key that each query sees.
        ends: One past the last, likewise. Uncompressed keys that `segment_ids` leave out of order
            form no window, so a query that sees such keys gets an empty one.
    """

    indices: jax.Array
    cache: Cache | None
    q: jax.Array
    keys: jax.Array | None
    weights: jax.Array
    starts: jax.Array
    ends: jax.Array


jax.export.register_namedtuple_serialization(Selection, serialized_name="jax_dsa.nnx.Selection")


class IndexerSteps(nnx.Module):
    """Makes keys and chooses among them. Its owner stops the gradients of the inputs."""

    def __init__(
        self,
        config: IndexerConfig,
        make: Parameters,
        implementation: str | None,
        entry_dim: int = 0,
    ) -> None:
        self.config, self.cache_dtype = config, make.cache_dtype
        self.implementation = checks.one_of("implementation", implementation, IMPLEMENTATIONS)
        hidden, heads, channels = config.hidden_size, config.heads, config.head_dim
        self.wq_b = make.linear(config.q_rank, heads * channels, ("rank", None))
        self.weights_proj = make.linear(hidden, heads, ("hidden", None), wide=True)
        self.k_norm: RMSNorm | LayerNorm
        if config.key_source == "entries":
            self.wk = make.linear(entry_dim, channels, ("rank", None))
            self.k_norm = make.norm(RMSNorm, channels, config.norm_epsilon)
        elif self._compresses:
            sizes = CompressorSizes(
                hidden_size=hidden,
                width=channels,
                group=config.compression,
                overlap=True,
                norm_epsilon=config.norm_epsilon,
            )
            self.compressor = Compressor(sizes, make)
        elif config.key_source == "input":
            self.wk = make.linear(hidden, channels, ("hidden", "rank"))
            self.k_norm = make.norm(LayerNorm, channels, config.norm_epsilon)

    @property
    def k(self) -> int:
        """How many keys each query keeps. No parameter depends on it, so it can be set any time."""
        return self.config.k

    @k.setter
    def k(self, k: int) -> None:
        self.config = replace(self.config, k=k)

    @property
    def _compresses(self) -> bool:
        return self.config.key_source == "input" and self.config.compression > 1

    def _empty_keys(self, rows: Dim, length: Dim) -> Keys:
        zero = self._quantize(jnp.zeros(self.config.head_dim, self.cache_dtype))
        return filled_cache(rows, length, zero)

    def _keys(
        self, source: jax.Array, layout: Layout, stored: Keys | None, state: jax.Array | None
    ) -> tuple[Keys, jax.Array | None]:
        """All the keys and the new state. With no cache, the keys are floats, not yet rounded."""
        if self._compresses:
            keys, state = self.compressor(source, layout, state)
        else:
            keys = self.k_norm(project(self.wk, source))
        keys = self._rotate(keys, layout.group_positions)
        if stored is None:
            return layout.packed(keys), state
        return layout.write(stored, self._quantize(keys)), state

    def _choose(
        self,
        x: jax.Array,
        q_latent: jax.Array,
        keys: Any,
        layout: Layout,
        candidates: Candidates | None = None,
    ) -> tuple[Selection, Candidates | None]:
        """The selection from `_keys`, and the candidates that hold after this layer."""
        config = self.config
        q = project(self.wq_b, q_latent).reshape(*x.shape[:2], config.heads, config.head_dim)
        q = self._rotate(q, layout.positions)
        weights = project(self.weights_proj, x) * (config.heads * config.head_dim) ** -0.5
        scored_q = self._quantize(q)
        scored_keys = layout.by_column(keys) if layout.is_cached else self._quantize(keys)

        operands = scored_q, scored_keys, weights
        window: dict[str, Any] = {"starts": layout.starts, "ends": layout.ends}
        among = candidates if config.uses_candidates else None
        if config.candidate_blocks is not None:
            candidates = indexer_candidates(
                *operands,
                config.candidate_blocks,
                **window,
                block_size=config.candidate_block_size,
                origins=layout.starts if layout.is_packed else None,
                implementation=self.implementation,
            )
            among = candidates if self._gains_from_own(candidates, scored_keys) else None
        indices = self._best(operands, layout, among)
        keys = None if layout.is_cached else _as_floats(keys, scored_keys)
        selection = Selection(indices, None, _as_floats(q, scored_q), keys, weights, **window)
        return selection, candidates

    def _gains_from_own(self, candidates: Candidates, keys: Any) -> bool:
        """Whether its own candidates give the same keys as all would, at less cost.

        Each block that outranks a key's own holds a better key, or is the newest. So the best `k`
        keys lie in the best `k + 1` blocks.
        """
        if candidates.origins is not None or is_symbolic_dim(keys.shape[1]):
            return False
        blocks = candidates.blocks.shape[-1]
        return self.k < blocks and keys.shape[1] >= _FEW_CANDIDATES * blocks * candidates.block_size

    def _best(
        self, operands: tuple[Any, Any, jax.Array], layout: Layout, candidates: Candidates | None
    ) -> jax.Array:
        k, (_, keys, weights) = self.config.k, operands
        if candidates is None and keeps_all(k, keys, layout):
            starts, ends = clipped(layout.starts, layout.ends, keys.shape[1])
            first = jnp.zeros_like(weights[..., :1], jnp.int32) + starts[..., None]
            columns = first + jnp.arange(k, dtype=jnp.int32)[None, None]
            return jnp.where(columns < ends[..., None], columns, -1)
        chosen = indexer_top_k(
            *operands,
            k,
            starts=layout.starts,
            ends=layout.ends,
            candidates=candidates,
            offsets=layout.first_column,
            implementation=self.implementation,
        )
        if layout.context_axis is not None:
            axis_name = layout.context_axis
            chosen = merge_top_k(*chosen, axis_name=axis_name, implementation=self.implementation)
        return chosen[1]

    def _loss(
        self,
        chosen: Selection,
        q: jax.Array,
        latents: jax.Array,
        indices: jax.Array | None,
        *,
        lse: jax.Array,
        **options: Any,
    ) -> jax.Array:
        """Over the keys that attention read: those at `indices`, or else all the visible ones."""
        assert chosen.keys is not None
        # Attention names its results only if it is differentiated, which it is not in a warm-up.
        lse = checkpoint_name(jax.lax.stop_gradient(lse), ATTENTION)
        options |= {"lse": lse, "implementation": self.implementation}
        if indices is None:
            options |= {"starts": chosen.starts, "ends": chosen.ends}
        else:
            options["indices"] = jnp.where(inside(indices, chosen.starts, chosen.ends), indices, -1)
        operands = chosen.q, chosen.keys, chosen.weights
        return indexer_loss(*operands, q, latents[:, :, None], **options)

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.config.rope(x, positions)
        if not self.config.hadamard:
            return x
        # One product, where `hadamard` would make a pass over the queries for each butterfly.
        channels = np.arange(x.shape[-1])
        signs = np.where(np.bitwise_count(channels[:, None] & channels) % 2, -1, 1)
        # The highest precision would slow the gradient of narrower floats, and gain them nothing.
        options: Any = {"precision": "highest" if x.dtype == jnp.float32 else None}
        signs = jnp.asarray(signs, x.dtype)
        spread = jnp.einsum(
            "...c,cd->...d", x, signs, preferred_element_type=jnp.float32, **options
        )
        return (spread * len(channels) ** -0.5).astype(x.dtype)

    def _quantize(self, x: jax.Array) -> Keys:
        if self.config.quantization is None:
            return x
        return quantize_fp8(x) if self.config.quantization == "fp8" else quantize_fp4(x)


def keeps_all(k: Dim, keys: Any, layout: Layout) -> bool:
    """Whether the best `k` of `keys[B, N, D]` are each whole window, whatever they score."""
    if layout.page_table is not None or layout.context_axis is not None:
        return False
    return not is_symbolic_dim(keys.shape[1]) and keys.shape[1] <= k


def _as_floats(x: jax.Array, scored: Keys) -> jax.Array:
    return straight_through(x, scored.dequantize(x.dtype)) if isinstance(scored, Quantized) else x
