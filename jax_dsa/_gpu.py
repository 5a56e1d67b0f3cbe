"""Facts about the GPU that kernels are lowered for. A machine that has none exports for Hopper."""

import jax

from jax_dsa._errors import Unsupported

HOPPER = 90
_HOPPER_MULTIPROCESSORS = 132


def compute_capability() -> int:
    """That of the first GPU, with 90 for 9.0."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return HOPPER
    capability = int(device.compute_capability.replace(".", ""))
    if capability < 80:
        raise Unsupported(f"it needs compute capability 8.0, got {device.compute_capability}")
    return capability


def multiprocessors() -> int:
    try:
        return jax.local_devices(backend="cuda")[0].core_count
    except RuntimeError:
        return _HOPPER_MULTIPROCESSORS
