"""Making random arrays, and moving arrays between JAX, torch and NumPy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Under this size, copying a whole array to the host is quicker than compiling a gather.
_SMALL_BYTES = 64 << 20


def scramble(numbers: Any) -> jax.Array:
    """A uint32 hash of each number: MurmurHash3's finalizer."""
    bits = jnp.asarray(numbers).astype(jnp.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits ^ bits >> 16


def normal(seed: Any, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal float32. It compiles far faster than `jax.random`, and we need hundreds."""
    bits = scramble(jnp.arange(math.prod(shape), dtype=jnp.uint32) + scramble(seed + 1))
    uniform = ((bits >> 8).astype(jnp.float32) - (2**23 - 0.5)) * 2.0**-23
    return math.sqrt(2) * jax.lax.erf_inv(uniform).reshape(shape)


def random_parameter(like: Any) -> jax.Array:
    """A matrix that keeps the size of its input, or a vector near 1."""
    noise = normal(like.size, like.shape)
    return (noise * like.shape[0] ** -0.5 if like.ndim == 2 else 1 + noise / 9).astype(like.dtype)


def to_torch(tree: Any) -> Any:
    """The same pytree, with torch tensors over the same device memory."""
    import torch

    return jax.tree.map(torch.from_dlpack, jax.block_until_ready(tree))


def to_numpy(array: Any, rows: np.ndarray | None = None) -> np.ndarray:
    """A JAX array or torch tensor, or some of its rows, on the host. Floats become float32."""
    if not isinstance(array, jax.Array | np.ndarray):
        array = (array if rows is None else array[rows.tolist()]).cpu()
        return (array.float() if array.is_floating_point() else array).numpy()
    if rows is not None:
        array = np.asarray(array)[rows] if array.nbytes < _SMALL_BYTES else _take(array, rows)
    is_float = jax.dtypes.issubdtype(array.dtype, np.floating)
    return np.asarray(array).astype(np.float32 if is_float else array.dtype)


@jax.jit
def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array[rows]


def sample_rows(count: int, at_most: int = 8) -> np.ndarray:
    """Row numbers spread over `count` rows, the first and last among them."""
    return np.unique(np.linspace(0, count - 1, at_most).round().astype(np.int32))
