"""Dense masked attention and the indexer's loss in float64, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np


def in_float64(f, *operands):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), operands)
        return jax.device_get(jax.jit(f)(*wide))


def counts_of(indices, keys):
    """How often each query names each key: `[..., T, N]`."""
    return (np.asarray(indices)[..., None] == np.arange(keys)).sum(-2)


def counts_in(starts, ends, keys):
    """The same for whole windows."""
    columns = np.arange(keys)
    return ((columns >= starts[..., None]) & (columns < ends[..., None])).astype(int)


def _powers(q, k, counts, scale):
    k = jnp.repeat(k, q.shape[-2] // k.shape[-2], -2)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return counts[..., None, :] * jnp.exp(jnp.einsum("...thd,...nhd->...thn", q, k) * scale)


def _safe(total):
    return jnp.where(total == 0, 1, total)


def attention(q, k, v, sinks, *, counts, scale=None):
    powers = _powers(q, k, counts, scale)
    total = powers.sum(-1)
    weights = powers / _safe(total if sinks is None else total + jnp.exp(sinks))[..., None]
    out = jnp.einsum(
        "...thn,...nhd->...thd", weights, jnp.repeat(v, q.shape[-2] // v.shape[-2], -2)
    )
    return out, jnp.where(total == 0, -jnp.inf, jnp.log(_safe(total)))


def indexer_loss(index_q, index_keys, weights, q, k, *, counts, scale=None, lse=None):
    powers = _powers(q, k, counts, scale)
    totals = _safe(powers.sum(-1)) if lse is None else jnp.exp(lse)
    target = (powers / totals[..., None]).sum(-2)
    target /= _safe(target.sum(-1, keepdims=True))
    dots = jnp.einsum("...thd,...nd->...thn", index_q, index_keys)
    guess = counts * jnp.exp((weights[..., None] * jax.nn.relu(dots)).sum(-2))
    guess /= _safe(guess.sum(-1, keepdims=True))
    return (target * jnp.log(_safe(target) / _safe(guess))).sum(-1)


def assert_close(actual, expected, dtype):
    """Within a few roundings of `dtype`, relative to each array's largest entry."""
    tolerance = max(3 * float(jnp.finfo(dtype).eps), 2e-5)
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        largest = np.abs(np.where(np.isfinite(wanted), wanted, 0)).max(initial=0)
        np.testing.assert_allclose(np.asarray(got, np.float64), wanted, 0, tolerance * largest)
