"""The public `moe_gate`: its checks and its derivative."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._core.row_op.sharding import with_rows_of
from jax_dsa._ops.moe_gate import reference
from jax_dsa._ops.moe_gate.routes import MOE_GATE

type Activation = Literal["softmax", "sigmoid", "sqrt_softplus"]
ACTIVATIONS: tuple[Activation, ...] = ("softmax", "sigmoid", "sqrt_softplus")


def moe_gate(
    logits: ArrayLike,
    k: int,
    *,
    activation: Activation = "sqrt_softplus",
    token_ids: ArrayLike | None = None,
    expert_table: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    renormalize: bool | None = None,
    num_groups: int | None = None,
    top_groups: int | None = None,
    return_scores: bool = False,
    implementation: str | None = None,
) -> tuple[jax.Array, ...]:
    """Chooses `k` experts for each token, and weighs them by their activated logits.

    Experts rank by their float32 score plus `bias`. The lower index wins a tie, and NaN ranks
    first. With `token_ids` and `expert_table`, the table chooses instead.

    Args:
        logits: `[..., E]`, float32, bfloat16 or float16.
        k: The static number of experts for each token.
        activation: What turns logits into scores: `"softmax"`, `"sigmoid"` or `"sqrt_softplus"`.
        token_ids: `[...]`, integers. An id outside the table, as padding has, gets no experts.
        expert_table: `[vocabulary, k]`, integers: the experts of each token id.
        bias: Floats `[E]`, added to the scores for ranking alone. It gets no gradient.
        scale: The routed scaling factor, a static number that multiplies the weights.
        renormalize: Whether to divide a token's weights by their sum plus 1e-20, before scaling.
            By default, every activation but softmax does.
        num_groups: Splits the experts into this many groups of consecutive experts.
        top_groups: How many groups a token may choose from. Groups rank by the sum of their two
            best biased scores, or by their best score when there is no `bias`.
        return_scores: Whether to return the scores of all experts too.
        implementation: `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `(weights[..., k], experts[..., k])`, best first or in the table's order, followed by
        float32 `scores[..., E]` on request. The weights have the dtype of `logits`, and the experts
        are int32. A slot with no expert holds 0 and -1. Weights and scores are differentiable with
        respect to `logits`.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    logits = checks.array("logits", logits, checks.FLOATS, "E")
    *rows, experts = logits.shape
    if not isinstance(experts, int) or experts == 0:
        raise ValueError(f"logits must have a static, positive last axis, got {logits.shape}")
    k = checks.count("k", k)
    activation = checks.one_of("activation", activation, ACTIVATIONS)
    if token_ids is None and expert_table is None:
        bias = None if bias is None else _bias(bias, experts)
        num_groups, top_groups = checked_groups(num_groups, top_groups, experts, k)
    else:
        _refuse_with_table(bias=bias, num_groups=num_groups, top_groups=top_groups)
        token_ids, expert_table = _table(token_ids, expert_table, tuple(rows), k)
        num_groups = top_groups = 1
    if renormalize is None:
        renormalize = activation != "softmax"
    wanted = ("weights", "experts", *["scores"] * checks.flag("return_scores", return_scores))
    options = {
        "k": k,
        "activation": activation,
        "scale": checks.number("scale", scale),
        "renormalize": checks.flag("renormalize", renormalize),
        "epsilon": reference.EPSILON,
        "num_groups": num_groups,
        "top_groups": top_groups,
        "wanted": wanted,
        "implementation": implementation,
    }
    if not rows:
        logits, token_ids = jax.tree.map(lambda x: x[None], (logits, token_ids))
    results = _gate(options, logits, token_ids, expert_table, bias)
    return tuple(results[name] if rows else results[name][0] for name in wanted)


def _bias(bias: ArrayLike, experts: int) -> jax.Array:
    bias = checks.array("bias", bias, checks.FLOATS)
    if bias.shape != (experts,):
        raise ValueError(f"bias must have shape ({experts},), one per expert, got {bias.shape}")
    return bias.astype(jnp.float32)


def checked_groups(num_groups: Any, top_groups: Any, experts: int, k: int) -> tuple[int, int]:
    if num_groups is None and top_groups is None:
        num_groups = top_groups = 1
    _require_both(num_groups=num_groups, top_groups=top_groups)
    num_groups = checks.count("num_groups", num_groups, least=1)
    top_groups = checks.count("top_groups", top_groups, least=1)
    if experts % num_groups:
        raise ValueError(f"num_groups must divide the {experts} experts, got {num_groups}")
    if top_groups > num_groups:
        raise ValueError(f"top_groups must be at most num_groups={num_groups}, got {top_groups}")
    eligible = experts // num_groups * top_groups
    if k > eligible:
        raise ValueError(f"k must be at most the {eligible} experts to choose from, got {k}")
    return num_groups, top_groups


def _table(token_ids: Any, table: Any, rows: tuple[Any, ...], k: int) -> tuple[jax.Array, ...]:
    _require_both(token_ids=token_ids, expert_table=table)
    token_ids = checks.integers("token_ids", token_ids)
    table = checks.integers("expert_table", table)
    if token_ids.shape != rows:
        raise ValueError(f"token_ids must have shape {rows}, one per token, got {token_ids.shape}")
    if table.ndim != 2 or table.shape[1] != k:
        raise ValueError(f"expert_table must have shape [vocabulary, k={k}], got {table.shape}")
    return token_ids, table


def _require_both(**pair: Any) -> None:
    given = [name for name, value in pair.items() if value is not None]
    if len(given) == 1:
        raise ValueError(f"{' and '.join(pair)} must be given together, got only {given[0]}")


def _refuse_with_table(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None when token_ids and expert_table choose experts")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gate(options: dict[str, Any], *operands: Any) -> dict[str, jax.Array]:
    return MOE_GATE(dict(zip(MOE_GATE.signature.operands, operands, strict=True)), **options)


@_gate.defjvp
def _gate_jvp(options: dict[str, Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    results = _gate(options, *primals)
    experts, activation = results["experts"], options["activation"]
    x, d_x = (with_rows_of(experts, each[0]).astype(jnp.float32) for each in (primals, tangents))
    d_weights = reference.weights_tangent(x, d_x, experts, activation, options["renormalize"])
    pushed = {
        "weights": (d_weights * options["scale"]).astype(primals[0].dtype),
        "experts": zero_from_primal(experts),
    }
    if "scores" in results:
        pushed["scores"] = reference.scores_tangent(x, d_x, activation)
    return results, pushed
