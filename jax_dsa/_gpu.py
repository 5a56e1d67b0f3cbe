"""Facts about the GPU that kernels are lowered for. A machine that has none exports for Hopper."""

from typing import Any

import jax

from jax_dsa._errors import Unsupported

HOPPER = 90
_HOPPER_MULTIPROCESSORS = 132


def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def capability_of(gpu: Any) -> int:
    """Its compute capability, with 90 for 9.0."""
    return int(gpu.compute_capability.replace(".", ""))


def compute_capability() -> int:
    """That of the first GPU."""
    if not (gpus := local_gpus()):
        return HOPPER
    if (capability := capability_of(gpus[0])) < 80:
        raise Unsupported(f"it needs compute capability 8.0, got {gpus[0].compute_capability}")
    return capability


def multiprocessors() -> int:
    return gpus[0].core_count if (gpus := local_gpus()) else _HOPPER_MULTIPROCESSORS
