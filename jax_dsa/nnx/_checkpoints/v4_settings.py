"""The layers of DeepSeek-V4 and V4.1, from their settings."""

from typing import Any

from jax_dsa._core import checks
from jax_dsa.nnx._checkpoints.common_settings import indexer_config, router_config
from jax_dsa.nnx._checkpoints.config_file import Settings, is_draft, of_layer
from jax_dsa.nnx._checkpoints.rope_settings import v4_rope
from jax_dsa.nnx._layers.config import CompressedAttentionConfig, IndexerConfig, LayerConfig

_WINDOW, _SPARSE, _HEAVY = 0, 4, 128  # The published ratios, which name the kinds of layer.
_LAYER_TYPES = {
    "sliding_attention": _WINDOW,
    "compressed_sparse_attention": _SPARSE,
    "heavily_compressed_attention": _HEAVY,
}
_DEFAULTS_IN_TRANSFORMERS: Settings = {
    "num_attention_heads": 64,
    "head_dim": 512,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
}


def v4_layer(model: Settings, layer: int) -> LayerConfig:
    model = _DEFAULTS_IN_TRANSFORMERS | model
    kind = _v4_kind(model, layer)
    attention = _attention(
        model,
        _v4_compression(model, kind),
        overlap=kind == _SPARSE,
        norm_epsilon=model.get("rms_norm_eps", 1e-6),
    )
    vocabulary = model["vocab_size"] if _routes_by_hash(model, layer) else None
    return LayerConfig(
        attention=None,
        indexer=_indexer(model, attention) if kind == _SPARSE else None,
        router=router_config(model, "sqrtsoftplus", hash_vocabulary=vocabulary),
        compressed_attention=attention,
    )


def v41_layer(model: Settings, layer: int) -> LayerConfig:
    model, ratio = _DEFAULTS_IN_TRANSFORMERS | model, _ratio(model, layer)
    makes_entries = layer in model["kv_source_layer_ids"]
    selects = layer in model["index_source_layer_ids"]
    if makes_entries and not selects:
        raise ValueError(
            f"index_source_layer_ids must hold layer {layer}, as kv_source_layer_ids does"
        )
    if selects and not ratio:
        raise ValueError(f"compress_ratios[{layer}] must be above 0 for an indexer, got 0")
    if ratio and not makes_entries:
        _check_source(model, layer, "kv_source_layer_ids", model["kv_source_layer_ids"])
    attention = _attention(
        model,
        ratio,
        version="v4.1",
        borrows_entries=ratio > 0 and not makes_entries,
        quantization="v4.1_fp4",
        norm_epsilon=model.get("rms_norm_eps", 1e-20),
    )
    experts = None
    if is_draft(model, layer):
        experts = model.get("dspark_n_routed_experts")
        chosen = model.get("dspark_num_experts_per_tok") or model["num_experts_per_tok"]
        model = model | {"num_experts_per_tok": chosen}
    return LayerConfig(
        attention=None,
        indexer=_v41_indexer(model, layer, attention) if selects else None,
        router=router_config(model, "sqrtsoftplus", experts),
        compressed_attention=attention,
    )


def _v4_kind(model: Settings, layer: int) -> int:
    if "layer_types" in model and not is_draft(model, layer):
        return _LAYER_TYPES[of_layer(model, "layer_types", layer, *_LAYER_TYPES)]
    return _ratio(model, layer, *_LAYER_TYPES.values())


def _ratio(model: Settings, layer: int, *allowed: int) -> int:
    if is_draft(model, layer) and layer >= len(model.get("compress_ratios", [])):
        return _WINDOW
    return of_layer(model, "compress_ratios", layer, *allowed)


def _v4_compression(model: Settings, kind: int) -> int:
    rates = model.get("compress_rates", {})
    if kind == _SPARSE:
        rate = model.get("compress_rate_csa", rates.get("compressed_sparse_attention", kind))
        return checks.count("the rate of compressed_sparse_attention", rate, least=2)
    if kind == _HEAVY:
        return model.get("compress_rate_hca", rates.get("heavily_compressed_attention", kind))
    return 0


def _routes_by_hash(model: Settings, layer: int) -> bool:
    if is_draft(model, layer):
        return False
    if "mlp_layer_types" in model:
        return of_layer(model, "mlp_layer_types", layer, "hash_moe", "moe") == "hash_moe"
    checks.one_of("moe_layer_freq", model.get("moe_layer_freq", 1), (1,))
    return layer < model["num_hash_layers"]


def _v41_indexer(
    model: Settings, layer: int, attention: CompressedAttentionConfig
) -> IndexerConfig:
    source = model["candidate_source_layer_id"]
    fields: dict[str, Any] = {"key_source": "shared" if attention.borrows_entries else "entries"}
    if source == layer:
        fields["candidate_blocks"] = model["candidate_topk_blocks"]
        fields["candidate_block_size"] = model["candidate_block_size"]
    elif 0 <= source < layer:
        indexers = [n for n in model["index_source_layer_ids"] if n == source]
        _check_source(model, layer, "candidate_source_layer_id", indexers)
        fields["uses_candidates"] = True
    return _indexer(model, attention, hadamard=False, **fields)


def _check_source(model: Settings, layer: int, name: str, sources: list[int]) -> None:
    """The last of `sources` before the layer must count its entries as the layer does."""
    source = max((n for n in sources if n < layer), default=None)
    if source is None or _ratio(model, source) != _ratio(model, layer):
        raise ValueError(
            f"{name} must give layer {layer} an earlier source with its own compression and an "
            f"indexer, got {model.get(name)}"
        )


def _attention(model: Settings, compression: int, **fields: Any) -> CompressedAttentionConfig:
    return CompressedAttentionConfig(
        hidden_size=model["hidden_size"],
        heads=model["num_attention_heads"],
        head_dim=model["head_dim"],
        q_rank=model["q_lora_rank"],
        output_groups=model["o_groups"],
        output_rank=model["o_lora_rank"],
        rope=v4_rope(model, compresses=compression > 0),
        window=model["sliding_window"],
        compression=compression,
        **fields,
    )


def _indexer(model: Settings, attention: CompressedAttentionConfig, **fields: Any) -> IndexerConfig:
    return indexer_config(
        model,
        rope=attention.rope,
        quantization="fp4",
        compression=attention.compression,
        norm_epsilon=attention.norm_epsilon,
        **fields,
    )
