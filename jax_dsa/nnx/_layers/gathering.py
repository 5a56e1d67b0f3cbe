"""Collects axes that are split over devices, where a step needs them whole."""

from collections.abc import Container
from functools import partial

import jax
from jax.sharding import PartitionSpec as P


def gathered(x: jax.Array, *axes: int) -> jax.Array:
    """`x` with these axes whole on every device, under explicit or automatic mesh axes."""
    mesh = jax.typeof(x).sharding.mesh
    return _gathered(x, axes) if mesh.explicit_axes or mesh.auto_axes else x


def with_whole_rows(x: jax.Array) -> jax.Array:
    """Under explicit axes, gathers `x[B, T, ...]` along all but its batch axis."""
    return gathered(x, *range(1, x.ndim)) if jax.typeof(x).sharding.mesh.explicit_axes else x


@partial(jax.jit, static_argnums=1, inline=True)
def _gathered(x: jax.Array, axes: Container[int]) -> jax.Array:
    sharding = jax.typeof(x).sharding
    is_explicit = bool(sharding.mesh.explicit_axes)
    own = sharding.spec if is_explicit else [P.UNCONSTRAINED] * x.ndim
    wanted = sharding.update(spec=P(*(None if n in axes else each for n, each in enumerate(own))))
    return jax.reshard(x, wanted) if is_explicit else jax.lax.with_sharding_constraint(x, wanted)
