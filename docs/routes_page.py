"""Writes the manual's page of routes from the ops' own tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.models import Model, distinct
from docs import model_routes as steps
from jax_dsa._ops.catalog import OPS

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

These are the routes with {steps.KEYS:,} keys. The indexer's are in the model's own format, and
attention's are bfloat16. Prefill is {steps.PREFILL_QUERIES:,} queries on dense keys. Decode is one
query for each of {steps.DECODE_BATCH} sequences, on pages of {steps.PAGE_SIZE} keys."""

_STEPS = {
    "Prefill": steps.prefill,
    "Decode": steps.decode,
    "Attention in prefill": steps.prefill_attention,
    "Attention in decode": steps.decode_attention,
}


def page() -> str:
    models = [_row_of(model, names) for model, names in distinct(lambda model: model).items()]
    parts = [_INTRODUCTION, _MODELS, _table(["Model", "Indexer", "Attention", *_STEPS], models)]
    for op in OPS:
        rows = [(f"`{r.name}`", f'`"{r.implementation}"`', r.targets, r.takes) for r in op.routes]
        parts += [f"## {op.name}", _table(["Route", "Implementation", "Runs on", "Takes"], rows)]
    return "\n\n".join(parts) + "\n"


def _row_of(model: Model, names: Sequence[str]) -> Sequence[Any]:
    routes = (f"`{steps.routes(step, model)[0]}`" for step in _STEPS.values())
    return ", ".join(f"`{name}`" for name in names), *model, *routes


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
