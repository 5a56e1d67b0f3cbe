"""Stored pickles and pool bytes open whole.

A pickle names the module in which its class was defined, so that name must go on importing.
"""

import pickle
from dataclasses import replace

import jax
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from tests.compatibility import objects, stored
from tests.compatibility.compiling import quick_jit


def unpickled(name):
    return pickle.loads((stored.FOLDER / f"{name}.pickle").read_bytes())


def contents(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype, x.tobytes()) for x in leaves]


@pytest.mark.parametrize("name", objects.pytrees())
def test_a_pickled_pytree_equals_a_new_one(name):
    assert contents(unpickled("pytrees")[name]) == contents(objects.pytrees()[name])


def test_pickled_operands_select_the_same_keys():
    stored.assert_same_results("pickles", quick_jit(objects.select)(unpickled("pytrees")))


def test_pickled_configs_equal_new_ones():
    old, new = unpickled("configs"), objects.configs()
    # This preset was corrected. A stored copy keeps the value that it was stored with.
    glm = new["glm-5"]
    new["glm-5"] = replace(glm, attention=replace(glm.attention, norm_epsilon=1e-6))
    assert len(old) == 9
    for name, config in old.items():
        assert config == new[name]
        assert hash(config) == hash(new[name])


@pytest.mark.parametrize("format", objects.QUANTIZERS)
def test_pool_bytes_hold_the_same_keys(format):
    read = quick_jit(lambda cache: jax_dsa.pool_from_bytes(cache).dequantize())
    stored.assert_same_results(f"pool_{format}", read(stored.read_arrays("pools")[format]))


@pytest.mark.parametrize("format", objects.QUANTIZERS)
def test_the_same_keys_make_the_same_bytes(format):
    written = quick_jit(lambda: jax_dsa.pool_to_bytes(objects.pool(format)))()
    assert_array_equal(written, stored.read_arrays("pools")[format], strict=True)
