"""A whole causal prompt: the indexer and sparse attention, or dense cuDNN."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks import indexer
from benchmarks.arrays import normal, to_numpy
from benchmarks.cases import Case, Jax, Table
from benchmarks.suites import grouped

LENGTHS = (4096, 8192, 12288, 16384, 20480, 32768, 131072)
GROUPED_LENGTHS = 12288, 16384, 20480, 24576, 32768, 65536


def tables(smoke: bool) -> list[Table]:
    sizes = [(32, 16, 2, 8)] if smoke else [(length, 4096, 128, 2048) for length in LENGTHS]
    note = (
        "Ours goes in chunks of 4,096 queries. The dense heads have 128 channels, where the "
        "model's keys have 192, since JAX wants keys and values alike."
    )
    model = grouped.Model(4, 2, 16, 8) if smoke else grouped.Model(32, 8, 128)
    grouped_note = (
        "The indexer has 32 heads and `k=2048`. Its inputs are random, so attention reads drifting "
        "selections in place of its result."
    )
    return [
        Table("Sparse or dense, DeepSeek-V3.2", [_case(*size) for size in sizes], note),
        Table(
            f"Sparse or dense, {model}",
            [_grouped_case(model, length) for length in ([32] if smoke else GROUPED_LENGTHS)],
            grouped_note,
        ),
    ]


def _grouped_case(model: grouped.Model, length: int) -> Case:
    attention = grouped.case(model, length, "drifting", both_ways=False)
    sparse, dense = (cast(Jax, each) for each in attention.contenders)

    def inputs() -> tuple[Any, ...]:
        return indexer.prefill_maker(length, length, 32)(), *attention.inputs()

    def select_and_attend(selecting: Any, *operands: Any) -> Any:
        chosen = indexer.our_prefill(model.k).function(*selecting)
        return *sparse.function(*operands), chosen

    def expect(selecting: Any, *operands: Any) -> Any:
        return *attention.expect(*operands), indexer.expect_prefill(*selecting)

    def check(output: Any, expected: Any) -> None:
        attention.check(output, expected)
        indexer.selection_check(model.k)(output[-1], expected[-1])

    contenders = [
        Jax("jax_dsa", select_and_attend, ours=True),
        Jax("cuDNN", lambda _, *operands: dense.function(*operands), check=dense.check),
    ]
    return Case(str(length), inputs, contenders, expect, check, 1, True)


def _case(length: int, chunk: int, heads: int, k: int) -> Case:
    def inputs() -> tuple[Any, ...]:
        shapes = (chunk, heads, 576), (length, 576), (1, length, heads, 128)
        floats = (normal(i, shape).astype(jnp.bfloat16) for i, shape in enumerate(shapes))
        return indexer.prefill_maker(chunk, length, 64)(), *floats

    def sparse(selecting: Any, q: jax.Array, kv: jax.Array, _: jax.Array) -> Any:
        """Every chunk has the same queries, at its own positions. Returns the last chunk's."""
        index_q, index_keys, weights, last_ends = selecting

        def attend(ends: jax.Array) -> Any:
            _, indices = jax_dsa.indexer_top_k(index_q, index_keys, weights, k, ends=ends)
            return jax_dsa.sparse_mla(q, kv, indices, value_dim=512), indices

        # An index is never below -1, but XLA cannot know, and so drops no chunk.
        results = attend(last_ends - (length - chunk))
        for behind in range(length - 2 * chunk, -1, -chunk):
            is_broken = (results[1][0, 0] < -1) & jnp.isnan(results[0][0, 0, 0])
            results = attend(last_ends - behind + is_broken)
        return results

    def dense(_selecting: Any, _q: jax.Array, _kv: jax.Array, x: jax.Array) -> jax.Array:
        kernels: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        return jax.nn.dot_product_attention(x, x, x, is_causal=True, implementation=kernels)[0]

    def expect(selecting: Any, q: jax.Array, kv: jax.Array, x: jax.Array) -> Any:
        return indexer.expect_prefill(*selecting), q[-1, 0], kv, x[0, :, 0]

    def check_sparse(output: Any, expected: Any) -> None:
        indexer.selection_check(k)(output[1], expected[0])
        chosen = to_numpy(expected[2])[to_numpy(output[1][-1])]
        _check_head(output[0][-1, 0], to_numpy(expected[1]), chosen)

    def check_dense(output: jax.Array, expected: Any) -> None:
        keys = to_numpy(expected[3])
        _check_head(output[-1, 0], keys[-1], keys)

    contenders = [Jax("jax_dsa", sparse, ours=True), Jax("cuDNN", dense, check=check_dense)]
    return Case(str(length), inputs, contenders, expect, check_sparse, 1, True, context=length)


def _check_head(out: jax.Array, q: np.ndarray, keys: np.ndarray) -> None:
    weights = np.exp(keys @ q / np.sqrt(len(q)))
    expected = (weights @ keys / weights.sum())[: len(out)]
    np.testing.assert_allclose(to_numpy(out), expected, 0, 3e-2 * np.abs(expected).max())
