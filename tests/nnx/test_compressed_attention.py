"""`CompressedAttention` against the float64 oracle, in training and with rounding."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from jax_dsa import QuantizedLatents
from jax_dsa.nnx import PRESETS, CompressedAttention, Indexer, SharedKeys
from tests.compatibility.compiling import quick_jit
from tests.nnx.compressed_models import HIDDEN, model, outs, run, through
from tests.support.layers import assert_close, build, normal

LONG, SHORT = 262, 37
X = normal(1, 2 + SHORT + LONG + 1, HIDDEN)
PACKED = np.r_[-1, -1, np.arange(SHORT), np.arange(LONG), -1][None]
SPANS = np.s_[2 : 2 + SHORT], np.s_[2 + SHORT : -1]
POISONED = np.where(PACKED[..., None] < 0, np.nan, X)


@pytest.mark.parametrize("name", [pytest.param("v4", marks=pytest.mark.quick), "v4.1"])
def test_packed_and_padded_sequences_follow_the_equations(name):
    tiny = model(name)
    results = run(tiny.layers, POISONED, PACKED, with_loss=True)
    for span in SPANS:
        for layer, result, steps in zip(tiny.layers, results, tiny.oracle(X[0, span]), strict=True):
            assert_close(result.out[0, span], steps.output)
            if layer.indexer:
                group = layer.config.compression  # Entries of one token keep that token's column.
                first = span.start if group == 1 else (span.start - 2) // group
                expected = np.where(steps.selection < 0, -1, steps.selection + first)
                assert_array_equal(result.indices[0, span], expected)
                assert_allclose(result.indexer_loss[0, span], steps.indexer_loss, atol=3e-5)
    assert not any(out[PACKED < 0].any() for out in outs(results))


@pytest.mark.parametrize("name", ["v4", "v4.1"])
def test_quantized_caches_follow_the_equations(name):
    """float32 may round a near tie the other way, so each step goes on from the layer's values."""
    tiny, x = model(name, True, 512, 64), X[:, :140]
    caches = [layer.init_cache(1, 140, drafts=140) for layer in tiny.layers]
    results, given = run(tiny.layers, x, np.arange(140)[None], caches), {}
    for n, (layer, result) in enumerate(zip(tiny.layers, results, strict=True)):
        window = result.cache["state"]["window"]
        assert window.format == name
        given[n] = {"rows": window.dequantize()[0, :140]}
        for part in result.cache.keys() - {"state"}:
            given[n][part] = result.cache[part].dequantize()[0, : 140 // layer.config.compression]
        if layer.indexer:
            given[n]["selection"] = result.indices[0]
        if layer.indexer and layer.indexer.config.candidate_blocks:
            given[n]["candidates"] = result.shared.candidates.blocks[0]
    for n, steps in enumerate(tiny.oracle(x[0], given)):
        assert_close(results[n].out[0], steps.output)
        for part, own in given[n].items():
            assert (own != getattr(steps, part)).mean() < 0.005, (n, part)


@pytest.mark.parametrize("blocks", [4, 5])
def test_picking_candidates_leaves_the_layers_own_choice_alone(blocks):
    """With more blocks than `k`, it chooses inside them. Each token comes thrice, so scores tie."""
    own = model("v4.1").layers[2]
    x, positions = X[:, :40].repeat(3, 1), np.arange(120)[None]
    still = replace(own.indexer.config.rope, base=1e30, yarn=None)

    def chosen(candidate_blocks):
        sizes = {"k": 4, "candidate_blocks": candidate_blocks, "candidate_block_size": 2}
        indexer = replace(own.indexer.config, rope=still, **sizes)
        layer = CompressedAttention(own.config, indexer, rngs=nnx.Rngs(0))
        calls = (), (positions, [layer.init_cache(1, 120)])
        return [run([layer], x, *placing)[0].indices for placing in calls]

    assert_array_equal(chosen(blocks), chosen(None))


def test_other_widths_round_alike_in_training_and_in_a_plain_cache():
    tiny, x = model("v4.1", True), X[:, :20]
    layer = tiny.layers[0]
    cache = layer.init_cache(1, 20, drafts=20)
    assert cache["entries"].dtype == cache["state"]["window"].dtype == np.float32
    (trained,), (served,) = run([layer], x), run([layer], x, np.arange(20)[None], [cache])
    steps = tiny.oracle(x[0], {0: {"rows": served.cache["state"]["window"][0, :20]}})[0]
    assert (served.cache["state"]["window"][0, :20] != steps.rows).mean() < 0.005
    assert_close([trained.out[0], served.out[0]], [steps.output] * 2)


@quick_jit
def gradients(layers, language_weight, indexer_weight):
    x, positions = POISONED[:, :24], PACKED[:, :24]

    def loss(layers):
        results = through(layers, x, positions, with_loss=True)
        own = sum(r.indexer_loss.sum() for r in results if r.indexer_loss is not None)
        return language_weight * (sum(outs(results)) * X[:, :24]).sum() + indexer_weight * own

    return jax.grad(loss)(layers)


def published_names(numbers, layers):
    for n, layer in zip(numbers, layers, strict=True):
        for (*owners, leaf), variable in nnx.to_flat_state(nnx.state(layer)):
            own = [leaf] if leaf in ("ape", "attn_sink") else ["weight"]
            value = np.asarray(variable[...], np.float64)
            yield (
                ".".join([f"layers.{n}.attn", *owners, *own]),
                value.T if leaf == "kernel" else value,
            )


@pytest.mark.parametrize("name, numbers", [("v4", [1]), ("v4.1", [2, 4])])
def test_gradients_match_finite_differences_and_each_loss_trains_its_own(name, numbers):
    tiny, x = model(name), X[0, 2:24]
    layers = [tiny.layers[n] for n in numbers]

    def loss(path, step):
        steps = tiny.oracle(x, weights=tiny.weights | {path: tiny.weights[path] + step})
        own = [steps[n].indexer_loss if "indexer" in path else steps[n].output * x for n in numbers]
        return np.sum(own)

    for weights in ((0.0, 1.0), (1.0, 0.0)):
        for path, gradient in published_names(numbers, gradients(layers, *weights)):
            is_trained = weights["indexer" in path]
            assert np.isfinite(gradient).all() and gradient.any() == is_trained, path
            if is_trained:
                slope = (loss(path, 1e-8 * gradient) - loss(path, -1e-8 * gradient)) / 2e-8
                assert slope == pytest.approx((gradient**2).sum(), rel=1e-3), path


def test_gradients_pass_straight_through_the_rounding():
    """At this width the last block is short. Without an indexer, only rounding differs."""
    config = replace(model("v4").layers[2].config, compression=2, quantization="v4")
    plain, rounded = (
        jax.tree.leaves(gradients([build(CompressedAttention, each, None)], 1e-6, 0.0))
        for each in (replace(config, quantization=None), config)
    )
    for got, want in zip(rounded, plain, strict=True):
        assert 0 < np.linalg.norm(1e6 * (got - want)) < 0.15 * np.linalg.norm(1e6 * want)


def test_given_indices_and_the_dense_warm_up_replace_the_selection():
    tiny, x = model("v4"), X[:, :SHORT]
    every = np.broadcast_to(np.arange(10), (1, SHORT, 10))
    visible = np.where(every[0] < (np.arange(SHORT)[:, None] + 1) // 4, every[0], -1)
    expected = tiny.oracle(x[0], {1: {"selection": visible}})[1]
    (given,), (dense,) = (
        run(tiny.layers[1:2], x, with_loss=True, **choice)
        for choice in ({"indices": every}, {"dense": True})
    )
    assert_close([given.out[0], dense.out[0]], [expected.output] * 2)
    assert_close([given.indexer_loss[0], dense.indexer_loss[0]], [expected.indexer_loss] * 2, 1e-4)
    assert_array_equal(given.indices, every)


def abstract(preset, **keywords):
    configs = PRESETS[preset].compressed_attention, PRESETS[preset].indexer
    return nnx.eval_shape(lambda: CompressedAttention(*configs, rngs=nnx.Rngs(0), **keywords))


@pytest.mark.parametrize(
    "preset, token_bytes",
    [("deepseek-v4-flash", (584 + 68) / 4), ("deepseek-v4.1-flash", 288 + 68)],
)
def test_only_entries_and_their_keys_grow_with_the_context(preset, token_bytes):
    layer = abstract(preset, param_dtype=jnp.bfloat16)

    def size(*shape, **keywords):
        cache = jax.eval_shape(lambda: layer.init_cache(*shape, **keywords))
        assert isinstance(cache["entries"], QuantizedLatents)
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(cache))

    assert size(1, 2048) - size(1, 1024) == 1024 * token_bytes
    assert size(8, 256, sequences=2) - size(4, 256, sequences=2) == 1024 * token_bytes


def test_only_matrices_take_the_parameters_dtype():
    layer = abstract("deepseek-v4-flash", param_dtype=jnp.bfloat16)
    for path, variable in nnx.to_flat_state(nnx.state(layer)):
        assert variable.dtype == ("bfloat16" if path[-1] == "kernel" else "float32"), path
    x = jax.ShapeDtypeStruct((1, 8, 4096), jnp.bfloat16)
    with jax.enable_x64():
        (result,) = jax.eval_shape(lambda layer, x: through([layer], x, with_loss=True), layer, x)
    assert (result.out.dtype, result.indexer_loss.dtype) == ("bfloat16", "float32")


V4, V41 = (PRESETS[name] for name in ("deepseek-v4-flash", "deepseek-v4.1-flash"))


@pytest.mark.parametrize(
    "config, change, message",
    [
        (V4.compressed_attention, {"output_groups": 3}, "output_groups must divide"),
        (V4.compressed_attention, {"compression": 0}, "overlap needs a compression"),
        (V4.compressed_attention, {"compression": -1}, "compression must be at least 0"),
        (V4.compressed_attention, {"borrows_entries": True}, "borrows_entries needs version"),
        (V4.compressed_attention, {"quantization": "fp8"}, "quantization must be one of"),
        (V4.compressed_attention, {"version": "v5"}, "version must be one of"),
        (V4.compressed_attention, {"head_dim": 32}, "head_dim must hold rope's 64"),
        (V4.compressed_attention, {"rope": PRESETS["glm-5"].indexer.rope}, "rope.place must be"),
        (V41.indexer, {"uses_candidates": True}, "candidate_blocks must be None"),
        (V41.indexer, {"candidate_blocks": 0}, "candidate_blocks must be at least 1"),
        (V41.indexer, {"key_source": "own"}, "key_source must be one of"),
        (PRESETS["glm-5"].attention, {"quantization": "v4"}, "quantization must be one of"),
    ],
)
def test_bad_configurations(config, change, message):
    with pytest.raises(ValueError, match=message):
        replace(config, **change)


def test_bad_arguments():
    (window, sparse, _), (_, follower, source, _, second) = model("v4").layers, model("v4.1").layers
    x, at, rngs = X[:, :8], np.arange(8)[None], nnx.Rngs(0)
    cache, pool, table = sparse.init_cache(1, 8), sparse.init_cache(3, 4, sequences=2), [[0, 1]]
    paged = {"cache": pool, "page_table": table}
    shared = SharedKeys(normal(1, 8, 32), normal(1, 8, 32), None, None, 1, False)
    calls = {
        "sequences must be given with a page_table": lambda: sparse(x, at, **paged),
        r"sequences must have shape \(1,\)": lambda: sparse(x, at, **paged, sequences=at),
        r"sequences must have shape \(1, 8\)": lambda: sparse(
            x, at, **paged, starts=at, sequences=[0]
        ),
        "sequences must come with a page_table": lambda: sparse(x, at, cache=cache, sequences=[0]),
        "starts must come with a page_table": lambda: sparse(x, at, cache=cache, starts=at),
        "sequences must be None when": lambda: sparse(x, sequences=[0]),
        "the state of 2 sequences": lambda: sparse(x, at, cache=cache | {"state": pool["state"]}),
        "cache must be .* as init_cache": lambda: window(x, at, cache=cache),
        "cache must have the rows": lambda: sparse(
            x, at, cache=pool | {"entries": normal(1, 1, 32)}
        ),
        "length must be a multiple of 4": lambda: sparse.init_cache(3, 6, sequences=2),
        "drafts must be at least 0": lambda: sparse.init_cache(3, 8, drafts=-1),
        "sequences must be at least 1": lambda: window.init_cache(3, 8, sequences=0),
        "with_loss must be False": lambda: window(x, with_loss=True),
        "indices must be None": lambda: window(x, indices=at[..., None]),
        "indices must have shape": lambda: sparse(x, indices=at),
        "shared must hold an earlier layer's entries": lambda: follower(x),
        "shared must hold an earlier layer's candidates": lambda: second(x, shared=shared),
        "shared must be of type SharedKeys": lambda: follower(x, shared={}),
        "shared.compression must be 2": lambda: follower(x, shared=shared),
        "shared.entries must have shape": lambda: follower(
            x, shared=replace(shared, compression=2)
        ),
        "shared.is_cached must be True": lambda: follower(
            x, at, cache=follower.init_cache(1, 8), shared=replace(shared, compression=2)
        ),
        "context_axis must be None": lambda: source(
            x, at, cache=source.init_cache(1, 8), context_axis="context"
        ),
        "indexer must be None": lambda: CompressedAttention(window.config, V4.indexer, rngs=rngs),
        "indexer.key_source must be 'entries'": lambda: CompressedAttention(
            source.config, second.indexer.config, rngs=rngs
        ),
        "indexer.key_source must be 'input'": lambda: Indexer(V41.indexer, rngs=rngs),
        "config must be of type": lambda: CompressedAttention(V4, None, rngs=rngs),
    }
    for message, bad in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            bad()


@pytest.mark.gpu
@pytest.mark.parametrize("preset", [V4, V41], ids=["v4", "v4.1"])
def test_kernels_agree_with_the_reference(preset):
    """At the published widths, in training, and in prefill and decode from pages."""
    small = {"hidden_size": 256, "q_rank": 128}
    attention = replace(preset.compressed_attention, output_rank=64, **small)
    x, positions = normal(2, 512, 256), np.arange(512)[None]
    paged = {"page_table": np.int32([[3, 0], [1, 2]]), "sequences": np.int32([1, 0])}

    def results(layer):
        def loss(layer):
            result = layer(x, with_loss=True)
            return (result.out * x).sum() + result.indexer_loss.sum(), result.out

        cache = layer.init_cache(4, 256, sequences=2)
        first = layer(x[:, :-1], positions[:, :-1], cache=cache, **paged)
        last = layer(x[:, -1:], positions[:, -1:], cache=first.cache, **paged)
        return jax.grad(loss, has_aux=True)(layer), first.out, last.out

    configs = attention, replace(preset.indexer, **small)
    ours, reference = (
        jax.jit(results)(
            build(CompressedAttention, *configs, dtype="bfloat16", implementation=name)
        )
        for name in (None, "xla")
    )
    for got, want in zip(*map(jax.tree.leaves, (ours, reference)), strict=True):
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
