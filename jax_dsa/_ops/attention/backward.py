"""Attention's gradients: from a fused kernel, or a chunk at a time from a backend's matmuls."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_dsa._core.dims import Dim
from jax_dsa._core.routes import Run
from jax_dsa._formats import exact_sums
from jax_dsa._formats.slots import Arrays, Slots, Term, for_each_chunk, merge_batch, padded
from jax_dsa._ops.attention import matmuls as reference_matmuls
from jax_dsa._ops.attention.reference import head_terms, vector_bytes
from jax_dsa.kernels.common.toolchain import require_triton

_LEAST_SHARE = 2.0**-60  # Keeps the bias finite where a sink takes all the weight.

# Adds one or two terms to each slot's key in a total. A second may cover only the first channels.
type Scatter = Callable[[jax.Array, Slots, Sequence[Term]], jax.Array]


class Matmuls(Protocol):
    """Matmuls with the keys that each row's slots name.

    Tables of keys are `[M, G, D]`, vectors `[R, G, H, D]` and weights `[R, G, H, k]`.
    """

    SLOT_MULTIPLE: int  # What `k` must be padded to.

    def slot_bytes(self, table: jax.Array) -> Dim:
        """The temporary memory that a matmul with `table` takes for each slot."""

    def weight_dtype(self, table: jax.Array) -> DTypeLike:
        """The type in which weights pass from one matmul to the next."""

    def softmax_gradients(
        self,
        *,
        q: jax.Array,
        keys: jax.Array,
        values: jax.Array | None,
        slots: Slots,
        d_out: jax.Array,
        lse: jax.Array,
        kept: jax.Array,
        d_common: jax.Array,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        """The weights of the values in the output, and the gradient of the unscaled logits."""

    def weighted_sum(self, weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
        """The sums over the slots of weights times keys. Padding must weigh nothing."""


def from_head_terms(kernel: Run) -> Run:
    """The route of a kernel that takes `head_terms` in place of the output and the sinks."""

    def run(*, sinks: jax.Array | None, out: jax.Array, d_lse: jax.Array, **call: Any) -> Arrays:
        kept, d_common, d_sinks = head_terms(sinks, out, call["lse"], call["d_out"], d_lse)
        return {**kernel(kept=kept, d_common=d_common, **call), "d_sinks": d_sinks}

    return run


def from_shifts(kernel: Run) -> Run:
    """The route of a kernel that also takes each head's terms as just two numbers.

    A key's weight is `exp2(logit - shift)`, with the logit in base 2. The gradient of its dot
    product is that weight times `scale * d_weight + bias`.
    """

    def run(*, lse: jax.Array, kept: jax.Array, **call: Any) -> Mapping[str, jax.Array]:
        d_common, kept = call["d_common"], jnp.maximum(kept, _LEAST_SHARE)
        shift = jnp.where(jnp.isfinite(d_common), lse / math.log(2) - jnp.log2(kept), jnp.nan)
        return kernel(shift=shift, bias=call["scale"] * d_common / kept, **call)

    return from_head_terms(run)


def on_triton(*, deterministic: bool, **call: Any) -> Arrays:
    require_triton()
    from jax_dsa.kernels.attention import matmuls

    sums = _wanted_sums(**call)
    if not deterministic:
        return _in_chunks(matmuls, sums, dict.fromkeys(sums, matmuls.scatter), **call)
    rounders = exact_sums.rounders(**call)
    scatters = {x: partial(matmuls.scatter, rounders=merge_batch(rounders[x])) for x in sums}
    results = _in_chunks(matmuls, jax.tree.map(exact_sums.zeros, sums), scatters, **call)
    return results | {x: exact_sums.totals(results[x]).astype(sums[x].dtype) for x in sums}


def on_reference(*, deterministic: bool, **call: Any) -> Arrays:
    scatter = reference_matmuls.ordered_scatter if deterministic else reference_matmuls.scatter
    sums = _wanted_sums(**call)
    return _in_chunks(reference_matmuls, sums, dict.fromkeys(sums, scatter), **call)


def _wanted_sums(*, keys: jax.Array, values: Any, wanted: frozenset[str], **_: Any) -> Arrays:
    return {name: x for name, x in (("d_keys", keys), ("d_values", values)) if name in wanted}


def _in_chunks(
    matmuls: Matmuls,
    sums: Arrays,
    scatters: Mapping[str, Scatter],
    *,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    scale: float,
    value_dim: int,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    key_table, value_table = jax.tree.map(merge_batch, (keys, values))

    def differentiate(
        slots: Slots,
        totals: Arrays,
        *,
        q: jax.Array,
        lse: jax.Array,
        d_out: jax.Array,
        kept: jax.Array,
        d_common: jax.Array,
    ) -> tuple[Arrays, Arrays]:
        weights, d_dots = matmuls.softmax_gradients(
            q=q,
            keys=key_table,
            values=value_table,
            slots=slots,
            d_out=d_out,
            lse=lse,
            kept=kept,
            d_common=d_common,
            scale=scale,
        )
        terms = {"d_keys": [(d_dots, q)], "d_values": [(weights, d_out)]}
        if values is None:
            terms["d_keys"] += terms["d_values"]
        results = {"d_q": matmuls.weighted_sum(d_dots, key_table, slots)}
        return (
            {name: x for name, x in results.items() if name in wanted},
            {name: scatters[name](total, slots, terms[name]) for name, total in totals.items()},
        )

    q, indices = rows["q"], padded(indices, matmuls.SLOT_MULTIPLE)
    weight_bytes = q.shape[2] * q.shape[3] * jnp.dtype(matmuls.weight_dtype(keys)).itemsize
    return for_each_chunk(
        differentiate,
        indices,
        rows,
        keys=keys.shape[1],
        sums=sums,
        row_bytes=indices.shape[-1] * (2 * weight_bytes + 2 * matmuls.slot_bytes(keys) + 8)
        + vector_bytes(q, value_dim),
        memory_budget=memory_budget,
    )
