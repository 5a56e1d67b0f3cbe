"""Few heads of `sparse_mla` share their neighbours' keys, and it never shows in a result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa.ffi.calls import attention_unions as unions
from tests.ops.attention.test_attention import BF16, F16, assert_mla, normal, with_gradients
from tests.ops.attention.test_shared_keys import selection
from tests.support import dense, programs

mla = partial(jax_dsa.sparse_mla, value_dim=512)


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


@pytest.fixture
def always_shares(monkeypatch):
    monkeypatch.setattr(unions, "_FEWEST_SLOTS", 0)
    monkeypatch.setattr(unions, "_KEY_COST", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


def scratch_of(indices, keys, heads, value=0.0):
    """The unions, their sizes, and whether the forward pass declined them or found them spoilt."""

    def forward(indices):
        q = jnp.zeros((1, len(indices), 1, heads, 512), BF16)
        kv = jnp.full((1, keys, 1, 512), value, BF16)
        call = {"q": q, "keys": kv, "indices": indices[None], "sinks": None}
        return unions._forward(unions._padded(call | {"scale": 0.1, "value_dim": 512}))[1]

    scratch, tasks = np.asarray(jax.jit(forward)(indices)), len(indices) // (64 // heads)
    lists, verdict, sizes = np.split(scratch, [-len(indices) - 64, -len(indices)])
    return lists.view(np.uint32).reshape(tasks, -1), sizes[:tasks], *verdict[2:4]


def assert_right(kind, queries, keys, k, heads, channels, dtype, **options):
    indices = selection(kind, (2, queries), k, keys)
    assert_mla(None, (2, queries), (2, keys), heads, k, dtype, channels, indices=indices, **options)


@on_hopper
@pytest.mark.parametrize(
    "case",
    [
        ("similar", 600, 300, 130, 8, 576, BF16),
        ("similar", 37, 400, 200, 16, 512, F16),
        ("similar", 21, 90, 20, 3, 576, F16),
        ("similar", 19, 200, 64, 20, 512, BF16),
        ("disjoint", 16, 2000, 33, 32, 576, F16),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_any_selection(always_shares, case, deterministic):
    assert_right(*case, deterministic=deterministic)


@on_hopper
@pytest.mark.parametrize(("kind", "deterministic"), [("one repeat", False), ("ragged", True)])
def test_a_repeated_key_counts_each_time(always_shares, kind, deterministic):
    assert_right(kind, 20, 90, 70, 8, 576, F16, deterministic=deterministic)


@on_hopper
@pytest.mark.parametrize(
    ("heads", "keys", "k"), [(8, 100, 70), (16, 8192, 600), (32, 300_000, 1100), (8, 2**21, 1)]
)
def test_the_plan_lists_each_key_once_with_its_owners(always_shares, heads, keys, k):
    rng, members = np.random.default_rng(0), 64 // heads
    pool = np.append(rng.choice(keys - 1, min(2 * k, keys - 1), replace=False), keys - 1)
    indices = np.stack([rng.permutation(pool)[:k] for _ in range(3 * members)]).astype(np.int32)
    indices[rng.random(indices.shape) < 0.1] = keys
    indices[-members:] = -1
    lists, sizes, declined, spoilt = scratch_of(indices, keys, heads)

    assert not declined and not spoilt
    for task, rows in enumerate(indices.reshape(3, members, k)):
        union = np.unique(rows[(rows >= 0) & (rows < keys)])
        owned = np.repeat([np.isin(union, row) for row in rows], heads // 8, 0)
        slots = union + 2**24 * (2 ** np.arange(8) @ owned)
        padding = [2**24 - 1] * (-len(slots) % 64 if len(slots) else 64)
        assert sizes[task] == len(union)
        assert_array_equal(lists[task, : len(slots) + len(padding)], [*slots, *padding])


@on_hopper
@pytest.mark.parametrize(
    ("row", "stride", "pays"),
    [
        (np.arange(64), 1, True),
        (np.arange(64), 64, False),
        (np.arange(64) // 2, 1, False),
        (np.arange(64) * 2**16 % (17 * 2**16) + np.arange(64), 1, False),
    ],
    ids=["overlap", "no overlap", "repeats", "too many windows"],
)
def test_when_sharing_pays(row, stride, pays):
    indices = (row + stride * np.arange(4096)[:, None]).astype(np.int32)
    assert scratch_of(indices, 2**21, 8)[2] != pays


@on_hopper
@pytest.mark.parametrize(("value", "is_spoilt"), [(1.0, False), (1e30, False), (np.inf, True)])
def test_only_a_result_that_is_not_finite_spoils_the_unions(always_shares, value, is_spoilt):
    indices = np.tile(np.arange(64, dtype=np.int32), (16, 1))
    assert scratch_of(indices, 64, 8, value)[2:] == (False, is_spoilt)


@on_hopper
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@pytest.mark.parametrize("poisoned", ["q", "value", "tail", "d_out", "q with no key"])
def test_nothing_leaks_between_neighbours(always_shares, poisoned, poison):
    """Query 5 alone chooses keys 16 to 19, and nobody chooses those after them."""
    is_alone = np.arange(16) == 5
    indices = (np.arange(16)[:, None] + np.arange(4)) % 16
    indices[5] = -1 if poisoned == "q with no key" else np.arange(16, 20)
    q, kv, d_out = normal(F16, (16, 8, 576), (24, 576), (16, 8, 512))
    q[5] = 1  # So an infinite tail gives a logit of -inf, and a finite output.
    run = jax.jit(with_gradients(partial(mla, indices=indices)))

    def results():
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(run((q, kv), d_out))]

    clean = results()
    kv[20:] = np.nan
    places = {"value": kv[17, :9], "tail": kv[17, 512:], "d_out": d_out[5]}
    places.get(poisoned, q[5])[:] = poison
    is_touched = is_alone, is_alone, np.arange(24) // 4 == 4
    for got, expected, touched in zip(results(), clean, is_touched, strict=True):
        dense.assert_close(got[~touched], expected[~touched], F16)


@on_hopper
def test_a_prompt_agrees_with_one_query_a_task_and_repeats_bit_for_bit():
    indices = selection("similar", (2100,), 1024, 20_000)
    *operands, d_out = normal(BF16, (2100, 8, 576), (20_000, 576), (2100, 8, 512))

    def run(**options):
        attend = jax.jit(with_gradients(partial(mla, indices=indices, **options)))
        return [np.asarray(x, np.float64) for x in jax.tree.leaves(attend(operands, d_out))]

    shared, alone = run(), run(memory_budget=1)
    dense.assert_close(shared, alone, BF16)
    assert (shared[0] != alone[0]).any(), "the other order of the keys should show in the last bits"
    jax.tree.map(assert_array_equal, shared[:2], run()[:2])


@pytest.mark.parametrize(
    ("queries", "heads", "options", "shares"),
    [
        (4096, 8, {}, True),
        (4096, 32, {}, True),
        (4096, 33, {}, False),
        (512, 8, {}, False),
        (4097, 8, {}, True),
        (30_001, 32, {}, False),
        (4096, 8, {"memory_budget": 2**24}, False),
    ],
)
def test_which_calls_share(queries, heads, options, shares):
    def total(q, kv, indices):
        return mla(q, kv, indices, **options).astype(jnp.float32).sum()

    types = ((queries, heads, 576), BF16), ((9000, 576), BF16), ((queries, 2048), jnp.int32)
    targets = programs.gpu_targets(
        jax.grad(total, (0, 1)), *(jax.ShapeDtypeStruct(*each) for each in types)
    )
    assert (unions.FORWARD in targets) == (unions.BACKWARD in targets) == shares
