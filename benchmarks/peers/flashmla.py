"""FlashMLA's sparse attention: prefill on bfloat16, and decode on its quantized caches."""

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


def decode(
    q: Tensor, caches: list[Tensor], slots: list[Tensor], format: str
) -> Callable[[], Tensor]:
    """q[B, 1, H, D] attends to slots[B, 1, k] of one or two caches from `pool_to_bytes`."""
    import flash_mla

    kv_format, key_bytes = {"v3.2": ("V32", 656), "v4": ("V4", 584)}[format]
    # It takes a page's padding as a stride.
    first, *extra = (
        x.flatten(1)[:, : x[0].numel() // key_bytes * key_bytes].unflatten(1, (-1, 1, key_bytes))
        for x in caches
    )
    options = {"indices": slots[0], "use_legacy": True, "kv_format": kv_format}
    if extra:
        options |= {"extra_k_cache": extra[0], "extra_indices_in_kvcache": slots[1]}
    schedule = flash_mla.get_mla_metadata()[0]  # The first call fills it, and is not timed.
    operands = q, first, None, None, 512, schedule
    return lambda: flash_mla.flash_mla_with_kvcache(*operands, **options)[0]
