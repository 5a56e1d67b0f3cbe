"""No public name or argument is lost."""

from collections import namedtuple
from dataclasses import make_dataclass

import pytest

from tests.compatibility import stored
from tests.compatibility.surface import describe, losses, public_surface


def test_nothing_is_lost():
    assert losses(stored.read_json("surface"), public_surface()) == []


@pytest.mark.parametrize(
    "name",
    [
        "jax_dsa.top_k",
        "jax_dsa.Quantized.dequantize",
        "jax_dsa.Candidates.block_size",
        "jax_dsa.ffi.register",
        "jax_dsa.nnx.Indexer.__call__",
        "jax_dsa.nnx.PRESETS['glm-5']",
        "python -m jax_dsa info",
        "python -m jax_dsa build --arch",
    ],
)
def test_a_lost_name_is_noticed(name):
    surface = public_surface()
    del surface[name]
    assert losses(stored.read_json("surface"), surface) == [f"{name} is gone"]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda x, k=1, *, axis=0: x, []),
        (lambda x=None, k=1, axis=0, new=None, *, newer=None: x, []),
        (lambda x, k=1: x, ["f: axis is gone"]),
        (lambda y, k=1, *, axis=0: y, ["f: x is gone", "f: y is new and required"]),
        (lambda x, new=None, k=1, *, axis=0: x, ["f: k has moved"]),
        (lambda x, *, k=1, axis=0: x, ["f: k has become keyword-only"]),
        (lambda x, /, k=1, *, axis=0: x, ["f: x has become positional-only"]),
        (lambda x, k=2, *, axis=0: x, ["f: k has another default"]),
        (lambda x, k, *, axis=0: x, ["f: k has another default"]),
        (None, ["f is gone"]),
    ],
)
def test_a_changed_signature_is_judged(changed, expected):
    assert losses(describe("f", lambda x, k=1, *, axis=0: x), describe("f", changed)) == expected


def test_a_dataclass_may_gain_an_optional_field_and_a_tuple_may_not():
    old, new = make_dataclass("A", ["x"]), make_dataclass("A", ["x", ("y", int, 0)])
    assert losses(describe("A", old), describe("A", new)) == []
    old, new = namedtuple("A", "x"), namedtuple("A", "x y", defaults=[0])
    assert losses(describe("A", old), describe("A", new)) == ["A was ['x'], and is ['x', 'y']"]
