"""Latent attention's expanded form, and its gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.expanded_mla.api import expanded_mla
from jax_dsa.ffi.calls import grouped
from tests.ops.attention.test_attention import (
    BF16,
    F16,
    F32,
    assert_matches_dense,
    normal,
    with_gradients,
)
from tests.ops.attention.test_shared_keys import selection
from tests.ops.attention.test_windows import windows
from tests.ops.up_projection.test_up_projection import turned
from tests.support import dense

pytestmark = pytest.mark.implementations("xla", "native")

RANK, ROTARY = 48, 64


@pytest.fixture(autouse=True)
def small_calls_too(monkeypatch):
    monkeypatch.setattr(grouped, "_LEAST_WAVES", 0)


def problem(dtype, queries, keys, heads, nope, value_dim):
    """The operands, and the angles of the queries."""
    q, latents, up = normal(
        dtype,
        (2, queries, heads, nope + ROTARY),
        (2, keys, RANK + ROTARY),
        (RANK, heads, nope + value_dim),
    )
    return [q, latents, (up * RANK**-0.5).astype(dtype)], *normal(F32, (2, queries, ROTARY // 2))


def attend(q, latents, up, *, angles, indices=None, **options):
    rotation = Rotation(np.cos(angles), np.sin(angles), is_interleaved=True)
    return expanded_mla(q, latents, up, rotation, indices, scale=0.05, **options)


@pytest.mark.parametrize(
    ("kind", "window", "queries", "keys", "heads", "nope", "value_dim", "dtype"),
    [
        ("similar", None, 300, 400, 3, 128, 128, BF16),
        ("one repeat", "causal", 140, 270, 2, 128, 128, F16),
        ("ragged", None, 150, 200, 1, 192, 256, BF16),
        (None, "packed", 270, 400, 2, 128, 128, BF16),
    ],
)
def test_it_follows_the_formulas(
    implementation, kind, window, queries, keys, heads, nope, value_dim, dtype
):
    operands, angles = problem(dtype, queries, keys, heads, nope, value_dim)
    indices = kind and selection(kind, (2, queries), 90, keys).astype(np.int32)
    seen = jax.tree.map(np.int32, windows(window, (2, queries), keys)) if window else {}
    counts = dense.counts_of(indices, keys) if kind else 1
    counts *= dense.counts_in(**seen, keys=keys) if window else 1

    def expected(q, latents, up):
        q = jnp.concatenate([q[..., :nope], turned(q[..., nope:], angles, True)], -1)
        both = jnp.einsum("bnc,che->bnhe", latents[..., :RANK], up)
        k = jnp.concatenate([both[..., :nope], latents[:, :, None, RANK:].repeat(heads, 2)], -1)
        return dense.attention(q, k, both[..., nope:], None, counts=counts, scale=0.05)

    call = partial(attend, angles=angles, indices=indices, implementation=implementation, **seen)
    assert_matches_dense(call, expected, operands)


@pytest.mark.parametrize("form", ["windows", "indices"])
@pytest.mark.parametrize("poisoned", ["q", "latents", "d_out"])
def test_nothing_leaks_between_neighbours(implementation, form, poisoned):
    """Query 5 alone has keys 16 to 19, and nobody has those after them."""
    is_alone = np.arange(40) == 5
    starts = np.where(is_alone, 16, np.arange(40) % 13).astype(np.int32)[None]
    seen = {"starts": starts, "ends": starts + 4}
    if form == "indices":
        seen = {"indices": starts[..., None] + np.arange(4, dtype=np.int32)}
    (q, latents, up), angles = problem(F16, 40, 24, 2, 128, 128)
    (d_out,) = normal(F16, (2, 40, 2, 128))
    call = partial(attend, up=up, angles=angles, implementation=implementation, **seen)
    run = jax.jit(with_gradients(lambda *operands: call(*operands)[0]))

    def results():
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(run((q, latents), d_out))]

    clean = results()
    latents[:, 20:] = np.nan
    arrays = {"q": q, "latents": latents, "d_out": d_out}
    arrays[poisoned][:, 17 if poisoned == "latents" else 5] = np.nan
    dirty = results()
    is_touched = is_alone, is_alone, np.arange(24) // 4 == 4
    for got, expected, touched in zip(dirty, clean, is_touched, strict=True):
        dense.assert_close(got[:, ~touched], expected[:, ~touched], F16)
    assert np.isnan(dirty[1][:, 5]).all()
