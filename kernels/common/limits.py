"""Limits that the kernels of several ops share. This module does not import Triton."""

import jax

from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa._core.gpu import compute_capability


def unfit_vectors(name: str, vectors: jax.Array) -> str | None:
    """Refuses vectors `[B, T, ..., D]` that cannot be tiled for the tensor cores."""
    if vectors.dtype.itemsize != 2:
        return f"{name} must be bfloat16 or float16, got {vectors.dtype}"
    if any(map(is_symbolic_dim, vectors.shape[2:])):
        return f"{name} must have static heads and channels, got {vectors.shape[2:]}"
    return None


def tile_size(size: int, most: int) -> int:
    """The side of a tile that the tensor cores take, and that covers `size` if `most` allows."""
    return min(max(1 << (size - 1).bit_length(), 16), most)


def has_large_shared_memory() -> bool:
    return compute_capability() // 10 in (9, 10)
