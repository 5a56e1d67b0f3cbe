"""Heads of more than 128 channels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import Candidates
from tests.ops.indexer.test_indexer import BF16, F16, F32, random_indexer
from tests.support import inputs, oracle, programs
from tests.support.paging import assert_selects, expected_scores, paged

pytestmark = pytest.mark.implementations("triton")
CONVERTERS = {
    "fp8": jax_dsa.quantize_fp8,
    "fp4": jax_dsa.quantize_fp4,
    "bfloat16": lambda x: x.astype(BF16),
    "float32": lambda x: x,
}


@pytest.mark.parametrize(
    ("formats", "heads", "channels", "page_size"),
    [
        (("fp8", "fp8"), 12, 256, None),
        ((BF16, BF16), 128, 129, None),
        ((F32, F32), 4, 200, None),
        (("fp8", "fp8"), 64, 192, 64),
        (("fp4", "fp4"), 32, 256, 64),
        (("fp8", "fp4"), 5, 160, 24),
        ((F16, "fp4"), 8, 224, 64),
    ],
    ids=str,
)
def test_every_format_scores_exactly(implementation, formats, heads, channels, page_size):
    q, keys, weights = inputs.exact_indexer((2, 3), (2, 192), heads, channels, formats)
    keys = paged(keys, page_size, absent=0.2) if page_size else keys
    window = inputs.windows(np.random.default_rng(0), (2, 3), 192)
    scores = jax_dsa.indexer_scores(q, keys, weights, implementation=implementation, **window)
    assert_array_equal(scores, expected_scores(q, keys, weights, **window)[0])


def test_candidates(implementation):
    operands = inputs.exact_indexer((1, 3), (1, 192), 8, 256, ("fp4", "fp4"))
    candidates = Candidates(np.random.default_rng(0).integers(-2, 24, (1, 3, 9)), 8)
    select = partial(jax_dsa.indexer_top_k, implementation=implementation)
    assert_selects(select, operands, 20, order="index", ends=180, candidates=candidates)


def test_fp4_blocks_of_any_scale_in_either_half(implementation):
    """Query `t` reads block `t` alone, and key `n` has an outlying scale in block `n % 8`."""
    rng = np.random.default_rng(0)
    q_codes = rng.integers(0, 256, (8, 1, 8, 16)) * np.eye(8, dtype=int)[:, None, :, None]
    q = inputs.fp4(q_codes.reshape(8, 1, 128), np.full((8, 1, 8), 127))
    outliers = np.eye(8, dtype=int)[np.arange(64) % 8] * np.repeat([-40, -11, 11, 40], 16)[:, None]
    keys = inputs.fp4(rng.integers(0, 256, (64, 128)), 127 + outliers)
    weights = np.ones((8, 1), F32)
    scores = jax_dsa.indexer_scores(q, keys, weights, implementation=implementation)
    assert_array_equal(scores, oracle.indexer_scores(q, keys, weights))


@pytest.mark.gpu
@pytest.mark.parametrize("format", CONVERTERS)
def test_every_way_to_the_keys_gives_the_same_bits(implementation, format):
    q, keys, weights = jax.tree.map(
        lambda x: np.asarray(x)[None], random_indexer(130, 1024, 32, 256, CONVERTERS[format])
    )
    options = {"ends": 1024, "implementation": implementation}
    scores = np.asarray(jax_dsa.indexer_scores(q, keys, weights, **options))
    magnitudes = [np.abs(oracle.as_float64(x)) for x in (q, keys, weights)]
    error = abs(scores - oracle.indexer_scores(q, keys, weights))
    tolerance = 5e-4 if format in ("fp8", "fp4") else 2e-6
    assert (error / oracle.indexer_scores(*magnitudes)).max() < tolerance

    assert_array_equal(jax_dsa.indexer_scores(q, paged(keys, 64), weights, **options), scores)
    q, weights = jax.tree.map(lambda x: x[:, :1], (q, weights))
    for candidates in (None, Candidates(np.arange(128)[None, None], 8)):
        best, _ = jax_dsa.indexer_top_k(q, keys, weights, 1024, candidates=candidates, **options)
        assert_array_equal(best, scores[:, :1])


@pytest.mark.implementations("xla")
@pytest.mark.parametrize(
    ("heads", "channels", "dtype", "reason"),
    [
        (8, 257, BF16, "at most 128 heads of 256 channels, got 8 of 257"),
        (65, 256, F32, "in float32, at most 64 heads may have 256 channels, got 65"),
    ],
)
def test_what_the_kernels_cannot_hold_is_named(implementation, heads, channels, dtype, reason):
    operands = (jnp.zeros(x, dtype) for x in [(2, heads, channels), (9, channels), (2, heads)])
    with pytest.raises(ValueError, match=reason):
        programs.gpu_targets(partial(jax_dsa.indexer_scores, implementation="triton"), *operands)
