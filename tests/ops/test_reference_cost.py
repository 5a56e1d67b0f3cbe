"""On the reference, work follows the windows, and results stay exact across tiles and chunks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import Candidates, KeySet, PagedKeys
from jax_dsa._formats.window_walk import Walk
from jax_dsa._ops.attention import windows_reference
from jax_dsa._ops.indexer import reference, selection_reference
from jax_dsa._ops.indexer_loss import reference as loss_reference
from jax_dsa._ops.key_sets import reference as sets_reference
from tests.ops.attention.test_attention import F32, assert_matches_dense, normal
from tests.ops.indexer.test_candidates import expected_blocks_from
from tests.ops.indexer.test_indexer import dense_scores
from tests.support import dense, inputs
from tests.support.paging import assert_selects, expected_scores, paged

HEADS, CHANNELS, LENGTH = 64, 8, 512


def select(q, keys, **window):
    return jax_dsa.indexer_top_k(q, keys, q[..., 0], 16, **window)


def candidates(q, keys, **window):
    return jax_dsa.indexer_candidates(q, keys, q[..., 0], 16, **window)


def scores(q, keys, **window):
    return jax_dsa.indexer_scores(q, keys, q[..., 0], **window)


def windows(q, keys, **window):
    return jax_dsa.sparse_mla(q, keys, value_dim=4, **window)


def key_sets(q, keys, **window):
    return jax_dsa.sparse_mla(q, [KeySet(keys, **window)], value_dim=4)


def loss(q, keys, **window):
    return jax_dsa.indexer_loss(q, keys, q[..., 0], q, keys[:, None], **window)


@pytest.fixture
def work_of(monkeypatch):
    """Counts the entries that a call multiplies or ranks, as it runs."""
    sizes = []

    def counted(f):
        def run(*arguments):
            size = max(getattr(x, "size", 0) for x in (*arguments, f(*arguments)))
            jax.debug.callback(lambda: sizes.append(size))
            return f(*arguments)

        return run

    for module in (reference, windows_reference, sets_reference, loss_reference):
        monkeypatch.setattr(module, "einsum", counted(module.einsum))
    ranking = counted(selection_reference.best_columns)
    monkeypatch.setattr(selection_reference, "best_columns", ranking)

    def work(op, q, keys, **window):
        def run(q, keys, window):
            if op in (select, candidates):
                return op(q, keys, **window)
            out, pull_back = jax.vjp(partial(op, keys=keys, **window), q)
            return out, pull_back(out)

        sizes.clear()
        jax.block_until_ready(jax.jit(run)(q, keys, window))
        jax.effects_barrier()
        assert sizes
        return sum(sizes) / q[..., 0, 0].size

    return work


@pytest.mark.parametrize("op", [select, candidates, scores, windows, key_sets])
def test_a_wide_page_table_adds_no_work(work_of, op):
    def work(pages):
        keys = PagedKeys(np.ones((1, LENGTH, CHANNELS), F32), np.zeros(pages, np.int32))
        return work_of(op, np.ones((2, HEADS, CHANNELS), F32), keys, ends=LENGTH)

    assert work(8) == work(1)


@pytest.mark.parametrize(
    ("op", "queries"),
    [(select, LENGTH), (windows, LENGTH), (select, 1), (scores, 1), (windows, 1), (loss, 1)],
)
def test_other_packed_sequences_add_no_work(work_of, op, queries):
    def work(sequences):
        starts = np.arange(sequences).repeat(queries) * LENGTH
        ends = starts + np.tile(np.arange(LENGTH - queries, LENGTH) + 1, sequences)
        q = np.ones((len(ends), HEADS, CHANNELS), F32)
        return work_of(
            op, q, np.ones((sequences * LENGTH, CHANNELS), F32), starts=starts, ends=ends
        )

    assert work(8) <= 1.2 * work(1)


def test_the_compiler_does_not_also_run_the_way_that_was_not_taken():
    """`work_of` cannot tell, because its callbacks have effects, which keep them in their loops."""
    sizes = []

    def record(ends):
        sizes.append(ends.size)
        return ends

    def walk_over(rows):
        walk = Walk(positions=8 * LENGTH, heads=HEADS, sizes=(1, 8))
        return walk.map(
            lambda chunk, _: jax.pure_callback(record, chunk["ends"], chunk["ends"]),
            rows,
            rows["ends"],
        )

    starts = np.arange(8, dtype=np.int32)[None] * LENGTH
    rows = {"q": starts, "starts": starts, "ends": starts + LENGTH}
    assert_array_equal(jax.jit(walk_over)(rows), rows["ends"])
    assert sizes == [1] * 8


def test_short_sequences_do_not_pay_for_a_long_one(work_of):
    q, keys = np.ones((8, 1, HEADS, CHANNELS), F32), np.ones((8, 8 * LENGTH, CHANNELS), F32)
    ragged, even = (np.array(x)[:, None] * LENGTH for x in ([8] + [1] * 7, [2] * 8))
    assert work_of(select, q, keys, ends=ragged) <= work_of(select, q, keys, ends=even)


@pytest.mark.parametrize("quantize", [jax_dsa.quantize_fp8, jax_dsa.quantize_fp4])
def test_a_quantized_pool_is_not_copied(quantize):
    pool = jax.eval_shape(quantize, jax.ShapeDtypeStruct((65536, 64, 128), F32))
    q, table = jnp.zeros((1, 4, 128)), jnp.zeros(65536, jnp.int32)
    compiled = jax.jit(select).lower(q, PagedKeys(pool, table), ends=9).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**22  # The scales alone take 2**24.


def far_windows(rows, keys):
    """Some rows have long windows that overlap, and others short ones that lie apart."""
    rng = np.random.default_rng(0)
    starts = rng.integers(-9, keys, rows)
    apart = {"starts": starts, "ends": starts + rng.integers(-9, 300, rows)}
    return inputs.windows(rng, rows, keys), apart


@pytest.mark.parametrize(("order", "block_size"), [("index", None), ("score", 5)])
def test_selection_across_stretches(order, block_size):
    q, keys, weights = inputs.exact_indexer((3, 7), (3, 1600), HEADS, CHANNELS)
    weights[1] = 0  # All its keys tie.
    keys.scales[0, 900] = np.nan
    operands, chosen = (q, paged(keys, 16, absent=0.2), weights), None
    if block_size:
        rng = np.random.default_rng(0)
        origins = rng.integers(-40, 40, (3, 7))
        chosen = Candidates(rng.integers(-9, 330, (3, 7, 90)), block_size, origins=origins)
    for window in far_windows((3, 7), 1600):
        visible = window | {"candidates": chosen}
        assert_selects(jax_dsa.indexer_top_k, operands, 12, order=order, offsets=3, **visible)
        expected, _ = expected_scores(*operands, **visible)
        assert_array_equal(jax_dsa.indexer_scores(*operands, **visible), expected)


@pytest.mark.parametrize(("size", "k"), [(8, 9), (7, 20), (600, 2)])
def test_blocks_across_stretches(size, k):
    q, keys, weights = inputs.exact_indexer((2, 5), (2, 1600), HEADS, CHANNELS)
    keys.scales[0, [255, 700]] = np.nan
    operands = q, paged(keys, 16, absent=0.2), weights
    origins = np.array([[0, 13, -5, -1003, 750], [0, 2**31 - 1, -(2**31), 901 - 2**31, 256]])
    for window in far_windows((2, 5), 1600):
        chosen = jax_dsa.indexer_candidates(
            *operands, k, block_size=size, origins=origins, **window
        )
        expected = expected_blocks_from(origins, operands, k, size, **window)
        assert_array_equal(chosen.blocks, expected)


def test_the_scores_derivatives_across_tiles():
    operands = inputs.exact_indexer((3, 13), (3, 1100), HEADS, CHANNELS, (F32, F32))
    cotangent = inputs.scores("ties", (3, 13, 1100))

    def expected(*operands, starts, ends):
        is_past_start = jnp.arange(1100) >= starts[..., None]
        return jnp.where(is_past_start, dense_scores(*operands, ends), -jnp.inf)

    @partial(jax.jit, static_argnums=0)
    def derivatives(f, window):
        f = partial(f, **window)
        return jax.jvp(f, operands, operands)[1], jax.vjp(f, *operands)[1](cotangent)

    for window in far_windows((3, 13), 1100):
        results = (derivatives(f, window) for f in (jax_dsa.indexer_scores, expected))
        jax.tree.map(assert_array_equal, *results)


def test_attention_for_queries_that_go_singly():
    window = far_windows((3, 5), 4000)[1]
    options = window | {"return_lse": True, "memory_budget": 4 << 20}
    assert_matches_dense(
        lambda q, k, v, sinks: jax_dsa.sparse_attention(q, k, v, sinks=sinks, **options),
        partial(dense.attention, counts=dense.counts_in(**window, keys=4000)),
        normal(F32, (3, 5, HEADS, 8), (3, 4000, 1, 8), (3, 4000, 1, 4), HEADS),
    )
