"""What holds for every op and gradient alike: JAX's strict modes, explicit axes and exports."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jax_dsa
from tests import every_op
from tests.meshes import make_mesh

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
