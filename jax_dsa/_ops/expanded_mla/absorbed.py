"""The same result from the absorbed form, for calls that the kernels for expanded keys refuse."""

from typing import Any

import jax

from jax_dsa._formats.rotation import Rotation
from jax_dsa._formats.slots import Arrays
from jax_dsa._ops.attention.api import sparse_mla
from jax_dsa._ops.up_projection.api import absorb_queries, expand_values


def forward(
    implementation: str | None,
    *,
    q: jax.Array,
    latents: jax.Array,
    up: jax.Array,
    rotation: Rotation,
    value_dim: int,
    **call: Any,
) -> Arrays:
    means, lse = sparse_mla(
        absorb_queries(q, up, rotation, implementation),
        latents,
        **{name: call[name] for name in ("indices", "starts", "ends", "scale", "memory_budget")},
        value_dim=up.shape[-3],
        return_lse=True,
        implementation=implementation,
    )
    return {"out": expand_values(means, up, value_dim, implementation), "lse": lse}


def backward(implementation: str | None, **call: Any) -> Arrays:
    operands = {name: call.pop(name) for name in ("q", "latents", "up")}
    _, pull_back = jax.vjp(lambda varied: forward(implementation, **varied, **call), operands)
    (gradients,) = pull_back({"out": call["d_out"], "lse": call["d_lse"]})
    return {f"d_{name}": x for name, x in gradients.items()}
