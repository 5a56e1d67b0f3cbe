"""Neighbouring queries share keys, and it never shows in a result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa.kernels.attention import sharing
from jax_dsa.kernels.attention.overlap import sharing_pays
from jax_dsa.kernels.attention.tiling import tiling_of
from tests.ops.attention.test_attention import (
    BF16,
    F16,
    F32,
    assert_matches_dense,
    assert_poison_is_confined,
    normal,
    ragged_indices,
    with_gradients,
)
from tests.support import dense

pytestmark = pytest.mark.implementations("triton")


@pytest.fixture
def on_unions(request, monkeypatch, caplog):
    """Makes small calls take the route and share their keys, and checks that they took it."""
    from jax_dsa.kernels.attention import shared_keys

    monkeypatch.setattr(sharing, "_LEAST_WAVES", 0)
    monkeypatch.setattr(sharing, "_BUDGET_PER_KEY", 0)
    monkeypatch.setattr(
        shared_keys, "sharing_pays", lambda *_: jnp.array(getattr(request, "param", True))
    )
    caplog.set_level("DEBUG", "jax_dsa")
    yield
    lines = (vars(record) for record in caplog.get_records("call"))
    taken = {(line["op"], line["route"]) for line in lines if "route" in line}
    assert ("sparse_attention", "triton_unions") in taken


def selection(kind, rows, k, keys):
    rng = np.random.default_rng(5)
    if kind == "ragged":
        return ragged_indices(rows, k, keys)
    if kind == "disjoint":
        return rng.permutation(keys)[: np.prod(rows) * k].reshape(*rows, k)
    indices = np.argsort(rng.normal(size=keys) + 0.3 * rng.normal(size=(*rows, keys)))[..., :k]
    indices = np.where(
        rng.random(indices.shape) < 0.1, rng.choice([-1, keys], indices.shape), indices
    )
    if kind == "one repeat":
        indices[0, 3, :2] = 7
    return indices


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "k", "heads", "groups", "channels", "budget"),
    [
        ("similar", 70, 300, 40, 8, 2, 32, None),
        ("one repeat", 37, 90, 20, 3, 1, 24, 12_000),
        ("ragged", 33, 50, 70, 2, 2, 16, 1),
        ("disjoint", 16, 5000, 9, 12, 1, 16, None),
        pytest.param("similar", 300, 2500, 600, 8, 2, 128, 1 << 20, marks=pytest.mark.large),
        pytest.param("similar", 90, 400, 100, 24, 2, 256, None, marks=pytest.mark.large),
        pytest.param("ragged", 90, 400, 100, 9, 3, 64, None, marks=pytest.mark.large),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_any_selection(
    implementation,
    on_unions,
    kind,
    queries,
    keys,
    k,
    heads,
    groups,
    channels,
    budget,
    deterministic,
):
    shapes = (2, queries, heads, channels), *[(2, keys, groups, channels)] * 2
    indices = selection(kind, (2, queries), k, keys)
    counts = np.zeros((2, queries, keys + 1), int)
    np.add.at(
        counts,
        (*np.indices(indices.shape)[:2], np.where(indices < 0, keys, indices.clip(max=keys))),
        1,
    )
    options = {"return_lse": True, "memory_budget": budget, "implementation": implementation}
    options["deterministic"] = deterministic
    assert_matches_dense(
        lambda q, k, v, sinks: jax_dsa.sparse_attention(q, k, v, indices, sinks=sinks, **options),
        partial(dense.attention, counts=counts[..., :keys]),
        (
            *normal(F16 if channels < 64 else BF16, *shapes),
            normal(F32, heads)[0] if heads % 3 else None,
        ),
    )


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "d_out"])
def test_nothing_leaks_between_neighbours(implementation, on_unions, poisoned, poison):
    """Query 5 alone chooses keys 16 to 19, and nobody chooses those after them."""
    is_alone = np.arange(16) == 5
    indices = np.where(
        is_alone[:, None], np.arange(16, 20), selection("similar", (16,), 4, 16) % 16
    )
    attend = partial(jax_dsa.sparse_attention, indices=indices, implementation=implementation)
    q, k, v, d_out = normal(F16, (16, 16, 16), (24, 1, 16), (24, 1, 16), (16, 16, 16))
    q[5] = 1  # So an infinite key gives a logit of -inf, and a finite output.
    dirty = assert_poison_is_confined(attend, q, k, v, d_out, is_alone, poisoned, poison)
    assert not all(np.isfinite(x).all() for x in dirty)


@pytest.mark.parametrize("on_unions", [True, False], ids=["shared", "apart"], indirect=True)
def test_a_sink_may_take_all_the_weight(implementation, on_unions):
    indices, options = selection("similar", (16,), 8, 20), {"implementation": implementation}
    assert_matches_dense(
        lambda q, k, v: jax_dsa.sparse_attention(
            q, k, v, indices, sinks=jnp.array([200.0, 0]), return_lse=True, **options
        ),
        partial(dense.attention, sinks=np.array([200.0, 0]), counts=dense.counts_of(indices, 20)),
        normal(F16, (16, 2, 16), (20, 1, 16), (20, 1, 16)),
    )


@pytest.mark.parametrize(
    "indices", [np.tile(np.arange(4), (16, 1)), None], ids=["unions", "windows"]
)
def test_a_scaled_float16_loss_overflows_no_sooner(implementation, monkeypatch, indices):
    monkeypatch.setattr(sharing, "_LEAST_WAVES", 0)
    q, k, v, d_out = normal(F32, (16, 2, 128), (4, 1, 128), (4, 1, 128), (16, 2, 128))
    *operands, d_out = (x.astype(F16) for x in (0.3 * q, 0.3 * k, 4 * v, 4096 * d_out))

    def gradients(name):
        attend = partial(jax_dsa.sparse_attention, indices=indices, ends=4, implementation=name)
        return jax.jit(with_gradients(attend))(operands, d_out)[1]

    expected = jax.tree.map(np.float64, gradients("xla"))
    assert all(np.isfinite(x).all() for x in expected)
    dense.assert_close(gradients(implementation), expected, F16)


@pytest.mark.gpu
@pytest.mark.implementations("triton", "native")
def test_outputs_and_the_queries_gradient_repeat_bit_for_bit(implementation):
    indices = selection("one repeat", (2, 2200), 300, 3000)
    *operands, d_out = normal(BF16, (2, 2200, 8, 128), *[(2, 3000, 2, 128)] * 2, (2, 2200, 8, 128))
    attend = partial(jax_dsa.sparse_attention, indices=indices, implementation=implementation)
    run = jax.jit(with_gradients(attend))
    first, *others = (jax.tree.leaves(run(operands, d_out))[:2] for _ in range(5))
    for other in others:
        jax.tree.map(assert_array_equal, first, other)


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [("similar", 900, True), ("disjoint", 30_000, False), ("ragged", 200, False)],
)
def test_sharing_pays_when_neighbours_overlap_and_nothing_repeats(kind, keys, expected):
    tiling = tiling_of("unions", jax.ShapeDtypeStruct((2, 50, 8, 4, 128), BF16), 128)
    assert sharing_pays(jnp.asarray(selection(kind, (2, 50), 300, keys)), keys, tiling) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "keys"), [("similar", 3000), ("disjoint", 140_000)])
def test_a_prompt_takes_the_route_both_ways(kind, keys, caplog):
    indices = selection(kind, (1600,), 80, keys)
    *operands, d_out = normal(BF16, (1600, 16, 64), *[(keys, 4, 64)] * 2, (1600, 16, 64))

    def run(implementation):
        attend = partial(jax_dsa.sparse_attention, indices=indices, implementation=implementation)
        return jax.jit(with_gradients(attend))(operands, d_out)

    with caplog.at_level("DEBUG", "jax_dsa"):
        actual = run("triton")
    assert caplog.text.count("route triton_unions") == 2
    dense.assert_close(actual, jax.tree.map(lambda x: np.asarray(x, np.float64), run("xla")), BF16)
