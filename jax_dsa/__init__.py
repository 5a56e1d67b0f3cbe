"""DeepSeek sparse attention for JAX."""

from jax_dsa._attention import sparse_attention, sparse_mla
from jax_dsa._candidates import Candidates
from jax_dsa._export import EXPORT_DISABLED_CHECKS
from jax_dsa._hadamard import hadamard
from jax_dsa._indexer import indexer_candidates, indexer_scores, indexer_top_k
from jax_dsa._indexer_loss import indexer_loss
from jax_dsa._merge import merge_attention, merge_top_k
from jax_dsa._moe_gate import moe_gate
from jax_dsa._pages import PagedKeys, physical_slots, pool_from_bytes, pool_to_bytes, write_keys
from jax_dsa._quantize import Quantized, quantize_fp4, quantize_fp8
from jax_dsa._top_k import top_k
from jax_dsa._windows import causal_ends

__all__ = [
    "EXPORT_DISABLED_CHECKS",
    "Candidates",
    "PagedKeys",
    "Quantized",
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
    "sparse_attention",
    "sparse_mla",
    "top_k",
    "write_keys",
]
