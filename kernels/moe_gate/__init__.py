"""Expert gating on Triton, and which calls it takes."""

from typing import Any

import jax

from jax_dsa._core.routes import too_many
from jax_dsa.kernels.common.toolchain import require_triton


def moe_gate(**call: Any) -> dict[str, jax.Array]:
    require_triton()
    from jax_dsa.kernels.moe_gate import gate

    return gate.moe_gate(**call)


def refusal(*, logits: jax.Array, k: int, num_groups: int, top_groups: int, **_: Any) -> str | None:
    """Up to 1024 experts in up to 32 groups, and `k` up to 64."""
    entries, rows, experts = logits.shape
    groups = 1 if top_groups == num_groups else num_groups
    for name, size, most in ("experts", experts, 1024), ("k", k, 64), ("num_groups", groups, 32):
        if size > most:
            return f"{name} must be at most {most}, got {size}"
    return too_many(tokens=entries * rows)
