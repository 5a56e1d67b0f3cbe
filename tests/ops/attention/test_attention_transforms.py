"""Attention and the sparse loss, with their gradients, under `vmap`, sharding and export."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import PartitionSpec as P

import jax_dsa
from tests.ops.attention.test_attention import normal, ragged_indices
from tests.support import dense, programs
from tests.support.meshes import modes, sharded

pytestmark = [pytest.mark.implementations("xla", "triton", "native"), pytest.mark.large]


def operands_of(batch, queries, keys):
    q, kv = normal(jnp.float16, (batch, queries, 8, 512), (batch, keys, 512))
    return q, kv, ragged_indices((batch, queries), 5, keys)


def attend(implementation, q, kv, indices):
    return jax_dsa.sparse_mla(q, kv, indices, value_dim=512, implementation=implementation)


def loss(implementation, q, kv, indices):
    indexer = q[..., :32] / 8, kv[..., :32], q[..., 32]
    kernels = "triton" if implementation == "native" else implementation
    return jax_dsa.indexer_loss(*indexer, q, kv[..., None, :], indices, implementation=kernels)


ops = pytest.mark.parametrize("op", [attend, loss])


def with_gradients(f):
    def run(q, kv, indices):
        out, pull_back = jax.vjp(lambda q, kv: f(q, kv, indices), q, kv)
        return out, *pull_back(out)

    return run


def assert_as_plain_call(results, op, operands):
    expected = jax.jit(with_gradients(partial(op, "xla")))(*operands)
    dense.assert_close(results, [np.asarray(x, np.float64) for x in expected], jnp.float16)


@ops
def test_vmap_with_shared_keys_under_checkpoint(implementation, op):
    q, kv, indices = operands_of(3, 4, 9)
    mapped = jax.checkpoint(jax.vmap(partial(op, implementation), (0, None, 0)))
    operands = q, kv[0], indices
    assert_as_plain_call(jax.jit(with_gradients(mapped))(*operands), op, operands)


@modes
@pytest.mark.parametrize(
    ("op", "rows", "needed"),
    [
        (attend, P("batch"), set()),
        (attend, P("batch", "rows"), {"all-reduce"}),
        (attend, P("batch", None, "rows"), {"all-reduce"}),
        (loss, P("batch", "rows"), {"all-reduce"}),
    ],
    ids=["batch", "queries", "heads", "loss"],
)
def test_only_the_gradient_of_replicated_keys_needs_a_collective(
    implementation, mode, op, rows, needed
):
    if jax.device_count() == 1 and (mode == "auto" or not needed):
        pytest.skip("one device has nothing to partition")
    operands, specs = operands_of(2, 8, 9), (rows, P("batch"), P(*rows[:2]))
    f, placed = sharded(mode, partial(op, implementation), operands, specs, rows)
    assert not programs.collectives(f, *placed)
    assert programs.collectives(with_gradients(f), *placed) <= needed
    assert_as_plain_call(jax.jit(with_gradients(f))(*placed), op, operands)


@ops
def test_one_export_serves_all_sizes(implementation, op):
    shapes = export.symbolic_args_specs(operands_of(2, 2, 2), ("b, t, ...", "b, n, _", "b, t, _"))
    f = jax.jit(with_gradients(partial(op, implementation)))
    artifact = export.export(f, disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS)(*shapes)
    assert bool(programs.kernel_targets(artifact.mlir_module())) == (implementation != "xla")
    loaded = export.deserialize(artifact.serialize())
    # Some row has two keys at each size, or the queries' gradient would be rounding noise alone.
    for size in [(1, 3, 4), (3, 7, 40)]:
        assert_as_plain_call(loaded.call(*operands_of(*size)), op, operands_of(*size))
