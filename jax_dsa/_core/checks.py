"""Checks of arguments. Each error names the argument, what it got and what it takes."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_dsa._core.dims import Shape

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
DEFAULT_MEMORY_BUDGET = 256 << 20


def array(name: str, x: Any, dtypes: Sequence[DTypeLike], axes: str = "") -> jax.Array:
    """Returns `x` as an array of one of `dtypes` that ends in `axes`, such as "T, H, D"."""
    x = _as_array(name, x)
    if x.dtype not in dtypes:
        takes = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise TypeError(f"{name} must be {takes}, got {x.dtype}")
    return _with_axes(name, x, axes)


def integers(name: str, x: Any, axes: str = "", dtype: Any = jnp.int32) -> jax.Array:
    """Returns integers of any type as `dtype`. Values that do not fit saturate; they never wrap."""
    x = own_integers(name, x)
    own, limits = jnp.iinfo(x.dtype), np.iinfo(dtype)
    if own.max > limits.max:
        x = x.clip(*np.array([max(own.min, limits.min), limits.max], x.dtype))
    return _with_axes(name, jnp.asarray(x.astype(dtype)), axes)


def own_integers(name: str, x: Any) -> Any:
    """Returns integers in their own type. Those on the host stay there, or JAX would wrap them."""
    if isinstance(x, int) and not isinstance(x, bool):
        x = np.int64(min(max(x, -(2**63)), 2**63 - 1))
    elif isinstance(x, list | tuple):
        on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
        x = _as_array(name, x, np.asarray) if on_host else _as_array(name, x)
    if not isinstance(x, np.ndarray | np.generic):
        x = _as_array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    return x


def signed(name: str, x: Any, dtype: Any = jnp.int32) -> Any:
    """Reads an unsigned type that is as wide as `dtype`, or wider, as two's complement.

    It is for arguments that may be negative, and for which no value past `dtype` has a meaning.
    """
    x = own_integers(name, x)
    own = jnp.iinfo(x.dtype)
    return x.astype(f"int{own.bits}") if own.min == 0 and own.bits >= np.iinfo(dtype).bits else x


def count(name: str, value: Any, least: int = 0) -> int:
    """Returns a static integer that is at least `least`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def number(name: str, value: Any) -> float:
    """Returns a static, finite number."""
    is_scalar = isinstance(value, np.ndarray | jax.Array) and value.ndim == 0
    is_real = is_scalar or isinstance(value, numbers.Real)
    if isinstance(value, bool | jax.core.Tracer) or not is_real:
        raise TypeError(f"{name} must be a static number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def one_of[T](name: str, value: T, choices: Sequence[T]) -> T:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a static True or False, got {value!r}")
    return bool(value)


def plain_jax(implementation: str | None) -> None:
    """Checks `implementation` for an op that XLA already runs well."""
    one_of("implementation", implementation, (None, "xla"))


def memory_budget(value: Any) -> int:
    return DEFAULT_MEMORY_BUDGET if value is None else count("memory_budget", value, least=1)


def batch_shape(**batch_axes: Shape) -> Shape:
    """Broadcasts the batch axes of the named arguments."""
    try:
        return jnp.broadcast_shapes(*batch_axes.values())
    except (ValueError, TypeError):
        got = " and ".join(f"{shape} for {name}" for name, shape in batch_axes.items())
        raise ValueError(f"the batch axes must broadcast together, got {got}") from None


def _as_array(name: str, x: Any, convert: Callable[[Any], Any] = jnp.asarray) -> jax.Array:
    try:
        return convert(x)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}") from None


def _with_axes(name: str, x: jax.Array, axes: str) -> jax.Array:
    if axes and x.ndim <= axes.count(","):
        raise ValueError(f"{name} must have shape [..., {axes}], got {x.shape}")
    return x
