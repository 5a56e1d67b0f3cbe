"""What `python -m jax_dsa info` prints: versions, a trial of each kind of kernel, and routes."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from jax_dsa._core.errors import Unavailable
from jax_dsa._core.gpu import local_gpus
from jax_dsa._core.targets import Target
from jax_dsa._ops.catalog import OPS
from jax_dsa._trials import TRIALS, Trial
from jax_dsa.ffi._build.cache import cache_dir
from jax_dsa.ffi._build.compile import find_compilers
from jax_dsa.ffi._build.libraries import LIBRARIES, Library
from jax_dsa.ffi._build.load import NO_GPU, load
from jax_dsa.kernels.common.toolchain import versions

_PACKAGES = "jax-dsa jax jaxlib jax-cuda13-plugin jax-cuda12-plugin jax-triton triton flax numpy"


def report() -> Iterator[str]:
    yield f"Python {platform.python_version()}, {versions(*_PACKAGES.split())}"
    yield f"devices: {', '.join(sorted(set(map(_describe, jax.local_devices()))))}"
    yield f"C++ compiler: {_compilers('cpu')}"
    yield f"CUDA compilers: {_compilers('cuda')}"
    yield f"cache: {cache_dir()}"
    yield f"xla: {_outcome(_try_the_reference)}"
    yield f"triton: {_outcome(partial(_compare, 'triton', 'cuda', TRIALS['top_k']()))}"
    for library in LIBRARIES:
        yield f"native {library.name} on {library.platform}: {_outcome(partial(_try, library))}"
    target = Target.on("cuda" if local_gpus() else jax.default_backend())
    yield f"\nThe routes that run on {target}, in the order in which they are tried"
    for op in OPS:
        routes = (
            f"{each.name} ({each.implementation})" for each in op.routes if target in each.targets
        )
        yield f"{op.name}: {', '.join(routes)}"


def _describe(device: Any) -> str:
    capability = getattr(device, "compute_capability", None)
    return device.device_kind + (f" (compute capability {capability})" if capability else "")


def _compilers(platform: str) -> str:
    try:
        found = find_compilers(platform)
    except Unavailable as error:
        return str(error)
    return ", then ".join(f"{each.release} ({' '.join(each.command)})" for each in found)


def _outcome(run: Callable[[], None]) -> str:
    try:
        run()
    except Exception as error:  # Whatever went wrong is the news.
        return f"does not work: {str(error).strip()}"
    return "works"


def _try_the_reference() -> None:
    _, indices = jax_dsa.top_k(np.array([3, 1, 4, 4], np.float32), 3, implementation="xla")
    np.testing.assert_array_equal(indices, [2, 3, 0], "its answer is wrong")


def _try(library: Library) -> None:
    load(library.name, library.platform)
    program = _compare("native", library.platform, TRIALS[library.name]())
    if not any(target in program for target in library.targets):
        raise RuntimeError("its trial ran on other kernels")


def _compare(implementation: str, platform: str, trial: Trial) -> Any:
    """Raises unless the trial gives what the reference does. Returns the program that ran."""
    if platform == "cuda" and not local_gpus():
        raise Unavailable(NO_GPU)
    call, operands = trial
    operands = jax.device_put(operands, jax.local_devices(backend=platform)[0])
    lowered = jax.jit(partial(call, implementation)).lower(*operands)
    results = lowered.compile()(*operands), jax.jit(partial(call, "xla"))(*operands)
    actual, expected = (np.asarray(x, np.float64) for x in results)
    is_exact = jnp.issubdtype(results[0].dtype, jnp.integer)
    if not abs(actual - expected).max() <= (0 if is_exact else 0.01 * abs(expected).max()):
        raise RuntimeError("its answer differs from the reference's")
    return lowered.as_text()
