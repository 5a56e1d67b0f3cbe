"""`sparse_mla` over quantized keys and over several sets, on every implementation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import KeySet, PagedKeys
from tests.ops.attention.test_attention import (
    BF16,
    F16,
    F32,
    assert_matches_dense,
    normal,
    on_reference,
    ragged_indices,
    with_native,
)
from tests.support import dense, latents

pytestmark = pytest.mark.implementations("xla", "triton")

PAGES, PAGE_SIZE, POSITIONS = 8, 32, 160
TABLE = np.array([[4, 0, -1, 2, 2], [4, PAGES, 1, 2**31 - 1, 7]], np.int32)
IS_PRESENT = (TABLE >= 0) & (TABLE < PAGES)
SLOTS = np.where(IS_PRESENT, TABLE, 0).repeat(PAGE_SIZE, 1) * PAGE_SIZE
SLOTS += np.arange(POSITIONS) % PAGE_SIZE


class Example:
    """A set such as "v4 paged window". The keys that no query names hold NaN.

    Its last query sees nothing. "foreign" scales are no powers of two, and "shared" keys have no
    batch axis.
    """

    def __init__(self, description, rows, channels, dtype, seed):
        words, rng = description.split(), np.random.default_rng(seed)
        self.is_paged, self.counts, self.chosen = "paged" in words, 1, {}
        if "window" in words:
            starts = rng.integers(-20, POSITIONS - 30, rows)
            ends = starts + rng.integers(1, POSITIONS, rows)
            starts[0, 0], ends[0, 0], ends[-1, -1] = -(2**31), 2**31 - 1, starts[-1, -1] - 1
            self.chosen |= {"starts": starts, "ends": ends}
            self.counts *= dense.counts_in(starts, ends, POSITIONS)
        if "indices" in words:
            self.chosen["indices"] = ragged_indices(rows, 150, POSITIONS)
            self.counts *= dense.counts_of(self.chosen["indices"], POSITIONS)

        if self.is_paged:
            shape, self.slots = (PAGES, PAGE_SIZE), SLOTS
            self.counts *= IS_PRESENT.repeat(PAGE_SIZE, 1)[:, None]
        else:
            shape = (POSITIONS,) if "shared" in words else (2, POSITIONS)
            self.slots = np.resize(np.arange(np.prod(shape)), (2, POSITIONS))
        is_named = np.isin(np.arange(np.prod(shape)), self.slots[self.counts.any(1)])
        self.is_named = is_named.reshape(*shape, 1)
        (self.floats,) = normal(dtype, (*shape, channels), seed=seed)
        is_quantized = words[0] in latents.FORMATS
        self.bytes = is_quantized and latents.pack(self.floats, words[0], "foreign" not in words)

    def key_set(self, floats):
        if self.bytes:
            kv = jax.tree.map(lambda x: np.where(self.is_named, x, np.uint8(255)), self.bytes)
        else:
            kv = floats + np.where(self.is_named, 0, np.nan).astype(floats.dtype)
        return KeySet(PagedKeys(kv, TABLE) if self.is_paged else kv, **self.chosen)

    def sequences(self, floats):
        keys = latents.unpack(self.bytes) if self.bytes else floats
        return keys.reshape(-1, keys.shape[-1])[self.slots]


def assert_sets(
    descriptions, dtype, *, queries=3, heads=3, channels=512, value_dim=512, sinks=True, **options
):
    sets = [Example(x, (2, queries), channels, dtype, seed) for seed, x in enumerate(descriptions)]

    def attend(q, sinks, floats):
        kv = [each.key_set(x) for each, x in zip(sets, floats, strict=True)]
        return jax_dsa.sparse_mla(
            q, kv, value_dim=value_dim, sinks=sinks, return_lse=True, **options
        )

    def expected(q, sinks, floats):
        parts = [each.sequences(x) for each, x in zip(sets, floats, strict=True)]
        kv, counts = jnp.concatenate(parts, 1)[:, :, None], np.dstack([x.counts for x in sets])
        return dense.attention(q, kv, kv[..., :value_dim], sinks, counts=counts)

    (q,) = normal(dtype, (2, queries, heads, channels), seed=9)
    sinks = 4 + normal(F32, (heads,))[0] if sinks else None
    assert_matches_dense(attend, expected, [q, sinks, [each.floats for each in sets]])


QUANTIZED = [
    ["v4 paged window", "v4 paged indices"],
    ["v4.1 window", "v4.1_fp4 paged indices window"],
    ["v3.2 foreign paged indices"],
]
PLAIN = [["window", "indices"], ["window", "paged window"]]
WIDE = [*QUANTIZED, *PLAIN, ["window", "v3.2_no_rope foreign shared indices"]]


def channels_for(descriptions):
    return 576 if descriptions[0].startswith("v3.2 ") else 512


@with_native
@pytest.mark.parametrize(
    "descriptions",
    [pytest.param(QUANTIZED[0], marks=pytest.mark.quick), *QUANTIZED[1:]],
    ids=", ".join,
)
def test_quantized_sets(implementation, descriptions):
    channels = channels_for(descriptions)
    assert_sets(descriptions, BF16, channels=channels, implementation=implementation)


@with_native
@pytest.mark.gpu
@pytest.mark.parametrize("descriptions", WIDE, ids=", ".join)
@pytest.mark.parametrize(("queries", "heads", "dtype"), [(2, 128, BF16), (70, 8, F16)], ids=str)
def test_the_models_sizes(implementation, descriptions, queries, heads, dtype):
    if implementation == "native" and descriptions not in PLAIN:
        dtype = BF16  # It decodes to nothing else.
    sizes = {"queries": queries, "heads": heads, "channels": channels_for(descriptions)}
    assert_sets(descriptions, dtype, **sizes, implementation=implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "v4"])
def test_long_windows_and_rows_with_holes(format):
    """A task has several runs of tiles, of which some hold no key."""
    q, kv = normal(BF16, (140, 4, 512), (5000, 512))
    kv = jax_dsa.quantize_latents(kv, format) if format else kv
    indices = ragged_indices((140,), 2200, 5000)
    indices[:, 100:1300] = -1
    sets = [KeySet(kv, ends=np.arange(140) * 36), KeySet(kv, indices)]
    attend = partial(jax_dsa.sparse_mla, value_dim=512, scale=0.1, return_lse=True)
    expected = jax.jit(partial(attend, implementation="xla"))(q, sets)
    dense.assert_close(jax.jit(attend)(q, sets), jax.tree.map(np.float64, expected), BF16)


def test_plain_beside_quantized_keys_with_narrow_values(implementation):
    sets = ["indices", "v3.2_no_rope foreign shared window"]
    assert_sets(sets, F16, queries=1, value_dim=40, sinks=False, implementation=implementation)


@pytest.mark.parametrize(
    ("descriptions", "deterministic"),
    [(["window", "paged indices window"], False), (["shared indices", "paged window"], True)],
    ids=str,
)
def test_plain_sets(implementation, descriptions, deterministic):
    options = {"deterministic": deterministic, "implementation": implementation}
    assert_sets(descriptions, F16, channels=48, value_dim=32, **options)


@on_reference
def test_three_sets_in_float32_and_in_chunks(implementation):
    sets = ["v4 window", "shared window", "paged indices"]
    assert_sets(sets, F32, queries=5, memory_budget=3 << 20, implementation=implementation)


@with_native
@pytest.mark.parametrize("format", latents.FORMATS)
def test_a_lone_key_comes_out_exactly_and_nan_reaches_its_query_alone(implementation, format):
    keys = latents.random_bytes(format, 6)
    expected = latents.unpack(keys)[:, :512].astype(BF16).astype(F32)
    keys.scales[1, :4], expected[1] = 255, np.nan
    if format != "v4.1_fp4":
        keys.values[4, 7], expected[4] = 127, np.nan
    q = np.zeros((6, 1, latents.channels_of(format)), BF16)
    attend = partial(jax_dsa.sparse_mla, value_dim=512, implementation=implementation)
    out = jax.jit(attend)(q, keys, np.arange(6)[:, None])
    assert_array_equal(np.asarray(out, F32)[:, 0], expected)


@with_native
def test_a_set_with_no_keys_or_no_slots_changes_nothing(implementation):
    q, kv = normal(BF16, (2, 2, 512), (9, 512))
    empty = [KeySet(kv[:0], ends=5), KeySet(kv, np.zeros((2, 0), np.int32))]

    @jax.jit
    def attend(sets):
        return jax_dsa.sparse_mla(
            q, sets, value_dim=512, return_lse=True, implementation=implementation
        )

    jax.tree.map(
        assert_array_equal, attend([*empty, KeySet(kv, ends=5)]), attend([KeySet(kv, ends=5)])
    )
    out, lse = attend(empty)
    assert not out.any() and (lse == -np.inf).all()


def test_empty_sets_have_zero_gradients_and_keep_their_batch_axes():
    def total(q, kv):
        pages = PagedKeys(kv[None, :0], np.zeros((3, 2), np.int32))
        sets = [KeySet(pages, np.zeros((2, 1), np.int32)), KeySet(kv, ends=0)]
        out = jax_dsa.sparse_mla(q, sets, value_dim=8)
        assert out.shape == (3, 2, 4, 8)
        return out.sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))(*normal(F32, (2, 4, 8), (5, 8)))
    assert not any(x.any() for x in gradients)


Q, KV = normal(F32, (2, 3, 4, 512), (2, 5, 512))
V4, INDICES = latents.pack(KV, "v4"), np.zeros((2, 3, 1), np.int32)
GOOD = KeySet(KV, INDICES)


@pytest.mark.parametrize(
    ("kv", "options", "error", "message"),
    [
        ([], {}, ValueError, r"kv must hold at least one KeySet, got \[\]"),
        (GOOD, {}, TypeError, r"got a bare KeySet: pass \[kv\]"),
        ([GOOD, KV], {}, TypeError, r"kv\[1\] must be a KeySet, got ndarray"),
        ([V4, V4], {}, TypeError, r"kv\[0\] must be a KeySet, got QuantizedLatents"),
        ([GOOD], {"indices": INDICES}, ValueError, "indices must be None when kv is a list"),
        ((GOOD,), {"ends": 3}, ValueError, "ends must be None when kv is a list"),
        ([GOOD, KeySet(V4)], {}, ValueError, r"kv\[1\]\.ends must give each query's window"),
        (V4, {}, ValueError, "^ends must give each query's window"),
        ([KeySet(KV.astype(F16), INDICES)], {}, TypeError, r"kv\[0\]\.kv must be float32, as q"),
        ([KeySet(KV, INDICES[:, :2])], {}, ValueError, r"kv\[0\]\.indices must have a row for"),
        ([KeySet(KV, ends=np.ones(2, int))], {}, ValueError, r"kv\[0\]\.ends must be a scalar"),
        ([GOOD, KeySet(KV[[0, 0, 0]], ends=1)], {}, ValueError, r"\(3,\) for kv\[1\]\.kv"),
        (latents.random_bytes("v3.2", 5), {"ends": 1}, ValueError, "got 576 in the format 'v3.2'"),
        (
            PagedKeys(latents.random_bytes("v4", 5), TABLE),
            {"ends": 1},
            ValueError,
            r"kv\.pool must have shape \[pages, page_size, D\]",
        ),
        ([GOOD], {"sinks": np.ones(3, F32)}, ValueError, r"sinks must have shape \(4,\)"),
        ([GOOD], {"value_dim": 513}, ValueError, "value_dim must be at most"),
    ],
)
def test_bad_arguments_are_named(kv, options, error, message):
    with pytest.raises(error, match=message):
        jax_dsa.sparse_mla(Q, kv, **{"value_dim": 512} | options)


def test_grouped_attention_refuses_quantized_latents():
    with pytest.raises(TypeError, match="k must be a float array, got QuantizedLatents"):
        jax_dsa.sparse_attention(Q, V4, V4, INDICES)
