"""Reads a layer's configuration from a Hugging Face `config.json`."""

import os
import warnings
from dataclasses import replace
from typing import Any

from jax_dsa._core import checks
from jax_dsa._ops.moe_gate.api import Activation
from jax_dsa.nnx._checkpoints.config_file import Settings, read_settings
from jax_dsa.nnx._checkpoints.paths import config_file, local_path
from jax_dsa.nnx._checkpoints.rope_settings import compressed_rope, latent_rope, latent_scale
from jax_dsa.nnx._layers.config import AttentionConfig, IndexerConfig, LayerConfig, RouterConfig

_V4_TYPES = ("deepseek_v4", "deepseek_ref")  # The second is SGLang's name.
_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", *_V4_TYPES)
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
        checkpoint: A local `config.json`, as published or as `transformers` saves it, its folder,
            or a safetensors file or index beside it. `~` and `$NAME` are expanded.
        layer: The layer's number, from 0.

    Returns:
        The configurations of the layer's attention, indexer and router.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `checkpoint` is no path, or `layer` no integer.
        ValueError: If the model has no such layer, or a setting is missing, is malformed or asks
            for what the layers do not do. The message names the setting.

    Warns:
        UserWarning: If `attention_dropout` is set, or `rope_scaling` displaces the `rope_theta` in
            `rope_parameters`.
    """
    layer = checks.count("layer", layer)
    file = config_file(local_path(checkpoint))
    model = read_settings(file)
    try:
        _check_model(model, layer)
        is_v4 = model["model_type"] in _V4_TYPES
        return _v4_layer(model, layer) if is_v4 else _v32_layer(model, layer)
    except KeyError as error:
        raise ValueError(f"{file} lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def _check_model(model: Settings, layer: int) -> None:
    if "model_type" not in model and "n_layers" in model:
        raise ValueError(
            "this configures DeepSeek's own inference code, and leaves settings such as RoPE's to "
            "that code. Give the config.json that comes with the model's weights"
        )
    checks.one_of("model_type", model["model_type"], _MODEL_TYPES)
    if layer >= (layers := model["num_hidden_layers"]):
        raise ValueError(f"layer must be below the model's {layers} layers, got {layer}")
    checks.one_of("is_causal", model.get("is_causal", True), (True,))
    if overrides := model.get("per_layer_config"):
        raise ValueError(f"per_layer_config must be empty, got entries for {list(overrides)}")


def _v32_layer(model: Settings, layer: int) -> LayerConfig:
    is_glm = model["model_type"] == "glm_moe_dsa"
    checks.one_of("attention_bias", model.get("attention_bias", False), (False,))
    if "layer_types" in model:
        _of_layer(model, "layer_types", layer, "indexed_attention", "deepseek_sparse_attention")
    if dropout := model.get("attention_dropout"):  # No error, since inference is the same.
        warnings.warn(f"attention_dropout is {dropout}, but the layers drop nothing", stacklevel=3)
    rope = latent_rope(model)
    attention = AttentionConfig(
        hidden_size=model["hidden_size"],
        heads=model["num_attention_heads"],
        q_rank=model["q_lora_rank"],
        kv_rank=model["kv_lora_rank"],
        nope_dim=model["qk_nope_head_dim"],
        value_dim=model["v_head_dim"],
        rope=rope,
        scale=latent_scale(model, rope),
        norm_epsilon=model.get("rms_norm_eps", 1e-5 if is_glm else 1e-6),
    )
    if not model.get("indexer_rope_interleave", is_glm):
        rope = replace(rope, layout="half_split")
    return LayerConfig(
        attention=attention,
        indexer=None if _shares_selection(model, layer) else _indexer(model, rope=rope),
        router=_v32_router(model) if _has_experts(model, layer) else None,
    )


def _shares_selection(model: Settings, layer: int) -> bool:
    for name in ("indexer_types", "index_topk_pattern"):
        if name in model:
            return _of_layer(model, name, layer, "full", "F", "shared", "S") in ("shared", "S")
    counted = max(layer + 1 - model.get("index_skip_topk_offset", 2), 0)
    return counted % max(model.get("index_topk_freq", 1), 1) != 0


def _has_experts(model: Settings, layer: int) -> bool:
    if "mlp_layer_types" in model:
        return _of_layer(model, "mlp_layer_types", layer, "dense", "sparse") == "sparse"
    if layer < model["first_k_dense_replace"]:
        return False
    period = model.get("moe_layer_freq", 1)
    if isinstance(period, list):
        return _of_layer(model, "moe_layer_freq", layer, 0, 1) == 1
    return layer % period == 0


def _v32_router(model: Settings) -> RouterConfig:
    router = _router(model, "sigmoid", model.get("num_experts"))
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
        checks.one_of("moe_layer_freq", model.get("moe_layer_freq", 1), (1,))
        is_hash = layer < model["num_hash_layers"]
    vocabulary = model["vocab_size"] if is_hash else None
    return LayerConfig(
        attention=None,
        indexer=_v4_indexer(model) if has_indexer else None,
        router=_router(model, "sqrtsoftplus", hash_vocabulary=vocabulary),
    )


def _v4_indexer(model: Settings) -> IndexerConfig:
    rate = model.get("compress_rates", {}).get("compressed_sparse_attention", 4)
    rate = model.get("compress_rate_csa", rate)
    return _indexer(
        model,
        rope=compressed_rope(model),
        quantization="fp4",
        compression=checks.count("the rate of compressed_sparse_attention", rate, least=2),
        norm_epsilon=model.get("rms_norm_eps", 1e-6),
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


def _router(
    model: Settings,
    usual_activation: str,
    experts: int | None = None,
    hash_vocabulary: int | None = None,
) -> RouterConfig:
    if hash_vocabulary is None:  # The other methods have no bias, and rank groups differently.
        checks.one_of("topk_method", model.get("topk_method", "noaux_tc"), ("noaux_tc",))
    activation = model.get("scoring_func", usual_activation)
    return RouterConfig(
        hidden_size=model["hidden_size"],
        experts=model.get("num_local_experts") or experts or model["n_routed_experts"],
        k=model["num_experts_per_tok"],
        activation=_ACTIVATIONS[checks.one_of("scoring_func", activation, list(_ACTIVATIONS))],
        scale=model["routed_scaling_factor"],
        renormalize=model.get("norm_topk_prob", True),
        hash_vocabulary=hash_vocabulary,
    )


def _of_layer(model: Settings, name: str, layer: int, *kinds: Any) -> Any:
    entries: Any = model.get(name)
    if entries is None:
        raise KeyError(name)
    if layer >= len(entries):
        raise ValueError(f"{name} must have an entry for layer {layer}, got {entries}")
    return checks.one_of(f"{name}[{layer}]", entries[layer], kinds)
