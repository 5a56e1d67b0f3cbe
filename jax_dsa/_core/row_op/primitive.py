"""The JAX primitive of an op, with its rules for types, `vmap`, dead code and lowering."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval, xla
from jax.sharding import AbstractMesh, NamedSharding

from jax_dsa._core.routes import Route, run_first_fit
from jax_dsa._core.row_op.folding import call_folded
from jax_dsa._core.row_op.sharding import (
    Flat,
    Placement,
    map_in_turn,
    over_auto_axes,
    over_explicit_axes,
    vary_alike,
)
from jax_dsa._core.row_op.signature import Arrays, Labels, Signature, leaves, map_leaves
from jax_dsa._core.targets import Target

type Regroup = Callable[[Arrays, Mapping[str, Any]], tuple[Arrays, Mapping[str, Any]]]


@dataclass(frozen=True)
class Call:
    """Everything that is static about one call."""

    tree: Any
    options: tuple[tuple[str, Any], ...]
    implementation: str | None
    wanted: tuple[str, ...]

    def operands(self, xs: Iterable[Any]) -> dict[str, Any]:
        return self.tree.unflatten(xs)

    def __str__(self) -> str:
        items = (*self.options, ("implementation", self.implementation), ("wanted", self.wanted))
        return " ".join(f"{name}={value}" for name, value in items)


class RowOp:
    """An op whose rows are independent of each other.

    Args:
        name: The public op's name, for errors, the log and jaxprs.
        signature: The axes of its operands and results.
        routes: In the order in which they are tried. One is the reference, which takes every call.
        regroup: Given the operands and the options, returns them as the routes take them. It joins
            what travels apart because its axes differ, such as a pool and its page table.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        routes: Sequence[Route],
        regroup: Regroup = lambda operands, options: (operands, options),
    ) -> None:
        self.name = name
        self.signature = signature
        self.routes = routes
        self.regroup = regroup
        self.primitive = primitive = Primitive("_".join(["dsa", *re.findall(r"\w+", name)]))
        primitive.multiple_results = True
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self.result_types)
        batching.primitive_batchers[primitive] = self._batch
        partial_eval.dce_rules[primitive] = _drop_unused_results
        prim_requires_devices_during_lowering.add(primitive)  # As custom_partitioning does.
        for platform in ("cuda", "cpu", "tpu", None):
            rule = partial(self._lower, platform or "this platform")
            mlir.register_lowering(primitive, rule, platform=platform)

    @property
    def implementations(self) -> list[str]:
        return sorted({route.implementation for route in self.routes})

    @property
    def reference(self) -> Route:
        return next(route for route in self.routes if route.implementation == "xla")

    def __call__(
        self,
        operands: Arrays,
        *,
        implementation: str | None,
        wanted: Iterable[str] | None = None,
        **options: Any,
    ) -> dict[str, jax.Array]:
        """Returns the `wanted` results, or all of them. The options must be hashable."""
        if implementation is not None and implementation not in self.implementations:
            raise ValueError(
                f"implementation must be None or one of {self.implementations} for {self.name}, "
                f"got {implementation!r}"
            )
        signature = self.signature
        rank = len(signature.batch_shape(operands))

        def with_every_batch_axis(name: str, x: jax.Array) -> jax.Array:
            lacking = 0 if name in signature.unbatched else rank - len(signature.batch_of(name, x))
            return jax.lax.expand_dims(x, range(lacking))

        operands = {name: operands.get(name) for name in signature.operands}
        xs, tree = jax.tree.flatten(vary_alike(map_leaves(with_every_batch_axis, operands)))
        wanted = tuple(signature.results if wanted is None else wanted)
        call = Call(tree, tuple(sorted(options.items())), implementation, wanted)
        return dict(zip(wanted, self.primitive.bind(*xs, call=call), strict=True))

    def result_types(self, *xs: ShapedArray, call: Call) -> list[ShapedArray]:
        operands, options = call.operands(xs), dict(call.options)
        operand_labels, result_labels = self._labels(xs, call)
        placement = Placement.following(operand_labels, xs)
        dtypes = self.signature.dtypes(**operands, **options)
        return [
            ShapedArray(
                self.signature.result_shape(name, operands, options),
                np.dtype(dtypes[name]),
                sharding=NamedSharding(_mesh_of(xs), placement.spec(labels)),
                manual_axis_type=xs[0].manual_axis_type,
            )
            for name, labels in zip(call.wanted, result_labels, strict=True)
        ]

    def _labels(self, xs: Sequence[Any], call: Call) -> tuple[list[Labels], list[Labels]]:
        signature, operands = self.signature, call.operands(xs)
        shape_of = partial(signature.result_shape, operands=operands, options=dict(call.options))
        return (
            [signature.labels(name, x.shape) for name, x in leaves(operands)],
            [signature.labels(name, shape_of(name), result=True) for name in call.wanted],
        )

    def _batch(
        self, xs: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
    ) -> tuple[Sequence[jax.Array], list[int]]:
        signature = self.signature
        names = [name for name, _ in leaves(call.operands(xs))]
        mapped = {
            i: jnp.moveaxis(xs[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
        }
        size = next(iter(mapped.values())).shape[0]
        # A sum over rows must not run across the mapped axis, so then nothing is shared along it.
        has_sums = any(signature.is_shared(name, result=True) for name in call.wanted)

        if not {*call.wanted, *(names[i] for i in mapped)}.isdisjoint(signature.unbatched):
            fixed = {i: x for i, x in enumerate(xs) if i not in mapped}
            return _bind_in_turn(self.primitive, call, mapped, fixed), [0] * len(call.wanted)
        for i, (name, x) in enumerate(zip(names, xs, strict=True)):
            if i not in mapped and name not in signature.unbatched:
                copies = size if has_sums and signature.is_shared(name) else 1
                mapped[i] = jax.lax.broadcast(x, (copies,))
        results = self.primitive.bind(*(mapped.get(i, x) for i, x in enumerate(xs)), call=call)
        return results, [0] * len(call.wanted)

    def _lower(self, platform: str, ctx: Any, *xs: Any, call: Call) -> Any:
        # With no rows, keys or slots there is nothing for a kernel to do.
        is_empty = any(0 in x.shape for x in (*ctx.avals_in, *ctx.avals_out))
        implementation = "xla" if is_empty else call.implementation
        options = {**dict(call.options), "wanted": frozenset(call.wanted)}

        def run(options: Mapping[str, Any], operands: Arrays) -> Arrays:
            results = run_first_fit(
                self.name,
                self.routes,
                implementation,
                Target.on(platform),
                *self.regroup(operands, options),
            )
            return {name: results[name] for name in call.wanted}

        def per_device(placement: Placement) -> Flat:
            summed = self.signature.summed_by_routes
            more = {"split_over": placement.splitting(summed)} if summed else {}

            def local(*xs: jax.Array) -> tuple[jax.Array, ...]:
                # A user's strict modes are about their own code, and not the routes'.
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                    operands = call.operands(xs)
                    results = call_folded(partial(run, options | more), self.signature, operands)
                return tuple(
                    placement.total(results[name], (*kept, *summed))
                    for name, kept in zip(call.wanted, labels[1], strict=True)
                )

            return local

        mesh, module = _mesh_of(ctx.avals_in), ctx.module_context
        labels = self._labels(ctx.avals_in, call)
        if mesh.explicit_axes:
            lowered = over_explicit_axes(per_device, mesh, *labels)
        elif (
            getattr(module.axis_context, "abstract_mesh", None) is not None
            and not module.lowering_parameters.for_export
            and not is_empty
        ):
            lowered = over_auto_axes(per_device, *labels)
        else:
            lowered = per_device(Placement({}))
        # Routes see plain local arrays, also inside shard_map.
        plain = [ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in ctx.avals_in]
        return mlir.lower_fun(lowered)(ctx.replace(avals_in=plain), *xs)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _bind_in_turn(
    primitive: Primitive, call: Call, mapped: Mapping[int, Any], fixed: Mapping[int, Any]
) -> Sequence[jax.Array]:
    """Loops over the mapped axis, for arrays that can have no batch axis. Keys number operands."""

    def bind(xs: Mapping[int, jax.Array]) -> Sequence[jax.Array]:
        return primitive.bind(*(xs[i] for i in sorted(xs)), call=call)

    return map_in_turn(lambda each, fixed: bind(each | fixed), mapped, fixed)


def _mesh_of(xs: Sequence[Any]) -> AbstractMesh:
    return max((x.sharding.mesh for x in xs), key=lambda mesh: len(mesh.axis_names))


def _drop_unused_results(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # jax 0.12 passes the live inputs before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params["call"]
    wanted = tuple(name for name, is_used in zip(call.wanted, used, strict=True) if is_used)
    outvars = [var for var, is_used in zip(eqn.outvars, used, strict=True) if is_used]
    params = {"call": replace(call, wanted=wanted)}
    return [True] * len(eqn.invars), eqn.replace(params=params, outvars=outvars)
