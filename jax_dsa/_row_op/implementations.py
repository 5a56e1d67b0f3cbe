"""An op's implementations, and the choice between them."""

import functools
import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_dsa._errors import Unavailable, Unsupported
from jax_dsa._row_op.signature import Arrays

type Run = Callable[..., Arrays]


@dataclass(frozen=True)
class Implementation:
    """One way to compute an op.

    Attributes:
        name: What callers pass as `implementation`.
        load: Given a platform, returns the function that computes the op there. That takes the
            folded operands (None where absent), the options and `wanted`, the names of the results
            in use, as keywords, and returns those results by name. Either function may raise
            `Unsupported` or `Unavailable`.
        by_default: Given the same keywords, whether `implementation=None` may pick it on a GPU.
    """

    name: str
    load: Callable[[str], Callable[..., Any]]
    by_default: Callable[..., bool] = lambda **_: True


def xla(run: Callable[..., Any]) -> Implementation:
    return Implementation("xla", lambda _: run)


def triton(function: str, **fields: Any) -> Implementation:
    """The launcher `"module.function"` of `jax_dsa.kernels`, imported when it is first lowered."""

    def load(platform: str) -> Run:
        kernels = importlib.import_module("jax_dsa.kernels")
        kernels.require_triton(platform)
        return _imported(f"jax_dsa.kernels.{function}")

    return Implementation("triton", load, **fields)


def native(
    function: str,
    *,
    library: str | None = None,
    platforms: Sequence[str] = ("cuda",),
    **fields: Any,
) -> Implementation:
    """The launcher `"module.function"` of `jax_dsa.ffi`, whose `library` is built on first use.

    A launcher that refuses many calls names no library, and loads its own after its checks.
    """

    def load(platform: str) -> Run:
        if platform not in platforms:
            raise Unsupported(f"it runs on {' and '.join(platforms)}, not on {platform}")
        if library is not None:
            importlib.import_module("jax_dsa.ffi").load(library, platform)
        return _imported(f"jax_dsa.ffi.{function}")

    return Implementation("native", load, **fields)


def run_first_fit(
    op: str,
    implementations: Sequence[Implementation],
    name: str | None,
    platform: str,
    operands: Arrays,
    options: Mapping[str, Any],
) -> Arrays:
    """Runs the first implementation of that name, or of any name for None, that takes the call."""
    if name is None and platform != "cuda":
        name = "xla"
    if name is None:
        candidates = [each for each in implementations if each.by_default(**operands, **options)]
    else:
        candidates = [each for each in implementations if each.name == name]

    refusals: list[Unsupported | Unavailable] = []
    for candidate in candidates:
        try:
            # The inner jit discards whatever a candidate traced before it refused.
            results = jax.jit(functools.partial(candidate.load(platform), **options))(**operands)
        except (Unsupported, Unavailable) as refusal:
            refusals.append(refusal)
            continue
        for missing in refusals:
            if isinstance(missing, Unavailable):
                _warn_once(f"jax_dsa is using a slower implementation: {missing}")
        return results
    last = refusals[-1]
    raise type(last)(f"{op} cannot use implementation={name!r}: {last}") from last


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _imported(path: str) -> Run:
    module, _, function = path.rpartition(".")
    return getattr(importlib.import_module(module), function)
