"""`SparseAttention` gives the same results whichever queries take the expanded form."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_dsa.ffi.calls import grouped
from jax_dsa.nnx import PRESETS, SparseAttention
from jax_dsa.nnx._layers import forms
from tests.support.layers import ATTENTION, HIDDEN, PLAIN, assert_close, build, normal


def results_and_gradients(layer, x, *arguments, **keywords):
    def loss(layer, x):
        result = layer(x, *arguments, **keywords)
        own = 0 if result.indexer_loss is None else result.indexer_loss.sum()
        return own + (result.out * normal(*x.shape, seed=2)).sum(), (
            result.out,
            result.indexer_loss,
        )

    return jax.grad(loss, (0, 1), has_aux=True)(layer, x)


def with_and_without_kernels(monkeypatch, *arguments, **keywords):
    """Also checks that only the first call takes the expanded form."""
    for has_kernels in (True, False):
        monkeypatch.setattr(forms, "has_kernels", lambda *_, answer=has_kernels: answer)
        call = jax.jit(lambda *arrays: results_and_gradients(*arrays, **keywords))
        traced = call.trace(*arguments)
        assert ("expanded_mla" in str(traced.jaxpr)) == has_kernels
        yield traced.lower().compile()(*arguments)


@pytest.mark.parametrize("call", ["shuffled segments", "cache"])
def test_both_forms_agree(monkeypatch, call):
    monkeypatch.setattr(forms, "_FEWEST_QUERIES", 1)
    monkeypatch.setattr(forms, "_SPLIT_MULTIPLE", 1)
    layer, x = build(SparseAttention, ATTENTION, PLAIN), normal(2, 24, HIDDEN)
    if call == "cache":
        x, positions = x[:, :12], np.arange(4, 16)[None]
        keywords = {"cache": jax.tree.map(lambda x: normal(*x.shape), layer.init_cache(2, 18))}
    else:
        positions = np.random.default_rng(0).permutation(24)[None]
        keywords = {"segment_ids": np.minimum(positions // 3, 2), "with_loss": True}
    assert_close(*with_and_without_kernels(monkeypatch, layer, x, positions, **keywords))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("model", "dense"), [("deepseek-v3.2", False), ("glm-5", True)])
def test_both_forms_agree_on_the_kernels(monkeypatch, model, dense):
    monkeypatch.setattr(grouped, "_LEAST_WAVES", 0)
    monkeypatch.setattr(forms, "_SPLIT_MULTIPLE", 100)
    sizes, preset = {"hidden_size": 256, "q_rank": 128}, PRESETS[model]
    configs = replace(preset.attention, heads=4, **sizes), replace(preset.indexer, k=128, **sizes)
    layer, x = build(SparseAttention, *configs, dtype=jnp.bfloat16), normal(2, 700, 256)
    positions = np.stack([np.arange(700), np.arange(700) % 450 - 9])
    keywords = {"dense": dense, "with_loss": True}
    both = with_and_without_kernels(monkeypatch, layer, x, positions, **keywords)
    assert_close(*both, tolerance=0.04)


@pytest.mark.parametrize(
    ("model", "tokens", "cached", "absorbed", "expanded"),
    [
        ("deepseek-v3.2", 4096, None, False, True),
        ("deepseek-v3.2", 16384, None, True, True),
        ("glm-5", 2048, 2048, False, True),
        ("deepseek-v3.2", 4096, 32768, True, False),
        ("glm-5", 1, 2048, True, False),
    ],
)
def test_which_forms_the_models_take(monkeypatch, model, tokens, cached, absorbed, expanded):
    monkeypatch.setattr("jax_dsa._ops.expanded_mla.api.local_gpus", lambda: ["a Hopper GPU"])
    preset = PRESETS[model]

    def call(x):
        layer = SparseAttention(preset.attention, preset.indexer, dtype=x.dtype, rngs=nnx.Rngs(0))
        return layer(x, jnp.arange(tokens)[None], cache=cached and layer.init_cache(1, cached)).out

    x = jax.ShapeDtypeStruct((1, tokens, preset.attention.hidden_size), jnp.bfloat16)
    program = str(jax.make_jaxpr(call)(x))
    assert ("sparse_mla" in program, "expanded_mla" in program) == (absorbed, expanded)
