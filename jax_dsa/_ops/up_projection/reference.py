"""The up-projection in plain JAX, and the gradients of any route.

`x[B, T, H, D]` meets the columns of `up[B, C, H, E]` from `first` on. It goes from those to the `C`
rows if `to_latent`, and otherwise back. The last channels, which any `rotation` turns, pass it by.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.routes import Run
from jax_dsa._formats.rotation import Rotation
from jax_dsa._formats.slots import Arrays


def project(
    *,
    x: jax.Array,
    up: jax.Array,
    rotation: Rotation | None,
    first: int,
    width: int,
    to_latent: bool,
    **_: Any,
) -> Arrays:
    rotary = rotation.channels if rotation else 0
    fixed, turning = jnp.split(x, [x.shape[-1] - rotary], axis=-1)
    if to_latent:
        out = jnp.einsum("bthe,bche->bthc", fixed, up[..., first : first + fixed.shape[-1]])
    else:
        out = jnp.einsum("bthc,bche->bthe", fixed, up[..., first : first + width - rotary])
    return {"out": jnp.concatenate([out, rotation(turning)], axis=-1) if rotation else out}


def backward_of(forward: Run) -> Run:
    """The gradient of `x` is the same product the other way."""

    def backward(
        *,
        x: jax.Array,
        up: jax.Array,
        rotation: Rotation | None,
        d_out: jax.Array,
        first: int,
        to_latent: bool,
        **_: Any,
    ) -> Arrays:
        back = {"rotation": rotation and rotation.inverse, "to_latent": not to_latent}
        d_x = forward(x=d_out, up=up, first=first, width=x.shape[-1], **back)["out"]
        # The rotary channels are multiplied too, which costs less than copying the others.
        products = jnp.einsum("bthc,bthe->bche", *((d_out, x) if to_latent else (x, d_out)))
        columns = products.shape[-1] - (rotation.channels if rotation else 0)
        padding = [(0, 0)] * 3 + [(first, up.shape[-1] - first - columns)]
        return {"d_x": d_x, "d_up": jnp.pad(products[:, : up.shape[1], :, :columns], padding)}

    return backward
