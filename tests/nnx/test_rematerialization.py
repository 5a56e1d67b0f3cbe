"""What `jax.checkpoint` can keep, and layers that are stacked and scanned."""

import re
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_dsa
from jax_dsa.nnx import SparseAttention
from tests.compatibility.compiling import quick_jit
from tests.nnx import compressed_models
from tests.nnx.compressed_models import model, through
from tests.support.layers import ATTENTION, HIDDEN, PLAIN, assert_close, attention, build, normal

KEEP = jax.checkpoint_policies.save_only_these_names("dsa_selection", "dsa_attention")
X, IDS = normal(2, 16, HIDDEN), np.int32([[1] * 9 + [2] * 7] * 2)
LAYER = build(SparseAttention, ATTENTION, PLAIN)


def live_ops(f, *arguments):
    """How often each of our ops is left in `f` once dead code is gone."""
    jaxpr = jax.make_jaxpr(f)(*arguments).jaxpr
    pending, names = [dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]], []
    while pending:
        for equation in pending.pop().eqns:
            names += re.findall(r"^dsa_(\w+?)(?:_windows|_key_sets)?$", equation.primitive.name)
            pending += jax.extend.core.jaxprs_in_params(equation.params)
    return Counter(names)


def layers_and_input(name):
    if name == "v3.2":
        return LAYER, X
    return model(name).layers[1:2] if name == "v4" else model(name).layers[2::2], X[
        ..., : compressed_models.HIDDEN
    ]


def results_of(layers, x, **keywords):
    keywords |= {"segment_ids": IDS, "with_loss": True}
    return through(layers, x, **keywords) if isinstance(layers, list) else [layers(x, **keywords)]


@pytest.mark.parametrize("name, count", [("v3.2", 1), ("v4", 1), ("v4.1", 2)])
def test_a_policy_keeps_the_selection_and_attention(name, count):
    def loss(layers, x):
        return sum((r.out**2).sum() + r.indexer_loss.sum() for r in results_of(layers, x))

    for policy, runs in ((None, 2), (KEEP, 1)):
        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        ops = live_ops(step, *layers_and_input(name))
        assert ops["indexer_top_k"] == ops["sparse_mla"] == runs * count
        assert ops["indexer_candidates"] == runs * (name == "v4.1")


@pytest.mark.parametrize("name, count", [("v3.2", 1), ("v4", 1), ("v4.1", 2)])
def test_a_warm_up_step_selects_nothing_and_attends_once(name, count):
    def loss(layers, x):
        return sum(result.indexer_loss.sum() for result in results_of(layers, x, dense=True))

    def step(layers, x):
        graph, indexers, rest = nnx.split(layers, nnx.PathContains("indexer"), ...)
        kept = jax.checkpoint(lambda own: loss(nnx.merge(graph, own, rest), x), policy=KEEP)
        return jax.value_and_grad(kept)(indexers)

    ops = live_ops(step, *layers_and_input(name))
    assert (ops["indexer_top_k"], ops["indexer_candidates"], ops["sparse_mla"]) == (0, 0, count)


@pytest.mark.parametrize("kept", ["dsa_selection", "dsa_attention"])
def test_the_ops_have_the_same_names(kept):
    def loss(q):
        values, _ = jax_dsa.top_k(q, 2)
        _, chosen = jax_dsa.indexer_top_k(q, q[:, 0], q[..., 0], 3)
        out = jax_dsa.sparse_attention(q, q, q, chosen)
        return (jax_dsa.sparse_attention(out, q, q, ends=4) ** 2).sum() + (values**2).sum()

    policy = jax.checkpoint_policies.save_only_these_names(kept)
    ops = live_ops(jax.value_and_grad(jax.checkpoint(loss, policy=policy)), normal(8, 2, 16))
    expected = (1, 1, 4) if kept == "dsa_selection" else (2, 2, 2)
    assert (ops["top_k"], ops["indexer_top_k"], ops["sparse_attention"]) == expected


def test_k_can_be_changed():
    layer, select = nnx.clone(LAYER), quick_jit(lambda layer: layer(X[:1]).indices)
    assert select(layer).shape == (1, 16, layer.indexer.k) == (1, 16, 6)
    layer.indexer.k = 3
    nnx.update(layer, nnx.state(LAYER))  # As restoring a checkpoint does.
    fresh = build(SparseAttention, ATTENTION, replace(PLAIN, k=3))
    assert jax.tree.structure(layer) == jax.tree.structure(fresh)
    np.testing.assert_array_equal(select(layer)[0], attention(fresh, X[0])[1])
    for k, error in ((0, ValueError), (2.5, TypeError)):
        with pytest.raises(error, match="k must be"):
            layer.indexer.k = k
    assert (layer.indexer.k, LAYER.indexer.k) == (3, 6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_stacked_layers_with_split_parameters(kind):
    @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
    def stack(key):
        sharding = {"hidden": "data", "rank": "data"}
        return SparseAttention(ATTENTION, PLAIN, sharding=sharding, rngs=nnx.Rngs(key))

    def loss(layers, x):
        @nnx.scan(in_axes=(0, nnx.Carry), transform_metadata={nnx.PARTITION_NAME: None})
        @nnx.remat(policy=KEEP)
        def block(layer, x):
            result = layer(x, segment_ids=IDS, with_loss=True)
            return x + result.out, result.indexer_loss

        x, losses = block(layers, x)
        return (x**2).sum() + losses.sum()

    def in_turn(layers, x):
        total = 0
        for n in range(2):
            layer = jax.tree.map(lambda stacked, n=n: stacked[n], layers)
            out, _, losses = zip(*(attention(layer, x[r, s]) for r, s in spans), strict=True)
            x, total = x + np.vstack(out).reshape(x.shape), total + np.hstack(losses).sum()
        return (x**2).sum() + total

    spans = [(row, span) for row in range(2) for span in (np.s_[:9], np.s_[9:])]
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        layers = quick_jit(lambda: stack(jax.random.split(jax.random.key(0))))()
        layers.indexer.k = 4
        x, step = jax.device_put(X, P("data")), nnx.value_and_grad(loss)
        ops, (value, gradients) = live_ops(step, layers, x), quick_jit(step)(layers, x)
    assert ops["indexer_top_k"] == ops["sparse_mla"] == 1
    assert layers.q_b_proj.kernel[...].sharding.spec[:2] == (None, "data")
    assert all(np.isfinite(each).all() and each.any() for each in jax.tree.leaves(gradients))
    assert_close(value, in_turn(jax.device_get(layers), X))
