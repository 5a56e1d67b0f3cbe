"""Sparse attention and its gradients, on every implementation."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compute_on import compute_on
from numpy.testing import assert_allclose, assert_array_equal

import jax_dsa
from tests.support import dense, programs

pytestmark = pytest.mark.implementations("xla", "triton")
with_native = pytest.mark.implementations("xla", "triton", "native")
on_reference = pytest.mark.implementations("xla")

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def normal(dtype, *shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def ragged_indices(rows, k, keys):
    """Repeats, padding of every kind anywhere, trailing padding, and a last row with no key."""
    rng = np.random.default_rng(1)
    indices = rng.integers(0, keys, (*rows, k))
    padding = rng.choice([-1, -(2**31), keys, 2**31 - 1], indices.shape)
    is_padding = rng.random(indices.shape) < 0.3 * rng.integers(0, 2, (*rows, 1))
    is_padding |= np.arange(k) >= rng.integers(1, 2 * k + 1, (*rows, 1))
    is_padding.reshape(-1, k)[-1] = True
    return np.where(is_padding, padding, indices).astype(np.int32)


def with_gradients(attend):
    """Returns the results, and the gradients of every operand through both of them."""

    def run(operands, cotangents):
        results, pull_back = jax.vjp(attend, *operands)
        return results, pull_back(cotangents)

    return run


def assert_matches_dense(attend, expected, operands):
    shapes = [x.shape for x in jax.eval_shape(attend, *operands)]
    dtype = operands[0].dtype
    cotangents = *normal(dtype, shapes[0], seed=2), *normal(F32, shapes[1], seed=3)
    actual = jax.jit(with_gradients(attend))(operands, cotangents)
    dense.assert_close(
        actual, dense.in_float64(with_gradients(expected), operands, cotangents), dtype
    )


def assert_poison_is_confined(attend, q, k, v, d_out, is_alone, poisoned, poison):
    """Of 24 keys, the query that `is_alone` has 16 to 19 to itself, and none has the later ones.

    It returns the poisoned output and gradients.
    """
    run = jax.jit(with_gradients(attend))
    arrays = {"q": q, "k": k, "v": v, "d_out": d_out}

    def results():
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(run([q, k, v], d_out))]

    clean = results()
    k[20:] = v[20:] = np.nan
    arrays[poisoned][is_alone if poisoned in ("q", "d_out") else 17] = poison
    dirty = results()
    is_touched = [is_alone, is_alone, *[np.arange(24) // 4 == 4] * 2]
    for got, expected, touched in zip(dirty, clean, is_touched, strict=True):
        dense.assert_close(got[~touched], expected[~touched], F16)
    return dirty


def assert_mla(
    implementation,
    rows,
    keys,
    heads,
    k,
    dtype,
    channels=576,
    value_dim=512,
    indices=None,
    **options,
):
    q, kv = normal(dtype, (*rows, heads, channels), (*keys, channels))
    indices = ragged_indices(rows, k, keys[-1]) if indices is None else indices
    options |= {"value_dim": value_dim, "return_lse": True, "implementation": implementation}

    def expected(q, kv, sinks):
        kv, counts = kv[..., None, :], dense.counts_of(indices, keys[-1])
        return dense.attention(q, kv, kv[..., :value_dim], sinks, counts=counts)

    assert_matches_dense(
        lambda q, kv, sinks: jax_dsa.sparse_mla(q, kv, indices, sinks=sinks, **options),
        expected,
        (q, kv, normal(F32, heads)[0] + 2 if heads % 3 else None),
    )


@with_native
@pytest.mark.large
@pytest.mark.parametrize(
    ("queries", "heads", "k", "channels", "dtype"),
    [
        (70, 128, 200, 576, BF16),
        (150, 64, 256, 576, F16),
        (3, 100, 700, 512, F16),
        (140, 3, 65, 512, BF16),
        (2, 1, 1, 576, BF16),
    ],
)
def test_the_models_latents(implementation, queries, heads, k, channels, dtype):
    assert_mla(implementation, (2, queries), (2, 150), heads, k, dtype, channels)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("queries", "heads", "k"),
    [(1, 20, 4200), (1, 128, 2048), (2, 64, 800), (4, 17, 450), (9, 33, 130), (30, 40, 500)],
)
def test_few_queries_split_their_slots_and_heads(queries, heads, k):
    assert_mla("native", (2, queries), (2, 150), heads, k, BF16)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "channels"), [(BF16, 512), (F16, 576)])
@pytest.mark.parametrize(
    ("queries", "heads", "k"),
    [(3, 70, 64), (30, 50, 100), (1, 5, 300), (8, 64, 512)],
    ids=["one tile", "two tiles", "parts of one tile", "parts of two tiles"],
)
def test_short_rows(queries, heads, k, dtype, channels):
    assert_mla("native", (2, queries), (2, 150), heads, k, dtype, channels)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("heads", [4, 65])
def test_blocks_keep_pace_over_more_keys_than_the_cache_holds(heads):
    indices = ragged_indices((280,), 130, 20_000)
    operands = *normal(F16, (280, heads, 576), (20_000, 576)), indices
    actual, expected = (mla_with_gradients(name, *operands) for name in ("native", "xla"))
    dense.assert_close(actual, expected, F16)


@pytest.mark.gpu
@pytest.mark.hopper
def test_backward_passes_may_overlap(monkeypatch):
    """They share the counter that keeps blocks in step, which must change no result."""
    q, kv = normal(F16, (2, 600, 64, 576), (2, 20_000, 576))
    calls = [(q[i], kv[i], ragged_indices((600,), 512 + 64 * i, 20_000)) for i in range(2)]
    ffi_call, streams = jax.ffi.ffi_call, itertools.count(1)

    def gradients(q, kv, indices):
        attend = partial(jax_dsa.sparse_mla, value_dim=512, implementation="native")
        return jax.grad(lambda *x: attend(*x, indices).astype(F32).sum(), (0, 1))(q, kv)

    def on_its_own_stream(target, types):
        if target != "jax_dsa_sparse_mla_backward_v1":
            return ffi_call(target, types)
        place = partial(
            compute_on,
            compute_type=f"gpu_stream:{next(streams)}",
            out_memory_spaces=jax.memory.Space.Device,
        )
        return lambda *x, **options: place(partial(ffi_call(target, types), **options))(*x)

    expected = [jax.jit(gradients)(*call) for call in calls]
    monkeypatch.setattr(jax.ffi, "ffi_call", on_its_own_stream)
    both = jax.jit(lambda calls: [gradients(*call) for call in calls])
    both = both.lower(calls).compile({"xla_gpu_experimental_stream_annotation": True})
    assert len(set(re.findall(r'_xla_stream_annotation="(\d)"', both.as_text()))) == 2
    for _ in range(10):
        for (d_q, d_kv), alone in zip(both(calls), expected, strict=True):
            assert_array_equal(d_q, alone[0])
            dense.assert_close(d_kv, alone[1], F16)


@pytest.mark.parametrize(("channels", "value_dim"), [(48, 32), (40, 40), (24, 5)])
def test_other_latents(implementation, channels, value_dim):
    assert_mla(implementation, (5,), (90,), 4, 130, F16, channels, value_dim)


@pytest.mark.large
def test_the_largest_latent(implementation):
    assert_mla(implementation, (3,), (90,), 64, 130, F16, 1024, 512)


@pytest.mark.parametrize(
    ("heads", "groups", "channels", "value_dim", "dtype"),
    [(8, 2, 64, 64, F16), (3, 3, 128, 128, F16), (20, 1, 96, 32, F16)],
)
def test_grouped_heads(implementation, heads, groups, channels, value_dim, dtype):
    shapes = (2, 3, heads, channels), (2, 50, groups, channels), (1, 50, groups, value_dim)
    indices = ragged_indices((2, 3), 70, 50)
    options = {"scale": 0.1, "return_lse": True, "implementation": implementation}
    assert_matches_dense(
        lambda q, k, v, sinks: jax_dsa.sparse_attention(q, k, v, indices, sinks=sinks, **options),
        partial(dense.attention, counts=dense.counts_of(indices, 50), scale=0.1),
        (*normal(dtype, *shapes), *normal(F32, heads)),
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_chunks_and_shared_keys(implementation, deterministic):
    options = {"memory_budget": 30_000, "deterministic": deterministic}
    assert_mla(implementation, (3, 7), (1, 20), 2, 9, F16, 32, 16, **options)


@on_reference
@pytest.mark.quick
def test_float32(implementation):
    assert_mla(implementation, (2, 5), (2, 20), 4, 9, F32, 32, 16)


@on_reference
def test_both_modes_match_finite_differences(implementation):
    from jax.test_util import check_grads

    def attend(q, k, v, sinks):
        indices = np.array([[0, 2, -1, 2], [4, 1, 3, 0]])
        return jax_dsa.sparse_attention(q, k, v, indices, sinks=sinks, return_lse=True)

    operands = normal(F32, (2, 4, 8), (5, 2, 8), (5, 2, 3), 4)
    check_grads(jax.jit(attend), operands, order=1, eps=1e-2, atol=2e-3, rtol=2e-3)


def mla_with_gradients(implementation, q, kv, indices, **options):
    attend = partial(jax_dsa.sparse_mla, value_dim=512, implementation=implementation, **options)

    @jax.jit
    def run(q, kv, indices):
        out, pull_back = jax.vjp(lambda q, kv: attend(q, kv, indices), q, kv)
        return out, *pull_back(jnp.ones_like(out))

    return [np.asarray(x, np.float32) for x in run(q, kv, indices)]


@with_native
def test_nothing_leaks_through_padding(implementation):
    kv = np.full((12, 512), np.nan, F16)
    kv[5] = 3
    indices = np.array([[5, -1, -1, 12]], np.int32)
    out, d_q, d_kv = mla_with_gradients(implementation, np.zeros((1, 2, 512), F16), kv, indices)
    assert_array_equal(out, 3)
    assert_allclose(d_q, 0, atol=1e-3)
    assert_array_equal(d_kv, np.where(np.arange(12) == 5, 2, 0)[:, None].repeat(512, 1))


@with_native
def test_a_row_with_no_key_adds_nothing(implementation):
    q, kv = normal(F16, (2, 2, 512), (4, 512))
    q[0], indices = 9 * kv[0], np.array([[-1, -1], [0, 3]], np.int32)  # A logit of about 200.
    out, d_q, d_kv = mla_with_gradients(implementation, q, kv, indices)
    assert not out[0].any() and not d_q[0].any() and d_kv.any()
    assert_array_equal(d_kv, mla_with_gradients(implementation, 0 * q + q[1], kv, indices)[2])


def test_reads_a_paged_pool(implementation):
    slots = jax_dsa.physical_slots(np.array([[1, -1, 5]]), np.array([2, -1]), 4)
    assert_array_equal(slots, [[9, -1, -1]])
    pool = np.zeros((3, 4, 16), F16)
    pool[0, 0], pool[2, 1] = 100, 7
    options = {"value_dim": 16, "implementation": implementation}
    assert_array_equal(jax_dsa.sparse_mla(pool[:1], pool.reshape(12, 16), slots, **options), 7)


@with_native
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65536,), (700, 100)], ids=str)
def test_more_rows_than_a_grid_axis_holds(implementation, shape):
    kv = np.arange(1, 9).astype(BF16)[:, None].repeat(512, 1)
    indices = np.arange(np.prod(shape), dtype=np.int32).reshape(*shape, 1) % 8

    def attend(indices):
        q = jnp.ones((len(indices), 1, 512), BF16)
        out = jax_dsa.sparse_mla(q, kv, indices, value_dim=512, implementation=implementation)
        return out[..., -1].astype(F32)

    assert_array_equal(jax.jit(jax.vmap(attend) if shape[1:] else attend)(indices), indices + 1)


@with_native
@pytest.mark.gpu
def test_keys_beyond_four_gigabytes(implementation):
    slots = np.array([[0], [2**21], [2**22]], np.int32)

    @jax.jit
    def attend(slots):
        kv = (
            jnp.zeros((2**22 + 1, 512), BF16)
            .at[slots[:, 0]]
            .set(jnp.arange(1, 4, dtype=BF16)[:, None])
        )
        q = jnp.ones((3, 1, 512), BF16)
        return jax_dsa.sparse_mla(q, kv, slots, value_dim=512, implementation=implementation)

    assert_array_equal(np.asarray(attend(slots), np.float32)[:, 0, 0], [1, 2, 3])


@pytest.mark.gpu
def test_which_results_repeat_bit_for_bit():
    operands = *normal(BF16, (200, 64, 576), (300, 576)), ragged_indices((200,), 256, 300)
    for deterministic, repeating in [(False, 2), (True, 3)]:
        first, second = (
            mla_with_gradients(None, *operands, deterministic=deterministic) for _ in range(2)
        )
        jax.tree.map(assert_array_equal, first[:repeating], second[:repeating])


def test_the_models_shapes_take_the_cuda_kernels_both_ways():
    def total(q, kv):
        return jax_dsa.sparse_mla(q, kv, np.zeros((2, 4), np.int32), value_dim=512).sum()

    targets = programs.gpu_targets(jax.grad(total, (0, 1)), *normal(BF16, (2, 64, 576), (9, 576)))
    assert targets == {"jax_dsa_sparse_mla_v1", "jax_dsa_sparse_mla_backward_v1"}


@pytest.mark.parametrize(("queries", "keys", "k"), [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_empty_shapes(implementation, queries, keys, k):
    q, kv = normal(F16, (queries, 2, 512), (keys, 512))
    results = mla_with_gradients(implementation, q, kv, np.zeros((queries, k), np.int32))
    assert [x.shape for x in results] == [q.shape, q.shape, kv.shape]
    assert not any(x.any() for x in results)


@with_native
@pytest.mark.large
def test_neither_direction_holds_all_the_gathered_keys(implementation):
    def total(q, kv, indices):
        out = jax_dsa.sparse_mla(q, kv, indices, value_dim=512, implementation=implementation)
        return out.astype(F32).sum()

    types = [((4096, 8, 576), BF16), ((32768, 576), BF16), ((4096, 2048), jnp.int32)]
    lowered = jax.jit(jax.grad(total, (0, 1))).lower(*(jax.ShapeDtypeStruct(*t) for t in types))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**30  # They take 9 GiB.


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kv": np.zeros((4, 9), F32)}, ValueError, "kv must have q's 8 channels"),
        ({"kv": np.zeros((4, 8), F16)}, TypeError, "kv must be float32, as q is"),
        ({"kv": jax_dsa.Quantized(None, None)}, TypeError, r"pass kv\.dequantize\(\)"),
        ({"indices": np.zeros((2, 2), np.int32)}, ValueError, "a row for q's 3 queries"),
        ({"indices": np.zeros((3, 2), F32)}, TypeError, "indices must hold integers"),
        ({"value_dim": 9}, ValueError, "value_dim must be at most kv's 8"),
        ({"sinks": np.zeros(3, F32)}, ValueError, r"sinks must have shape \(2,\)"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q, kv = normal(F32, (3, 2, 8), (4, 8))
    good = {"q": q, "kv": kv, "indices": np.zeros((3, 2), np.int32), "value_dim": 8}
    with pytest.raises(error, match=message):
        jax_dsa.sparse_mla(**good | change)
