"""The call of the native top-k handlers. csrc/top_k/README.md gives its format."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_dsa.ffi._build.load import load

TARGET = "jax_dsa_top_k_v1"
_LARGEST_K = 4096


def on_cuda(**call: Any) -> dict[str, jax.Array]:
    load("top_k", "cuda")
    return top_k(**call)


def on_cpu(**call: Any) -> dict[str, jax.Array]:
    load("top_k", "cpu")
    return top_k(**call)


def refusal(*, k: int, **_: Any) -> str | None:
    """`k` up to 4096."""
    return f"k must be at most {_LARGEST_K}, got {k}" if k > _LARGEST_K else None


def scratch(k: int) -> jax.ShapeDtypeStruct:
    """Room for the winners of 128 blocks, when a few long rows are split over the GPU."""
    return jax.ShapeDtypeStruct((128 * 8 * k,), jnp.uint8)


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
    batch, queries, columns = scores.shape
    rows = batch * queries

    def per_row(x: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        return jnp.zeros(0, dtype) if x is None else x.reshape(rows).astype(dtype)

    results = (
        jax.ShapeDtypeStruct((rows, k) if "scores" in wanted else (0,), scores.dtype),
        jax.ShapeDtypeStruct((rows, k), index_dtype),
        scratch(k),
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
