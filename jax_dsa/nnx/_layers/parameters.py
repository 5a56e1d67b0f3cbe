"""Makes parameters by Flax's conventions, and applies them under any sharding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_dsa._core import checks
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.gathering import gathered

type Sharding = Mapping[str, str | tuple[str, ...] | None]
DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()
_ROLES = ("heads", "hidden", "rank")  # Of two that name the same mesh axis, the first gets it.


class RMSNorm(nnx.RMSNorm):
    """Its result has the input's dtype, however wide its scale is."""

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        return super().__call__(x, mask=mask).astype(x.dtype)


class LayerNorm(nnx.LayerNorm):
    """Its result has the input's dtype, however wide its scale and bias are."""

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return super().__call__(x, mask=mask).astype(x.dtype)


@dataclass(frozen=True)
class Parameters:
    """The keywords that every layer takes."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    kernel_init: nnx.Initializer
    sharding: Sharding | None
    rngs: nnx.Rngs

    def __post_init__(self) -> None:
        fields.instance("rngs", self.rngs, nnx.Rngs)
        for name, dtype in (("param_dtype", self.param_dtype), ("dtype", self.cache_dtype)):
            if dtype is None or jnp.dtype(dtype) not in checks.FLOATS:
                raise TypeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")
        sharding = {} if self.sharding is None else self.sharding
        if not isinstance(sharding, Mapping) or not all(
            role in _ROLES and isinstance(mesh_axes, str | tuple | None)
            for role, mesh_axes in sharding.items()
        ):
            raise ValueError(f"sharding must map some of {_ROLES} to mesh axes, got {sharding}")

    @property
    def cache_dtype(self) -> jnp.dtype:
        return jnp.dtype(self.param_dtype if self.dtype is None else self.dtype)

    def metadata(self, *roles: str | None) -> dict[str, Any]:
        """Flax's keywords for a parameter whose axes have these roles."""
        given: dict[str | None, Any] = {}
        for role in filter(roles.__contains__, _ROLES):
            asked, taken = (self.sharding or {}).get(role), jax.tree.leaves(given)
            free = tuple(axis for axis in jax.tree.leaves(asked) if axis not in taken)
            given[role] = (free if isinstance(asked, tuple) else asked) if free else None
        spec = tuple(map(given.get, roles))
        return {"out_sharding": spec} if any(spec) else {}

    def linear(
        self, inputs: int, outputs: int, roles: tuple[str, str | None], *, wide: bool = False
    ) -> nnx.Linear:
        """A projection with no bias. A `wide` one leaves its result in float32."""
        whole = tuple(axis for axis, role in enumerate(roles) if self._is_gathered(role))
        return nnx.Linear(
            inputs,
            outputs,
            use_bias=False,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=self.kernel_init,
            preferred_element_type=jnp.float32 if wide else None,
            dot_general=_DotAfterGathering(whole) if whole else _dot_by_itself,
            kernel_metadata=self.metadata(*roles),
            rngs=self.rngs,
        )

    def norm[N: (RMSNorm, LayerNorm)](self, kind: type[N], width: int, epsilon: float) -> N:
        """Its parameters are float32 whatever `param_dtype` is, as the models keep them."""
        return kind(width, epsilon=epsilon, use_fast_variance=False, rngs=self.rngs)

    def _is_gathered(self, role: str | None) -> bool:
        """Whether this axis is split only to store it, as FSDP does.

        A low-rank activation is normed, sliced and rotated, so it is never split. For a hidden axis
        on the same mesh axes, XLA might otherwise move the activations and not the matrix.
        """
        if role not in ("hidden", "rank") or not self.sharding:
            return False
        own, ranks = (jax.tree.leaves(self.sharding.get(each)) for each in (role, "rank"))
        return not set(own).isdisjoint(ranks)


def _dot_by_itself(x: jax.Array, kernel: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
    """XLA merges the products of one input, for which it would join their kernels on each step."""

    def dot(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.dot_general(x, kernel, *arguments, **options)

    def without_barrier(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        """The backward pass would save what comes out of a barrier as one more copy."""
        (x, kernel), (d_x, d_kernel) = operands, tangents
        if isinstance(d_x, SymbolicZero):
            return dot(x, kernel), dot(x, d_kernel)
        if isinstance(d_kernel, SymbolicZero):
            return dot(x, kernel), dot(d_x, kernel)
        return jax.jvp(dot, operands, tangents)

    guarded = jax.custom_jvp(lambda *operands: dot(*jax.lax.optimization_barrier(operands)))
    guarded.defjvp(without_barrier, symbolic_zeros=True)
    return guarded(x, kernel)


@dataclass(frozen=True)
class _DotAfterGathering:
    """Makes these axes of the kernel whole first."""

    axes: tuple[int, ...]

    def __call__(self, x: jax.Array, kernel: jax.Array, *arguments: Any, **options: Any) -> Any:
        kernel = gathered(kernel, *self.axes)
        options["out_sharding"] = product_sharding(x, kernel)
        return _dot_by_itself(x, kernel, *arguments, **options)


def project(linear: nnx.Linear, x: jax.Array) -> jax.Array:
    return linear(x, out_sharding=product_sharding(x, linear.kernel[...]))


def project_groups(linear: nnx.Linear, x: jax.Array, groups: int) -> jax.Array:
    """Each of the `groups` in `x[B, T, C]` meets its own columns of the kernel, where they lie."""
    x, kernel = promote_dtype((x, linear.kernel[...]), dtype=linear.dtype)
    kernel = by_heads(kernel, x)
    x = x.reshape(*x.shape[:2], groups, linear.in_features)
    kernel = kernel.reshape(linear.in_features, groups, linear.out_features // groups)
    return jax.lax.collapse(jnp.einsum("btgc,cgr->btgr", x, kernel), 2)


def product_sharding(x: jax.Array, kernel: jax.Array) -> NamedSharding | None:
    """Under explicit axes, rows stay in place, and columns follow the kernel's if they can."""
    own, kernels = jax.typeof(x).sharding, jax.typeof(kernel).sharding
    mesh = own.mesh if own.mesh.explicit_axes else kernels.mesh
    if not mesh.explicit_axes:
        return None
    rows, columns = tuple(own.spec)[:-1], kernels.spec[1]
    is_free = set(jax.tree.leaves(columns)).isdisjoint(jax.tree.leaves(rows))
    return NamedSharding(mesh, P(*rows, columns if is_free else None))


def by_heads(kernel: jax.Array, x: jax.Array) -> jax.Array:
    """Gathers `kernel[rank, heads]`, except for the heads that its product with `x` splits."""
    sharding = product_sharding(x, kernel)
    if sharding is None or sharding.spec[-1] is not None:
        return gathered(kernel, 0)
    return gathered(kernel, 0, 1)
