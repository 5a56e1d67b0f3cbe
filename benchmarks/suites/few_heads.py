"""`sparse_mla` with the few heads that one device holds when a model's heads are split."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp

import jax_dsa
from benchmarks.arrays import normal, sample_rows
from benchmarks.cases import Case, Contender, Jax, Table, Torch
from benchmarks.models import Attention
from benchmarks.overlap import Overlap, chosen_keys
from benchmarks.peers import sglang_mla
from benchmarks.suites.attention import assert_close

_NOTE = "`one query a task` is the `hopper` route, which shares no keys."


def tables(smoke: bool) -> list[Table]:
    models = (
        [Attention(2, 32, 8, 16)]
        if smoke
        else [Attention(heads, 576, 2048) for heads in (8, 16, 32)]
    )
    sizes = (8, 64) if smoke else (4096, 32768)
    return [
        Table(
            f"Few heads, {overlap}, {'both ways' if both_ways else 'forward'}",
            [_case(model, *sizes, overlap, both_ways) for model in models],
            _NOTE,
        )
        for overlap in get_args(Overlap.__value__)
        for both_ways in (False, True)
    ]


@functools.cache  # Both directions then share one compilation.
def _inputs_maker(model: Attention, queries: int, keys: int, overlap: Overlap) -> Callable[[], Any]:
    def inputs() -> tuple[jax.Array, ...]:
        heads = queries, model.heads
        shapes = (*heads, model.channels), (keys, model.channels), (*heads, model.value_dim)
        q, kv, d_out = (normal(i, shape).astype(jnp.bfloat16) for i, shape in enumerate(shapes))
        return q, kv, chosen_keys(overlap, queries, keys, model.k), d_out

    return inputs


def _case(model: Attention, queries: int, keys: int, overlap: Overlap, both_ways: bool) -> Case:
    def run(q: Any, kv: Any, indices: Any, d_out: Any, **options: Any) -> Any:
        """The first result has a row for each query, and is checked."""

        def attend(q: Any, kv: Any) -> Any:
            return jax_dsa.sparse_mla(q, kv, indices, value_dim=model.value_dim, **options)

        if not both_ways:
            return attend(q, kv)
        out, pull_back = jax.vjp(attend, q, kv)
        return *pull_back(d_out), out

    def expect(q: Any, kv: Any, indices: Any, d_out: Any) -> Any:
        rows = sample_rows(queries)
        return run(q[rows], kv, indices[rows], d_out[rows], implementation="xla")

    def check(output: Any, expected: Any) -> None:
        assert_close(*((output[0], expected[0]) if both_ways else (output, expected)))

    def peer(unions: bool, q: Any, kv: Any, indices: Any, d_out: Any) -> Any:
        return sglang_mla.sparse_mla(q, kv, indices, unions)

    contenders: list[Contender] = [
        Jax("jax_dsa", run, ours=True),
        # This budget has no room for unions.
        Jax("one query a task", functools.partial(run, memory_budget=1), ours=True),
    ]
    if both_ways:
        contenders.append(Jax("deterministic", functools.partial(run, deterministic=True), True))
    else:
        contenders.append(Torch("SGLang", functools.partial(peer, False)))
        contenders.append(Torch("SGLang with unions", functools.partial(peer, True)))
    inputs = _inputs_maker(model, queries, keys, overlap)
    return Case(str(model), inputs, contenders, expect, check, 1 if both_ways else 4, True)
