"""A wrong argument raises while tracing, and the error names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dsa
from jax_dsa import Quantized

ones = np.ones((2, 3, 8), np.float32)
FP8 = np.ones((5, 8), jnp.float8_e4m3fn)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"scores": ones.astype(np.int32)}, TypeError, r"scores must .*float32.*got int32"),
        ({"scores": np.float32(1)}, ValueError, r"scores must .*got .*\(\)"),
        ({"scores": "best"}, TypeError, r"scores must .*str"),
        ({"k": -1}, ValueError, r"k must .*got -1"),
        ({"k": 2.0}, TypeError, r"k must .*integer"),
        ({"k": True}, TypeError, r"k must .*integer"),
        ({"axis": 3}, ValueError, r"axis must .*got 3"),
        ({"axis": -4}, ValueError, r"axis must .*got -4"),
        ({"ends": np.ones(2, int)}, ValueError, r"ends must .*\(2, 3\).*got .*\(2,\)"),
        ({"starts": np.ones((2, 2), int)}, ValueError, r"starts must .*got .*\(2, 2\)"),
        ({"offsets": 1.5}, TypeError, r"offsets must .*integer"),
        ({"order": "best"}, ValueError, r"order must .*'score'.*got 'best'"),
        ({"index_dtype": jnp.int16}, TypeError, r"index_dtype must be int32 or int64"),
        ({"index_dtype": jnp.int64}, TypeError, r"jax_enable_x64"),
        ({"check": "yes"}, TypeError, r"check must "),
        ({"implementation": "cuda"}, ValueError, r"implementation must .*'xla'.*got 'cuda'"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_top_k(wrong, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_dsa.top_k(**{"scores": ones, "k": 2} | wrong))


def test_k_must_be_static():
    with pytest.raises(TypeError, match=r"k must .*static"):
        jax.jit(jax_dsa.top_k)(ones, 2)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"q": ones[0]}, ValueError, r"q must .*T, H, D.*got .*\(3, 8\)"),
        ({"q": ones.astype(int)}, TypeError, r"q must "),
        ({"keys": FP8}, TypeError, r"keys must be Quantized.*got bare values"),
        ({"keys": ones[0, :, :4]}, ValueError, r"keys must have q's 8 channels"),
        ({"keys": Quantized(FP8, np.ones(5, np.float32))}, ValueError, r"keys.scales must "),
        ({"weights": ones[0]}, ValueError, r"weights must have shape \(2, 3\).*got \(3, 8\)"),
        ({"ends": np.ones((1, 2), int)}, ValueError, r"ends must "),
        ({"memory_budget": 0}, ValueError, r"memory_budget must .*got 0"),
        ({"q": ones[None].repeat(2, 0), "weights": ones[None, ..., 0].repeat(2, 0),
          "keys": np.ones((3, 5, 8), np.float32)}, ValueError, r"q.*keys"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)  # fmt: skip
@pytest.mark.parametrize("selects", [False, True])
def test_the_indexer(selects, wrong, error, message):
    op, more = (jax_dsa.indexer_top_k, {"k": 2}) if selects else (jax_dsa.indexer_scores, {})
    arguments = {"q": ones, "keys": ones[0], "weights": ones[..., 0], **more}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: op(**arguments | wrong))
