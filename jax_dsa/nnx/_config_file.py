"""Reads a `config.json`, and checks the type of each setting that the layers use."""

import math
from pathlib import Path
from typing import Any

from jax_dsa.nnx._safetensors import read_json

_SIZES = """
    compressed_sparse_attention head_dim hidden_size index_head_dim index_n_heads index_topk
    kv_lora_rank n_group n_routed_experts num_attention_heads num_experts_per_tok num_hidden_layers
    original_max_position_embeddings q_lora_rank qk_nope_head_dim qk_rope_head_dim topk_group
    v_head_dim vocab_size
"""
_COUNTS = """
    compress_ratios first_k_dense_replace index_skip_topk_offset index_topk_freq num_hash_layers
"""
_FACTORS = """
    compress_rope_theta factor partial_rotary_factor rms_norm_eps rope_theta routed_scaling_factor
"""
_STRENGTHS = "attention_factor beta_fast beta_slow mscale mscale_all_dim"
_FLAGS = "attention_bias indexer_rope_interleave norm_topk_prob rope_interleave truncate"
_LISTS = "compress_ratios indexer_types layer_types mlp_layer_types"
_OBJECTS = "compress compress_rates rope_parameters rope_scaling"


def read_settings(file: Path) -> dict[str, Any]:
    """The file's settings, without those that are null."""
    settings = read_json(file)
    try:
        return _checked_object(settings)
    except TypeError as error:
        raise ValueError(f"{file}: {error}") from None


def _checked_object(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _checked(name, value) for name, value in settings.items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    if name in _OBJECTS.split():
        _require(isinstance(value, dict), name, "an object", value)
        return _checked_object(value)
    if name in _LISTS.split():
        _require(isinstance(value, list), name, "a list", value)
        return [_checked_scalar(name, item) for item in value]
    return _checked_scalar(name, value)


def _checked_scalar(name: str, value: Any) -> Any:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if name in (_SIZES + _FACTORS).split():
        _require(is_number and value > 0, name, "a positive number", value)
    if name in (_COUNTS + _STRENGTHS).split():
        _require(is_number and value >= 0, name, "zero or a positive number", value)
    if name in (_SIZES + _COUNTS).split():
        _require(value % 1 == 0, name, "a whole number", value)
        return int(value)
    if name in _FLAGS.split():
        _require(isinstance(value, bool), name, "true or false", value)
    return value


def _require(holds: bool, name: str, takes: str, value: Any) -> None:
    if not holds:
        raise TypeError(f"{name} must be {takes}, got {value!r}")
