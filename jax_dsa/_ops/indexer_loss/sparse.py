"""The sparse loss and its gradients, a chunk of queries at a time, from a backend's matmuls."""

from typing import Any, Protocol

import jax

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
    SOFTMAX_BYTES: int  # The temporary memory that a softmax takes for each head and slot.

    def slot_bytes(self, table: jax.Array) -> Dim:
        """The temporary memory that a matmul with `table` takes for each slot."""

    def d_dots_bytes(self, table: jax.Array, is_returned: bool) -> Dim:
        """The memory that `d_dots` takes for each head and slot."""

    def mean_softmax(self, q: jax.Array, keys: jax.Array, slots: Slots, scale: float) -> jax.Array:
        """The mean `[R, k]` of all heads' softmaxes. It is 0 for padding."""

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


def _loss(
    matmuls: Matmuls,
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    indices: jax.Array,
    scale: float,
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del deterministic

    def compare(slots: Slots, totals: Arrays, q: Any, index_q: Any, weights: Any) -> Any:
        target = matmuls.mean_softmax(q, merge_batch(keys), slots, scale)
        index_table = merge_batch(index_keys)[:, None]
        scores = matmuls.scores(index_q[:, None], weights[:, None], index_table, slots)
        softmax, lse = masked_softmax(scores, slots.has_key)
        results = {
            "loss": divergence(target, scores - lse[:, None], slots.has_key),
            "slopes": (softmax - target)[:, : indices.shape[-1]],
        }
        return {name: results[name] for name in wanted}, totals

    heads = rows["q"].shape[2] * rows["q"].shape[3] + rows["index_q"].shape[2]
    slot_bytes = matmuls.slot_bytes(keys) + matmuls.slot_bytes(index_keys[:, :, None])
    slot_bytes += matmuls.SOFTMAX_BYTES * heads + 16  # And its key, score, target and slope.
    slots = padded(indices, matmuls.SLOT_MULTIPLE)
    return for_each_chunk(
        compare,
        slots,
        rows,
        keys=keys.shape[1],
        sums={},
        row_bytes=slots.shape[-1] * slot_bytes + 4 * heads * keys.shape[-1],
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
