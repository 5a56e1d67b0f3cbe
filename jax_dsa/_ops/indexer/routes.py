"""The routes of the indexer's three ops, in the order in which they are tried."""

import jax.numpy as jnp

from jax_dsa._core.routes import Route, first_of, reference_route
from jax_dsa._core.row_op import RowOp, define_derivatives
from jax_dsa._core.targets import CPU, HOPPER, NVIDIA
from jax_dsa._ops.indexer import absent, fused, reference, selection_reference
from jax_dsa._ops.indexer.in_turns import Scorer, blocks_in_turns, keys_in_turns
from jax_dsa._ops.indexer.signature import regroup, signature
from jax_dsa._ops.top_k import routes as top_k
from jax_dsa.ffi.calls import indexer_decode as decode
from jax_dsa.ffi.calls import indexer_prefill as prefill
from jax_dsa.kernels import indexer as triton

_FULL_TILES = first_of(prefill.refusal, prefill.few_queries)

_DECODE = Scorer(decode.chunk_scorer, triton.select_present, decode.refusal)
_PREFILL = Scorer(prefill.chunk_scorer, triton.select_present, _FULL_TILES)
_TRITON = Scorer(triton.chunk_scorer, triton.select_present, triton.refusal)
_REFERENCE = Scorer(reference.chunk_scorer, absent.select_present)

SCORES = RowOp(
    "indexer_scores",
    signature({"scores": ("t n", jnp.float32)}),
    [
        Route("hopper_prefill", "native", HOPPER, prefill.scores, _FULL_TILES),
        Route("triton", "triton", NVIDIA, triton.scores, triton.scores_refusal),
        Route("hopper_few_queries", "native", HOPPER, prefill.scores, prefill.refusal),
        reference_route(reference.indexer_scores),
    ],
    regroup,
)
SCORES_BACKWARD = define_derivatives(
    SCORES,
    operands=("q", "keys", "pool", "weights"),
    results=("scores",),
    backward=[reference_route(reference.indexer_scores_backward)],
)

TOP_K = RowOp(
    "indexer_top_k",
    signature({"scores": ("t k", jnp.float32), "indices": ("t k", jnp.int32)}, offsets="t"),
    [
        Route("hopper_fused", "native", HOPPER, fused.best_keys, prefill.best_keys_refusal),
        Route("hopper_decode", "native", HOPPER, decode.best_keys, decode.best_keys_refusal),
        keys_in_turns("hopper_prefill+cuda", HOPPER, _PREFILL, top_k.CUDA),
        keys_in_turns("triton+cuda", NVIDIA, _TRITON, top_k.CUDA),
        keys_in_turns("triton", NVIDIA, _TRITON, top_k.TRITON),
        reference_route(selection_reference.best_keys),
        keys_in_turns("reference+cpp", CPU, _REFERENCE, top_k.CPP),
    ],
    regroup,
)

CANDIDATES = RowOp(
    "indexer_candidates",
    signature({"blocks": ("t k", jnp.int32), "origins": ("t", jnp.int32)}, origins="t"),
    [
        Route("hopper_fused", "native", HOPPER, prefill.best_blocks, prefill.best_blocks_refusal),
        blocks_in_turns("hopper_decode+cuda", HOPPER, _DECODE, top_k.CUDA),
        blocks_in_turns("hopper_prefill+cuda", HOPPER, _PREFILL, top_k.CUDA),
        blocks_in_turns("triton+cuda", NVIDIA, _TRITON, top_k.CUDA),
        blocks_in_turns("triton", NVIDIA, _TRITON, top_k.TRITON),
        reference_route(selection_reference.best_blocks),
        blocks_in_turns("reference+cpp", CPU, _REFERENCE, top_k.CPP),
    ],
    regroup,
)
