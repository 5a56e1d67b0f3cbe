"""DeepSeek sparse attention for JAX."""

from jax_dsa._export import EXPORT_DISABLED_CHECKS
from jax_dsa._formats.candidates import Candidates
from jax_dsa._formats.hadamard import hadamard
from jax_dsa._formats.key_sets import KeySet
from jax_dsa._formats.latents import QuantizedLatents, quantize_latents
from jax_dsa._formats.pages import (
    PagedKeys,
    physical_slots,
    pool_from_bytes,
    pool_to_bytes,
    write_keys,
)
from jax_dsa._formats.quantized import Quantized, quantize_fp4, quantize_fp8
from jax_dsa._formats.windows import causal_ends
from jax_dsa._moved import keep_old_modules_of
from jax_dsa._ops.attention.api import sparse_attention, sparse_mla
from jax_dsa._ops.attention.merge import merge_attention
from jax_dsa._ops.indexer.api import indexer_candidates, indexer_scores, indexer_top_k
from jax_dsa._ops.indexer_loss.api import indexer_loss
from jax_dsa._ops.moe_gate.api import moe_gate
from jax_dsa._ops.top_k.api import top_k
from jax_dsa._ops.top_k.merge import merge_top_k

__all__ = [
    "EXPORT_DISABLED_CHECKS",
    "Candidates",
    "KeySet",
    "PagedKeys",
    "Quantized",
    "QuantizedLatents",
    "causal_ends",
    "hadamard",
    "indexer_candidates",
    "indexer_loss",
    "indexer_scores",
    "indexer_top_k",
    "merge_attention",
    "merge_top_k",
    "moe_gate",
    "physical_slots",
    "pool_from_bytes",
    "pool_to_bytes",
    "quantize_fp4",
    "quantize_fp8",
    "quantize_latents",
    "sparse_attention",
    "sparse_mla",
    "top_k",
    "write_keys",
]


keep_old_modules_of(__name__)
del keep_old_modules_of
