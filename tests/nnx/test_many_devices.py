"""The layers on eight host devices, and a context that is split between devices and processes."""

import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa.nnx import Indexer, SparseAttention
from tests.support import inputs, oracle, programs
from tests.support.layers import (
    ATTENTION,
    COMPRESSED,
    HIDDEN,
    INDEXER,
    RANK,
    assert_close,
    build,
    call,
    normal,
)

X = normal(4, 32, HIDDEN)
LAYER = build(SparseAttention, ATTENTION, INDEXER)
axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def copy_on(mesh, sharding=None):
    layer = SparseAttention(ATTENTION, INDEXER, sharding=sharding, rngs=nnx.Rngs(0))

    def placed(own, x):
        spec = own.sharding.spec if isinstance(own.sharding, NamedSharding) else P()
        return jax.device_put(x, NamedSharding(mesh, spec))

    leaves, tree = jax.tree.flatten(layer)
    return tree.unflatten(map(placed, leaves, jax.tree.leaves(LAYER)))


def training_step(layer, x):
    def loss(layer):
        result = layer(x, with_loss=True)
        return (result.out**2).sum() + result.indexer_loss.sum()

    return jax.grad(loss)(layer)


@axis_types
@pytest.mark.parametrize(
    ("rows", "sharding", "needed"),
    [
        (P("data"), None, set()),
        (P("data", "model"), None, {"all-gather"}),  # Of the keys.
        (P("data"), {"heads": "model"}, {"all-reduce"}),  # Of the output projection.
    ],
    ids=["batch", "queries", "heads"],
)
def test_a_sharded_layer_gives_the_same_with_no_needless_collective(kind, rows, sharding, needed):
    expected = call(LAYER, X), jax.jit(training_step)(LAYER, X)
    with jax.set_mesh(mesh := jax.make_mesh((2, 4), ("data", "model"), (kind, kind))):
        layer, x = copy_on(mesh, sharding), jax.device_put(X, NamedSharding(mesh, rows))
        assert programs.collectives(SparseAttention.__call__, layer, x) == needed
        result, gradients = call(layer, x), jax.jit(training_step)(layer, x)
    assert_array_equal(result.indices, expected[0].indices)
    assert_close((result.out, gradients), (expected[0].out, expected[1]))


@axis_types
def test_a_cache_that_is_sharded_by_batch_needs_no_collective(kind):
    def step(layer, x, cache):
        return layer(x, np.arange(32)[None], cache=cache).out

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",), (kind,))):
        x, cache = jax.device_put((X, LAYER.init_cache(4, 32)), P("data"))
        assert programs.collectives(step, copy_on(mesh), x, cache) == set()


@axis_types
@pytest.mark.parametrize("cached", ["none", "rows", "pages"])
def test_a_compressed_fp4_indexer_on_a_sharded_batch(kind, cached):
    layer, placing = build(Indexer, replace(COMPRESSED, head_dim=64)), {}
    expected = call(layer, X, X[..., :RANK])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        layer, x = jax.device_put(layer, P()), jax.device_put(X, P("data"))
        if cached == "rows":
            placing = {"cache": jax.device_put(layer.init_cache(4, 8), P("data"))}
        elif cached == "pages":
            table = jax.device_put(np.arange(8).reshape(4, 2), P("data"))
            placing = {"cache": layer.init_cache(8, 4), "page_table": table}
        result = call(layer, x, x[..., :RANK], np.arange(32)[None], **placing)
    assert_array_equal(result.indices, expected.indices)
    assert_close(result.q, expected.q)


def select_over(mesh, scores, ends, k, order="index"):
    @jax.shard_map(mesh=mesh, in_specs=(P(None, "context"), P()), out_specs=P())
    def select(scores, ends):
        first = jax.lax.axis_index("context") * scores.shape[1]
        own = jax_dsa.top_k(scores, k, ends=ends - first, offsets=first)
        return jax_dsa.merge_top_k(*own, axis_name="context", order=order)

    sharding = NamedSharding(mesh, P(None, "context"))
    placed = jax.make_array_from_callback(scores.shape, sharding, scores.__getitem__)
    return jax.jit(select)(placed, ends)


def assert_merges_exactly(mesh, k, order):
    scores = np.stack([inputs.scores(name, (400,)) for name in inputs.DISTRIBUTIONS] * 2)
    ends = np.random.default_rng(0).choice(np.int32([-1, 7, 130, 400, 400]), len(scores))
    expected = oracle.top_k(scores, k, ends=ends, order=order)
    oracle.assert_same_selection(select_over(mesh, scores, ends, k, order), expected)


@pytest.mark.parametrize(
    ("k", "order"), [(0, "index"), (1, "score"), (30, "index"), (120, "score")]
)
def test_merged_selections_are_the_one_device_result(k, order):
    assert_merges_exactly(jax.make_mesh((8,), ("context",)), k, order)


def test_merged_attention_and_its_gradients():
    q, kv, sinks = normal(5, 2, 8), normal(64, 8, seed=1), normal(2, seed=2)
    indices = np.random.default_rng(0).integers(-20, 64, (5, 6))
    indices[0] = -1
    attend, mesh = (
        partial(jax_dsa.sparse_mla, value_dim=4),
        jax.make_mesh((8,), ("context",), (AxisType.Auto,)),
    )

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("context"), P()), out_specs=P())
    def split(q, kv, sinks):
        own = attend(q, kv, indices - jax.lax.axis_index("context") * len(kv), return_lse=True)
        return jax_dsa.merge_attention(*own, axis_name="context", sinks=sinks)

    def whole(q, kv, sinks):
        return attend(q, kv, indices, sinks=sinks)

    def results(f):
        out, pull_back = jax.vjp(f, q, kv, sinks)
        return out, pull_back(out)

    assert_close(*(jax.jit(partial(results, f))() for f in (split, whole)))


def assert_decodes_from_a_split_cache(mesh):
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P())
    def run(layer, x):
        cache, positions = layer.init_cache(len(x), 32 // mesh.size), np.arange(32)[None]
        first = layer(x[:, :-1], positions[:, :-1], cache=cache, context_axis="context")
        last = layer(x[:, -1:], positions[:, -1:], cache=first.cache, context_axis="context")
        return [jax.numpy.concatenate(parts, 1) for parts in zip(first[:2], last[:2], strict=True)]

    (out, indices), expected = run(jax.device_get(LAYER), X), call(LAYER, X)
    assert_array_equal(indices, expected.indices)
    assert_close(out, expected.out)


def test_a_cache_that_is_split_along_the_context():
    assert_decodes_from_a_split_cache(jax.make_mesh((8,), ("context",)))


WORKER = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from tests.nnx import test_many_devices as tests
mesh = jax.make_mesh((4,), ("context",))
assert len(mesh.local_devices) == 2
tests.assert_merges_exactly(mesh, 30, "score")
tests.assert_decodes_from_a_split_cache(mesh)
"""


def test_two_processes(pytestconfig):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, options = [sys.executable, "-c", WORKER, address], {"cwd": pytestconfig.rootpath}
    workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
