"""Selection and scoring over a mesh: eight host devices, or whatever GPUs there are."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jax_dsa
from tests.support import inputs, oracle, programs
from tests.support.meshes import make_mesh, modes, sharded

# Triton's interpreter runs in a callback, which cannot be partitioned.
pytestmark = [
    pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True),
    pytest.mark.large,
]

ROWS, BATCH = P("batch", "rows"), P("batch")


@modes
def test_top_k_needs_no_collective(implementation, mode):
    scores, ends = inputs.scores("ties", (2, 8, 50)), np.arange(16, dtype=np.int32).reshape(2, 8)

    def select(scores, ends):
        return jax_dsa.top_k(scores, 4, ends=ends, implementation=implementation)

    select, operands = sharded(mode, select, (scores, ends), (ROWS, ROWS), ROWS)
    oracle.assert_same_selection(jax.jit(select)(*operands), oracle.top_k(scores, 4, ends=ends))
    gradient = jax.grad(lambda *operands: select(*operands)[0].clip(-9).sum())
    assert not programs.collectives(select, *operands)
    assert not programs.collectives(gradient, *operands)


@modes
def test_the_indexer_needs_no_collective(implementation, mode):
    operands = inputs.exact_indexer((2, 8), (2, 40))
    expected = oracle.top_k(oracle.indexer_scores(*operands).astype(np.float32), 6, order="index")
    select = partial(jax_dsa.indexer_top_k, k=6, memory_budget=1, implementation=implementation)
    select, operands = sharded(mode, select, operands, (ROWS, BATCH, ROWS), ROWS)
    oracle.assert_same_selection(jax.jit(select)(*operands), expected)
    assert not programs.collectives(select, *operands)


@modes
@pytest.mark.implementations("xla", "triton")
@pytest.mark.quick
def test_the_gradient_of_replicated_keys_is_summed(implementation, mode):
    operands = q, keys, weights = inputs.exact_indexer((2, 8), (40,), formats=(jnp.float32,) * 2)
    scores = partial(jax_dsa.indexer_scores, implementation=implementation)
    scores, operands = sharded(mode, scores, operands, (ROWS, P(), ROWS), ROWS)
    with jax.set_mesh(make_mesh(mode)):
        gradient = jax.jit(jax.grad(lambda *operands: scores(*operands).sum(), 1))(*operands)
    assert_array_equal(gradient, np.einsum("bthn,bth,bthd->nd", q @ keys.T > 0, weights, q))
    assert not programs.collectives(scores, *operands)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_sharded_columns_still_give_the_true_best(implementation, mode):
    scores = np.zeros((2, 8192), np.float32)
    scores[0, 8191] = scores[1, 3000] = 1
    scores = jax.device_put(scores, NamedSharding(make_mesh(mode), P(None, ("batch", "rows"))))
    select = partial(jax_dsa.top_k, order="index", implementation=implementation)
    assert select(scores, 1)[1].tolist() == [[8191], [3000]]
    assert select(scores, 4)[1].tolist() == [[0, 1, 2, 8191], [0, 1, 2, 3000]]
