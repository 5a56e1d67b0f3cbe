"""FlashMLA's sparse prefill attention."""

from collections.abc import Callable
from typing import Any

Tensor = Any


def sparse_mla(
    q: Tensor, kv: Tensor, indices: Tensor, value_dim: int, scale: float
) -> Callable[[], Tensor]:
    """bfloat16 q[T, H, D] and kv[N, D], and indices[T, k], give out[T, H, value_dim]."""
    import flash_mla

    operands = q, kv[:, None], indices[:, None], scale, value_dim
    # The wheel calls its Hopper kernels the legacy ones. False spares them the log-sum-exp.
    options = {"use_legacy": True, "return_log2_lse": False}
    return lambda: flash_mla.flash_mla_sparse_fwd(*operands, **options)[0]
