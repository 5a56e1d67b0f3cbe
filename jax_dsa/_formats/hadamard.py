"""The rotation that spreads outliers over all channels before they are quantized."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dsa._core import checks


def hadamard(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """Multiplies `x[..., D]` by the orthonormal Sylvester-Hadamard matrix, its own inverse.

    Args:
        x: `[..., D]`: float32, bfloat16 or float16, with `D` a power of two.
        implementation: `"xla"` or None.

    Returns:
        An array like `x`, computed in float32 and rounded once. No row depends on another.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `D` is not a static power of two, or `implementation` is another name.
    """
    x = checks.array("x", x, checks.FLOATS, "D")
    checks.plain_jax(implementation)
    channels = x.shape[-1]
    if not isinstance(channels, int) or channels.bit_count() != 1:
        raise ValueError(f"x must have a power of two as its last axis, got {x.shape}")
    return _rotated(x)


@partial(jax.jit, inline=True)
def _rotated(x: jax.Array) -> jax.Array:
    *rows, channels = x.shape
    # Butterflies and not a matmul, whose order of summation would change with the batch.
    rotated = x.astype(jnp.float32)
    for stage in range(channels.bit_length() - 1):
        pairs = rotated.reshape(*rows, channels // (2 << stage), 2, 1 << stage)
        # With a concatenation at each stage, XLA for GPUs may never finish compiling this.
        signs = np.array([1, -1], np.float32).reshape(*[1] * len(rows), 1, 2, 1)
        rotated = (jnp.flip(pairs, -2) + signs * pairs).reshape(x.shape)
    return (rotated * channels**-0.5).astype(x.dtype)
