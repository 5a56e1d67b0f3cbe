"""What the reference pays on the CPU for keys that a query does not see, by the host's clock."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks.arrays import normal
from benchmarks.cases import Case, Jax, Table

_GROWTH, _PAGE_SIZE = 8, 64


class Op(NamedTuple):
    """`run(q, keys, starts, ends)` gives one result with a row for each query, and maybe more."""

    run: Callable[..., tuple[jax.Array, ...]]
    q: tuple[int, ...]
    key: tuple[int, ...]
    store: Callable[[jax.Array], Any]


def _select(q: Any, keys: Any, starts: Any, ends: Any) -> Any:
    options = {"starts": starts, "ends": ends, "offsets": -starts}
    return jax_dsa.indexer_top_k(q, keys, q[..., 0], 512, **options)[1:]


def _candidates(q: Any, keys: Any, starts: Any, ends: Any) -> Any:
    options = {"starts": starts, "ends": ends, "origins": starts}
    return (jax_dsa.indexer_candidates(q, keys, q[..., 0], 64, **options).blocks,)


def _grouped(q: Any, keys: Any, starts: Any, ends: Any) -> Any:
    return (jax_dsa.sparse_attention(q, keys, keys, starts=starts, ends=ends),)


def _key_sets(q: Any, keys: Any, starts: Any, ends: Any) -> Any:
    recent = jax_dsa.KeySet(keys, starts=jnp.maximum(starts, ends - 128), ends=ends)
    sets = [recent, jax_dsa.KeySet(keys, starts=starts, ends=ends - 128)]
    return (jax_dsa.sparse_mla(q, sets, value_dim=128),)


def _both_ways(op: Op) -> Op:
    def run(q: Any, keys: Any, *window: Any) -> Any:
        out, pull_back = jax.vjp(lambda q, keys: op.run(q, keys, *window), q, keys)
        return pull_back(out)

    return op._replace(run=run)


_OPS = {
    "indexer_top_k": Op(_select, (32, 128), (128,), jax_dsa.quantize_fp8),
    "indexer_candidates": Op(_candidates, (32, 128), (128,), jax_dsa.quantize_fp4),
    "sparse_attention": Op(_grouped, (8, 64), (2, 64), lambda x: x.astype(jnp.bfloat16)),
    "key sets": Op(_key_sets, (16, 128), (128,), lambda x: x.astype(jnp.bfloat16)),
}
_TRAINING = {f"{x}, both ways": _both_ways(_OPS[x]) for x in ("sparse_attention", "key sets")}


def tables(smoke: bool) -> list[Table]:
    if smoke:
        name, op = next(iter(_OPS.items()))
        return [Table("Unseen keys", [_paged(name, op, 1, 64), _packed(name, op, 1, 64)])]
    paged = [_paged(*op, *size) for op in _OPS.items() for size in ((1, 8192), (64, 1024))]
    packed = [_packed(*op, 512, 512) for op in (_OPS | _TRAINING).items()]
    packed += [_packed(*op, 1, 2048) for op in _OPS.items()]
    return [
        Table(
            "Wide page tables", paged, "Four sequences. The pool grows with the table.", on_cpu=True
        ),
        Table("Packed rows", packed, "Sixteen sequences, in eight rows or in one.", on_cpu=True),
    ]


def _paged(name: str, op: Op, queries: int, length: int) -> Case:
    def in_pages(growth: int, q: Any, keys: Any, *window: Any) -> tuple[Any, ...]:
        table = jnp.arange(len(q) * growth * length // _PAGE_SIZE).reshape(len(q), -1)

        def pool(x: jax.Array) -> jax.Array:
            return jnp.concatenate([x] * growth, 1).reshape(-1, _PAGE_SIZE, *x.shape[2:])

        return q, jax_dsa.PagedKeys(jax.tree.map(pool, keys), table), *window

    layouts = {"a full table": 1, "8 times as wide": _GROWTH}
    return _case(name, op, (4, queries, length), in_pages, layouts)


def _packed(name: str, op: Op, queries: int, length: int) -> Case:
    def in_rows(count: int, q: Any, keys: Any, *window: Any) -> Any:
        first = (jnp.arange(len(q)) % count * length)[:, None]
        operands = q, keys, *(first + x for x in window)
        return jax.tree.map(lambda x: x.reshape(-1, count * x.shape[1], *x.shape[2:]), operands)

    layouts = {"2 in a row": 2, "16 in a row": 2 * _GROWTH}
    return _case(name, op, (2 * _GROWTH, queries, length), in_rows, layouts)


def _case(
    name: str,
    op: Op,
    sizes: tuple[int, int, int],
    lay_out: Callable[..., Any],
    layouts: dict[str, int],
) -> Case:
    """The inputs hold the operands for each layout, and then with one dense sequence a row."""
    sequences, queries, length = sizes

    def inputs() -> tuple[Any, ...]:
        shapes = (sequences, queries, *op.q), (sequences, length, *op.key)
        # Sums of quarters are exact, so every layout selects the same keys.
        q, keys = (jnp.round(4 * normal(i, shape)) / 4 for i, shape in enumerate(shapes))
        ends = jnp.broadcast_to(jnp.arange(length - queries, length) + 1, q.shape[:2])
        plain = q.astype(jnp.bfloat16), op.store(keys), 0 * ends, ends
        return *(lay_out(size, *plain) for size in layouts.values()), plain

    def run(which: int, *inputs: Any) -> Any:
        return op.run(*inputs[which])

    def check(output: Any, expected: Any) -> None:
        got, wanted = (np.asarray(x[0], np.float32).ravel() for x in (output, expected))
        share = 2e-2 if jnp.issubdtype(output[0].dtype, jnp.floating) else 0
        np.testing.assert_allclose(got, wanted, 0, share * np.abs(wanted).max())

    contenders = [
        Jax(layout, functools.partial(run, which), ours=True, reference=True)
        for which, layout in enumerate(layouts)
    ]
    expect = functools.partial(run, -1)
    return Case(f"{name}, {queries} x {length}", inputs, contenders, expect, check, 1, True)
