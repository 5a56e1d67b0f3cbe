"""The call of the native top-k handlers. docs/native-top-k.md gives its format."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_dsa._errors import Unsupported

TARGET = "jax_dsa_top_k_v1"
MAX_K = 4096

# Room for the winners of 128 blocks, when a few long rows are split over the GPU.
_SCRATCH_BYTES_PER_K = 128 * 8


def top_k(
    *,
    scores: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    offsets: jax.Array | None,
    k: int,
    order: str,
    index_dtype: DTypeLike,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Select from scores[B, T, N]. The handlers must be registered before the result runs."""
    if k > MAX_K:
        raise Unsupported(f"k must be at most {MAX_K} on the native implementation, got {k}")
    batch, queries, columns = scores.shape
    rows = batch * queries

    def per_row(x: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        return jnp.zeros(0, dtype) if x is None else x.reshape(rows).astype(dtype)

    results = (
        jax.ShapeDtypeStruct((rows, k) if "scores" in wanted else (0,), scores.dtype),
        jax.ShapeDtypeStruct((rows, k), index_dtype),
        jax.ShapeDtypeStruct((_SCRATCH_BYTES_PER_K * k,), jnp.uint8),
    )
    values, indices, _ = jax.ffi.ffi_call(TARGET, results)(
        scores.reshape(rows, columns),
        per_row(starts, jnp.int32),
        per_row(ends, jnp.int32),
        per_row(offsets, index_dtype),
        by_score=order == "score",
    )
    selected = {"scores": values, "indices": indices}
    return {name: selected[name].reshape(batch, queries, k) for name in wanted}
