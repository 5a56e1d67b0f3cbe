"""A small language model over bytes, whose blocks attend as DeepSeek-V3.2's do.

`train.py` trains it. Its blocks are stacked, so that one of them is compiled for all.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_dsa.nnx import AttentionConfig, IndexerConfig, SparseAttention

VOCABULARY = 256
# FSDP: the mesh axis that splits the batch also splits every matrix.
FSDP = {"hidden": "data", "rank": "data"}
# The backward pass recomputes each block, but for its two costly steps: top-k and attention.
KEEP = jax.checkpoint_policies.save_only_these_names("dsa_selection", "dsa_attention")


@dataclass(frozen=True)
class Config:
    layers: int
    attention: AttentionConfig
    indexer: IndexerConfig
    dtype: DTypeLike  # What the blocks compute in. The parameters are float32.


def linear(inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    split = {"out_sharding": ("data", None)}
    return nnx.Linear(
        inputs, outputs, use_bias=False, dtype=dtype, kernel_metadata=split, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        hidden, dtype = config.attention.hidden_size, config.dtype
        self.attention_norm = nnx.RMSNorm(hidden, dtype=dtype, rngs=rngs)
        self.attention = SparseAttention(
            config.attention, config.indexer, dtype=dtype, sharding=FSDP, rngs=rngs
        )
        self.mlp_norm = nnx.RMSNorm(hidden, dtype=dtype, rngs=rngs)
        self.up = linear(hidden, 4 * hidden, dtype, rngs)
        self.down = linear(4 * hidden, hidden, dtype, rngs)

    def __call__(self, x: jax.Array, positions: jax.Array, **options: Any) -> tuple[jax.Array, Any]:
        """The new hidden states, and all that attention returned."""
        attended = self.attention(self.attention_norm(x), positions, **options)
        x += attended.out
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)))), attended


class LanguageModel(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})  # The layers' axis is not split.
        def stacked_blocks(key: jax.Array) -> Block:
            return Block(config, nnx.Rngs(key))

        self.config, hidden = config, config.attention.hidden_size
        self.embed = nnx.Embed(
            VOCABULARY,
            hidden,
            embedding_init=nnx.initializers.normal(1.0),
            embedding_metadata={"out_sharding": (None, "data")},
            rngs=rngs,
        )
        self.blocks = stacked_blocks(jax.random.split(rngs(), config.layers))
        self.norm = nnx.RMSNorm(hidden, rngs=rngs)
        self.head = linear(hidden, VOCABULARY, jnp.float32, rngs)

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, **options: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        """The logits `[B, T, 256]` and, `with_loss`, the indexers' losses `[layers, B, T]`.

        The options are those of `SparseAttention`, such as `segment_ids` and `dense`.
        """

        @nnx.scan
        @nnx.remat(policy=KEEP, prevent_cse=False)
        def through_blocks(x: jax.Array, block: Block) -> tuple[jax.Array, jax.Array | None]:
            x = jax.lax.with_sharding_constraint(x, P("data"))
            x, attended = block(x, positions, **options)
            return x, attended.indexer_loss

        x, indexer_losses = through_blocks(self.embed(tokens), self.blocks)
        return self.head(self.norm(x)), indexer_losses

    def init_cache(self, pages: int, page_size: int) -> Any:
        """One pool of pages for all layers, which the scan can then update in place."""
        return self.blocks.attention.init_cache(pages, page_size)

    def extend(
        self, tokens: jax.Array, positions: jax.Array, cache: Any, page_tables: jax.Array
    ) -> tuple[jax.Array, Any]:
        """The logits of new tokens, and the cache with them. `page_tables` is `[layers, B, n]`."""

        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        def through_blocks(carry: Any, block: Block, page_table: jax.Array) -> Any:
            x, cache = carry
            x, attended = block(x, positions, cache=cache, page_table=page_table)
            return x, attended.cache

        x, cache = through_blocks((self.embed(tokens), cache), self.blocks, page_tables)
        return self.head(self.norm(x)), cache
