"""Runs a layer on each device's own pages, where devices split a batch and its pool together."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_dsa._core import checks
from jax_dsa._core.dims import is_multiple
from jax_dsa.nnx._layers.layout import checked_ids, checked_table, per_token

type PageAxis = str | tuple[str, ...] | None


def on_own_pages[R](
    call: Callable[..., R],
    layer: nnx.Module,
    page_axis: PageAxis,
    arrays: dict[str, Any],
    **options: Hashable,
) -> R:
    """`call(layer, **arrays, **options)` on each device's part of the first axis of all arrays."""
    axes: tuple[Any, ...] = page_axis if isinstance(page_axis, tuple) else (page_axis,)
    if arrays["cache"] is None or arrays["page_table"] is None:
        raise ValueError(f"page_axis needs a cache and a page_table, got {page_axis!r} without")
    mesh = _mesh_of(arrays["x"], arrays["cache"])
    if not all(axis in mesh.axis_names for axis in axes):
        raise ValueError(
            f"page_axis must be among the axes {mesh.axis_names} of the mesh, got {page_axis!r}"
        )
    if not (axes := tuple(axis for axis in axes if axis not in mesh.manual_axes)):
        return call(layer, **arrays, **options)  # The caller's `shard_map` has split them.

    arrays, devices = _with_every_row(arrays), math.prod(mesh.shape[axis] for axis in axes)
    for name, value in arrays.items():
        for x in jax.tree.leaves(value):
            if x.ndim == 0 or not is_multiple(x.shape[0], devices):
                raise ValueError(
                    f"{name} must have a multiple of {devices} rows for page_axis {page_axis!r}, "
                    f"got shape {x.shape}"
                )
    return _split(call, mesh, axes, tuple(options.items()), layer, arrays)


def _mesh_of(*arrays: Any) -> AbstractMesh:
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]
    return max(jax.sharding.get_abstract_mesh(), *meshes, key=lambda mesh: len(mesh.axis_names))


def _with_every_row(arrays: dict[str, Any]) -> dict[str, Any]:
    x, given = arrays["x"], {name: value for name, value in arrays.items() if value is not None}
    given["page_table"] = checked_table(given["page_table"], x)
    if "sequences" in given:
        given["sequences"] = checks.integers("sequences", given["sequences"])
    for name in given.keys() & {"positions", "segment_ids", "starts"}:
        check = checked_ids if name == "segment_ids" else checks.integers
        given[name] = jnp.broadcast_to(per_token(name, given[name], x, check), x.shape[:2])
    return given


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _split(
    call: Callable[..., Any],
    mesh: AbstractMesh,
    axes: tuple[str, ...],
    options: tuple[tuple[str, Hashable], ...],
    layer: nnx.Module,
    arrays: dict[str, Any],
) -> Any:
    def placed(rows: tuple[str, ...], x: jax.Array) -> jax.Array:
        """Under explicit axes, `shard_map` takes only what is already where it wants it."""
        if set(axes).isdisjoint(mesh.explicit_axes):
            return x
        first, *rest = (
            tuple(axis for axis in jax.tree.leaves(entry) if axis not in axes)
            for entry in jax.typeof(x).sharding.spec
        )
        return jax.reshard(x, NamedSharding(mesh, P(rows + first, *rest)))

    return jax.shard_map(
        lambda layer, arrays: call(layer, **arrays, **dict(options)),
        mesh=mesh,
        in_specs=(P(), P(axes)),
        out_specs=P(axes),
        axis_names=set(axes),
    )(jax.tree.map(partial(placed, ()), layer), jax.tree.map(partial(placed, axes), arrays))
