"""Tiny models of DeepSeek-V4 and V4.1, loaded from files as a user's would be."""

import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from flax import nnx

from jax_dsa.nnx import CompressedAttention, load_config, load_weights
from tests.compatibility.compiling import quick_jit
from tests.nnx.test_checkpoints import save
from tests.support import compressed_oracle

HIDDEN, WINDOW = 24, 6
_COMMON = {
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "sliding_window": WINDOW,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 512,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "index_n_heads": 24,  # With few heads, all ReLUs are often zero, and scores tie.
    "index_head_dim": 32,
    "index_topk": 3,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.5,
}
SETTINGS = {
    "v4": _COMMON
    | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "num_hash_layers": 0,
        "rms_norm_eps": 1e-2,  # Large enough to show.
        "compress_ratios": [0, 4, 128],
    },
    "v4.1": _COMMON
    | {
        "model_type": "deepseek_v41_text",
        "num_hidden_layers": 5,
        "rms_norm_eps": 1e-20,
        "compress_ratios": [2, 2, 1, 0, 1],
        "kv_source_layer_ids": [0, 2],
        "index_source_layer_ids": [0, 2, 4],
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 3,
        "candidate_block_size": 4,
    },
}


class Model:
    """The layers, and the settings and weights that the oracle takes."""

    def __init__(self, name, quantize, head_dim, rotary):
        self.name, self.quantize = name, quantize
        self.settings = SETTINGS[name] | {"head_dim": head_dim, "qk_rope_head_dim": rotary}
        self.settings["index_head_dim"] = max(rotary, 32)
        self.weights = compressed_oracle.random_weights(self.settings)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.settings))
            save(Path(folder, "model.safetensors"), self.weights)
            self.layers = [self._load(folder, n) for n in range(self.settings["num_hidden_layers"])]

    def _load(self, folder, number):
        config = load_config(folder, number)
        parts = config.compressed_attention, config.indexer
        if not self.quantize:
            parts = [part and replace(part, quantization=None) for part in parts]
        layer = nnx.eval_shape(lambda: CompressedAttention(*parts, rngs=nnx.Rngs(0)))
        load_weights(layer, folder, f"layers.{number}.attn")
        return layer

    def oracle(self, x, given=None, weights=None):
        """The `Steps` of every layer on the one sequence `x`."""
        arguments, given = (self.settings, weights or self.weights), given or {}
        if self.name == "v4.1":
            inputs = [x] * len(self.layers)
            return compressed_oracle.v41_stack(
                inputs, *arguments, quantize=self.quantize, given=given
            )
        return [
            compressed_oracle.v4_layer(x, *arguments, n, quantize=self.quantize, given=given.get(n))
            for n in range(len(self.layers))
        ]


@functools.cache
def model(name, quantize=False, head_dim=32, rotary=16):
    return Model(name, quantize, head_dim, rotary)


def through(layers, x, positions=None, caches=None, with_loss=False, **keywords):
    """Every layer's result. They all get the same input, so that each is checked by itself."""
    results, shared = [], None
    for layer, cache in zip(layers, caches or [None] * len(layers), strict=True):
        has_loss = with_loss and layer.indexer is not None
        results.append(
            layer(x, positions, cache=cache, shared=shared, with_loss=has_loss, **keywords)
        )
        shared = results[-1].shared
    return results


run = quick_jit(through, static_argnames=("with_loss", "dense"))


def outs(results):
    return [result.out for result in results]
