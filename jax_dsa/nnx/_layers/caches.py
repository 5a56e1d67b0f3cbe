"""Makes and checks the layers' caches."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, is_symbolic_dim

type Cache = dict[str, Any]


def check_sizes(**sizes: Dim) -> None:
    for name, size in sizes.items():
        if not is_symbolic_dim(size):
            checks.count(name, size, least=1)


def state_sizes(rows: Dim, sequences: Dim | None, drafts: int) -> tuple[Dim, int]:
    """The number of rings that `init_cache` is asked for, and the drafts that they must survive."""
    if sequences is not None:
        check_sizes(sequences=sequences)
    return rows if sequences is None else sequences, checks.count("drafts", drafts)


def filled_cache[T](rows: Dim, length: Dim, entry: T) -> T:
    check_sizes(rows=rows, length=length)
    return jax.tree.map(lambda x: lax.broadcast(x, (rows, length)), entry)


def check_cache(cache: Any, *makers: Callable[[Dim, Dim], Cache], rings: str = "") -> None:
    """Checks that `cache` is None, or is what one of `makers` makes at some size.

    `rings` names a part that has rows of its own, and that does not grow with the context.
    """

    def form(tree: Any) -> Any:
        return jax.tree.map(lambda x: f"{x.dtype}[..., {x.shape[-1]}]", tree)

    if cache is None:
        return
    expected = [form(jax.eval_shape(lambda make=make: make(1, 1))) for make in makers]
    is_arrays = all(getattr(x, "ndim", None) == 3 for x in jax.tree.leaves(cache))
    if not is_arrays or form(cache) not in expected:
        got = form(cache) if is_arrays else type(cache).__name__
        raise TypeError(f"cache must be {expected[0]}, as init_cache makes it, got {got}")
    growing = jax.tree.leaves([part for name, part in cache.items() if name != rings])
    is_uneven = any(x.shape[:2] != growing[0].shape[:2] for x in growing)
    fixed = jax.tree.leaves(cache.get(rings))
    if is_uneven or any(x.shape[0] != fixed[0].shape[0] for x in fixed):
        sizes = jax.tree.map(lambda x: x.shape[:2], cache)
        raise ValueError(f"cache must have the rows and lengths that init_cache gives, got {sizes}")


def present(**parts: Any) -> Cache:
    """A cache has no entry for a part that its layer lacks."""
    return {name: part for name, part in parts.items() if part is not None}


def size_of(stored: Any) -> tuple[Dim, Dim]:
    """The rows and the length of a part of a cache."""
    rows, length, _ = jax.tree.leaves(stored)[0].shape
    return rows, length
