"""Key sets under JAX's transformations, their memory, and the routes that they take."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

import jax_dsa
from jax_dsa import KeySet, PagedKeys
from jax_dsa._ops.key_sets import reference
from jax_dsa.ffi.calls.attention import BACKWARD
from tests.ops.attention.test_attention import BF16, F32, normal
from tests.support import every_op, meshes, programs

pytestmark = pytest.mark.implementations("xla", "triton")


def attend(q, recent, pool, table, indices, ends, **options):
    sets = [KeySet(recent, starts=ends - 128, ends=ends), KeySet(PagedKeys(pool, table), indices)]
    return jax_dsa.sparse_mla(q, sets, value_dim=min(q.shape[-1], 512), **options)


def operands():
    rng = np.random.default_rng(0)
    integers = (rng.integers(-1, 7, shape, np.int32) for shape in [(2, 3), (2, 4, 5), (2, 4)])
    return *normal(F32, (2, 4, 2, 8), (2, 6, 8), (6, 2, 8)), *integers


def gradients(f):
    return jax.jit(jax.value_and_grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1, 2)))


@pytest.fixture(scope="module")
def expected():
    return gradients(attend)(*operands())


def test_vmap_over_sequences_and_queries(expected):
    def one_query(q, recent, pool, table, indices, end):
        return attend(q[None], recent, pool, table, indices[None], end)[0]

    mapped = jax.vmap(jax.vmap(one_query, (0, None, None, None, 0, 0)), (0, 0, None, 0, 0, 0))
    every_op.assert_same(gradients(jax.checkpoint(mapped))(*operands()), expected)


@pytest.mark.parametrize("mode", ["auto", "shard_map"])
def test_sharded_rows_need_no_collective(mode, expected):
    rows = P("batch", "rows")
    specs = rows, P("batch"), P(), P("batch"), rows, rows
    f, placed = meshes.sharded(mode, attend, operands(), specs, rows)
    assert not programs.collectives(f, *placed)
    every_op.assert_same(gradients(f)(*placed), expected)


def test_forward_mode_agrees_with_reverse_mode(expected):
    *floats, table, indices, ends = operands()
    tangents = normal(F32, *(x.shape for x in floats), seed=1)

    def total(*floats):
        return (attend(*floats, table, indices, ends) ** 2).sum()

    _, slope = jax.jit(partial(jax.jvp, total))(floats, tangents)
    np.testing.assert_allclose(slope, sum(map(np.vdot, expected[1], tangents)), rtol=1e-4)


@pytest.mark.large
@pytest.mark.implementations("xla", "triton", "native")
def test_no_keys_are_copied_or_decoded_whole(implementation):
    """Each mapped sequence has its own table, and all share the dense keys and the pool."""
    recent, pool = (
        jax.eval_shape(partial(jax_dsa.quantize_latents, format="v4"), ShapeDtypeStruct(shape, F32))
        for shape in [(2**18, 512), (2**12, 64, 512)]
    )
    table, indices, ends = (ShapeDtypeStruct(x, "i4") for x in [(4, 99), (4, 1, 512), (4, 1)])
    mapped = jax.vmap(partial(attend, implementation=implementation), (0, None, None, 0, 0, 0))
    step = jax.jit(jax.grad(lambda *xs: mapped(*xs).sum()))
    lowered = step.lower(
        ShapeDtypeStruct((4, 1, 64, 512), BF16), recent, pool, table, indices, ends
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**25  # Each takes over 2**27.


def test_the_reference_gathers_only_as_far_as_the_windows_reach(monkeypatch):
    tiles, gathered = [], reference._gathered

    def counted(keys, rows):
        jax.debug.callback(tiles.append, rows)
        return gathered(keys, rows)

    monkeypatch.setattr(reference, "_gathered", counted)
    q, kv = normal(F32, (2, 1, 4), (50_000, 4))
    window = KeySet(kv, starts=np.array([0, 49_000]), ends=np.array([9, 49_200]))
    jax_dsa.sparse_mla(q, [window], value_dim=4).block_until_ready()
    jax.effects_barrier()
    assert len(tiles) == 2 and sum((rows >= 0).sum() for rows in tiles) == 209


@pytest.mark.parametrize("has_indices", [False, True])
def test_training_v4_reaches_hoppers_backward_kernel(has_indices, caplog):
    pytest.importorskip("jax_triton")  # For the forward pass.

    def total(q, recent, entries, indices):
        ends = jnp.arange(1, 4097)
        sets = [
            KeySet(recent, starts=ends - 128, ends=ends),
            KeySet(entries, indices, 0, ends // 4),
        ]
        return jax_dsa.sparse_mla(q, sets, value_dim=512).sum()

    floats = [ShapeDtypeStruct(x, BF16) for x in [(4096, 64, 512), (4096, 512), (1024, 512)]]
    indices = ShapeDtypeStruct((4096, 512), "i4") if has_indices else None
    with caplog.at_level("DEBUG", "jax_dsa"):
        assert BACKWARD in programs.gpu_targets(jax.grad(total, (0, 1, 2)), *floats, indices)
    routes = [record.route for record in caplog.records if record.op.endswith("backward")]
    assert len(routes) == 3 and all(route.startswith("hopper") for route in routes)


def test_the_kernels_refuse_a_third_set():
    def three(q, kv):
        sets = [KeySet(kv, ends=3)] * 3
        return jax_dsa.sparse_mla(q, sets, value_dim=16, implementation="triton")

    with pytest.raises(ValueError, match="at most 2 key sets, got 3"):
        programs.gpu_targets(three, *normal(BF16, (1, 2, 16), (4, 16)))
