"""With `deterministic=True`, the order in which queries add to a key never shows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_dsa
from jax_dsa._formats import exact_sums
from tests.ops.attention.test_attention import BF16, F16, F32, assert_mla, normal, with_gradients
from tests.ops.attention.test_shared_keys import selection
from tests.support import dense

pytestmark = pytest.mark.implementations("xla", "triton", "native")


@pytest.mark.quick
def test_totals_need_no_float64_from_jax():
    values = np.array([[1 + 2**-30, -3e20, np.nan, -np.inf]])
    assert_array_equal(jax.jit(exact_sums.totals)(values.view(np.float32)), values.astype(F32))


@pytest.mark.large
def test_one_export_serves_all_sizes(implementation):
    def gradient(q, kv, indices):
        options = {"value_dim": 512, "deterministic": True, "implementation": implementation}
        return jax.grad(lambda kv: jax_dsa.sparse_mla(q, kv, indices, **options).sum())(kv)

    indices = selection("similar", (2, 7), 9, 40).astype(np.int32)
    operands = *normal(F16, (2, 7, 4, 512), (2, 40, 512)), indices
    shapes = jax.export.symbolic_args_specs(operands, ("b, t, ...", "b, n, _", "b, t, _"))
    exporting = jax.export.export(jax.jit(gradient), disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS)
    expected = np.float64(jax.jit(gradient)(*operands))
    dense.assert_close(exporting(*shapes).call(*operands), expected, F16)


def test_totals_take_symbolic_shapes():
    values = np.random.default_rng(0).normal(size=(3, 5))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 10"), F32)
    exported = jax.export.export(jax.jit(exact_sums.totals))(shape)
    assert_array_equal(exported.call(values.view(np.float32)), values.astype(F32))


@pytest.mark.parametrize("size", [1e-30, 1, 1e12])
@pytest.mark.parametrize("seed", range(3))
def test_no_sum_of_rounded_terms_rounds(seed, size):
    """All the queries name one key, and their terms span 25 orders of magnitude."""
    rng, queries = np.random.default_rng(seed), 3000
    d_out = (size * 10 ** rng.uniform(-25, 0, (1, queries, 1, 1, 8))).astype(np.float32)
    d_out[:, ::2] = size
    rounder = exact_sums.rounders(
        q=jnp.zeros_like(d_out),
        keys=jnp.ones((1, 1, 1, 8)),
        values=None,
        indices=jnp.zeros((1, queries, 1), jnp.int32),
        d_out=d_out,
        d_common=jnp.zeros(d_out.shape[:-1]),
        scale=1.0,
        memory_budget=30_000,
    )["d_keys"].item()
    terms = d_out.reshape(queries, 8)
    rounded = (terms + np.float32(rounder) - np.float32(rounder)).astype(np.float64)
    assert_array_equal(rounded.cumsum(0)[-1], rng.permutation(rounded).cumsum(0)[-1])
    assert_allclose(rounded, terms, 3e-7, size * 1e-11)


@pytest.mark.large
@pytest.mark.parametrize(
    ("queries", "heads", "k", "channels", "dtype"),
    [(70, 128, 200, 576, BF16), (150, 64, 130, 512, F16), (9, 3, 65, 576, F16)],
)
def test_the_models_latents(implementation, queries, heads, k, channels, dtype):
    assert_mla(
        implementation, (2, queries), (2, 150), heads, k, dtype, channels, deterministic=True
    )


@pytest.mark.parametrize("other", [1e12, np.nan, np.inf])
def test_a_key_depends_only_on_those_who_name_it(implementation, other):
    """Two sequences share a row. The second's gradients are small, whatever the first's are."""
    indices = np.arange(4) + 4 * (np.arange(6)[:, None] // 3)
    q, kv, d_out = normal(BF16, (6, 2, 512), (8, 512), (6, 2, 512))
    d_out = (d_out * 1e-12).astype(BF16)
    attend = partial(jax_dsa.sparse_mla, indices=indices, value_dim=512, deterministic=True)
    run = jax.jit(with_gradients(partial(attend, implementation=implementation)))
    clean = np.asarray(run((q, kv), d_out)[1][1], np.float32)
    d_out[0] = other
    dirty = np.asarray(run((q, kv), d_out)[1][1], np.float32)
    assert_array_equal(dirty[4:], clean[4:])
    assert clean.all() and np.isfinite(dirty[:4]).all() == np.isfinite(other)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "groups"), [(8, None), (64, None), (128, None), (8, 2), (32, 1)])
def test_a_prompt_repeats_bit_for_bit_and_agrees_with_the_default(heads, groups):
    indices = selection("similar", (2200,), 1024, 3000)
    if groups:
        *operands, d_out = normal(
            F16, (2200, heads, 64), *[(3000, groups, 64)] * 2, (2200, heads, 64)
        )
        attend = partial(jax_dsa.sparse_attention, indices=indices)
    else:
        *operands, d_out = normal(F16, (2200, heads, 512), (3000, 512), (2200, heads, 512))
        attend = partial(jax_dsa.sparse_mla, indices=indices, value_dim=512)
    operands, d_out = jax.device_put((operands, d_out))
    exact = jax.jit(with_gradients(partial(attend, deterministic=True)))
    first, *others = (jax.device_get(exact(operands, d_out)[1][1:]) for _ in range(4))
    for other in others:
        jax.tree.map(assert_array_equal, first, other)
    default = jax.jit(with_gradients(attend))(operands, d_out)[1][1:]
    dense.assert_close(default, jax.tree.map(np.float64, first), F16)
