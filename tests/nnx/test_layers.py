"""The Flax layers against their formulas, in training."""

import itertools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_dsa
from jax_dsa.nnx import PRESETS, Indexer, Rope, Router, RouterConfig, SparseAttention
from tests.support import layers
from tests.support.layers import (
    ATTENTION,
    COMPRESSED,
    HIDDEN,
    INDEXER,
    PLAIN,
    RANK,
    assert_close,
    build,
    call,
    normal,
)

T = 30
X, Q_LATENT = normal(2, T, HIDDEN), normal(2, T, RANK, seed=1)
# Each sequence's row, first column and length. The rest is padding.
PACKING = [(0, 0, 11), (0, 11, 1), (0, 12, 18), (1, 3, 17), (1, 22, 3)]
PACKED = np.full((2, T), -1)
for row, first, length in PACKING:
    PACKED[row, first : first + length] = np.arange(length)
ROUTER = RouterConfig(hidden_size=HIDDEN, experts=16, k=3, scale=1.5)


def poisoned(x):
    return np.where(PACKED[..., None] < 0, np.nan, x)


@jax.jit
def gradients(layer, x, language_weight, indexer_weight):
    def loss(layer, x):
        result = layer(x, PACKED, with_loss=True)
        return language_weight * (result.out * X).sum() + indexer_weight * result.indexer_loss.sum()

    return jax.grad(loss, (0, 1))(layer, x)


@pytest.mark.parametrize(
    "layout, expected", [("half_split", [-3, -4, 1, 2]), ("interleaved", [-2, 1, -4, 3])]
)
def test_rope_layouts(layout, expected):
    rope = Rope(channels=4, layout=layout, base=1)  # 11 radians is all but three right angles.
    x = jnp.array([[1.0, 2, 3, 4, 5]])
    np.testing.assert_allclose(rope(x, [-11])[0], [*expected, 5], atol=0.02)
    last = replace(rope, place="last")(jnp.roll(x, 1), [-11])
    np.testing.assert_allclose(last[0], [5, *expected], atol=0.02)


@pytest.mark.parametrize("name", PRESETS)
def test_published_rotations(name):
    rope, x, positions = PRESETS[name].indexer.rope, normal(3, 2, 128), np.array([0, 77, 5000])
    assert_close(jax.jit(rope)(x, positions), layers.rotated(x, positions, rope), 1e-3)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.quick
def test_packed_and_padded_sequences_follow_the_formulas(dense):
    layer = build(SparseAttention, ATTENTION, PLAIN)
    result = call(layer, poisoned(X), PACKED, dense=dense, with_loss=True)
    for row, first, length in PACKING:
        own = np.s_[row, first : first + length]
        out, indices, loss = layers.attention(layer, X[own], dense)
        np.testing.assert_array_equal(
            result.indices[own], np.where(indices < 0, -1, indices + first)
        )
        assert_close(result.out[own], out)
        np.testing.assert_allclose(result.indexer_loss[own], loss, atol=1e-5)
    padding = PACKED < 0
    assert not result.out[padding].any() and not result.indexer_loss[padding].any()
    assert (result.indices[padding] == -1).all()


@pytest.mark.quick
def test_compressed_keys_follow_the_formulas():
    indexer = build(Indexer, replace(COMPRESSED, quantization=None))
    chosen = call(indexer, poisoned(X), poisoned(Q_LATENT), PACKED)
    scores = jax_dsa.indexer_scores(*chosen[2:5], starts=chosen.starts, ends=chosen.ends)
    first_keys = [0, 2, 2, 0, 4]  # A row holds its sequences' keys one after the other.
    for (row, first, length), key in zip(PACKING, first_keys, strict=True):
        own = np.s_[row, first : first + length]
        expected = layers.index_scores(indexer, X[own], Q_LATENT[own])
        np.testing.assert_allclose(scores[own][:, key : key + length // 4], expected, atol=1e-5)
        indices = layers.best(expected, COMPRESSED.k)
        np.testing.assert_array_equal(chosen.indices[own], np.where(indices < 0, -1, indices + key))
    assert (chosen.indices[PACKED < 0] == -1).all()


def test_a_sequence_may_start_at_any_position():
    layer = build(SparseAttention, ATTENTION, PLAIN)
    shifted = np.where(PACKED < 0, -1, PACKED + 40)  # RoPE sees only distances.
    results = [call(layer, X, p, dense=False, with_loss=True) for p in (shifted, PACKED)]
    assert_close(*results)


def test_fewer_tokens_than_a_group_choose_nothing():
    chosen = call(build(Indexer, COMPRESSED), X[:, :3], Q_LATENT[:, :3])
    assert chosen.keys.shape == (2, 0, 32) and (chosen.indices == -1).all()


@pytest.mark.parametrize("config", [INDEXER, COMPRESSED], ids=["fp8", "fp4"])
def test_training_sees_the_quantized_values(config):
    chosen = call(build(Indexer, config), X, Q_LATENT, PACKED)
    plain = call(build(Indexer, replace(config, quantization=None)), X, Q_LATENT, PACKED)
    quantize = jax.jit(jax_dsa.quantize_fp8 if config is INDEXER else jax_dsa.quantize_fp4)
    np.testing.assert_array_equal(chosen.q, quantize(plain.q).dequantize())
    np.testing.assert_array_equal(chosen.keys, quantize(plain.keys).dequantize())
    window = {"starts": chosen.starts, "ends": chosen.ends}
    _, indices = jax_dsa.indexer_top_k(*chosen[2:5], config.k, **window)
    np.testing.assert_array_equal(chosen.indices, indices)


def test_each_loss_trains_its_own_parameters_and_ignores_padding():
    layer = build(SparseAttention, ATTENTION, replace(INDEXER, k=T))
    for weights in ((1.0, 0.0), (0.0, 1.0)):
        d_layer, d_x = gradients(layer, poisoned(X), *weights)
        for path, gradient in nnx.to_flat_state(nnx.state(d_layer)):
            assert np.isfinite(gradient[...]).all(), path
            assert gradient[...].any() == weights[path[0] == "indexer"], path
        assert np.isfinite(d_x).all() and d_x.any() == weights[0]


def test_fp8_gradients_agree_with_plain_ones_at_any_scale():
    """With k = T both choose the same keys, so only rounding differs.

    E4M3 rounds by up to 6%, which flips some ReLUs and moves the indexer's softmax. A gradient that
    passed through FP8 itself would vanish at the small scale.
    """
    plain, fp8, tiny = (
        gradients(build(SparseAttention, ATTENTION, replace(config, k=T)), X, weight, weight)[0]
        for config, weight in ((PLAIN, 1.0), (INDEXER, 1.0), (INDEXER, 1e-6))
    )
    assert_close(jax.tree.map(lambda x: x * 1e6, tiny), fp8)
    for got, want in zip(jax.tree.leaves(fp8), jax.tree.leaves(plain), strict=True):
        assert np.vdot(got, want) > 0.97 * np.linalg.norm(got) * np.linalg.norm(want)
        assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(want), rel=0.15)


def test_gradients_match_finite_differences():
    layer = build(SparseAttention, ATTENTION, replace(PLAIN, k=T))
    d_layer, _ = gradients(layer, X, 1.0, 1.0)

    def losses(layer):
        rows = [np.s_[row, first : first + length] for row, first, length in PACKING]
        results = [(layers.attention(layer, X[own]), X[own]) for own in rows]
        return np.sum([[(out * x).sum(), loss.sum()] for (out, _, loss), x in results], axis=0)

    variables = nnx.to_flat_state(nnx.state(layer))
    for (path, variable), gradient in zip(variables, jax.tree.leaves(d_layer), strict=True):
        value, ends = np.asarray(variable[...], np.float64), []
        for sign in (1, -1):
            variable.set_value(value + sign * 1e-7 * np.asarray(gradient, np.float64))
            ends.append(losses(layer)[int(path[0] == "indexer")])
        variable.set_value(value)
        assert (ends[0] - ends[1]) / 2e-7 == pytest.approx(float((gradient**2).sum()), rel=1e-3), (
            path
        )


def test_compressor_is_trained():
    def loss(indexer):
        chosen = indexer(poisoned(X), Q_LATENT, PACKED)
        q, keys = normal(2, T, 2, 8), normal(2, T // 4, 1, 8)
        return jax_dsa.indexer_loss(*chosen[2:5], q, keys, chosen.indices).sum()

    for gradient in jax.tree.leaves(jax.jit(jax.grad(loss))(build(Indexer, COMPRESSED))):
        assert np.isfinite(gradient).all() and gradient.any()


def test_a_layer_with_no_indexer_shares_indices():
    full, shared = build(SparseAttention, ATTENTION, PLAIN), build(SparseAttention, ATTENTION, None)
    nnx.update(shared, {name: x for name, x in nnx.state(full).items() if name != "indexer"})
    expected = call(full, X, PACKED, dense=False, with_loss=True)
    assert_close(call(shared, X, PACKED, indices=expected.indices).out, expected.out)


def test_given_indices_replace_the_indexers_and_its_cache_stays_complete():
    """Later draft steps pass the selection of the first."""
    layer, at = build(SparseAttention, ATTENTION, INDEXER), np.arange(T)[None]
    every_key = np.broadcast_to(np.arange(T), (2, T, T))
    given, dense = (
        call(layer, X, at, cache=layer.init_cache(2, T), **choice)
        for choice in ({"indices": every_key}, {"dense": True})
    )
    np.testing.assert_array_equal(given.indices, every_key)
    assert_close((given.out, given.cache), (dense.out, dense.cache))
    loss = call(layer, X, PACKED, indices=every_key, with_loss=True).indexer_loss
    assert_close(loss, call(layer, X, PACKED, dense=True, with_loss=True).indexer_loss)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "x_dtype, dtype, param_dtype, expected",
    [
        ("bfloat16", None, "float32", "float32"),
        ("bfloat16", None, "bfloat16", "bfloat16"),
        ("float32", "float16", "float32", "float16"),
    ],
)
def test_dtypes_follow_flax(x_dtype, dtype, param_dtype, expected, x64):
    def run(x, q_latent):
        keywords = {"dtype": dtype, "param_dtype": param_dtype, "rngs": nnx.Rngs(0)}
        layer, indexer = (
            SparseAttention(ATTENTION, INDEXER, **keywords),
            Indexer(COMPRESSED, **keywords),
        )
        cached = layer(x, PACKED, cache=layer.init_cache(2, T))
        floats = [layer(x).out, cached.out, cached.cache["latents"], indexer(x, q_latent).keys]
        weights, _ = Router(ROUTER, **keywords)(x)
        matrices, others = nnx.state((layer, indexer), nnx.PathContains("kernel"), ...)
        return floats, matrices, [others, layer(x, with_loss=True).indexer_loss, weights]

    with jax.enable_x64(x64):
        trees = jax.eval_shape(run, X.astype(x_dtype), Q_LATENT.astype(x_dtype))
    dtypes = [{x.dtype.name for x in jax.tree.leaves(tree)} for tree in trees]
    assert dtypes == [{expected}, {param_dtype}, {"float32"}]


@pytest.mark.quick
def test_routers():
    router = build(Router, ROUTER)
    scores = np.sqrt(np.logaddexp(X.astype(np.float64) @ np.asarray(router.kernel[...]), 0))
    hashed = build(Router, replace(ROUTER, hash_vocabulary=50))
    hashed.kernel[...] = router.kernel[...]
    ids = np.arange(2 * T).reshape(2, T) % 50
    best = np.argsort(-(scores + np.asarray(router.bias[...])))[..., :3]
    for layer, expected in ((router, best), (hashed, np.asarray(hashed.tid2eid[...])[ids])):
        weights, experts = call(layer, X, ids)
        np.testing.assert_array_equal(experts, expected)
        chosen = np.take_along_axis(scores, expected, -1)
        assert_close(weights, 1.5 * chosen / chosen.sum(-1, keepdims=True))
        d_layer = nnx.jit(nnx.grad(lambda layer: layer(X, ids)[0][..., 0].sum()))(layer)
        assert list(d_layer) == ["kernel"] and d_layer["kernel"][...].any()


@pytest.mark.quick
def test_linen():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, positions):
            attention = nnx.bridge.to_linen(SparseAttention, ATTENTION, PLAIN, name="attention")
            result = attention(x, positions, with_loss=True)
            return result, nnx.bridge.to_linen(Router, ROUTER, name="router")(result.out)

    layer, router = build(SparseAttention, ATTENTION, PLAIN), build(Router, ROUTER)
    params, stats = nnx.state({"attention": layer, "router": router}, nnx.Param, nnx.BatchStat)
    variables = {"params": nnx.to_pure_dict(params), "batch_stats": nnx.to_pure_dict(stats)}
    made = jax.eval_shape(Block().init, jax.random.key(0), X, PACKED)
    assert jax.tree.map(jnp.shape, made) == jax.tree.map(jnp.shape, variables)
    expected = call(layer, X, PACKED, dense=False, with_loss=True)
    assert_close(jax.jit(Block().apply)(variables, X, PACKED), (expected, router(expected.out)))

    module = nnx.bridge.to_linen(SparseAttention, ATTENTION, PLAIN)
    variables = {"params": variables["params"]["attention"]}

    @jax.jit
    def prefill(variables):
        cache = module.apply(variables, 2, T, nnx_method="init_cache")
        return module.apply(variables, X, np.arange(T)[None], cache=cache).out

    assert_close(prefill(variables)[0], layers.attention(layer, X[0])[0])


def test_one_export_serves_all_sizes():
    layer, indexer = build(SparseAttention, ATTENTION, INDEXER), build(Indexer, COMPRESSED)

    def run(x):
        return layer(x), indexer(x, x[..., :RANK]).indices

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, t, {HIDDEN}"), jnp.float32)
    exported = jax.export.deserialize(
        jax.export.export(jax.jit(run), platforms=["cpu"])(shape).serialize()
    )
    expected = jax.jit(run)(X)
    for batch, tokens in ((2, T), (1, 9)):
        part = jax.tree.map(lambda x, b=batch, t=tokens: x[:b, :t], expected)
        assert_close(exported.call(X[:batch, :tokens]), part)


@pytest.mark.parametrize(
    "name, attention, indexer",
    [("deepseek-v3.2", 187_107_328, 13_959_424), ("glm-5", 165_022_208, 9_371_904)],
)
def test_presets_have_the_published_sizes(name, attention, indexer):
    config = PRESETS[name]
    layer = nnx.eval_shape(
        lambda: SparseAttention(config.attention, config.indexer, rngs=nnx.Rngs(0))
    )
    sizes = [
        sum(math.prod(x.shape) for x in jax.tree.leaves(part)) for part in (layer, layer.indexer)
    ]
    assert sizes == [attention + indexer, indexer]


BAD_CONFIGS = [
    (INDEXER, {"head_dim": 48}, "head_dim must be a power of two"),
    (INDEXER, {"head_dim": 8}, "head_dim must hold rope's 16"),
    (COMPRESSED, {"head_dim": 16}, "head_dim must be a multiple of 32"),
    (INDEXER, {"quantization": "int8"}, "quantization must be one of"),
    (INDEXER, {"k": 0}, "k must be at least 1"),
    (INDEXER, {"rope": None}, "rope must be of type Rope"),
    (ATTENTION, {"heads": 2.0}, "heads must be a static integer"),
    (ATTENTION, {"scale": math.nan}, "scale must be positive"),
    (ATTENTION.rope, {"channels": 3}, "channels must be even"),
    (ATTENTION.rope, {"layout": "neox"}, "layout must be one of"),
    (ROUTER, {"k": 17}, "k must be at most the 16 experts"),
    (ROUTER, {"num_groups": 3, "top_groups": 1}, "num_groups must divide"),
]


@pytest.mark.parametrize("config, change, message", BAD_CONFIGS)
def test_bad_configurations(config, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(config, **change)


def test_bad_arguments():
    layer, shared = (build(SparseAttention, ATTENTION, config) for config in (INDEXER, None))
    indexer, hashed = build(Indexer, COMPRESSED), build(Router, replace(ROUTER, hash_vocabulary=9))
    cache, keys, rngs = layer.init_cache(2, T), indexer.init_cache(2, T), nnx.Rngs(0)
    table, indices = np.zeros((3, 1), int), np.zeros((2, T, 1), int)
    uneven = cache | {"indexer": layer.indexer.init_cache(2, 3)}
    calls = {
        r"x must have shape \[B, T, 48\]": lambda: layer(X[0]),
        "positions must have shape": lambda: layer(X, np.arange(T)),
        "positions must hold integers": lambda: layer(X, X[..., 0]),
        "positions must be given": lambda: layer(X, cache=cache),
        "cache must have x's 1 rows": lambda: layer(X[:1], PACKED[:1], cache=cache),
        "cache must be .* as init_cache": lambda: layer(X, PACKED, cache=keys),
        "cache must be .* got bool": lambda: layer(X, PACKED, cache=True),
        "page_table must be None": lambda: layer(X, page_table=table),
        "page_table must have shape": lambda: layer(X, PACKED, cache=cache, page_table=table),
        "with_loss must be False": lambda: layer(X, PACKED, cache=cache, with_loss=True),
        "indices must be given": lambda: shared(X),
        "indices must have shape": lambda: shared(X, indices=indices[0]),
        "q_latent must have shape": lambda: indexer(X, Q_LATENT[:1]),
        "starts must come with": lambda: indexer(X, Q_LATENT, PACKED, cache=keys, starts=PACKED),
        "token_ids must be given": lambda: hashed(X),
        "length must be at least 1": lambda: layer.init_cache(2, 0),
        "indexer.compression must be 1": lambda: SparseAttention(ATTENTION, COMPRESSED, rngs=rngs),
        "config must be of type": lambda: Indexer(PRESETS["glm-5"], rngs=rngs),
        "sharding must map": lambda: Indexer(INDEXER, sharding={"head": "x"}, rngs=rngs),
        "sharding must map .* 0": lambda: Indexer(INDEXER, sharding={"heads": 0}, rngs=rngs),
        "rngs must be of type Rngs": lambda: Indexer(INDEXER, rngs=0),
        "param_dtype must be": lambda: Indexer(INDEXER, param_dtype=None, rngs=rngs),
        "cache must have the rows and lengths": lambda: layer(X, PACKED, cache=uneven),
        "dtype must be float32": lambda: Router(ROUTER, dtype=jnp.int8, rngs=rngs),
    }
    for message, bad in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            bad()


@pytest.mark.gpu
def test_kernels_agree_with_the_reference():
    """At the published widths, in training and from a cache.

    The two round to bfloat16 at different points, and may swap keys that all but tie.
    """
    preset = PRESETS["deepseek-v3.2"]
    attention = replace(preset.attention, hidden_size=256, q_rank=128, heads=64)
    indexer = replace(preset.indexer, hidden_size=256, q_rank=128, k=256)
    x, positions = normal(2, 512, 256), np.arange(512)[None]

    def run(layer):
        def loss(layer):
            result = layer(x, with_loss=True)
            return (result.out * x).sum() + result.indexer_loss.sum(), result.out

        table = np.arange(16).reshape(2, 8)[:, ::-1]
        paged = layer(
            x[:, :-1], positions[:, :-1], cache=layer.init_cache(16, 64), page_table=table
        )
        last = layer(x[:, -1:], positions[:, -1:], cache=paged.cache, page_table=table)
        return jax.grad(loss, has_aux=True)(layer), paged.out, last.out

    ours, reference = (
        build(SparseAttention, attention, indexer, dtype=jnp.bfloat16, implementation=name)
        for name in (None, "xla")
    )
    lowered = jax.jit(run).lower(ours)
    assert "top_k(" not in lowered.as_text() and "custom_call" in lowered.as_text()
    results = lowered.compile()(ours), jax.jit(run)(reference)
    for got, want in itertools.zip_longest(*map(jax.tree.leaves, results)):
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_training_saves_no_copy_of_a_matrix_and_only_inference_keeps_products_apart():
    layer = build(SparseAttention, ATTENTION, INDEXER)

    def forward(layer, x):
        return layer(x).out

    def saved(layer, x):
        return jax.tree.leaves(jax.vjp(forward, layer, x)[1])

    def barriers_on(kernel, f):
        lines = jax.jit(f).lower(layer, X).as_text().splitlines()
        kind = "tensor<{}x{}xf32>".format(*kernel.shape)
        return sum("optimization_barrier" in line and kind in line for line in lines)

    for linear in (layer.q_a_proj, layer.kv_a_proj_with_mqa):
        assert barriers_on(linear.kernel, forward) and not barriers_on(linear.kernel, saved)
