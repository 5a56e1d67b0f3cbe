"""The rules of selection and scoring in NumPy, written to be obvious."""

import ml_dtypes
import numpy as np


def top_k(scores, k, *, starts=None, ends=None, order="score", offsets=None):
    scores = np.asarray(scores)
    *rows, columns = scores.shape
    starts, ends, offsets = (
        np.broadcast_to(default if x is None else np.asarray(x), rows)
        for x, default in [(starts, 0), (ends, columns), (offsets, 0)]
    )
    values, indices = np.full((*rows, k), -np.inf, scores.dtype), np.full((*rows, k), -1)
    for row in np.ndindex(*rows):
        window = np.arange(
            min(max(int(starts[row]), 0), columns), min(max(int(ends[row]), 0), columns)
        )
        with np.errstate(invalid="ignore"):
            x = scores[row][window].astype(np.float64)
        best_first = np.lexsort((window, np.where(np.isnan(x), 0, -x), ~np.isnan(x)))
        chosen = window[best_first[:k]]
        if order == "index":
            chosen = np.sort(chosen)
        values[row][: len(chosen)] = scores[row][chosen]
        indices[row][: len(chosen)] = chosen + int(offsets[row])
    return values, indices


def as_float64(x):
    """Plain or quantized vectors."""
    if hasattr(x, "scales") and x.values.dtype == np.uint8:
        codes = np.stack([np.asarray(x.values) & 15, np.asarray(x.values) >> 4], -1)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64).reshape(x.shape)
        return values * as_float64(x.scales).repeat(32, -1)
    if hasattr(x, "scales"):
        return as_float64(x.values) * as_float64(x.scales)
    return np.asarray(x).astype(np.float64)


def indexer_scores(q, keys, weights, *, starts=None, ends=None):
    q, keys, weights = map(as_float64, (q, keys, weights))
    with np.errstate(invalid="ignore"):
        dots = q @ np.swapaxes(keys, -1, -2)[..., None, :, :]
        scores = (weights[..., None] * np.maximum(dots, 0)).sum(-2)
    columns = np.arange(scores.shape[-1])
    if starts is not None:
        scores = np.where(columns >= np.asarray(starts)[..., None], scores, -np.inf)
    if ends is not None:
        scores = np.where(columns < np.asarray(ends)[..., None], scores, -np.inf)
    return scores


def assert_same_selection(actual, expected):
    """Indices match with no tolerance, and scores bit for bit."""
    np.testing.assert_array_equal(actual[1], expected[1])
    values, expected_values = np.asarray(actual[0]), np.asarray(expected[0])
    assert values.dtype == expected_values.dtype
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (values, expected_values)))
