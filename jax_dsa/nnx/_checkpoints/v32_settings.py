"""The layers of DeepSeek-V3.2 and GLM-5, from their settings."""

from dataclasses import replace

from jax_dsa._core import checks
from jax_dsa.nnx._checkpoints.common_settings import indexer_config, router_config
from jax_dsa.nnx._checkpoints.config_file import Settings, is_draft, of_layer
from jax_dsa.nnx._checkpoints.rope_settings import latent_rope, latent_scale
from jax_dsa.nnx._layers.config import AttentionConfig, LayerConfig, RouterConfig


def v32_layer(model: Settings, layer: int) -> LayerConfig:
    is_glm = model["model_type"] == "glm_moe_dsa"
    checks.one_of("attention_bias", model.get("attention_bias", False), (False,))
    if "layer_types" in model and not is_draft(model, layer):
        of_layer(model, "layer_types", layer, "indexed_attention", "deepseek_sparse_attention")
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
        indexer=None if _shares_selection(model, layer) else indexer_config(model, rope=rope),
        router=_v32_router(model) if _has_experts(model, layer) else None,
    )


def _shares_selection(model: Settings, layer: int) -> bool:
    if is_draft(model, layer):
        return False
    for name in ("indexer_types", "index_topk_pattern"):
        if name in model:
            return of_layer(model, name, layer, "full", "F", "shared", "S") in ("shared", "S")
    counted = max(layer + 1 - model.get("index_skip_topk_offset", 2), 0)
    return counted % max(model.get("index_topk_freq", 1), 1) != 0


def _has_experts(model: Settings, layer: int) -> bool:
    if is_draft(model, layer):
        return True
    if "mlp_layer_types" in model:
        return of_layer(model, "mlp_layer_types", layer, "dense", "sparse") == "sparse"
    if layer < model["first_k_dense_replace"]:
        return False
    period = model.get("moe_layer_freq", 1)
    if isinstance(period, list):
        return of_layer(model, "moe_layer_freq", layer, 0, 1) == 1
    return layer % period == 0


def _v32_router(model: Settings) -> RouterConfig:
    router = router_config(model, "sigmoid", model.get("num_experts"))
    if model.get("n_group", 1) == 1:
        return router
    return replace(router, num_groups=model["n_group"], top_groups=model["topk_group"])
