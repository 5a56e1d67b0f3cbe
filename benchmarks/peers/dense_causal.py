"""`SparseAttention`'s projections with no indexer, around causal cuDNN over expanded keys."""

import dataclasses

import jax
import jax.numpy as jnp

# `jax.nn.dot_product_attention` calls this too, but needs values as wide as the keys.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from jax_dsa.nnx import SparseAttention


def attend(layer: SparseAttention, x: jax.Array) -> jax.Array:
    config, (batch, tokens, _) = layer.config, x.shape
    positions, heads = jnp.arange(tokens)[None], (batch, tokens, config.heads)
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).reshape(*heads, -1)
    q = dataclasses.replace(config.rope, place="last")(q, positions)
    fixed, turning = jnp.split(layer.kv_a_proj_with_mqa(x), [config.kv_rank], -1)
    expanded = layer.kv_b_proj(layer.kv_a_layernorm(fixed)).reshape(*heads, -1)
    keys, values = jnp.split(expanded, [config.nope_dim], -1)
    turned = config.rope(turning, positions)[:, :, None]
    keys = jnp.concatenate([keys, jnp.broadcast_to(turned, (*heads, turned.shape[-1]))], -1)
    if jax.default_backend() == "gpu":
        out = dot_product_attention(q, keys, values, scale=layer.scale, mask_type=MaskType.CAUSAL)
    else:
        logits = jnp.einsum("bthd,bnhd->bhtn", q, keys) * layer.scale
        weights = jax.nn.softmax(logits, where=jnp.tri(tokens, dtype=bool)[None, None])
        out = jnp.einsum("bhtn,bnhv->bthv", weights, values)
    return layer.o_proj(out.reshape(batch, tokens, -1))
