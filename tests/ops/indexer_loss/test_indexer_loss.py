"""The dense and the sparse KL, against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_dsa
from tests.ops.attention.test_attention import normal, ragged_indices, with_gradients
from tests.support import dense, programs
from tests.support.meshes import make_mesh

pytestmark = pytest.mark.implementations("xla", "triton")


def operands_of(queries, keys, dtype, index=(4, 16), attention=(6, 2, 32)):
    heads, groups, channels = attention
    shapes = [(queries, *index), (keys, index[1]), (queries, index[0])]
    shapes += [(queries, heads, channels), (keys, groups, channels)]
    operands = normal(dtype, *((2, *shape) for shape in shapes))
    operands[2] = (operands[2] / np.sqrt(np.prod(index))).astype(dtype)
    return operands


def any_lse(operands):
    """As if each head had also attended elsewhere, and some far more than others."""
    return 4 + 2 * normal(jnp.float32, operands[3].shape[:-1], seed=3)[0]


def ragged_windows(queries, keys):
    rng = np.random.default_rng(0)
    starts = rng.integers(-2, keys // 2, (2, queries))
    ends = rng.integers(0, keys + 9, (2, queries))
    ends[0, 0] = -1
    return {"starts": starts, "ends": ends}


def assert_matches_dense(operands, counts, **options):
    (cotangent,) = normal(jnp.float32, counts.shape[:-1], seed=2)
    loss, gradients = jax.jit(with_gradients(partial(jax_dsa.indexer_loss, **options)))(
        operands, cotangent
    )
    expected = with_gradients(partial(dense.indexer_loss, counts=counts, lse=options.get("lse")))
    expected_loss, expected_gradients = dense.in_float64(expected, operands, cotangent)
    dense.assert_close(
        (loss, gradients[:3]), (expected_loss, expected_gradients[:3]), operands[0].dtype
    )
    assert not any(np.asarray(x).any() for x in gradients[3:]), "the target is detached"
    assert not np.asarray(loss)[counts.sum(-1) == 0].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"memory_budget": 60_000}, {"memory_budget": 12_000}, {"deterministic": True}],
    ids=str,
)
def test_sparse(implementation, options):
    indices = ragged_indices((2, 5), 140, 60)
    assert_matches_dense(
        operands_of(5, 60, jnp.float16),
        dense.counts_of(indices, 60),
        indices=indices,
        implementation=implementation,
        **options,
    )


@pytest.mark.large
@pytest.mark.parametrize("index", [(64, 128), (128, 256)], ids=["the model's", "the largest"])
def test_sparse_at_full_size(implementation, index):
    indices = ragged_indices((2, 9), 300, 200)
    operands = operands_of(9, 200, jnp.bfloat16, index, (128, 1, 576))
    counts = dense.counts_of(indices, 200)
    assert_matches_dense(operands, counts, indices=indices, implementation=implementation)


def test_sparse_with_slots_far_apart_in_weight(implementation):
    """Whole runs of slots name no key, and others hold logits far below the row's best."""
    indices = np.full((2, 3, 520), -1)
    indices[..., 130:250], indices[..., 400:] = np.arange(120), np.arange(120, 240)
    operands = operands_of(3, 240, jnp.float16)
    operands[4][:, :120] *= 8
    counts = dense.counts_of(indices, 240)
    assert_matches_dense(operands, counts, indices=indices, implementation=implementation)


def test_sparse_leaks_nothing_through_padding(implementation):
    operands = operands_of(3, 9, jnp.float16)
    indices = np.array([[[4, -1, 5], [9, 5, 6], [-1, -1, -1]]])
    loss = partial(jax_dsa.indexer_loss, indices=indices, implementation=implementation)
    run = partial(jax.jit(with_gradients(loss)), cotangents=np.ones((2, 3), np.float32))
    expected = jax.device_get(run([x.copy() for x in operands]))
    for keys in (operands[1], operands[4]):
        keys[:, :4] = keys[:, 7:] = np.nan
    jax.tree.map(np.testing.assert_array_equal, run(operands), expected)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.quick
def test_sparse_gives_each_gradient_alone(implementation, operand):
    operands, indices = operands_of(5, 60, jnp.float16), ragged_indices((2, 5), 140, 60)

    def total(*operands):
        return jax_dsa.indexer_loss(*operands, indices, implementation=implementation).sum()

    alone, together = (jax.jit(jax.grad(total, x))(*operands) for x in (operand, (0, 1, 2)))
    dense.assert_close(alone, together[operand], jnp.float16)


def test_sparse_with_lse(implementation):
    operands, indices = operands_of(5, 60, jnp.float16), ragged_indices((2, 5), 140, 60)
    options = {"lse": any_lse(operands), "implementation": implementation}
    assert_matches_dense(operands, dense.counts_of(indices, 60), indices=indices, **options)


@pytest.mark.parametrize(
    ("keys", "has_lse", "options"),
    [
        pytest.param(30, False, {}, marks=pytest.mark.quick),
        (300, True, {"memory_budget": 6_000, "deterministic": True}),
    ],
    ids=str,
)
def test_dense(implementation, keys, has_lse, options):
    dtype = jnp.float32 if implementation == "xla" else jnp.float16
    operands, windows = operands_of(5, keys, dtype, (3, 16)), ragged_windows(5, keys)
    options = options | {"lse": any_lse(operands)} if has_lse else options
    counts = dense.counts_in(**windows, keys=keys)
    assert_matches_dense(operands, counts, **windows, **options, implementation=implementation)


def test_dense_for_queries_that_go_singly():
    operands = operands_of(5, 3000, jnp.float32, (64, 4), (64, 1, 4))
    starts = np.random.default_rng(0).integers(-9, 3000, (2, 5))
    windows = {"starts": starts, "ends": starts + 270}
    counts = dense.counts_in(**windows, keys=3000)
    assert_matches_dense(operands, counts, **windows, memory_budget=2 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("index", "attention", "dtype"),
    [
        ((64, 128), (128, 1, 576), jnp.bfloat16),
        ((32, 128), (32, 8, 128), jnp.bfloat16),
        ((128, 256), (4, 4, 192), jnp.float16),
        ((4, 64), (9, 3, 64), jnp.float16),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"memory_budget": 2**20, "deterministic": True}], ids=str)
@pytest.mark.implementations("triton")
def test_dense_at_full_size(implementation, index, attention, dtype, options):
    operands, windows = operands_of(150, 391, dtype, index, attention), ragged_windows(150, 391)
    counts = dense.counts_in(**windows, keys=391)
    assert_matches_dense(operands, counts, **windows, **options, implementation=implementation)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("heads", "channels", "dtype"),
    [
        (128, 576, jnp.bfloat16),
        (64, 512, jnp.float16),
        (24, 576, jnp.float16),
        (5, 512, jnp.bfloat16),
    ],
)
@pytest.mark.parametrize("has_lse", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.implementations("native")
def test_latents_on_hopper(implementation, heads, channels, dtype, has_lse, is_sparse):
    queries, keys = 75, 2300
    operands = operands_of(queries, keys, dtype, (8, 64), (heads, 1, channels))
    options = {"implementation": implementation} | ({"lse": any_lse(operands)} if has_lse else {})
    if is_sparse:
        indices = ragged_indices((2, queries), 300, keys)
        assert_matches_dense(operands, dense.counts_of(indices, keys), indices=indices, **options)
    else:
        windows = ragged_windows(queries, keys)
        options |= {"memory_budget": 2**20} if has_lse else {}
        assert_matches_dense(operands, dense.counts_in(**windows, keys=keys), **windows, **options)


@pytest.mark.implementations("xla", "triton", "native")
def test_dense_keeps_nan_to_those_who_see_it(implementation):
    operands = operands_of(4, 9, jnp.float16, attention=(2, 1, 512))
    windows = {"starts": np.array([[0, 1, 5, 0]]), "ends": np.array([[4, 4, 8, 0]])}
    loss = partial(jax_dsa.indexer_loss, **windows, implementation=implementation)
    run = partial(jax.jit(with_gradients(loss)), cotangents=np.ones((2, 4), np.float32))
    clean_loss, clean_gradients = jax.device_get(run([x.copy() for x in operands]))
    for i in (0, 2, 3):
        operands[i][:, 3] = np.nan  # A query that sees nothing.
    operands[1][:, [4, 6]] = operands[4][:, [4, 8]] = np.nan
    loss, gradients = jax.device_get(run(operands))
    for got, clean in zip(
        (loss, *gradients[:3:2]), (clean_loss, *clean_gradients[:3:2]), strict=True
    ):
        np.testing.assert_array_equal(got[:, [0, 1, 3]], clean[:, [0, 1, 3]])
        assert np.isnan(got[:, 2]).all()
    np.testing.assert_array_equal(gradients[1][:, :5], clean_gradients[1][:, :5])


@pytest.mark.parametrize("where", [{"indices": np.array([[0, 1]])}, {}], ids=["sparse", "dense"])
def test_lse_weighs_each_head_by_its_share_of_these_keys(implementation, where):
    """The heads favour a key each, but the second gives nearly all its weight to another pool."""
    q = np.zeros((1, 2, 16), np.float16)
    q[0, :, :2] = [[4, 0], [0, 4]]
    keys, weights = np.eye(2, 16, dtype=np.float16), np.ones((1, 2), np.float16)

    def loss(index_keys, lse):
        options = {"lse": lse, "scale": 1.0, "implementation": implementation, **where}
        return jax_dsa.indexer_loss(q, index_keys, weights, q, keys[:, None], **options).sum()

    run = jax.jit(jax.value_and_grad(loss))
    lse = np.log(np.exp([[0, 10]], dtype=np.float32) + np.exp(4) + 1, dtype=np.float32)
    target = np.array([0.9796, 0.0204])
    np.testing.assert_allclose(run(keys, lse)[0], (target * np.log(2 * target)).sum(), rtol=2e-3)
    # With no weight left on these keys, there is nothing to learn.
    assert not any(np.asarray(x).any() for x in run(keys, lse + 1000))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_split_heads_are_summed_and_not_gathered(mode, groups, is_sparse):
    operands = operands_of(8, 20, jnp.float32, attention=(8, groups, 16))
    where = {"indices": ragged_indices((2, 8), 9, 20)} if is_sparse else ragged_windows(8, 20)
    run = with_gradients(partial(jax_dsa.indexer_loss, **where))
    expected = jax.jit(run)(operands, np.ones((2, 8), np.float32))

    mesh, whole, split = make_mesh(mode), P("batch"), P("batch", None, "rows")
    specs = [whole, whole, whole, split, split if groups > 1 else whole], whole
    shardings = jax.tree.map(partial(NamedSharding, mesh), specs)
    arguments = jax.device_put((operands, np.ones((2, 8), np.float32)), shardings)
    with jax.set_mesh(mesh):
        dense.assert_close(jax.jit(run)(*arguments), jax.device_get(expected), jnp.float32)
        assert programs.collectives(run, *arguments) == {"all-reduce"}


@pytest.mark.parametrize("where", [{"indices": np.array([[[0, 3, -1], [5, 1, 2]]])}, {"ends": 4}])
def test_both_modes_match_finite_differences(where):
    *indexer, q, k = operands_of(2, 6, jnp.float32, (2, 4))
    loss = jax.jit(partial(jax_dsa.indexer_loss, q=q, k=k, **where))
    check_grads(loss, indexer, order=1, eps=1e-3, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_memory_is_bounded(is_sparse):
    tokens = 16384
    shapes = [(8, 64), (64,), (8,), (8, 64), (1, 64)]
    types = [jax.ShapeDtypeStruct((tokens, *shape), jnp.float32) for shape in shapes]
    types += [jax.ShapeDtypeStruct((tokens, 1024), jnp.int32)] * is_sparse
    gradient = jax.grad(lambda *x: jax_dsa.indexer_loss(*x).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(*types).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**29  # Half of one [T, N] matrix.


def test_windows_and_indices_exclude_each_other():
    with pytest.raises(ValueError, match="pass them or indices, got both"):
        jax_dsa.indexer_loss(*operands_of(2, 6, jnp.float32), np.zeros((2, 2, 1), int), ends=1)


def test_lse_must_fit_q():
    with pytest.raises(
        ValueError, match=r"lse must have q's 2 queries and 6 heads, got \(2, 6, 2\)"
    ):
        jax_dsa.indexer_loss(*operands_of(2, 6, jnp.float32), lse=np.zeros((2, 6, 2), np.float32))
