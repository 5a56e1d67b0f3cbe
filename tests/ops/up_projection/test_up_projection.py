"""The products around absorbed attention, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.up_projection.api import absorb_queries, expand_values
from tests.ops.attention.test_attention import BF16, F16, F32, normal, with_gradients
from tests.support import dense

pytestmark = pytest.mark.implementations("xla", "triton")


def turned(x, angles, is_interleaved):
    pairs = np.arange(angles.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + len(pairs))
    both = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)[..., None, :]
    return x.at[..., first].set(both.real).at[..., second].set(both.imag)


@pytest.mark.parametrize(
    ("rows", "matrices", "heads", "rank", "nope", "pairs", "value_dim", "is_interleaved", "dtype"),
    [
        ((3, 1), (), 2, 512, 128, 32, 128, True, BF16),
        ((1, 150), (), 3, 160, 192, 32, 256, False, BF16),
        ((2, 70), (2,), 12, 24, 10, 3, 7, True, F16),
        ((5,), (), 1, 20, 8, 17, 12, False, F16),
    ],
)
def test_both_products_follow_the_formulas(
    implementation, rows, matrices, heads, rank, nope, pairs, value_dim, is_interleaved, dtype
):
    (angles,) = normal(F32, (*rows, pairs))
    q, means, up, *cotangents = normal(
        dtype,
        (*rows, heads, nope + 2 * pairs),
        (*rows, heads, rank),
        (*matrices, rank, heads, nope + value_dim),
        (*rows, heads, rank + 2 * pairs),
        (*rows, heads, value_dim),
    )

    def products(q, means, up):
        rotation = Rotation(np.cos(angles), np.sin(angles), is_interleaved)
        absorbed = absorb_queries(q, up, rotation, implementation)
        return [absorbed, expand_values(means, up, value_dim, implementation)]

    def expected(q, means, up):
        fixed = jnp.einsum("...thd,...chd->...thc", q[..., :nope], up[..., :nope])
        absorbed = jnp.concatenate([fixed, turned(q[..., nope:], angles, is_interleaved)], -1)
        return [absorbed, jnp.einsum("...thc,...chv->...thv", means, up[..., nope:])]

    operands = q, means, (up * rank**-0.5).astype(dtype)
    actual = jax.jit(with_gradients(products))(operands, cotangents)
    dense.assert_close(
        actual, dense.in_float64(with_gradients(expected), operands, cotangents), dtype
    )
