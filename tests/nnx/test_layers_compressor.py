"""The compressor and the layout, with a cache of plain entries and no indexer."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dsa.nnx._layers import compact_state
from jax_dsa.nnx._layers.compressor import Compressor, CompressorSizes
from jax_dsa.nnx._layers.layout import lay_out
from jax_dsa.nnx._layers.parameters import DEFAULT_KERNEL_INIT, Parameters
from tests.support import layers
from tests.support.layers import assert_close, build, normal

HIDDEN = 12
forms = pytest.mark.parametrize(
    "group, width, overlap", [(4, 512, True), (2, 8, False), (128, 8, False)]
)


def compressor_of(group, width, overlap):
    def make(sizes, rngs):
        return Compressor(sizes, Parameters(None, jnp.float32, DEFAULT_KERNEL_INIT, None, rngs))

    sizes = {"group": group, "width": width, "overlap": overlap}
    return build(make, CompressorSizes(hidden_size=HIDDEN, norm_epsilon=1e-6, **sizes))


@jax.jit
def compress(compressor, x, positions, stored=None, recent=None, page_table=None):
    placing = {"page_table": page_table} | dict.fromkeys(["segment_ids", "starts", "context_axis"])
    layout = lay_out(x, positions, compressor.group, stored, **placing)
    if stored is None:
        return layout.packed(compressor(x, layout, None)[0])
    entries, recent = compressor(x, layout, recent)
    return layout.write(stored, entries), recent


@forms
def test_packed_sequences_follow_the_formula(group, width, overlap):
    compressor, lengths = compressor_of(group, width, overlap), (2 * group + 1, group)
    assert compressor.ape.shape == (group, (1 + overlap) * width)
    parts = [normal(length, HIDDEN, seed=length) for length in lengths]
    positions = np.concatenate([np.arange(length) for length in lengths])
    expected = [layers.compressed(compressor, x, group, width, overlap) for x in parts]
    entries = compress(compressor, np.concatenate(parts)[None], positions[None])
    assert_close(entries[0, :3], np.concatenate(expected))


@forms
@pytest.mark.parametrize("paged", [False, True])
def test_chunks_and_rejected_drafts_leave_the_entries_of_one_pass(group, width, overlap, paged):
    compressor, x = compressor_of(group, width, overlap), normal(1, 4 * group, HIDDEN)
    rows, table = (2, np.int32([[1, 0]])) if paged else (1, None)
    state = np.full((rows, 4 // rows, width), np.nan, "f4"), compressor.init_state(rows, 3) * np.nan
    for first in range(0, 4 * group, 3):
        positions = first + np.arange(3)[None]
        for tokens in (-x, x):
            chunk = tokens.take(positions[0], 1, mode="clip")
            fed = np.where(positions < 4 * group, positions, -1)
            state = compress(compressor, chunk, fed, *state, table)
    expected = layers.compressed(compressor, x[0], group, width, overlap)
    assert_close(state[0][::-1].reshape(4, width), expected)


@pytest.mark.parametrize("width", [3, 32])
def test_a_ring_of_single_tokens_as_earlier_releases_stored_it(width):
    """It went back five tokens. From there on it goes back eleven, as a new one does."""
    compressor, x = compressor_of(4, width, True), normal(1, 40, HIDDEN)
    gates = x[0] @ compressor.wgate.kernel[...] + np.tile(compressor.ape[...], (10, 1))
    tokens = np.hstack([x[0] @ compressor.wkv.kernel[...], gates])
    expected, positions = layers.compressed(compressor, x[0], 4, width), np.arange(40)[None]
    for written, back in itertools.product([5, 6, 20, 21, 22, 23], [0, 5]):
        ring, first = np.array(compact_state.empty(1, 4, width)), written - back
        for position in range(written):
            ring[0, position % 12] = tokens[position]
        state = np.where(np.arange(10)[:, None] < first // 4, expected, np.nan)[None], ring
        for values, start, end in (
            (x, first, first + 1),
            (-x, first + 1, first + 12),
            (x, first + 1, 40),
        ):
            fed = np.where((start <= positions) & (positions < end), positions, -1)
            state = compress(compressor, values, fed, *state)
        assert_close(state[0][0], expected)


def test_a_compressor_that_an_earlier_release_pickled_still_runs():
    """Such a pickle restores these attributes alone."""
    compressor, x = compressor_of(2, 8, True), normal(1, 4, HIDDEN)
    stored = {"group", "width", "ring", "wkv", "wgate", "ape", "norm"}
    for name in vars(compressor).keys() - stored:
        if not name.startswith("_"):
            delattr(compressor, name)
    entries = compress(compressor, x, np.arange(4)[None])
    assert_close(entries[0], layers.compressed(compressor, x[0], 2, 8, True))
