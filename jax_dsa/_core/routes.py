"""The routes that can compute an op, and the choice between them."""

import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._core.errors import Unavailable, Unsupported
from jax_dsa._core.targets import ANYWHERE, Target, Targets

logger = logging.getLogger("jax_dsa")

# Both take a call as keywords: the folded operands (None where absent), the options, and `wanted`,
# the names of the results in use.
type Run = Callable[..., Mapping[str, jax.Array]]
type Refusal = Callable[..., str | None]

LARGEST_COUNT = 2**30  # Leaves a kernel room to step past the end in 32 bits.


def no_refusal(**_: Any) -> None:
    """Every call."""


@dataclass(frozen=True)
class Route:
    """One way to compute an op.

    Attributes:
        name: What the log, errors, `info` and the manual call it. It is unique in its op.
        implementation: What callers pass as `implementation` to ask for it.
        targets: Where it runs.
        run: Returns the wanted results by name. It raises `Unavailable` if it lacks a package or a
            compiler, and `Unsupported` only for a limit that shows once the work is divided up.
        refusal: Says why the route cannot take a call, or returns None. It needs nothing to be
            installed. Its docstring says what the route takes, and is printed in the manual.
    """

    name: str
    implementation: str
    targets: Targets
    run: Run
    refusal: Refusal = no_refusal

    @property
    def takes(self) -> str:
        return " ".join((inspect.getdoc(self.refusal) or "").split())


def reference_route(run: Run) -> Route:
    return Route("reference", "xla", ANYWHERE, run)


def first_of(*refusals: Refusal) -> Refusal:
    """The refusal of a route that is made of several stages."""

    def refusal(**call: Any) -> str | None:
        return next(filter(None, (each(**call) for each in refusals)), None)

    stages = [each for each in refusals if each is not no_refusal] or [no_refusal]
    refusal.__doc__ = " ".join(inspect.getdoc(each) or "" for each in stages)
    return refusal


def too_many(**counts: Dim) -> str | None:
    """Refuses counts, named by what they count, that kernels cannot hold in 32 bits."""
    for name, count in counts.items():
        if not is_symbolic_dim(count) and count > LARGEST_COUNT:
            return f"it takes at most 2**30 {name}, got {count}"
    return None


def run_first_fit(
    op: str,
    routes: Sequence[Route],
    implementation: str | None,
    target: Target,
    operands: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Mapping[str, jax.Array]:
    """Runs the first route of that implementation, or of any for None, that takes the call."""
    named = [route for route in routes if implementation in (None, route.implementation)]
    on_platform = [route for route in named if route.targets.has_platform(target.platform)]
    refused: dict[str, Unsupported | Unavailable] = {}
    for route in on_platform or named:
        try:
            results = _attempt(route, target, operands, options)
        except (Unsupported, Unavailable) as refusal:
            refused[route.name] = refusal
            continue
        for missing in _unavailable(refused):
            _warn_once(f"jax_dsa is using a slower implementation: {missing}")
        logger.debug(
            "%s on %s: implementation %s, route %s%s",
            *(op, target, route.implementation, route.name, _reasons(refused)),
            extra={"op": op, "route": route.name},
        )
        return results
    kind = Unavailable if _unavailable(refused) else Unsupported
    raise kind(f"{op} cannot use implementation={implementation!r}{_reasons(refused)}")


def _attempt(
    route: Route, target: Target, operands: Mapping[str, Any], options: Mapping[str, Any]
) -> Mapping[str, jax.Array]:
    if target not in route.targets:
        raise Unsupported(f"it runs on {route.targets}, not on {target}")
    if reason := route.refusal(**operands, **options):
        raise Unsupported(reason)
    # The inner jit discards whatever a route traced before it raised.
    return jax.jit(functools.partial(route.run, **options))(**operands)


def _unavailable(refused: Mapping[str, Exception]) -> list[Exception]:
    return [refusal for refusal in refused.values() if isinstance(refusal, Unavailable)]


def _reasons(refused: Mapping[str, Exception]) -> str:
    return "".join(f". Not {name}: {refusal}" for name, refusal in refused.items())


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
