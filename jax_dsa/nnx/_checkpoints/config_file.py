"""The settings of a `config.json` that the layers use, and a reader that checks their types."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import (
    Annotated,
    Any,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from jax_dsa._core import checks
from jax_dsa.nnx._checkpoints.safetensors import read_json


@dataclass(frozen=True)
class _Bound:
    allows_zero: bool
    allows_negative: bool = False


Size = Annotated[int, _Bound(allows_zero=False)]
Count = Annotated[int, _Bound(allows_zero=True)]
Signed = Annotated[int, _Bound(allows_zero=True, allows_negative=True)]
Factor = Annotated[float, _Bound(allows_zero=False)]
Strength = Annotated[float, _Bound(allows_zero=True)]


class RopeSettings(TypedDict, total=False):
    rope_type: str
    type: str
    rope_theta: Factor
    partial_rotary_factor: Factor
    factor: Factor
    original_max_position_embeddings: Size
    attention_factor: Strength
    beta_fast: Strength
    beta_slow: Strength
    mscale: Strength
    mscale_all_dim: Strength
    truncate: bool
    main: "RopeSettings"  # V4's, for the layers with the window alone.
    compress: "RopeSettings"  # V4's, for the layers that compress.


class CompressRates(TypedDict, total=False):
    compressed_sparse_attention: Size
    heavily_compressed_attention: Size


class Settings(TypedDict, total=False):
    model_type: str
    text_config: "Settings"  # V4.1 keeps all the others there.
    num_hidden_layers: Size
    num_nextn_predict_layers: Count
    hidden_size: Size
    vocab_size: Size
    rms_norm_eps: Factor
    per_layer_config: dict
    n_layers: Size  # Only in the files of DeepSeek's own inference code.

    # Attention.
    layer_types: list[str]
    num_attention_heads: Size
    q_lora_rank: Size
    kv_lora_rank: Size
    head_dim: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    attention_bias: bool
    attention_dropout: Strength
    is_causal: bool

    # Rotation.
    rope_parameters: RopeSettings
    rope_scaling: RopeSettings
    rope_theta: Factor
    compress_rope_theta: Factor
    partial_rotary_factor: Factor
    max_position_embeddings: Count
    original_max_position_embeddings: Size
    rope_interleave: bool
    indexer_rope_interleave: bool

    # The indexer.
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    indexer_types: list[str]
    index_topk_pattern: str | list[str]
    index_topk_freq: Count
    index_skip_topk_offset: Count
    compress_ratios: list[Count]
    compress_rates: CompressRates
    compress_rate_csa: Size
    compress_rate_hca: Size

    # What V4.1's layers share.
    kv_source_layer_ids: list[Count]
    index_source_layer_ids: list[Count]
    candidate_source_layer_id: Signed
    candidate_topk_blocks: Count
    candidate_block_size: Count

    # The router.
    mlp_layer_types: list[str]
    first_k_dense_replace: Count
    num_hash_layers: Count
    moe_layer_freq: Size | list[Count]
    n_routed_experts: Size
    num_experts: Count
    num_local_experts: Count
    num_experts_per_tok: Size
    n_group: Size
    topk_group: Size
    topk_method: str
    scoring_func: str
    norm_topk_prob: bool
    routed_scaling_factor: Factor
    gate_temp: Factor
    dspark_n_routed_experts: Count
    dspark_num_experts_per_tok: Count


_PLAIN_TYPES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


def read_settings(file: Path) -> Settings:
    """The file's settings, without those that are null or that `Settings` does not declare."""
    content = read_json(file)
    try:
        settings = _checked("the file", content, Settings)
    except TypeError as error:
        raise ValueError(f"{file}: {error}") from None
    return settings | settings.pop("text_config", {})


def of_layer(model: Settings, name: str, layer: int, *kinds: Any) -> Any:
    """A layer's entry in a list. If `kinds` are given, it must be one of them."""
    entries: Any = model.get(name)
    if entries is None:
        raise KeyError(name)
    if layer >= len(entries):
        raise ValueError(f"{name} must have an entry for layer {layer}, got {entries}")
    return checks.one_of(f"{name}[{layer}]", entries[layer], kinds) if kinds else entries[layer]


def is_draft(model: Settings, layer: int) -> bool:
    """Whether it is one of the layers for multi-token prediction, which follow the others."""
    return layer >= model["num_hidden_layers"]


def _checked(name: str, value: Any, declared: Any) -> Any:
    origin, arguments = get_origin(declared), get_args(declared)
    if is_typeddict(declared):
        fields = get_type_hints(declared, include_extras=True)
        return {
            field: _checked(field, item, fields[field])
            for field, item in _checked(name, value, dict).items()
            if field in fields and item is not None
        }
    if origin is Annotated:
        return _checked_number(name, value, *arguments)
    if origin is list:
        return [_checked(name, item, *arguments) for item in _checked(name, value, list)]
    if origin in (Union, UnionType):  # One value, or a list with one for each layer.
        single, listed = arguments
        return _checked(name, value, listed if isinstance(value, list) else single)
    _require(isinstance(value, declared), name, _PLAIN_TYPES[declared], value)
    return value


def _checked_number(name: str, value: Any, kind: type, bound: _Bound) -> float:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if bound.allows_negative:
        _require(is_number, name, "a number", value)
    elif bound.allows_zero:
        _require(is_number and value >= 0, name, "zero or a positive number", value)
    else:
        _require(is_number and value > 0, name, "a positive number", value)
    if kind is float:
        return value
    _require(value % 1 == 0, name, "a whole number", value)
    return int(value)


def _require(holds: bool, name: str, takes: str, value: Any) -> None:
    if not holds:
        raise TypeError(f"{name} must be {takes}, got {value!r}")
