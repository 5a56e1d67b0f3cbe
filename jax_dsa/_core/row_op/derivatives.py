"""Forward and reverse derivatives of an op, as two more ops.

The tangent op is linear, and its transpose is the backward op. Unlike `jax.custom_vjp`, this
transposes after `vmap`, so keys that mapped queries share get one gradient and not one per query.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint
from jax.interpreters import ad

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op.primitive import Call, RowOp
from jax_dsa._core.row_op.signature import Arrays, leaves


def define_derivatives(
    op: RowOp,
    *,
    operands: Sequence[str],
    results: Sequence[str],
    backward: Sequence[Route],
    saved: Sequence[str] = (),
    checkpoint_name: str | None = None,
) -> RowOp:
    """Makes `results` differentiable, once, with respect to `operands`. Returns the backward op.

    Forward mode differentiates the reference. No result may have the name of an operand.

    Args:
        op: The op.
        operands: Those that take a gradient when they are plain arrays. Others are constants.
        results: Those that carry a gradient.
        backward: Routes that take the op's operands and options, the `saved` results and
            a cotangent `d_<result>` for each of `results`. They return each wanted `d_<operand>`.
            The op's `implementation` picks among them if it names one.
        saved: The results that the backward routes read.
        checkpoint_name: The name under which a policy of `jax.checkpoint` can keep those.
    """
    unbatched = op.signature.unbatched
    forward = replace(op.signature, unbatched=(*unbatched, *(f"d_{name}" for name in unbatched)))
    known = {**forward.operands, **{name: forward.results[name] for name in saved}}
    d_operands = {f"d_{name}": forward.operands[name] for name in operands}
    d_results = {f"d_{name}": forward.results[name] for name in results}

    def tangent_dtypes(**arguments: Any) -> dict[str, Any]:
        dtypes = forward.dtypes(**arguments)
        return {f"d_{name}": dtypes[name] for name in results}

    def gradient_dtypes(**arguments: Any) -> dict[str, Any]:
        return {f"d_{name}": getattr(arguments[name], "dtype", None) for name in operands}

    def push_forward(*, wanted: frozenset[str], **arguments: Any) -> Arrays:
        tangents = {name: arguments.pop(f"d_{name}") for name in operands}
        tangents = {name: x for name, x in tangents.items() if x is not None}
        arrays = {name: arguments.pop(name) for name in known}
        arrays = {name: x for name, x in arrays.items() if name not in saved}

        def reference(varied: Arrays) -> Arrays:
            given, options = op.regroup({**arrays, **varied}, arguments)
            return op.reference.run(**given, **options, wanted=frozenset(results))

        _, pushed = jax.jvp(reference, ({name: arrays[name] for name in tangents},), (tangents,))
        return {f"d_{name}": pushed[name] for name in results}

    names = dict.fromkeys(["xla", *op.implementations])
    tangent_op = RowOp(
        f"{op.name} tangent",
        replace(forward, operands=known | d_operands, results=d_results, dtypes=tangent_dtypes),
        # It answers to each of the op's names, so that its transpose can pass the name on.
        [replace(reference_route(push_forward), implementation=name) for name in names],
    )
    backward_op = RowOp(
        f"{op.name} backward",
        replace(forward, operands=known | d_results, results=d_operands, dtypes=gradient_dtypes),
        backward,
        op.regroup,
    )

    def jvp(xs: Sequence[Any], d_xs: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
        primals, tangents = call.operands(xs), call.operands(d_xs)
        settings = {"implementation": call.implementation, **dict(call.options)}
        out = op(primals, wanted=dict.fromkeys((*call.wanted, *saved)), **settings)
        if checkpoint_name is not None:
            out |= {
                name: ad_checkpoint.checkpoint_name(out[name], checkpoint_name) for name in saved
            }
        varied = {
            f"d_{name}": tangents[name]
            for name in operands
            if isinstance(tangents[name], jax.Array | jax.core.Tracer)
        }
        wanted = [f"d_{name}" for name in call.wanted if name in results]
        pushed = {}
        if varied and wanted:
            arrays = primals | {name: out[name] for name in saved} | varied
            pushed = tangent_op(arrays, wanted=wanted, **settings)
        zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in out.items()}
        return (
            [out[name] for name in call.wanted],
            [pushed.get(f"d_{name}", zeros[name]) for name in call.wanted],
        )

    def transpose(cotangents: Sequence[Any], *xs: Any, call: Call) -> list[Any]:
        arrays = call.operands(xs)
        types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in xs]
        result_types = tangent_op.result_types(*types, call=replace(call, wanted=tuple(d_results)))
        zeros = dict(zip(d_results, map(ad.Zero, result_types), strict=True))
        given = zeros | dict(zip(call.wanted, cotangents, strict=True))
        gradients = backward_op(
            {name: arrays[name] for name in known}
            | {name: ad.instantiate_zeros(x) for name, x in given.items()},
            wanted=[name for name in d_operands if ad.is_undefined_primal(arrays[name])],
            implementation=call.implementation
            if call.implementation in backward_op.implementations
            else None,
            **dict(call.options),
        )
        return [
            _summed_to(gradients[name], like) if name in gradients else None
            for name, like in leaves(call.operands(types))
        ]

    ad.primitive_jvps[op.primitive] = jvp
    ad.primitive_transposes[tangent_op.primitive] = transpose
    return backward_op


def _summed_to(gradient: jax.Array, like: Any) -> jax.Array:
    """Undoes the broadcasting and the splitting of an operand of type `like`."""
    extra = gradient.ndim - like.ndim
    broadcast = [extra + axis for axis, size in enumerate(like.shape) if size == 1]
    axes = [axis for axis in (*range(extra), *broadcast) if gradient.shape[axis] != 1]
    gradient = jnp.sum(gradient, axes, keepdims=True).reshape(like.shape)
    return jax.reshard(gradient, like.sharding) if like.sharding.mesh.explicit_axes else gradient
