"""Writes the manual's page of routes from the ops' own tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

import jax_dsa
from jax_dsa._core.checks import DEFAULT_MEMORY_BUDGET
from jax_dsa._core.targets import Target
from jax_dsa._ops.catalog import OPS
from jax_dsa._ops.indexer.routes import TOP_K
from jax_dsa.nnx import PRESETS, IndexerConfig

_HOPPER = Target("cuda", 90)
_CONTEXT, _PAGE_SIZE, _PREFILL_QUERIES, _DECODE_BATCH = 32768, 64, 4096, 16

_INTRODUCTION = """\
# Routes

A route is one way to compute an op. A call takes the first route in its op's table that runs on
the hardware, takes the call and is installed. If the call names an `implementation`, only the
routes of that implementation are tried. A name such as `triton+cuda` stands for a scorer and a
selector that take turns on chunks of queries.

The kernels need static heads, channels, page sizes and `k`, and count up to 2^30 queries and keys.
A call with an empty operand or result always takes the reference. So do forward-mode derivatives.

`python -m docs.generate` writes this page from the tables in `jax_dsa/_ops/*/routes.py`."""

_MODELS = f"""\
## The published models on Hopper

These are the routes of `indexer_top_k` with {_CONTEXT:,} keys in each model's own format. Prefill
is {_PREFILL_QUERIES:,} queries on dense keys. Decode is one query for each of {_DECODE_BATCH}
sequences, on pages of {_PAGE_SIZE} keys."""


def page() -> str:
    models = [row for name, each in PRESETS.items() for row in _rows_of(name, each.indexer)]
    header = ["Model", "Indexer", "Step", "Route", "Why not an earlier one"]
    parts = [_INTRODUCTION, _MODELS, _table(header, models)]
    for op in OPS:
        rows = [(f"`{r.name}`", f'`"{r.implementation}"`', r.targets, r.takes) for r in op.routes]
        parts += [f"## {op.name}", _table(["Route", "Implementation", "Runs on", "Takes"], rows)]
    return "\n\n".join(parts) + "\n"


def _rows_of(model: str, indexer: IndexerConfig | None) -> Iterator[Sequence[Any]]:
    assert indexer and indexer.quantization
    quantize = {"fp8": jax_dsa.quantize_fp8, "fp4": jax_dsa.quantize_fp4}[indexer.quantization]

    def vectors(*rows: int) -> jax_dsa.Quantized:
        return jax.eval_shape(quantize, ShapeDtypeStruct((*rows, indexer.head_dim), jnp.float32))

    pages = _CONTEXT // _PAGE_SIZE
    table: Any = ShapeDtypeStruct((_DECODE_BATCH, pages), jnp.int32)
    paged = jax_dsa.PagedKeys(vectors(_DECODE_BATCH * pages, _PAGE_SIZE), table)
    steps = {
        "Prefill": (vectors(1, _PREFILL_QUERIES, indexer.heads), vectors(1, _CONTEXT)),
        "Decode": (vectors(_DECODE_BATCH, 1, indexer.heads), paged),
    }
    sizes = f"{indexer.heads} heads, {indexer.quantization.upper()}, k={indexer.k}"
    for step, (q, keys) in steps.items():
        yield f"`{model}`", sizes, step, *_route_taken(q=q, keys=keys, k=indexer.k)


def _route_taken(**call: Any) -> tuple[str, str]:
    reasons = []
    for route in (each for each in TOP_K.routes if _HOPPER in each.targets):
        reason = route.refusal(**call, candidates=None, memory_budget=DEFAULT_MEMORY_BUDGET)
        if not reason:
            break
        reasons.append(f"`{route.name}`: {reason}.")
    return f"`{route.name}`", " ".join(reasons)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
