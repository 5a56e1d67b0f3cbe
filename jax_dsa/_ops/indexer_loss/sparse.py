"""The sparse loss and its gradients, a chunk of queries at a time, from a backend's matmuls."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import masked_softmax
from jax_dsa._formats.slots import Arrays, Slots, for_each_chunk, merge_batch, padded
from jax_dsa._ops.attention.matmuls import ordered_scatter
from jax_dsa._ops.indexer_loss import matmuls as reference_matmuls
from jax_dsa._ops.indexer_loss.reference import divergence
from jax_dsa.kernels.common.toolchain import require_triton


class Matmuls(Protocol):
    """Matmuls with the keys that each row's slots name.

    Tables of keys are `[M, G, D]` and queries `[R, G, H, D]`. The indexer has one group.
    """

    SLOT_MULTIPLE: int  # What `k` must be padded to.

    def weight_bytes(self, has_lse: bool) -> int:
        """The temporary memory that `attention` takes for each head and slot."""

    def slot_bytes(self, table: jax.Array) -> Dim:
        """The temporary memory that a matmul with `table` takes for each slot."""

    def d_dots_bytes(self, table: jax.Array, is_returned: bool) -> Dim:
        """The memory that `d_dots` takes for each head and slot."""

    def attention(
        self, q: jax.Array, keys: jax.Array, slots: Slots, lse: jax.Array | None, scale: float
    ) -> jax.Array:
        """The sum `[R, k]` of the heads' weights. It is unspecified for padding."""

    def scores(self, q: jax.Array, weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
        """The indexer's scores `[R, k]`. They are unspecified for padding."""

    def score_gradients(
        self,
        q: jax.Array,
        weights: jax.Array,
        table: jax.Array,
        slots: Slots,
        d_scores: jax.Array,
        *,
        total: jax.Array | None,
        return_d_dots: bool,
    ) -> Arrays:
        """`d_q` and `d_weights`, given the gradient of `scores`.

        It also gives `total` plus the gradient of `table`, if there is one, and on request
        `d_dots`, the gradient of each head's product with each slot's key.
        """


def attention_on_triton(**call: Any) -> Arrays:
    return _attention(_triton_matmuls(), **call)


def attention_on_reference(**call: Any) -> Arrays:
    return _attention(reference_matmuls, **call)


def on_triton(**call: Any) -> Arrays:
    return _loss(_triton_matmuls(), **call)


def on_reference(**call: Any) -> Arrays:
    return _loss(reference_matmuls, **call)


def backward_on_triton(**call: Any) -> Arrays:
    return _gradients(_triton_matmuls(), **call)


def backward_on_reference(**call: Any) -> Arrays:
    return _gradients(reference_matmuls, **call)


def _triton_matmuls() -> Matmuls:
    require_triton()
    from jax_dsa.kernels.indexer_loss import matmuls

    return matmuls


def _attention(
    matmuls: Matmuls,
    *,
    keys: jax.Array,
    indices: jax.Array,
    scale: float,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del wanted

    def weigh(slots: Slots, totals: Arrays, q: Any, lse: Any) -> Any:
        attention = matmuls.attention(q, merge_batch(keys), slots, lse, scale)
        return {"attention": attention[:, : indices.shape[-1]]}, totals

    heads = rows["q"].shape[2] * rows["q"].shape[3]
    slot_bytes = matmuls.slot_bytes(keys) + heads * matmuls.weight_bytes(rows["lse"] is not None)
    slots = padded(indices, matmuls.SLOT_MULTIPLE)
    return for_each_chunk(
        weigh,
        slots,
        rows,
        keys=keys.shape[1],
        sums={},
        row_bytes=slots.shape[-1] * (slot_bytes + 8) + 4 * heads * keys.shape[-1],
        memory_budget=memory_budget,
    )


def _loss(
    matmuls: Matmuls,
    *,
    index_keys: jax.Array,
    indices: jax.Array,
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del deterministic
    table, count = merge_batch(index_keys)[:, None], indices.shape[-1]

    def compare(slots: Slots, totals: Arrays, index_q: Any, weights: Any, attention: Any) -> Any:
        scores = matmuls.scores(index_q[:, None], weights[:, None], table, slots)[:, :count]
        has_key = slots.has_key[:, :count]
        softmax, lse = masked_softmax(scores, has_key)
        total = jnp.where(has_key, attention, 0).sum(-1, keepdims=True)
        target = jnp.where(has_key & (total != 0), attention / total, 0)
        results = {
            "loss": divergence(target, scores - lse[:, None]),
            "slopes": jnp.where(total != 0, softmax - target, 0),
        }
        return {name: results[name] for name in wanted}, totals

    heads, channels = rows["index_q"].shape[2:]
    slot_bytes = matmuls.slot_bytes(table) + heads * matmuls.weight_bytes(has_lse=True)
    slot_bytes += 16  # Its key, score, attention and slope.
    slots = padded(indices, matmuls.SLOT_MULTIPLE)
    return for_each_chunk(
        compare,
        slots,
        rows,
        keys=index_keys.shape[1],
        sums={},
        row_bytes=slots.shape[-1] * slot_bytes + 4 * heads * channels,
        memory_budget=memory_budget,
    )


def _gradients(
    matmuls: Matmuls,
    *,
    index_q: jax.Array,
    index_keys: jax.Array,
    weights: jax.Array,
    indices: jax.Array,
    slopes: jax.Array,
    d_loss: jax.Array,
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **_: Any,
) -> Arrays:
    index_keys = index_keys[:, :, None]
    table = merge_batch(index_keys)
    in_order = deterministic and "d_index_keys" in wanted

    def differentiate(slots: Slots, totals: Arrays, q: Any, weights: Any, d_scores: Any) -> Any:
        total = totals.get("d_index_keys")
        parts = matmuls.score_gradients(
            q,
            weights,
            table,
            slots,
            d_scores,
            total=None if in_order else total,
            return_d_dots=in_order,
        )
        if in_order:
            parts["total"] = ordered_scatter(totals["d_index_keys"], slots, [(parts["d_dots"], q)])
        results = {"d_index_q": parts["d_q"][:, 0], "d_weights": parts["d_weights"][:, 0]}
        return (
            {name: x for name, x in results.items() if name in wanted},
            {name: parts["total"] for name in totals},
        )

    slots = padded(indices, matmuls.SLOT_MULTIPLE)
    d_scores = padded(slopes * d_loss[..., None], matmuls.SLOT_MULTIPLE)
    heads, channels = index_q.shape[2:]
    slot_bytes = 2 * (reference_matmuls if in_order else matmuls).slot_bytes(table) + 12
    slot_bytes += 2 * heads * matmuls.d_dots_bytes(table, in_order)
    results = for_each_chunk(
        differentiate,
        slots,
        {"q": index_q[:, :, None], "weights": weights[:, :, None], "d_scores": d_scores},
        keys=index_keys.shape[1],
        sums={"d_index_keys": index_keys} if "d_index_keys" in wanted else {},
        row_bytes=slots.shape[-1] * slot_bytes + 8 * heads * channels,
        memory_budget=memory_budget,
    )
    return {name: x[:, :, 0] if name == "d_index_keys" else x for name, x in results.items()}
