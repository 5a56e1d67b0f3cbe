"""`indexer_scores` beside DeepGEMM."""

from typing import Any

import jax_dsa
from benchmarks import indexer
from benchmarks.cases import Case, Jax, Table, Torch
from benchmarks.peers import deepgemm

SHAPES = ((2048, 2048), (4096, 8192), (4096, 32768), (4096, 131072), (4096, 262144))


def tables(smoke: bool) -> list[Table]:
    contenders = _ours(None), Torch("DeepGEMM", deepgemm.scores), _ours("triton")
    cases = []
    for heads in (4,) if smoke else (64, 32):
        for queries, keys in ((16, 256),) if smoke else SHAPES:
            flops = indexer.prefill_flops(queries, keys, heads)
            cases.append(
                Case(
                    f"{heads} heads, {queries} x {keys}",
                    indexer.prefill_maker(queries, keys, heads),
                    contenders,
                    indexer.expect_prefill,
                    indexer.check_scores,
                    indexer.calls_for(flops),
                    jit_expect=True,
                    flops=flops,
                )
            )
    note = "Ours writes -inf outside the windows; DeepGEMM leaves that part unwritten."
    return [Table("FP8 scoring, causal", cases, note)]


def _ours(implementation: str | None) -> Jax:
    def scores(q: Any, keys: Any, weights: Any, ends: Any) -> Any:
        return jax_dsa.indexer_scores(q, keys, weights, ends=ends, implementation=implementation)

    return Jax(f"jax_dsa {implementation}" if implementation else "jax_dsa", scores, ours=True)
