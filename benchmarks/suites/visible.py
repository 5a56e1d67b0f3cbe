"""`indexer_top_k` as the keys grow and the number that each query sees stays the same."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_dsa
from benchmarks import indexer
from benchmarks.arrays import sample_rows, scramble
from benchmarks.cases import Case, Jax, Table

type Call = tuple[Any, Any, jax.Array, dict[str, Any]]


def tables(smoke: bool) -> list[Table]:
    queries, seen, k, lengths = (
        (16, 64, 8, [256]) if smoke else (4096, 16384, 512, [1 << 15, 1 << 18])
    )
    kinds: dict[str, Callable[[int], Call]] = {
        "8 packed sequences": lambda length: _packed(queries, seen // 4, length),
        "candidates, prefill": lambda length: _candidates(queries, seen, length),
        "decode, wide page table": lambda length: _wide_table(max(queries // 64, 2), seen, length),
    }
    cases = [_case(name, make, length, k) for name, make in kinds.items() for length in lengths]
    return [Table("Cost follows the visible keys", cases, f"FP8, 32 heads, k={k}.")]


def _packed(queries: int, seen: int, length: int) -> Call:
    *operands, _ = indexer.prefill_maker(queries, length, 32)()
    sequence, place = jnp.divmod(jnp.arange(queries), queries // 8)
    starts = sequence * (length // 8)
    window = {"starts": starts, "ends": starts + seen - queries // 8 + place + 1}
    return operands[0], operands[1], operands[2], window


def _candidates(queries: int, seen: int, length: int) -> Call:
    q, keys, weights, ends = indexer.prefill_maker(queries, length, 32)()
    count, stride = seen // 8, length // seen
    jitter = scramble(jnp.arange(queries * count)).reshape(queries, count) % stride
    blocks = jnp.arange(count) * stride + jitter.astype(jnp.int32)
    return q, keys, weights, {"ends": ends, "candidates": jax_dsa.Candidates(blocks, 8, True)}


def _wide_table(batch: int, seen: int, length: int) -> Call:
    q, pool, table, weights, ends = indexer.decode_maker(batch, seen, 32)()
    table = jnp.pad(table, [(0, 0), (0, (length - seen) // indexer.PAGE_SIZE)], constant_values=-1)
    return q, jax_dsa.PagedKeys(pool, table), weights, {"ends": ends}


def _case(name: str, make: Callable[[int], Call], length: int, k: int) -> Case:
    def select(q: Any, keys: Any, weights: jax.Array, visible: dict[str, Any]) -> jax.Array:
        return jax_dsa.indexer_top_k(q, keys, weights, k, **visible)[1]

    def expect(q: Any, keys: Any, weights: jax.Array, visible: dict[str, Any]) -> jax.Array:
        rows = sample_rows(len(weights))
        q, weights, visible = jax.tree.map(lambda x: x[rows], (q, weights, visible))
        if isinstance(keys, jax_dsa.PagedKeys):
            keys = jax_dsa.PagedKeys(keys.pool, keys.page_table[rows])
        scores = jax_dsa.indexer_scores(q, keys, weights, implementation="xla", **visible)
        return scores.reshape(len(rows), length)

    ours = Jax("jax_dsa", select, ours=True, replaced_ops=indexer.REPLACED_OPS)
    check = indexer.selection_check(k)
    return Case(f"{name}, N={length}", lambda: make(length), [ours], expect, check, 4, True)
