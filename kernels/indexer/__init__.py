"""The indexer's scoring on Triton, and which calls it takes."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa._core.gpu import compute_capability
from jax_dsa._core.routes import too_many
from jax_dsa._formats.candidates import Candidates
from jax_dsa._formats.pages import PagedKeys, stored
from jax_dsa._formats.quantized import Quantized, is_fp4, product_dtype
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa.kernels.common.toolchain import require_triton
from jax_dsa.kernels.indexer.tiling import NARROW


def scores(**call: Any) -> dict[str, jax.Array]:
    require_triton()
    from jax_dsa.kernels.indexer import scorer

    return scorer.indexer_scores(**call)


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    require_triton()
    from jax_dsa.kernels.indexer import scorer

    return scorer.chunk_scorer(keys, rows, budget)


def select_present(*arguments: Any, **keywords: Any) -> dict[str, jax.Array]:
    """It runs only where keys can be absent, so the Hopper scorers need no Triton elsewhere."""
    require_triton()
    from jax_dsa.kernels.indexer import absent

    return absent.select_present(*arguments, **keywords)


def refusal(*, q: Any, keys: Any, candidates: Candidates | None, **_: Any) -> str | None:
    """Up to 128 heads of up to 256 channels, in any format. In float32, only 64 heads may have more
    than 128 channels. Before Ada (compute capability 8.9), quantized operands go only with keys
    that are neither paged nor FP4, and with no candidates.
    """
    entries, rows, heads, channels = q.shape
    if is_symbolic_dim(heads) or is_symbolic_dim(channels) or heads > 128 or channels > 256:
        return f"q must have at most 128 heads of 256 channels, got {heads} of {channels}"
    if heads > 64 and channels > NARROW and product_dtype(q, stored(keys)) == jnp.float32:
        return f"in float32, at most 64 heads may have {channels} channels, got {heads}"
    is_quantized = isinstance(q, Quantized) or isinstance(stored(keys), Quantized)
    if is_quantized and not has_fp8() and not is_dense(keys, candidates):
        return "quantized pages, FP4 keys and candidates need compute capability 8.9"
    if isinstance(keys, PagedKeys) and is_symbolic_dim(page_size := keys.pool.shape[1]):
        return f"the page size must be static, got {page_size}"
    return too_many(sequences=entries, queries=rows, keys=keys.shape[1])


def scores_refusal(**call: Any) -> str | None:
    """Up to 128 heads of up to 256 channels, in any format. In float32, only 64 heads may have more
    than 128 channels. Before Ada (compute capability 8.9), quantized operands go only with keys
    that are neither paged nor FP4.
    """
    return refusal(**call | {"candidates": None})  # It scores every key, and masks afterwards.


def has_fp8() -> bool:
    """Whether Triton has an FP8 type on this GPU."""
    return compute_capability() >= 89


def is_dense(keys: Any, candidates: Candidates | None) -> bool:
    """Whether the queries of a sequence can share tiles of its keys as they lie."""
    return not (isinstance(keys, PagedKeys) or is_fp4(keys) or candidates)


def can_unpack(q: Any, keys: Any) -> bool:
    """It takes static shapes, to know what the copy costs."""
    vectors = stored(keys)
    return (
        isinstance(q, Quantized)
        and isinstance(vectors, Quantized)
        and (is_fp4(vectors) or not is_fp4(q))
        and q.shape[3] == 128
        and not any(map(is_symbolic_dim, (*q.shape, *keys.shape)))
    )


def unpacked_bytes(x: Any) -> int:
    return math.prod(x.shape[:-1]) * (128 + 4)
