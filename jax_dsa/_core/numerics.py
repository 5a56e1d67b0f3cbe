"""Small pieces of plain JAX that references and launchers share."""

import jax
import jax.numpy as jnp


def einsum(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, precision="highest", preferred_element_type=jnp.float32)


def relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0, x)  # A fused maximum drops NaNs on CPU.


def finite(x: jax.Array) -> jax.Array:
    """Zeros in place of NaN and infinity, which a matmul would spread through a factor of 0."""
    return jnp.where(jnp.isfinite(x), x, 0)


def masked_softmax(logits: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The softmax and log-sum-exp over the last axis: zeros and `-inf` where all is masked."""
    logits = jnp.where(mask, logits, -jnp.inf)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(logits - jnp.where(top == -jnp.inf, 0, top))
    total = powers.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return powers / total, (top + jnp.log(total))[..., 0]


def take_chosen(x: jax.Array, chosen: jax.Array, fill: jax.typing.ArrayLike) -> jax.Array:
    """`x[..., chosen]` row by row, and `fill` where the index is -1."""
    if x.shape[-1] == 0:
        return jnp.full_like(chosen, fill, x.dtype)
    taken = jnp.take_along_axis(x, jnp.maximum(chosen, 0), axis=-1, mode="promise_in_bounds")
    return jnp.where(chosen < 0, fill, taken)


def add_offsets(chosen: jax.Array, offsets: jax.Array | None) -> jax.Array:
    return chosen if offsets is None else jnp.where(chosen < 0, -1, chosen + offsets[..., None])
