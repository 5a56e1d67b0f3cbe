"""`SparseAttention` as JAX models write it without this library's attention: with a dense mask.

It keeps our indexer and its loss, so only the attention differs.
"""

from typing import Any

import jax
import jax.numpy as jnp

import jax_dsa
from jax_dsa.nnx import AttentionResult, SparseAttention


def attend(
    layer: SparseAttention,
    x: jax.Array,
    positions: jax.Array,
    *,
    cache: Any = None,
    with_loss: bool = False,
) -> AttentionResult:
    config, (batch, tokens, _) = layer.config, x.shape
    assert layer.indexer is not None
    q_latent = layer.q_a_layernorm(layer.q_a_proj(x))
    chosen = layer.indexer(x, q_latent, positions, cache=cache and cache["indexer"])
    q = layer.q_b_proj(q_latent).reshape(batch, tokens, config.heads, -1)
    q_fixed, q_turning = jnp.split(q, [config.nope_dim], -1)
    q_turning = config.rope(q_turning, positions)
    fixed, turning = jnp.split(layer.kv_a_proj_with_mqa(x), [config.kv_rank], -1)
    latents = jnp.concatenate([layer.kv_a_layernorm(fixed), config.rope(turning, positions)], -1)
    entry, row = jnp.arange(batch)[:, None], jnp.arange(tokens)[:, None]
    if cache is not None:
        latents = cache["latents"].at[entry, positions].set(latents)
        cache = {"latents": latents, "indexer": chosen.cache}
    mask = jnp.zeros((batch, tokens, latents.shape[1]), bool)
    mask = mask.at[entry[..., None], row, chosen.indices].set(
        True, mode="drop", wrap_negative_indices=False
    )

    up = layer.kv_b_proj.kernel[...].reshape(config.kv_rank, config.heads, -1)
    key_up, value_up = jnp.split(up, [config.nope_dim], -1)
    absorbed = jnp.concatenate([jnp.einsum("bthn,chn->bthc", q_fixed, key_up), q_turning], -1)
    if tokens == 1:
        out = _over_latents(absorbed, latents, value_up, mask, layer.scale)
    else:
        q = jnp.concatenate([q_fixed, q_turning], -1)
        out = _over_heads(q, latents, key_up, value_up, mask, layer.scale)
    loss = None
    if with_loss:
        assert chosen.keys is not None
        operands = chosen.q, chosen.keys, chosen.weights, absorbed, latents[:, :, None]
        loss = jax_dsa.indexer_loss(*operands, chosen.indices, scale=layer.scale)
    return AttentionResult(
        layer.o_proj(out.reshape(batch, tokens, -1)), chosen.indices, cache, loss
    )


def _over_latents(q: Any, latents: Any, value_up: Any, mask: Any, scale: float) -> jax.Array:
    """Quickest for one query, since no key is expanded."""
    logits = jnp.einsum("bthc,bnc->bthn", q, latents, preferred_element_type=jnp.float32) * scale
    weights = jax.nn.softmax(logits, where=mask[:, :, None]).astype(q.dtype)
    means = jnp.einsum("bthn,bnc->bthc", weights, latents)[..., : len(value_up)]
    return jnp.einsum("bthc,chv->bthv", means, value_up)


def _over_heads(q: Any, latents: Any, key_up: Any, value_up: Any, mask: Any, scale: float) -> Any:
    """On cuDNN, whose values JAX makes as wide as the keys."""
    fixed, turning = jnp.split(latents, [len(key_up)], -1)
    keys, values = (jnp.einsum("bnc,chd->bnhd", fixed, up) for up in (key_up, value_up))
    turning = jnp.broadcast_to(turning[:, :, None], (*keys.shape[:3], turning.shape[-1]))
    keys, width = jnp.concatenate([keys, turning], -1), values.shape[-1]
    values = jnp.pad(values, [(0, 0)] * 3 + [(0, keys.shape[-1] - width)])
    kernels: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(
        q, keys, values, mask=mask[:, None], scale=scale, implementation=kernels
    )[..., :width]
