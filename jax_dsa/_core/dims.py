"""Arithmetic on axis sizes, which are integers or, in `jax.export`, symbolic expressions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim

__all__ = [
    "Dim",
    "Shape",
    "as_int32",
    "ceil_div",
    "is_multiple",
    "is_symbolic_dim",
    "max_dim",
    "min_dim",
]

type Dim = Any
type Shape = tuple[Dim, ...]


def ceil_div(size: Dim, step: Dim) -> Dim:
    return (size + step - 1) // step


def is_multiple(size: Dim, step: int) -> bool:
    """Whether `step` divides `size` for every value of its symbols."""
    return size % step == 0


def as_int32(size: Dim) -> jax.Array:
    return jnp.asarray(size).astype(jnp.int32)
