"""Runs an op on each device's own rows, under explicit and automatic mesh axes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_dsa._core.row_op.signature import Labels

type Flat = Callable[..., Sequence[jax.Array]]

# Given an op's placement, returns what each device runs.
type PerDevice = Callable[["Placement"], Flat]


@dataclass(frozen=True)
class Placement:
    """The mesh axes over which each labelled axis is split."""

    mesh_axes: Mapping[str | None, tuple[str, ...]]

    @classmethod
    def following(cls, labels: Iterable[Labels], arrays: Iterable[Any]) -> "Placement":
        """Splits each axis as the first array that splits it does."""
        mesh_axes: dict[str | None, tuple[str, ...]] = {}
        for array_labels, x in zip(labels, arrays, strict=True):
            for label, entry in zip(array_labels, getattr(x.sharding, "spec", ()), strict=False):
                if label is None or entry is None or label in mesh_axes:
                    continue
                axes = entry if isinstance(entry, tuple) else (entry,)
                if all(set(axes).isdisjoint(taken) for taken in mesh_axes.values()):
                    mesh_axes[label] = axes
        return cls(mesh_axes)

    def spec(self, labels: Labels) -> P:
        return P(*(self.mesh_axes.get(label) for label in labels))

    def shardings(self, mesh: Any, labels: Iterable[Labels]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(mesh, self.spec(array_labels)) for array_labels in labels)

    def splitting(self, labels: Iterable[str | None]) -> tuple[str, ...]:
        """The mesh axes that split any of these."""
        return sum((self.mesh_axes.get(label, ()) for label in labels), ())

    def total(self, x: jax.Array, kept: Labels) -> jax.Array:
        """Sums a device's result over the split axes other than `kept`."""
        return jax.lax.psum(x, self.splitting(x for x in self.mesh_axes if x not in kept))


def over_explicit_axes(
    per_device: PerDevice, mesh: AbstractMesh, operands: Sequence[Labels], results: Sequence[Labels]
) -> Flat:
    def sharded(*xs: jax.Array) -> Sequence[jax.Array]:
        placement = Placement.following(operands, map(jax.typeof, xs))
        mapped = jax.shard_map(
            per_device(placement),
            mesh=mesh,
            in_specs=tuple(map(placement.spec, operands)),
            out_specs=tuple(map(placement.spec, results)),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
        return mapped(*jax.reshard(xs, placement.shardings(mesh, operands)))

    return sharded


def over_auto_axes(
    per_device: PerDevice, operands: Sequence[Labels], results: Sequence[Labels]
) -> Flat:
    def partition(mesh: Any, operand_types: Any, result_types: Any) -> tuple[Any, ...]:
        placement = Placement.following([*results, *operands], [*result_types, *operand_types])
        return (
            mesh,
            per_device(placement),
            placement.shardings(mesh, results),
            placement.shardings(mesh, operands),
        )

    whole: list[str] = []

    def whole_axis() -> str:
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    def factors(arrays: Sequence[Labels]) -> str:
        return ", ".join(" ".join(label or whole_axis() for label in labels) for labels in arrays)

    rule = f"{factors(operands)} -> {factors(results)}"
    partitioned = custom_partitioning(per_device(Placement({})))
    partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=tuple(whole))
    return partitioned


def map_in_turn(f: Callable[[Any, Any], Any], mapped: Any, fixed: Any) -> Any:
    """`lax.map` of `f(each, fixed)`. If explicit axes split the loop, each device runs its part."""

    def loop(mapped: Any, fixed: Any) -> Any:
        return jax.lax.map(lambda each: f(each, fixed), mapped)

    types = [jax.typeof(x) for x in jax.tree.leaves(mapped)]
    split = next((x.sharding for x in types if x.sharding.spec[0] is not None), None)
    if split is None:
        return loop(mapped, fixed)
    axes = split.spec[0] if isinstance(split.spec[0], tuple) else (split.spec[0],)

    def placed(x: jax.Array) -> jax.Array:
        return jax.reshard(x, split.update(spec=P(axes, *jax.typeof(x).sharding.spec[1:])))

    return jax.shard_map(
        lambda *operands: loop(*vary_alike(operands)),
        mesh=split.mesh,
        in_specs=(P(axes), P()),
        out_specs=P(axes),
        axis_names=set(axes),
    )(jax.tree.map(placed, mapped), fixed)


def with_rows_of(like: jax.Array, x: jax.Array) -> jax.Array:
    """Under explicit axes, moves `x[..., n]` to where the rows of `like[..., k]` are."""
    sharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def take_along_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[..., indices]` for indices in bounds. Rows broadcast, and either side may be sharded."""
    take = partial(jnp.take_along_axis, axis=-1, mode="promise_in_bounds")
    types = jax.typeof(indices), jax.typeof(x)
    meshes = [each.sharding.mesh for each in types if each.sharding.mesh.explicit_axes]
    if not meshes:
        return take(x, indices)
    labels = tuple(map(str, range(indices.ndim)))
    placement = Placement.following([labels, (*labels[:-1], None)], types)
    sharding = NamedSharding(meshes[0], placement.spec(labels))
    return left_to_xla(take, sharding)(x, indices)


def left_to_xla(f: Callable[..., Any], result: NamedSharding) -> Callable[..., Any]:
    """Runs `f` with the explicit axes automatic. Those of a surrounding `shard_map` stay manual."""
    return jax.sharding.auto_axes(f, axes=result.mesh.explicit_axes, out_sharding=result)


def vary_alike[T](tree: T) -> T:
    """Inside `shard_map`, makes every array vary over the mesh axes over which any one does.

    The transpose of this cast sums the gradient of a replicated operand over the devices.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset[str]().union(*map(varying, jax.tree.leaves(tree)))

    def cast(x: jax.Array) -> jax.Array:
        lacking = tuple(sorted(every - varying(x)))
        return jax.lax.pcast(x, lacking, to="varying") if lacking else x

    return jax.tree.map(cast, tree)
