"""Prefill inside each query's candidates, beside scoring every key, and picking the candidates."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_dsa
from benchmarks import indexer
from benchmarks.arrays import sample_rows
from benchmarks.cases import Case, Jax, Table
from benchmarks.models import MODELS, Indexer
from benchmarks.overlap import BLOCK_SIZE, Overlap, chosen_blocks

CONTEXTS = 32768, 65536, 131072, 262144


def tables(smoke: bool) -> list[Table]:
    if smoke:
        model = Indexer(4, 8, candidate_blocks=4)
        return [
            Table("Candidates", [_case(model, 16, 256, "drifting")]),
            Table("Picking", [_picking_case(model, 16, 256)]),
        ]
    v4_1, kolibri = (MODELS[name].indexer for name in ("deepseek-v4.1-flash", "kolibri-1.1"))
    drifting = [
        _case(model, 4096, keys, "drifting")
        for model in (v4_1, v4_1._replace(format="fp8"), kolibri)
        for keys in CONTEXTS
    ]
    independent = [_case(v4_1, 4096, keys, "independent") for keys in (16384, *CONTEXTS[:3])]
    picking = [
        _picking_case(model, 4096, keys) for model in (v4_1, kolibri) for keys in CONTEXTS[::2]
    ]
    note = "Each query has 2,048 blocks of 8 keys."
    return [
        Table("Prefill in drifting candidates", drifting, note),
        Table("Prefill in independent candidates", independent),
        Table("Picking the candidates", picking),
    ]


def _case(model: Indexer, queries: int, keys: int, overlap: Overlap) -> Case:
    make = indexer.prefill_maker(queries, keys, model.heads, fp4=model.format == "fp4")
    check = indexer.selection_check(model.k)

    def inputs() -> tuple[Any, ...]:
        return *make(), chosen_blocks(overlap, queries, keys, model.candidate_blocks or 0)

    def select(q: Any, keys: Any, weights: Any, ends: Any, blocks: jax.Array) -> jax.Array:
        candidates = jax_dsa.Candidates(blocks, BLOCK_SIZE, is_sorted=True)
        return jax_dsa.indexer_top_k(q, keys, weights, model.k, ends=ends, candidates=candidates)[1]

    def expect(*inputs: Any) -> tuple[jax.Array, jax.Array]:
        scores, blocks = indexer.expect_prefill(*inputs[:-1]), inputs[-1][sample_rows(queries)]
        is_listed = (blocks[..., None] == jnp.arange(keys // BLOCK_SIZE)).any(1)
        return jnp.where(is_listed.repeat(BLOCK_SIZE, 1), scores, -jnp.inf), scores

    contenders = [
        Jax("jax_dsa", select, ours=True, replaced_ops=indexer.REPLACED_OPS),
        Jax(
            "every key",
            lambda *inputs: indexer.our_prefill(model.k).function(*inputs[:-1]),
            ours=True,
            check=lambda output, expected: check(output, expected[1]),
        ),
    ]
    name = f"{model}, {queries} x {keys}"
    return Case(name, inputs, contenders, expect, lambda x, y: check(x, y[0]), 2, jit_expect=True)


def _picking_case(model: Indexer, queries: int, keys: int) -> Case:
    count = model.candidate_blocks or 0

    def pick(q: Any, keys: Any, weights: Any, ends: Any, implementation: Any = None) -> jax.Array:
        options = {"ends": ends, "implementation": implementation}
        return jax_dsa.indexer_candidates(q, keys, weights, count, **options).blocks

    def expect(*inputs: Any) -> jax.Array:
        scores, ends = indexer.expect_prefill(*inputs), inputs[-1][sample_rows(queries)]
        best = scores.reshape(len(scores), -1, BLOCK_SIZE).max(-1)
        # The newest block always wins. A finite score keeps the check's tolerance finite.
        return best.at[jnp.arange(len(best)), (ends - 1) // BLOCK_SIZE].set(best.max(-1))

    contenders = [
        Jax("jax_dsa", pick, ours=True, replaced_ops=indexer.REPLACED_OPS),
        Jax("Triton", partial(pick, implementation="triton"), ours=True),
    ]
    make = indexer.prefill_maker(queries, keys, model.heads, fp4=model.format == "fp4")
    name = f"{model}, {queries} x {keys}"
    return Case(name, make, contenders, expect, indexer.selection_check(count), 2, jit_expect=True)
