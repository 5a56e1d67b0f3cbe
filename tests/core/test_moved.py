"""Pickles that name the package's former modules still load. See also tests/compatibility."""

import pickle

import pytest

import jax_dsa


@pytest.mark.parametrize(
    ("module", "name"),
    [("_top_k", "top_k"), ("_merge", "merge_attention"), ("_windows", "causal_ends")],
)
def test_a_pickled_function(module, name):
    assert pickle.loads(f"cjax_dsa.{module}\n{name}\n.".encode()) is getattr(jax_dsa, name)
