"""Reads a layer's configuration from a Hugging Face `config.json`."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax_dsa import _checks
from jax_dsa._moe_gate import Activation
from jax_dsa.nnx._config import AttentionConfig, IndexerConfig, LayerConfig, RouterConfig
from jax_dsa.nnx._config_file import RopeSettings, Settings, read_settings
from jax_dsa.nnx._rope import Rope, Yarn

_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")
_V4_LAYERS = {  # By compression.
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
_ACTIVATIONS: dict[str, Activation] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt_softplus",
}


def load_config(checkpoint: str | os.PathLike[str], layer: int) -> LayerConfig:
    """Reads the configuration of one layer of DeepSeek-V3.2, GLM-5 or DeepSeek-V4.

    Args:
        checkpoint: A `config.json`, as published or as `transformers` saves it, or its folder.
        layer: The layer's number, from 0.
    """
    file = Path(checkpoint)
    file = file / "config.json" if file.is_dir() else file
    layer = _checks.count("layer", layer)
    model = read_settings(file)
    try:
        kind = _checks.one_of("model_type", model["model_type"], _MODEL_TYPES)
        if layer >= (layers := model["num_hidden_layers"]):
            raise ValueError(f"layer must be below the model's {layers} layers, got {layer}")
        return _v4_layer(model, layer) if kind == "deepseek_v4" else _v32_layer(model, layer)
    except KeyError as error:
        raise ValueError(f"{file} lacks {error}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{file}: {error}") from None


def _v32_layer(model: Settings, layer: int) -> LayerConfig:
    for name, supported in (("attention_bias", False), ("rope_interleave", True)):
        _checks.one_of(name, model.get(name, supported), (supported,))
    stretch = model.get("rope_parameters") or model.get("rope_scaling") or {}
    rope = Rope(
        channels=model["qk_rope_head_dim"],
        layout="interleaved",
        base=stretch.get("rope_theta") or model["rope_theta"],
        yarn=_yarn(stretch),
    )
    scale = None
    if rope.yarn and stretch.get("mscale_all_dim"):
        key_dim = model["qk_nope_head_dim"] + rope.channels
        scale = key_dim**-0.5 * _sharpening(rope.yarn.factor, stretch["mscale_all_dim"]) ** 2
    attention = AttentionConfig(
        hidden_size=model["hidden_size"],
        heads=model["num_attention_heads"],
        q_rank=model["q_lora_rank"],
        kv_rank=model["kv_lora_rank"],
        nope_dim=model["qk_nope_head_dim"],
        value_dim=model["v_head_dim"],
        rope=rope,
        scale=scale,
    )
    if not model.get("indexer_rope_interleave", model["model_type"] == "glm_moe_dsa"):
        rope = replace(rope, layout="half_split")
    if "mlp_layer_types" in model:
        has_experts = _of_layer(model, "mlp_layer_types", layer, "dense", "sparse") == "sparse"
    else:
        has_experts = layer >= model["first_k_dense_replace"]
    return LayerConfig(
        attention=attention,
        indexer=None if _shares_selection(model, layer) else _indexer(model, rope=rope),
        router=_v32_router(model) if has_experts else None,
    )


def _shares_selection(model: Settings, layer: int) -> bool:
    for name in ("indexer_types", "index_topk_pattern"):
        if name in model:
            return _of_layer(model, name, layer, "full", "F", "shared", "S") in ("shared", "S")
    counted = max(layer + 1 - model.get("index_skip_topk_offset", 2), 0)
    return counted % max(model.get("index_topk_freq", 1), 1) != 0


def _v32_router(model: Settings) -> RouterConfig:
    router = _router(model, "sigmoid", renormalize=model.get("norm_topk_prob", True))
    if model.get("n_group", 1) == 1:
        return router
    return replace(router, num_groups=model["n_group"], top_groups=model["topk_group"])


def _v4_layer(model: Settings, layer: int) -> LayerConfig:
    if "layer_types" in model:
        has_indexer = _of_layer(model, "layer_types", layer, *_V4_LAYERS.values()) == _V4_LAYERS[4]
    else:
        has_indexer = _of_layer(model, "compress_ratios", layer, *_V4_LAYERS) == 4
    if "mlp_layer_types" in model:
        is_hash = _of_layer(model, "mlp_layer_types", layer, "hash_moe", "moe") == "hash_moe"
    else:
        is_hash = layer < model["num_hash_layers"]
    vocabulary = model["vocab_size"] if is_hash else None
    return LayerConfig(
        attention=None,
        indexer=_v4_indexer(model) if has_indexer else None,
        router=_router(model, "sqrtsoftplus", hash_vocabulary=vocabulary),
    )


def _v4_indexer(model: Settings) -> IndexerConfig:
    stretch = model.get("rope_parameters") or model.get("rope_scaling") or {}
    stretch = stretch.get("compress") or {**stretch, "rope_theta": model["compress_rope_theta"]}
    rope = Rope(
        channels=model.get("qk_rope_head_dim")
        or int(model["head_dim"] * model["partial_rotary_factor"]),
        layout="interleaved",
        place="last",
        base=stretch["rope_theta"],
        yarn=_yarn({"attention_factor": 1.0, **stretch}),
    )
    return _indexer(
        model,
        rope=rope,
        quantization="fp4",
        compression=model.get("compress_rates", {}).get("compressed_sparse_attention", 4),
        norm_epsilon=model["rms_norm_eps"],
    )


def _indexer(model: Settings, **fields: Any) -> IndexerConfig:
    return IndexerConfig(
        hidden_size=model["hidden_size"],
        q_rank=model["q_lora_rank"],
        heads=model["index_n_heads"],
        head_dim=model["index_head_dim"],
        k=model["index_topk"],
        **fields,
    )


def _router(model: Settings, usual_activation: str, **fields: Any) -> RouterConfig:
    activation = model.get("scoring_func", usual_activation)
    return RouterConfig(
        hidden_size=model["hidden_size"],
        experts=model["n_routed_experts"],
        k=model["num_experts_per_tok"],
        activation=_ACTIVATIONS[_checks.one_of("scoring_func", activation, list(_ACTIVATIONS))],
        scale=model["routed_scaling_factor"],
        **fields,
    )


def _yarn(stretch: RopeSettings) -> Yarn | None:
    kind = stretch.get("rope_type", stretch.get("type", None if "factor" in stretch else "default"))
    if _checks.one_of("rope_type", kind, ("default", "yarn")) == "default":
        return None
    _checks.one_of("truncate", stretch.get("truncate", True), (True,))
    factor, strengths = stretch["factor"], (stretch.get("mscale"), stretch.get("mscale_all_dim"))
    own, overall = strengths if all(strengths) else (1, 0)
    return Yarn(
        factor=factor,
        length=stretch["original_max_position_embeddings"],
        beta_fast=stretch.get("beta_fast") or 32,
        beta_slow=stretch.get("beta_slow") or 1,
        magnitude=stretch.get("attention_factor")
        or _sharpening(factor, own) / _sharpening(factor, overall),
    )


def _sharpening(factor: float, strength: Any) -> float:
    """YaRN's factor on queries and keys, which keeps a longer softmax as sharp."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _of_layer(model: Settings, name: str, layer: int, *kinds: Any) -> Any:
    entries: Any = model.get(name)
    if entries is None:
        raise KeyError(name)
    if layer >= len(entries):
        raise ValueError(f"{name} must have an entry for layer {layer}, got {entries}")
    return _checks.one_of(f"{name}[{layer}]", entries[layer], kinds)
