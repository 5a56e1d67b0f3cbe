"""Finds out, once in a process, whether the installed versions can run a Triton kernel."""

import functools
import importlib.metadata
import importlib.util
from concurrent.futures import ThreadPoolExecutor

from jax_dsa._core.errors import Unavailable

_CURE = "install jax_dsa's cuda extra: pip install '.[cuda]' in its checkout"
_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")


def require_triton() -> None:
    """Raises unless Triton kernels can be lowered, and run on any GPU at hand."""
    if fault := _fault():
        raise Unavailable(f"{fault}; {_CURE}")


def versions(*packages: str) -> str:
    """Those of the packages that are installed."""
    found = ((name, list(importlib.metadata.distributions(name=name))) for name in packages)
    return ", ".join(f"{name} {copies[0].version}" for name, copies in found if copies)


@functools.cache
def _fault() -> str | None:
    try:
        importlib.import_module("jax_triton")
    except Exception as error:  # On the wrong jax or Triton, it fails in many ways.
        return f"jax-triton does not import ({error})"
    if not any(map(importlib.util.find_spec, _PLUGINS)):
        return "JAX's CUDA plugin is missing"
    try:
        from jax_dsa.kernels.common.trial import try_a_kernel

        # A new thread is outside the caller's trace, mesh and transfer guard.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(try_a_kernel).result()
    except Exception as error:
        seen = versions("jax", "jaxlib", "jax-triton", "triton")
        return f"Triton kernels fail with {seen} ({type(error).__name__}: {str(error).strip()})"
    return None
