"""Checks of the fields of configurations."""

import math
import numbers
from typing import Any

from jax_dsa._core import checks


def counts(config: Any, *names: str) -> None:
    for name in names:
        checks.count(name, getattr(config, name), least=1)


def positive_numbers(config: Any, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not 0 < float(value) < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")


def instance[T](name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
    return value
