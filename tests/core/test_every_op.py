"""What holds for every op and gradient alike: strict modes, explicit axes, exports, eager calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_dsa
from jax_dsa import Candidates, PagedKeys
from tests.support import every_op
from tests.support.meshes import make_mesh, sharded

calls = pytest.mark.parametrize("name", every_op.CALLS)


@calls
@pytest.mark.parametrize("has_x64", [False, True])
def test_no_implicit_promotion(name, has_x64):
    run, axes = every_op.call(name)
    operands = every_op.operands(axes, jnp.bfloat16)
    expected = jax.eval_shape(run, operands)
    strict = jax.numpy_dtype_promotion("strict")
    with strict, jax.numpy_rank_promotion("raise"), jax.enable_x64(has_x64):
        assert jax.jit(run).lower(operands).out_info == expected


@calls
def test_any_axis_of_any_operand_may_be_explicitly_sharded(name):
    run, axes = every_op.call(name)
    operands = every_op.operands(axes)
    expected = jax.jit(run)(operands)

    def placed(mesh_axes, only=axes):
        specs = {key: P(*map(mesh_axes.get, axes[key])) if key in only else P() for key in axes}
        return jax.device_put(operands, specs)

    with jax.set_mesh(make_mesh("explicit")):
        rows, columns = {"b": "batch", "t": "rows"}, {"n": "rows", "p": "rows", "8": "rows"}
        for mesh_axes in (rows, columns):
            every_op.assert_same(jax.jit(run)(placed(mesh_axes)), expected)
        for key in axes:
            jax.jit(run).lower(placed(rows, [key]))


def test_checked_windows_need_no_implicit_promotion():
    scores, ends = jnp.zeros((2, 3, 5)).at[1, 2, 0].set(jnp.nan), jnp.ones((2, 3), int)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match=r"row \[1, 2\]"):
        jax_dsa.top_k(scores, 2, ends=ends, check=True)


@pytest.mark.parametrize("name", ["top_k", "gate"])
def test_gradients_of_sharded_rows_need_no_jit(name):
    run, axes = every_op.call(name)
    operands = every_op.operands(axes)
    expected = jax.jit(run)(operands)
    with jax.set_mesh(make_mesh("explicit")):
        every_op.assert_same(run(jax.device_put(operands, P("batch"))), expected)


@calls
@pytest.mark.quick
def test_a_symbolic_export_runs(name):
    run, axes = every_op.call(name)
    operands = every_op.operands(axes)
    sizes = dict(zip(every_op.SIZES, jax.export.symbolic_shape("b, t, n, p"), strict=True))
    shapes = {
        key: jax.ShapeDtypeStruct(every_op.shape(axes[key], sizes), x.dtype)
        for key, x in operands.items()
    }
    exported = jax.export.export(jax.jit(run))(shapes)
    every_op.assert_same(exported.call(operands), jax.jit(run)(operands))


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles during a test."""
    names = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


def assert_compiles_once(compilations, run, axes):
    run(every_op.operands(axes))
    compilations.clear()
    run(every_op.operands(axes, seed=1))
    assert compilations == []


def test_compilations_are_seen(compilations):
    jax.jit(lambda x: x + 1)(np.float32(0))
    assert len(compilations) == 1


@calls
def test_a_second_eager_call_compiles_nothing(compilations, name):
    assert_compiles_once(compilations, *every_op.call(name))


@pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)
@pytest.mark.parametrize("format", ["plain", "fp8", "fp4"])
def test_a_second_eager_step_compiles_nothing(compilations, implementation, format):
    encode = {"plain": jnp.asarray, "fp8": jax_dsa.quantize_fp8, "fp4": jax_dsa.quantize_fp4}[
        format
    ]

    def step(iq, keys, w, pool, new, slots, table, chosen, ends):
        pool = jax_dsa.write_keys(encode(pool), encode(new), slots.astype(np.int64))
        starts = (slots % 3).astype(np.uint8)
        options = {"starts": starts, "ends": ends + 3, "implementation": implementation}
        for each in (encode(keys), PagedKeys(pool, table)):
            operands = encode(iq), each, w
            select = partial(jax_dsa.indexer_top_k, *operands, 3, offsets=-starts, **options)
            candidates = jax_dsa.indexer_candidates(*operands, 2, origins=starts, **options)
            select(candidates=candidates)
            select(candidates=Candidates(chosen, 2))
            best, _ = select(check=True)
        jax_dsa.top_k(best, 2, check=True, **options)
        if format != "plain":
            pool.dequantize(jnp.bfloat16)

    names = ["iq", "keys", "w", "pool", "new", "slots", "table", "chosen", "ends"]
    axes = {name: (every_op.FLOATS | every_op.INTEGERS)[name].split() for name in names}
    assert_compiles_once(compilations, lambda operands: step(**operands), axes)


def test_a_second_eager_vmap_compiles_nothing(compilations):
    def merged(q, kv, chosen, pool):
        jax_dsa.indexer_scores(q, PagedKeys(pool, chosen[0]), q[..., 0], ends=5)
        out, lse = jax_dsa.sparse_mla(q, kv, chosen, value_dim=8, return_lse=True)
        jax_dsa.merge_attention(out, lse, axis_name="parts")

    def run(operands):
        jax.vmap(merged, axis_name="parts")(**operands)

    _, axes = every_op.call("mla")
    del axes["sinks"]
    assert_compiles_once(compilations, run, axes | {"pool": ["b", "p", "4", "16"]})


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_unsigned_padding_stays_padding_in_a_merge(dtype):
    def merge(scores, indices):
        return jax_dsa.merge_top_k(scores[0], indices[0], axis_name="batch")[1]

    scores, indices = np.float32([[1, -np.inf], [-np.inf] * 2]), np.array([[5, -1], [-1, -1]])
    merge, placed = sharded(
        "shard_map", merge, (scores, indices.astype(dtype)), (P("batch"),) * 2, P()
    )
    assert jax.jit(merge)(*placed).tolist() == [5, -1]
