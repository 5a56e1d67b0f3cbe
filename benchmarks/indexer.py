"""Inputs, contenders and answer checks for the indexer's suites.

Prefill inputs are (q, keys, weights, ends); decode's are (q, pool, page_table, weights, ends).
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks.arrays import normal, sample_rows, scramble, to_numpy
from benchmarks.cases import Case, Check, Jax
from benchmarks.models import distinct

MODELS = distinct(lambda model: (model.indexer.heads, model.indexer.k))
USUAL_MODELS = (64, 2048), (32, 2048), (32, 512)  # DeepSeek-V3.2, GLM-5 and DeepSeek-V4.1.
HEAD_SIZE = 128
PAGE_SIZE = 64
REPLACED_OPS = ("stablehlo.dot_general", "chlo.top_k")  # The reference's scoring and selection.

# As shares of the largest score: FP8 tensor cores sum in fewer bits than float32 has.
TOLERANCE = 1e-3
BFLOAT16_TOLERANCE = 3e-2

_TOPICS = 256
_SPAN = 64  # Neighbouring keys that share a topic.
_KEYS_AT_ONCE = 1 << 19


def note(names: list[str]) -> str:
    return f"The shape of {', '.join(f'`{name}`' for name in names)}."


def named(heads: int, k: int, case: Case) -> Case:
    return dataclasses.replace(case, name=f"{heads} heads, k={k}, {case.name}")


def _quantize(x: jax.Array, fp4: bool) -> Any:
    return jax_dsa.quantize_fp4(x) if fp4 else jax_dsa.quantize_fp8(x)


def _vectors(seed: Any, shape: tuple[int, ...], topics: Any, recency: Any, clustered: bool) -> Any:
    """Normal noise. If clustered, plus a topic's direction and a share of the recency direction."""
    noise = normal(seed, (*shape, HEAD_SIZE))
    if not clustered:
        return noise
    directions = normal(0, (_TOPICS + 1, HEAD_SIZE))
    topic = directions[scramble(topics) % _TOPICS]
    return 0.6 * (noise + topic + jnp.asarray(recency)[..., None] * directions[-1])


def _queries(shape: tuple[int, ...], clustered: bool, fp4: bool) -> tuple[Any, jax.Array]:
    topics = jnp.arange(math.prod(shape)).reshape(shape) * 4 // shape[-1]  # Four a query.
    weights = normal(2, shape) + clustered
    return _quantize(_vectors(3, shape, topics, 0.5, clustered), fp4), weights


@functools.cache
def prefill_maker(
    queries: int, keys: int, heads: int, clustered: bool = False, fp4: bool = False
) -> Callable[[], tuple[Any, ...]]:
    """Causal queries at the end of the context."""

    def make() -> tuple[Any, ...]:
        q, weights = _queries((queries, heads), clustered, fp4)
        positions = jnp.arange(keys)
        vectors = _vectors(4, (keys,), positions // _SPAN, positions / keys, clustered)
        return q, _quantize(vectors, fp4), weights, jax_dsa.causal_ends(positions[-queries:])

    return make


@functools.cache
def decode_maker(
    batch: int, keys: int, heads: int, clustered: bool = False, fp4: bool = False
) -> Callable[[], tuple[Any, ...]]:
    """One query a sequence, with its pages scattered. Sizes are powers of two."""
    width = keys // PAGE_SIZE
    pages, stride = batch * width, 0x9E3779B1

    def some_pages(physical: jax.Array) -> Any:
        logical = physical * np.uint32(pow(stride, -1, pages)) % pages
        recency = (logical % width / width)[:, None]
        shape = len(physical), PAGE_SIZE
        return _quantize(
            _vectors(4 + physical[0], shape, logical[:, None], recency, clustered), fp4
        )

    def make() -> tuple[Any, ...]:
        q, weights = _queries((batch, 1, heads), clustered, fp4)
        numbers = jnp.arange(pages, dtype=jnp.uint32)
        parts = jax.lax.map(some_pages, numbers.reshape(-1, min(pages, _KEYS_AT_ONCE // PAGE_SIZE)))
        pool = jax.tree.map(lambda x: x.reshape(pages, *x.shape[2:]), parts)
        page_table = (numbers * np.uint32(stride) % pages).astype(jnp.int32).reshape(batch, width)
        return q, pool, page_table, weights, jnp.full((batch, 1), keys, jnp.int32)

    return make


def prefill_flops(queries: int, keys: int, heads: int) -> float:
    return 2 * HEAD_SIZE * heads * (queries * keys - queries * (queries - 1) // 2)


def calls_for(flops: float) -> int:
    """About 4 ms of work a graph, at 1,000 TFLOP/s."""
    return int(np.clip(4e12 // flops, 1, 20))


def _row_scores(query: Any, keys: Any, weights: jax.Array, end: jax.Array) -> jax.Array:
    # Products and sums, not a matmul: true float32 on every device, and nothing to autotune.
    vectors = keys.dequantize().astype(jnp.float32).reshape(-1, HEAD_SIZE)
    dots = (query.dequantize().astype(jnp.float32).reshape(-1, 1, HEAD_SIZE) * vectors).sum(-1)
    scores = (jax.nn.relu(dots) * weights.reshape(-1, 1)).sum(0)
    return jnp.where(jnp.arange(len(vectors)) < end, scores, -jnp.inf)


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def expect_prefill(q: Any, keys: Any, weights: jax.Array, ends: jax.Array) -> jax.Array:
    """The scores of the sampled rows."""
    rows = _take((q, weights, ends), sample_rows(len(ends)))
    return jax.lax.map(lambda row: _row_scores(row[0], keys, *row[1:]), rows)


def expect_decode(
    q: Any, pool: Any, page_table: jax.Array, weights: jax.Array, ends: jax.Array
) -> jax.Array:
    rows = _take((q, page_table, weights, ends), sample_rows(len(ends)))
    return jax.lax.map(lambda row: _row_scores(row[0], _take(pool, row[1]), *row[2:]), rows)


def check_scores(output: Any, expected: jax.Array) -> None:
    """Inside the windows only: DeepGEMM leaves the rest unwritten."""
    rows = zip(to_numpy(output, sample_rows(len(output))), to_numpy(expected), strict=True)
    margin = TOLERANCE * np.abs(np.nan_to_num(to_numpy(expected), neginf=0)).max()
    for got, wanted in rows:
        inside = wanted > -np.inf
        np.testing.assert_allclose(got[inside], wanted[inside], rtol=0, atol=margin)


def selection_check(k: int, tolerance: float = TOLERANCE, padded: bool = True) -> Check:
    """No key that was left out beats a chosen one by more than the tolerance.

    A contender that is not `padded` fills a short row with keys from outside its window.
    """

    def check(output: Any, expected: jax.Array) -> None:
        indices = to_numpy(output, sample_rows(len(output))).reshape(-1, k)
        for chosen, scores in zip(indices, to_numpy(expected), strict=True):
            visible = scores > -np.inf
            chosen = chosen[chosen != -1] if padded else chosen[visible[chosen]]
            wanted = min(k, visible.sum())
            assert len(chosen) == len(set(chosen)) == wanted, f"not {wanted} distinct keys"
            assert np.isin(chosen, np.flatnonzero(visible)).all(), "a key outside the window"
            excess = np.delete(scores, chosen).max(initial=-np.inf) - scores[chosen].min()
            scores = scores[visible]
            assert excess <= tolerance * np.abs(scores).max(), f"missed a key better by {excess}"

    return check


@functools.cache
def our_prefill(k: int, implementation: Any = None) -> Jax:
    def select(q: Any, keys: Any, weights: jax.Array, ends: jax.Array) -> jax.Array:
        return jax_dsa.indexer_top_k(q, keys, weights, k, ends=ends, implementation=implementation)[
            1
        ]

    name = f"jax_dsa {implementation}" if implementation else "jax_dsa"
    return Jax(
        name, select, ours=True, reference=implementation == "xla", replaced_ops=REPLACED_OPS
    )


@functools.cache
def our_decode(k: int) -> Jax:
    def select(q: Any, pool: Any, table: jax.Array, weights: jax.Array, ends: jax.Array) -> Any:
        return jax_dsa.indexer_top_k(q, jax_dsa.PagedKeys(pool, table), weights, k, ends=ends)[1]

    return Jax("jax_dsa", select, ours=True, replaced_ops=REPLACED_OPS)
