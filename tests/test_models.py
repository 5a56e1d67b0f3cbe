"""Each published model gets its fastest routes on Hopper. No GPU is needed to see that."""

import pytest

from benchmarks.models import MODELS, Attention, Indexer
from docs import model_routes as steps
from jax_dsa.nnx import PRESETS

GROUPED = "qwen4-exp", "kolibri-1.1"
NARROW_LATENTS = ("a.x-k2",)

# For each step: the routes of its ops, and then the models that take others.
ROUTES = {
    steps.prefill: ("hopper_fused", {}),
    steps.decode: ("hopper_decode", {}),
    steps.picking_candidates: ("hopper_fused", {}),
    steps.prefill_in_candidates: ("hopper_fused", {}),
    steps.decode_in_candidates: ("hopper_decode", {}),
    steps.prefill_attention: ("hopper", {GROUPED: "hopper_unions", NARROW_LATENTS: "triton"}),
    steps.decode_attention: ("hopper", {GROUPED + NARROW_LATENTS: "triton"}),
    steps.attention_backward: ("hopper", {GROUPED: "hopper_unions", NARROW_LATENTS: "triton"}),
    steps.sparse_loss: ("hopper triton", {GROUPED + NARROW_LATENTS: "triton"}),
    steps.dense_loss: ("hopper", {GROUPED + NARROW_LATENTS: "triton"}),
}


@pytest.mark.parametrize("step", ROUTES, ids=lambda step: step.__name__)
def test_each_model_takes_its_fastest_route(step):
    usual, exceptions = ROUTES[step]
    others = {name: route for names, route in exceptions.items() for name in names}
    needs_candidates = "candidates" in step.__name__
    names = [n for n, x in MODELS.items() if x.indexer.candidate_blocks or not needs_candidates]
    taken = {name: set(steps.routes(step, MODELS[name])) for name in names}
    assert taken == {name: set(others.get(name, usual).split()) for name in names}


@pytest.mark.parametrize("name", PRESETS)
def test_the_shapes_are_those_of_the_presets(name):
    layer, indexer = PRESETS[name], PRESETS[name].indexer
    sizes = indexer.heads, indexer.k, indexer.quantization, indexer.compression
    assert MODELS[name].indexer == Indexer(*sizes, indexer.candidate_blocks, indexer.head_dim)
    if x := layer.attention:
        attention = Attention(x.heads, x.kv_rank + x.rope.channels, indexer.k, x.kv_rank)
    else:
        x = layer.compressed_attention
        attention = Attention(x.heads, x.head_dim, indexer.k, x.head_dim, window=x.window)
    assert MODELS[name].attention == attention
