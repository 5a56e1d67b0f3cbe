"""Facts about the GPU that kernels are lowered for. A machine that has none exports for Hopper."""

from typing import Any

import jax

_ASSUMED_CAPABILITY = 90
_ASSUMED_MULTIPROCESSORS = 132


def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def local_capabilities() -> list[int]:
    """The compute capability of each of this process's NVIDIA GPUs, with 90 for 9.0."""
    return [int(gpu.compute_capability.replace(".", "")) for gpu in local_gpus()]


def compute_capability() -> int:
    """That of the first GPU."""
    return next(iter(local_capabilities()), _ASSUMED_CAPABILITY)


def multiprocessors() -> int:
    return gpus[0].core_count if (gpus := local_gpus()) else _ASSUMED_MULTIPROCESSORS
