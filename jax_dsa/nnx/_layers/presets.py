"""A layer of each published model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from jax_dsa.nnx._layers.config import (
    AttentionConfig,
    CompressedAttentionConfig,
    IndexerConfig,
    LayerConfig,
    RouterConfig,
)
from jax_dsa.nnx._layers.rope import Rope, Yarn


def _deepseek_v32() -> LayerConfig:
    rope = Rope(channels=64, layout="interleaved", yarn=Yarn(factor=40, length=4096))
    return LayerConfig(
        attention=AttentionConfig(
            hidden_size=7168,
            heads=128,
            q_rank=1536,
            kv_rank=512,
            nope_dim=128,
            value_dim=128,
            rope=rope,
            scale=192**-0.5 * (1 + 0.1 * math.log(40)) ** 2,
        ),
        indexer=IndexerConfig(
            hidden_size=7168,
            q_rank=1536,
            heads=64,
            head_dim=128,
            k=2048,
            rope=replace(rope, layout="half_split"),
        ),
        router=RouterConfig(
            hidden_size=7168,
            experts=256,
            k=8,
            activation="sigmoid",
            scale=2.5,
            num_groups=8,
            top_groups=4,
        ),
    )


def _glm_5() -> LayerConfig:
    rope = Rope(channels=64, layout="interleaved", base=1e6)
    return LayerConfig(
        attention=AttentionConfig(
            hidden_size=6144,
            heads=64,
            q_rank=2048,
            kv_rank=512,
            nope_dim=192,
            value_dim=256,
            rope=rope,
            norm_epsilon=1e-5,
        ),
        indexer=IndexerConfig(
            hidden_size=6144, q_rank=2048, heads=32, head_dim=128, k=2048, rope=rope
        ),
        router=RouterConfig(hidden_size=6144, experts=256, k=8, activation="sigmoid", scale=2.5),
    )


def _deepseek_v4(
    *, hidden_size: int, heads: int, q_rank: int, k: int, experts: int, scale: float
) -> LayerConfig:
    yarn = Yarn(factor=16, length=65_536)
    rope = Rope(channels=64, layout="interleaved", place="last", base=160_000, yarn=yarn)
    return LayerConfig(
        attention=None,
        indexer=IndexerConfig(
            hidden_size=hidden_size,
            q_rank=q_rank,
            heads=64,
            head_dim=128,
            k=k,
            rope=rope,
            quantization="fp4",
            compression=4,
        ),
        router=RouterConfig(hidden_size=hidden_size, experts=experts, k=6, scale=scale),
        compressed_attention=CompressedAttentionConfig(
            hidden_size=hidden_size,
            heads=heads,
            head_dim=512,
            q_rank=q_rank,
            output_groups=heads // 8,
            output_rank=1024,
            rope=rope,
            compression=4,
            overlap=True,
        ),
    )


def _deepseek_v41() -> LayerConfig:
    v4 = _deepseek_v4(hidden_size=5120, heads=64, q_rank=1280, k=512, experts=384, scale=1.5)
    assert v4.indexer is not None and v4.compressed_attention is not None
    return replace(
        v4,
        indexer=replace(
            v4.indexer,
            heads=32,
            hadamard=False,
            compression=1,
            norm_epsilon=1e-20,
            key_source="entries",
            candidate_blocks=2048,
        ),
        compressed_attention=replace(
            v4.compressed_attention,
            compression=1,
            overlap=False,
            version="v4.1",
            quantization="v4.1_fp4",
            norm_epsilon=1e-20,
        ),
    )


PRESETS: Mapping[str, LayerConfig] = MappingProxyType(
    {
        "deepseek-v3.2": _deepseek_v32(),
        "glm-5": _glm_5(),
        "deepseek-v4-flash": _deepseek_v4(
            hidden_size=4096, heads=64, q_rank=1024, k=512, experts=256, scale=1.5
        ),
        "deepseek-v4-pro": _deepseek_v4(
            hidden_size=7168, heads=128, q_rank=1536, k=1024, experts=384, scale=2.5
        ),
        "deepseek-v4.1-flash": _deepseek_v41(),
    }
)
"""For each model, the `LayerConfig` of a layer that has an indexer and top-k routing.

The keys are `"deepseek-v3.2"`, `"glm-5"`, `"deepseek-v4-flash"`, `"deepseek-v4-pro"` and
`"deepseek-v4.1-flash"`. The last is layer 20, which makes entries and picks candidates. The
mapping is read-only: make variants with `dataclasses.replace`.
"""
