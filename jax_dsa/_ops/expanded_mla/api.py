"""Latent attention from the heads' own queries to their values. Only the layers call it."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core import checks
from jax_dsa._core.gpu import local_gpus
from jax_dsa._core.targets import HOPPER, Target
from jax_dsa._formats.rotation import Rotation
from jax_dsa._formats.windows import inside
from jax_dsa._ops.expanded_mla.routes import EXPANDED_MLA
from jax_dsa.ffi.calls import attention_expanded


def has_kernels(widths: tuple[int, int, int], dtype: Any) -> bool:
    """Whether a local GPU has kernels for heads with these fixed, rotary and value channels."""
    is_hopper = bool(local_gpus()) and Target.on("cuda") in HOPPER
    return is_hopper and jnp.dtype(dtype).itemsize == 2 and widths in attention_expanded.WIDTHS


def expanded_mla(
    q: jax.Array,
    latents: jax.Array,
    up: jax.Array,
    rotation: Rotation,
    indices: jax.Array | None,
    *,
    starts: jax.Array | None = None,
    ends: jax.Array | None = None,
    scale: float,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """What `absorb_queries`, `sparse_mla` and `expand_values` give, and the log-sum-exp."""
    if indices is not None and ends is not None:
        indices, starts, ends = jnp.where(inside(indices, starts, ends), indices, -1), None, None
    seen = {"indices": indices, "starts": starts, "ends": ends}
    results = EXPANDED_MLA(
        {"q": q, "latents": latents, "up": up, "rotation": rotation, **seen},
        value_dim=up.shape[-1] - (q.shape[-1] - rotation.channels),
        scale=scale,
        memory_budget=checks.memory_budget(None),
        implementation=implementation,
    )
    return results["out"], results["lse"]
