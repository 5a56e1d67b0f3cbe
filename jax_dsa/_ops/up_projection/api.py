"""The two products around absorbed attention. Only the layers call them, so they check nothing.

`up[..., C, H, E]` maps a latent's first `C` channels to each head's key and then its value.
"""

import jax

from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.up_projection.routes import UP_PROJECTION


def absorb_queries(
    q: jax.Array, up: jax.Array, rotation: Rotation, implementation: str | None
) -> jax.Array:
    """Takes `q[..., T, H, D]` to the latents' channels, and turns its rotary ones, the last."""
    return UP_PROJECTION(
        {"x": q, "up": up, "rotation": rotation},
        first=0,
        width=up.shape[-3] + rotation.channels,
        to_latent=True,
        implementation=implementation,
    )["out"]


def expand_values(
    latents: jax.Array, up: jax.Array, value_dim: int, implementation: str | None
) -> jax.Array:
    """Takes each head's own `latents[..., T, H, C]` to its value."""
    return UP_PROJECTION(
        {"x": latents, "up": up},
        first=up.shape[-1] - value_dim,
        width=value_dim,
        to_latent=False,
        implementation=implementation,
    )["out"]
