"""The public `sparse_mla` and `sparse_attention`, and their checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, Shape, is_symbolic_dim
from jax_dsa._core.row_op import RowOp
from jax_dsa._formats.quantized import Quantized
from jax_dsa._ops.attention.routes import GROUPED, MLA

type OutAndLse = tuple[jax.Array, jax.Array]


def sparse_mla(
    q: ArrayLike,
    kv: ArrayLike,
    indices: ArrayLike,
    *,
    value_dim: int,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> Any:
    """Latent attention over chosen keys: all heads share one vector for each key.

    Args:
        q: `[..., T, H, D]`: float32, bfloat16 or float16. No kernel takes float32.
        kv: `[..., N, D]`, of the same dtype. Its batch axes broadcast with no copy.
        indices: Integers `[..., T, k]`. One that is negative or at least `N` means no key, anywhere
            in a row. A repeated one counts each time.
        value_dim: The values are this many first channels of `kv`.
        scale: A static number that multiplies the logits. The default is `D ** -0.5`.
        sinks: Floats `[H]`: for each head, an unscaled logit that takes weight and has no value.
        return_lse: Whether to return the log-sum-exp of the logits too. It leaves out the sinks.
        deterministic: Whether the gradients of keys and values are summed in a fixed order, which
            is slower. All else repeats bit for bit whenever the call does.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `out[..., T, H, value_dim]` in the dtype of `q`, or that and float32 `lse[..., T, H]`. A
        query with no key gives 0 and `-inf`. Both are differentiable.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    q = floats("q", q, "T, H, D")
    kv = like_q("kv", kv, "N, D", q)
    if checks.count("value_dim", value_dim, least=1) > q.shape[-1]:
        raise ValueError(f"value_dim must be at most kv's {q.shape[-1]} channels, got {value_dim}")
    return _attend(
        MLA,
        {"q": q, "keys": kv[..., None, :], "indices": indices, "sinks": sinks},
        {"kv": kv.shape[:-2]},
        value_dim=int(value_dim),
        scale=scale,
        return_lse=return_lse,
        deterministic=deterministic,
        memory_budget=memory_budget,
        implementation=implementation,
    )


def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    indices: ArrayLike,
    *,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> Any:
    """Grouped-query attention over chosen keys. All heads of a query read the same `indices`.

    Args:
        q: `[..., T, H, D]`: float32, bfloat16 or float16. No kernel takes float32.
        k: `[..., N, G, D]`, of the same dtype, where `G` divides `H`. Consecutive heads share a
            group. Its batch axes broadcast with no copy.
        v: `[..., N, G, V]`, likewise.
        indices: Integers `[..., T, k]`. One that is negative or at least `N` means no key, anywhere
            in a row. A repeated one counts each time.
        scale: A static number that multiplies the logits. The default is `D ** -0.5`.
        sinks: Floats `[H]`: for each head, an unscaled logit that takes weight and has no value.
        return_lse: Whether to return the log-sum-exp of the logits too. It leaves out the sinks.
        deterministic: Whether the gradients of keys and values are summed in a fixed order, which
            is slower. All else repeats bit for bit whenever the call does.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `out[..., T, H, V]` in the dtype of `q`, or that and float32 `lse[..., T, H]`. A query with
        no key gives 0 and `-inf`. Both are differentiable.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    q = floats("q", q, "T, H, D")
    k, v = like_q("k", k, "N, G, D", q), like_q("v", v, "N, G, V", q)
    if v.shape[-3:-1] != k.shape[-3:-1]:
        raise ValueError(f"v must have k's keys and groups {k.shape[-3:-1]}, got shape {v.shape}")
    return _attend(
        GROUPED,
        {"q": q, "keys": k, "values": v, "indices": indices, "sinks": sinks},
        {"k": k.shape[:-3], "v": v.shape[:-3]},
        value_dim=v.shape[-1],
        scale=scale,
        return_lse=return_lse,
        deterministic=deterministic,
        memory_budget=memory_budget,
        implementation=implementation,
    )


def _attend(
    op: RowOp,
    operands: dict[str, Any],
    key_batches: dict[str, Shape],
    *,
    scale: Any,
    return_lse: Any,
    deterministic: Any,
    memory_budget: Any,
    **settings: Any,
) -> jax.Array | OutAndLse:
    q, sinks, groups = operands["q"], operands["sinks"], operands["keys"].shape[-2]
    queries, heads, channels = q.shape[-3:]
    indices = checked_indices(operands["indices"], queries)
    checks.batch_shape(q=q.shape[:-3], **key_batches, indices=indices.shape[:-2])
    if sinks is not None:
        sinks = checks.array("sinks", sinks, checks.FLOATS)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape ({heads},), one a head, got {sinks.shape}")
        sinks = in_groups(sinks.astype(jnp.float32)[None, :, None], groups)[..., 0]
    results = op(
        operands | {"q": in_groups(q, groups), "indices": indices, "sinks": sinks},
        scale=checked_scale(scale, channels),
        deterministic=checks.flag("deterministic", deterministic),
        memory_budget=checks.memory_budget(memory_budget),
        **settings,
    )
    out = jax.lax.collapse(results["out"], -3, -1)
    if checks.flag("return_lse", return_lse):
        return out, jax.lax.collapse(results["lse"], -2)
    return out


def floats(name: str, x: Any, axes: str) -> jax.Array:
    if isinstance(x, Quantized):
        raise TypeError(f"{name} must be a float array, got Quantized: pass {name}.dequantize()")
    return checks.array(name, x, checks.FLOATS, axes)


def like_q(name: str, x: Any, axes: str, q: jax.Array) -> jax.Array:
    """Checks that keys or values have the dtype of `q`, and fit its heads `H` and channels `D`."""
    x = floats(name, x, axes)
    heads, channels = q.shape[-2:]
    if x.dtype != q.dtype:
        raise TypeError(f"{name} must be {q.dtype}, as q is, got {x.dtype}")
    if axes.endswith("D") and x.shape[-1] != channels:
        raise ValueError(f"{name} must have q's {channels} channels, got shape {x.shape}")
    if "G" in axes and (x.shape[-2] == 0 or heads % x.shape[-2] != 0):
        raise ValueError(f"{name} must have groups that divide q's {heads} heads, got {x.shape}")
    count = x.shape[-axes.count(",") - 1]
    if not is_symbolic_dim(count) and count >= 2**31:
        raise ValueError(f"{name} must have fewer than 2**31 keys, got shape {x.shape}")
    return x


def checked_indices(indices: Any, queries: Dim) -> jax.Array:
    indices = checks.integers("indices", indices, "T, k")
    if indices.shape[-2] != queries:
        raise ValueError(f"indices must have a row for q's {queries} queries, got {indices.shape}")
    return indices


def checked_scale(scale: Any, channels: Dim) -> float:
    if scale is None:
        return max(channels, 1) ** -0.5
    return checks.number("scale", scale)


def in_groups(x: jax.Array, groups: Dim) -> jax.Array:
    """Turns `[..., H, D]` into `[..., G, H / G, D]`."""
    *rows, heads, channels = x.shape
    return x.reshape(*rows, groups, heads // groups, channels)
