"""Expands the keys and values, and hands them to the Hopper kernels.

This happens on each device, so only latents ever travel between devices.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._formats.rotation import Rotation
from jax_dsa._formats.slots import Arrays
from jax_dsa._ops.attention.backward import from_shifts
from jax_dsa.ffi.calls import attention_expanded as kernels


def forward(**call: Any) -> Arrays:
    return kernels.forward(**_expanded(**call), **call)


def backward(**call: Any) -> Arrays:
    gradients = from_shifts(kernels.backward)(**_expanded(**call), **call, sinks=None)
    d_table, up = gradients["d_table"], call["up"]
    d_fixed = jnp.einsum("bnhe,bche->bnc", d_table, up)
    # A latent that nobody sees has a gradient of 0, and must add nothing whatever it holds.
    fixed = call["latents"][..., : up.shape[1]]
    fixed = jnp.where(jnp.isfinite(fixed), fixed, 0)
    return {
        "d_q": call["rotation"].inverse(gradients["d_q"]),
        "d_latents": jnp.concatenate([d_fixed, gradients["d_key_tails"]], axis=-1),
        "d_up": jnp.einsum("bnc,bnhe->bche", fixed, d_table),
    }


def _expanded(
    *, q: jax.Array, latents: jax.Array, up: jax.Array, rotation: Rotation, **_: Any
) -> dict[str, Any]:
    fixed, key_tails = jnp.split(latents, [up.shape[1]], axis=-1)
    return {
        "table": jnp.einsum("bnc,bche->bnhe", fixed, up),
        "q_tails": rotation(q[..., -rotation.channels :]),
        "key_tails": key_tails,
    }
