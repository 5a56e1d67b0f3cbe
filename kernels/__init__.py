"""Triton kernels and their launchers. Importing this package does not import Triton."""

import importlib
import importlib.util

from jax_dsa._errors import Unavailable, Unsupported

_CURE = "install jax_dsa's cuda extra: pip install '.[cuda]' in its checkout"
_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")


def require_triton(platform: str) -> None:
    """Raises unless Triton kernels can be lowered for `platform`."""
    if platform != "cuda":
        raise Unsupported(f"it runs on NVIDIA GPUs, not on {platform}")
    try:
        importlib.import_module("jax_triton")
    except ImportError as error:
        raise Unavailable(f"jax-triton does not import ({error}); {_CURE}") from error
    if not any(map(importlib.util.find_spec, _PLUGINS)):
        raise Unavailable(f"JAX's CUDA plugin is missing; {_CURE}")
