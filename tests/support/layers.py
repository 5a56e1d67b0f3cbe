"""Tiny layers, and their formulas in float64 NumPy, for one sequence at a time."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_dsa.nnx import AttentionConfig, IndexerConfig, Rope, Yarn

HIDDEN, RANK, K = 48, 24, 6
ROPE = Rope(channels=16, layout="interleaved", yarn=Yarn(factor=4, length=64))
ATTENTION = AttentionConfig(
    hidden_size=HIDDEN, heads=4, q_rank=RANK, kv_rank=32, nope_dim=8, value_dim=12, rope=ROPE
)
INDEXER = IndexerConfig(
    hidden_size=HIDDEN,
    q_rank=RANK,
    heads=16,  # With few heads, all ReLUs are often zero, and scores tie.
    head_dim=32,
    k=K,
    rope=replace(ROPE, layout="half_split"),
)
PLAIN = replace(INDEXER, quantization=None)
COMPRESSED = replace(
    INDEXER, k=3, rope=replace(ROPE, place="last"), quantization="fp4", compression=4
)


def build(kind, *configs, **keywords):
    """A layer in which every variable matters: norms and biases are random too."""
    layer = nnx.eval_shape(lambda: kind(*configs, rngs=nnx.Rngs(0), **keywords))
    for seed, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(layer))):
        like, random = variable.get_value(), np.random.default_rng(seed)
        values = random.normal(size=like.shape)
        if path[-1] == "tid2eid":
            values = random.integers(configs[0].experts, size=like.shape)
        elif path[-1] == "kernel":
            values /= like.shape[0] ** 0.5
        elif path[-1] == "scale":
            values = 1 + values / 4
        variable.set_value(jnp.asarray(values.astype(like.dtype)))
    return layer


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def call(layer, *arguments, **keywords):
    static = tuple((name, x) for name, x in keywords.items() if isinstance(x, bool))
    arrays = {name: x for name, x in keywords.items() if not isinstance(x, bool)}
    return _call(layer, static, arguments, arrays)


@jax.jit(static_argnums=1)
def _call(layer, static, arguments, arrays):
    return layer(*arguments, **dict(static), **arrays)


def assert_close(actual, expected, tolerance=2e-5):
    """Leaf by leaf, relative to the largest expected value."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for got, want in zip(actual, expected, strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert np.isfinite(want).all()
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def rotated(x, positions, rope):
    pairs = np.arange(rope.channels // 2)
    frequencies = rope.base ** (-pairs / len(pairs))
    if yarn := rope.yarn:
        fast, slow = (
            len(pairs) * np.log(yarn.length / (2 * np.pi * beta)) / np.log(rope.base)
            for beta in (32, 1)
        )
        ramp = np.interp(pairs, [max(np.floor(fast), 0), np.ceil(slow)], [0, 1])
        frequencies = frequencies * (1 - ramp + ramp / yarn.factor)
    first = 0 if rope.place == "first" else x.shape[-1] - rope.channels
    real, imaginary = first + 2 * pairs, first + 2 * pairs + 1
    if rope.layout == "half_split":
        real, imaginary = first + pairs, first + len(pairs) + pairs
    angles = np.reshape(positions, (-1, *[1] * (x.ndim - 1))) * frequencies
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    x = x.copy()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def index_scores(indexer, x, q_latent):
    """`[T, N]`, unquantized, with `-inf` for keys that lie ahead."""
    config, positions = indexer.config, np.arange(len(x))
    q = _times(q_latent, indexer.wq_b).reshape(len(x), config.heads, -1)
    group = config.compression
    if group == 1:
        keys = _times(x, indexer.wk)
        keys = _rms_norm(keys - keys.mean(-1, keepdims=True), indexer.k_norm)
        keys += np.asarray(indexer.k_norm.bias[...])
    else:
        keys = compressed(indexer.compressor, x, group, config.head_dim)
    keys = rotated(keys, group * np.arange(len(keys)), config.rope)
    dots = np.einsum("thd,nd->thn", rotated(q, positions, config.rope), keys)
    weights = _times(x, indexer.weights_proj) / np.sqrt(config.heads * config.head_dim)
    scores = np.einsum("th,thn->tn", weights, np.maximum(dots, 0))
    return np.where(np.arange(len(keys)) < (positions[:, None] + 1) // group, scores, -np.inf)


def best(scores, k):
    """The indices of each row's best finite scores, ascending, then -1."""
    indices = np.full((len(scores), k), -1)
    for row, out in zip(scores, indices, strict=True):
        chosen = np.argsort(-row, kind="stable")[: min(k, np.isfinite(row).sum())]
        out[: len(chosen)] = np.sort(chosen)
    return indices


def attention(layer, x, dense=False):
    """The output, indices and indexer's loss, with every head's keys and values written out."""
    config, positions, nope = layer.config, np.arange(len(x)), layer.config.nope_dim
    q_latent = _rms_norm(_times(x, layer.q_a_proj), layer.q_a_layernorm, config.norm_epsilon)
    q = _times(q_latent, layer.q_b_proj).reshape(len(x), config.heads, -1)
    latent, shared = np.split(_times(x, layer.kv_a_proj_with_mqa), [config.kv_rank], -1)
    latent = _rms_norm(latent, layer.kv_a_layernorm, config.norm_epsilon)
    expanded = _times(latent, layer.kv_b_proj)
    keys, values = np.split(expanded.reshape(len(x), config.heads, -1), [nope], -1)
    turned_q, shared = (rotated(part, positions, config.rope) for part in (q[..., nope:], shared))
    logits = np.einsum("thd,nhd->htn", q[..., :nope], keys)
    logits += np.einsum("thd,nd->htn", turned_q, shared)

    scores = index_scores(layer.indexer, x, q_latent)
    indices = best(scores, layer.indexer.config.k)
    mask = np.isfinite(scores) if dense else (indices[..., None] == positions).any(1)
    weights = _softmax(np.where(mask, logits * (config.scale or q.shape[-1] ** -0.5), -np.inf))
    out = _times(np.einsum("htn,nhv->thv", weights, values).reshape(len(x), -1), layer.o_proj)
    target, guess = weights.mean(0), _softmax(np.where(mask, scores, -np.inf))
    loss = (target * np.log(np.where(mask, target, 1) / np.where(mask, guess, 1))).sum(-1)
    return out, indices, loss


def compressed(compressor, x, group, width, overlap=True):
    values = _times(x, compressor.wkv)
    gates = _times(x, compressor.wgate) + np.asarray(compressor.ape[...])[np.arange(len(x)) % group]
    keys = np.zeros((len(x) // group, width))
    for j, key in enumerate(keys):
        before, own = slice(max(j - 1, 0) * group, j * group), slice(j * group, (j + 1) * group)
        a, z = (
            np.vstack([part[before, :width], part[own, width:]]) if overlap else part[own]
            for part in (values, gates)
        )
        key[:] = (_softmax(z.T) * a.T).sum(-1)
    return _rms_norm(keys, compressor.norm)


def _times(x, linear):
    return x @ np.asarray(linear.kernel[...], np.float64)


def _rms_norm(x, norm, epsilon=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * np.asarray(norm.scale[...])


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
