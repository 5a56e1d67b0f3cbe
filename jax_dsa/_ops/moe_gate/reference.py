"""Expert gating in plain JAX, and its derivatives."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.numerics import take_chosen
from jax_dsa._ops.top_k.reference import OUTSIDE, best_columns, ranks

EPSILON = 1e-20  # Added to the sum by which weights are renormalised.
_TAIL = -20.0  # Below this, softplus(x) rounds to exp(x).


def moe_gate(
    *,
    logits: jax.Array,
    token_ids: jax.Array | None,
    expert_table: jax.Array | None,
    bias: jax.Array | None,
    k: int,
    activation: str,
    scale: float,
    renormalize: bool,
    epsilon: float,
    num_groups: int,
    top_groups: int,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Routes `logits[B, T, E]`, with `bias[B, E]` or `token_ids[B, T]` and a table `[B, V, k]`."""
    del wanted  # XLA drops an unused result by itself.
    x = logits.astype(jnp.float32)
    scores = activate(x, activation)
    if token_ids is None or expert_table is None:
        # The barrier keeps XLA from computing the scores twice, with different rounding.
        scores = lax.optimization_barrier(scores)
        experts = _best_experts(scores, bias, k, num_groups, top_groups)
        weights = take_chosen(scores, experts, 0)
    else:
        experts = _look_up(expert_table, token_ids, logits.shape[-1])
        weights = _chosen_scores(x, experts, activation)
    if renormalize:
        weights = _renormalized(weights, epsilon)
    weights = jnp.where(experts < 0, 0, weights * scale).astype(logits.dtype)
    return {"weights": weights, "experts": experts, "scores": scores}


def activate(x: jax.Array, activation: str) -> jax.Array:
    if activation == "softmax":
        return jax.nn.softmax(x)
    if activation == "sigmoid":
        return jax.nn.sigmoid(x)
    # softplus underflows near -88, long before its root does.
    tail, rest = jnp.minimum(x, _TAIL), jnp.maximum(x, _TAIL)
    return jnp.where(x < _TAIL, jnp.exp(tail / 2), jnp.sqrt(jax.nn.softplus(rest)))


def scores_tangent(x: jax.Array, d_x: jax.Array, activation: str) -> jax.Array:
    return activate(x, activation) * _relative_change(x, d_x, activation)


def weights_tangent(
    x: jax.Array, d_x: jax.Array, experts: jax.Array, activation: str, renormalize: bool
) -> jax.Array:
    """The tangent of the unscaled weights.

    It works with relative changes, which stay bounded. Differentiating the root and the quotient
    as they stand would give 0 * inf for very negative logits.
    """
    if activation == "softmax":
        x = jnp.where((experts >= 0).any(-1, keepdims=True), x, 0)  # Padding may hold NaN.
        change = take_chosen(_relative_change(x, d_x, activation), experts, 0)
    else:
        chosen, d_chosen = take_chosen(x, experts, 0), take_chosen(d_x, experts, 0)
        change = _relative_change(chosen, d_chosen, activation)
    weights = _chosen_scores(x, experts, activation)
    if renormalize:
        weights = _renormalized(weights, EPSILON)
        change -= jnp.sum(weights * change, -1, keepdims=True)
    return weights * change


def _relative_change(x: jax.Array, d_x: jax.Array, activation: str) -> jax.Array:
    """The tangent of the logarithm of the scores."""
    if activation == "softmax":
        return d_x - jnp.sum(jax.nn.softmax(x) * d_x, -1, keepdims=True)
    if activation == "sigmoid":
        return jax.nn.sigmoid(-x) * d_x
    x = jnp.maximum(x, _TAIL)
    return 0.5 * jax.nn.sigmoid(x) / jax.nn.softplus(x) * d_x


def _chosen_scores(x: jax.Array, experts: jax.Array, activation: str) -> jax.Array:
    if activation == "softmax":
        return take_chosen(activate(x, activation), experts, 0)
    return jnp.where(experts < 0, 0, activate(take_chosen(x, experts, 0), activation))


def _renormalized(weights: jax.Array, epsilon: float) -> jax.Array:
    return weights / (weights.sum(-1, keepdims=True) + epsilon)


def _look_up(table: jax.Array, token_ids: jax.Array, experts: int) -> jax.Array:
    _, vocabulary, k = table.shape
    if vocabulary == 0:
        return jnp.full((*token_ids.shape, k), -1, jnp.int32)
    ids = token_ids[..., None]
    entries = jnp.take_along_axis(table, ids, axis=1, mode="clip")
    is_known = (ids >= 0) & (ids < vocabulary)
    return jnp.where(is_known & (entries >= 0) & (entries < experts), entries, -1)


def _best_experts(
    scores: jax.Array, bias: jax.Array | None, k: int, num_groups: int, top_groups: int
) -> jax.Array:
    merit = scores if bias is None else scores + bias[:, None]
    rank = ranks(merit)
    if top_groups < num_groups:
        group_size = merit.shape[-1] // num_groups
        grouped = merit.reshape(*merit.shape[:-1], num_groups, group_size)
        leaders = best_columns(ranks(grouped), 1 if bias is None else 2)
        kept = best_columns(ranks(take_chosen(grouped, leaders, 0).sum(-1)), top_groups)
        is_kept = (
            kept[..., None] == jnp.arange(num_groups, dtype=jnp.int32)[None, None, None]
        ).any(-2)
        rank = jnp.where(jnp.repeat(is_kept, group_size, axis=-1), rank, OUTSIDE)
    return best_columns(rank, k)
