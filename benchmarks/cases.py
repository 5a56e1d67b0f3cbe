"""What a suite is made of. A suite is a module in `suites/` with `tables(smoke) -> list[Table]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Check = Callable[[Any, Any], None]
"""Takes (output, expected) and raises AssertionError if the output is wrong."""


class Skipped(Exception):
    """A contender does not cover this case. The table shows the reason."""


@dataclass(frozen=True)
class Jax:
    """A JAX function of the case's inputs. Everything that it returns is computed and timed."""

    name: str
    function: Callable[..., Any]
    ours: bool = False  # Must run our kernels on a GPU, and fails the run if it is wrong.
    reference: bool = False  # Ours, but plain JAX by design: no kernel is looked for.
    replaced_ops: tuple[str, ...] = ()  # HLO ops that would show part of it to be the reference.
    x64: bool = False
    compiler_options: tuple[tuple[str, Any], ...] = ()
    check: Check | None = None  # Replaces the case's.
    calls: int | None = None  # Replaces the case's, for a much slower contender.


@dataclass(frozen=True)
class Torch:
    """A peer. `prepare` gets the case's inputs as torch tensors that share their memory.

    It does the untimed set-up and returns the call to time. That call allocates its own outputs,
    as a JAX function does, and can be captured in a CUDA graph.
    """

    name: str
    prepare: Callable[..., Callable[[], Any]]
    check: Check | None = None
    calls: int | None = None


Contender = Jax | Torch


@dataclass(frozen=True)
class Case:
    """One row of a table. Ratios are taken against the first contender."""

    name: str
    inputs: Callable[[], tuple[Any, ...]]  # Jitted, so the inputs are made on the device.
    contenders: Sequence[Contender]
    expect: Callable[..., Any]  # Runs once, on the inputs; its result goes to `check`.
    check: Check
    calls: int = 20  # Per graph. Their outputs are all alive at once.
    jit_expect: bool = False  # `expect` is a JAX function: compile it ahead with the rest.
    flops: float | None = None  # Useful work in one call, shown as a rate.
    bytes_read: float | None = None
    context: int | None = None  # Its place on the table's plot.


@dataclass(frozen=True)
class Table:
    title: str
    cases: Sequence[Case]
    note: str = ""
    # "memory" is temporary memory, and "peak" adds inputs and outputs. Both only compile.
    measure: Literal["time", "memory", "peak"] = "time"
    on_cpu: bool = False
    plot: str | None = None  # The name of an SVG file of time against context.
