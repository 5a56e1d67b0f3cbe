"""Where the stored files are, and how arrays and expected results are kept in them."""

import hashlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

FOLDER = Path(__file__).parent / "v1"
EXPORTED_BY = (0, 11, 2)

needs_the_exporting_jax = pytest.mark.skipif(
    jax.__version_info__ < EXPORTED_BY,
    reason="an export runs only on a jax no older than the one that wrote it, 0.11.2",
)

_SAMPLE_SIZE = 512


def export_path(name, implementation="xla", platform="cpu"):
    return FOLDER / "exports" / f"{name}.{implementation}.{platform}.bin"


def read_export(*variant):
    return jax.export.deserialize(bytearray(export_path(*variant).read_bytes()))


def read_json(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def write_arrays(name, arrays):
    """As bits, with the dtype in the key, since NumPy's format has no narrow floats."""
    bits = {f"{key}:{x.dtype}": np.asarray(x).view(f"u{x.itemsize}") for key, x in arrays.items()}
    np.savez_compressed(FOLDER / f"{name}.npz", **bits)


def read_arrays(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        entries = [(*key.split(":"), bits) for key, bits in file.items()]
    return {key: bits.view(jnp.dtype(dtype)) for key, dtype, bits in entries}


def by_path(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def summary(results, is_exact):
    """What is kept of each array: its shape, a sample, and a digest if it is exact."""
    kept = {}
    for number, x in enumerate(map(np.asarray, jax.tree.leaves(results))):
        places = np.arange(min(x.size, _SAMPLE_SIZE), dtype=np.int64)
        if x.size > _SAMPLE_SIZE:
            places = places * 1_000_003 % x.size
        kept[f"{number}/shape"] = np.array(x.shape, np.int64)
        kept[f"{number}/sample"] = x.ravel()[places]
        if is_exact:
            values = x.astype("<f8") + 0.0  # A sum of zeros may have either sign.
            digest = hashlib.sha256(values.tobytes()).digest()
            kept[f"{number}/digest"] = np.frombuffer(digest, np.uint8)
    return kept


def assert_same_results(name, results, tolerances=None):
    """`tolerances` has one for each array, relative to its largest value. Integers are exact."""
    actual, expected = summary(results, tolerances is None), read_arrays(f"results/{name}")
    assert {k: x.dtype for k, x in actual.items()} == {k: x.dtype for k, x in expected.items()}
    for key, got in actual.items():
        is_close = tolerances and jnp.issubdtype(got.dtype, jnp.floating)
        got, want = got.astype(np.float64), expected[key].astype(np.float64)
        if is_close:
            limit = tolerances[int(key.partition("/")[0])] * np.abs(want[np.isfinite(want)]).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=key)
        else:
            np.testing.assert_array_equal(got, want, err_msg=key)
