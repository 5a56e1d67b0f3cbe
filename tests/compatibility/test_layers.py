"""Stored states and caches fit today's layers, which go on from them as the old ones did."""

import pytest

import jax_dsa.nnx
from tests.compatibility import layers, stored
from tests.compatibility.compiling import quick_jit

step = quick_jit(layers.step)


@pytest.mark.parametrize("name", layers.LAYERS)
def test_a_stored_state_gives_the_same_results(name):
    result = step(layers.restored(name), layers.tokens(layers.PREFILL))
    stored.assert_same_results(f"layer_{name}", layers.observed(result), layers.TOLERANCES)


@pytest.mark.parametrize("name", layers.CACHES)
def test_decoding_goes_on_from_a_stored_cache(name):
    layer = layers.restored(layers.CACHES[name].layer)
    cache = layers.restored_cache(layer, name)
    result = step(layer, layers.tokens(layers.DECODE), cache=cache, **layers.placing(name))
    stored.assert_same_results(f"cache_{name}", layers.observed(result), layers.TOLERANCES)


@stored.needs_the_exporting_jax
@pytest.mark.parametrize(("name", "result_type"), layers.EXPORTED_STEPS.items())
def test_an_exported_step_takes_the_cache_and_returns_its_tuple(name, result_type):
    cache = layers.restored_cache(layers.abstract(layers.CACHES[name].layer), name)
    exported = quick_jit(stored.read_export(f"step_{name}").call)
    result = exported(layers.tokens(layers.DECODE), cache=cache, **layers.placing(name))
    assert type(result) is getattr(jax_dsa.nnx, result_type)
    assert stored.by_path(result.cache).keys() == stored.by_path(cache).keys()
    stored.assert_same_results(f"cache_{name}", layers.observed(result), layers.TOLERANCES)
