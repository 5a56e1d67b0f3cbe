"""Moving arrays between JAX, torch and NumPy."""

from typing import Any

import jax
import numpy as np

# Under this size, copying a whole array to the host is quicker than compiling a gather.
_SMALL_BYTES = 64 << 20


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
