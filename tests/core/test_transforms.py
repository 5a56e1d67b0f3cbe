"""Selection and scoring under vmap, scan, checkpoint and differentiation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from tests.support import inputs, oracle

pytestmark = pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)
scorers = pytest.mark.implementations("xla", "triton")

PLAIN = (jnp.float32, jnp.float32)


def expected_choice(q, keys, weights, k, **window):
    scores = oracle.indexer_scores(q, keys, weights).astype(np.float32)
    return oracle.top_k(scores, k, order="index", **window)[1]


@pytest.mark.parametrize("in_axes", [(0, 0), (1, None), (None, 0)], ids=str)
def test_vmap_of_top_k(implementation, in_axes):
    scores, ends = inputs.scores("ties", (3, 3, 50)), np.arange(9).reshape(3, 3) * 7 - 3

    def select(scores, ends):
        return jax_dsa.top_k(scores, 4, ends=ends, implementation=implementation)

    operands = [
        x[0] if axis is None else x for x, axis in zip((scores, ends), in_axes, strict=True)
    ]
    whole_scores, whole_ends = (
        np.broadcast_to(x[:1], x.shape) if axis is None else np.moveaxis(x, axis, 0)
        for x, axis in zip((scores, ends), in_axes, strict=True)
    )
    expected = oracle.top_k(whole_scores, 4, ends=whole_ends)
    oracle.assert_same_selection(jax.vmap(select, in_axes)(*operands), expected)


@pytest.mark.parametrize(("maps_q", "maps_keys"), [(True, True), (True, False), (False, True)])
def test_vmap_of_the_indexer(implementation, maps_q, maps_keys):
    q, keys, weights = inputs.exact_indexer((3,) * maps_q + (5,), (3,) * maps_keys + (40,))
    select = partial(jax_dsa.indexer_top_k, k=6, implementation=implementation)
    rows = 0 if maps_q else None
    _, indices = jax.vmap(select, (rows, 0 if maps_keys else None, rows))(q, keys, weights)
    assert_array_equal(indices, expected_choice(q, keys, weights, 6))


@pytest.mark.large
def test_vmap_over_queries_does_not_copy_shared_keys(implementation):
    q, keys, weights = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        for shape in [(256, 1, 4, 128), (16384, 128), (256, 1, 4)]
    )
    budget, copies = 16 << 20, 256 * 2 * keys.size
    select = partial(
        jax_dsa.indexer_top_k, k=8, memory_budget=budget, implementation=implementation
    )
    compiled = jax.jit(jax.vmap(select, (0, None, 0))).lower(q, keys, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * budget < copies


def test_scan_over_layers(implementation):
    q, keys, weights = inputs.exact_indexer((3, 5), (3, 40))

    def layer(end, operands):
        _, indices = jax_dsa.indexer_top_k(*operands, 6, ends=end, implementation=implementation)
        return end + 10, indices

    _, indices = jax.lax.scan(layer, 4, (q, keys, weights))
    assert_array_equal(indices, expected_choice(q, keys, weights, 6, ends=[[4], [14], [24]]))


def test_selection_inside_a_checkpointed_gradient(implementation):
    q, keys, weights = inputs.exact_indexer((5,), (40,), formats=PLAIN)

    @jax.checkpoint
    def loss(keys):
        _, indices = jax_dsa.indexer_top_k(q, keys, weights, 6, implementation=implementation)
        return keys[indices, 0].sum()

    uses = np.bincount(expected_choice(q, keys, weights, 6).ravel(), minlength=40)
    assert_array_equal(jax.jit(jax.grad(loss))(keys)[:, 0], uses)


@scorers
def test_gradients_of_shared_keys_under_vmap(implementation):
    q, keys, weights = inputs.exact_indexer((3, 5), (40,), formats=PLAIN)

    def total(keys, q, weights):
        return jax_dsa.indexer_scores(q, keys, weights, implementation=implementation).sum()

    active = oracle.as_float64(q) @ keys.T > 0
    each = np.einsum("bthn,bth,bthd->bnd", active, weights, q)
    assert_array_equal(jax.vmap(jax.grad(total), (None, 0, 0))(keys, q, weights), each)
    summed = jax.grad(lambda keys: jax.vmap(total, (None, 0, 0))(keys, q, weights).sum())
    assert_array_equal(summed(keys), each.sum(0))
