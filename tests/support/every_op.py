"""A small call of every op and of every gradient, for tests that apply to them all."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa as dsa
from jax_dsa import KeySet, PagedKeys, quantize_fp4, quantize_fp8, quantize_latents
from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.expanded_mla.api import expanded_mla
from jax_dsa._ops.up_projection.api import absorb_queries

# The axes of each operand. Letters can be sharded or symbolic.
FLOATS = {
    "scores": "b t n",
    "iq": "b t 2 64",
    "keys": "b n 64",
    "w": "b t 2",
    "q": "b t 4 16",
    "kv": "b n 16",
    "k": "b n 2 16",
    "sinks": "4",
    "up": "12 4 20",
    "pool": "p 4 64",
    "new": "b t 64",
    "logits": "b t 8",
}
INTEGERS = {"ends": "b t", "slots": "b t", "chosen": "b t 5", "table": "b 3", "experts": "10 2"}
SIZES = {"b": 2, "t": 4, "n": 12, "p": 8}
BIG = {"memory_budget": 1 << 40}

DIFFERENTIABLE = {
    "top_k": lambda scores, ends: dsa.top_k(scores, 3, ends=ends, offsets=ends),
    "scores": lambda iq, keys, w, ends: dsa.indexer_scores(iq, keys, w, ends=ends, **BIG),
    "paged_scores": lambda iq, pool, table, w, ends: dsa.indexer_scores(
        iq, PagedKeys(quantize_fp4(pool), table), w, ends=ends
    ),
    "pool_scores": lambda iq, pool, table, w, ends: dsa.indexer_scores(
        iq, PagedKeys(pool, table), w, ends=ends
    ),
    "write": lambda pool, new, slots: dsa.write_keys(pool, new, slots),
    "mla": lambda q, kv, chosen, sinks: dsa.sparse_mla(q, kv, chosen, value_dim=8, sinks=sinks),
    "attention": lambda q, k, chosen: dsa.sparse_attention(q, k, k, chosen, deterministic=True),
    "paged_mla": lambda q, pool, table, chosen, ends: dsa.sparse_mla(
        q, PagedKeys(pool[..., :16], table), chosen, value_dim=8, ends=ends
    ),
    "mla_windows": lambda q, pool, table, ends, sinks: dsa.sparse_mla(
        q, PagedKeys(pool[..., :16], table), value_dim=8, ends=ends, sinks=sinks
    ),
    "key_sets": lambda q, kv, pool, table, chosen, ends, sinks: dsa.sparse_mla(
        q,
        [KeySet(kv, starts=ends - 4, ends=ends), KeySet(PagedKeys(pool[..., :16], table), chosen)],
        value_dim=8,
        sinks=sinks,
    ),
    "latents": lambda q, kv, chosen: dsa.sparse_mla(
        widened(q), quantize_latents(widened(kv), "v4.1_fp4"), chosen, value_dim=8
    ),
    "windows": lambda q, k, ends: dsa.sparse_attention(q, k, k, starts=ends - 4, ends=ends),
    "loss": lambda iq, keys, w, q, k, chosen: dsa.indexer_loss(iq, keys, w, q, k, chosen, **BIG),
    "dense_loss": lambda iq, keys, w, q, k, ends: dsa.indexer_loss(iq, keys, w, q, k, ends=ends),
    "absorb": lambda q, up, w: absorb_queries(q, up, rotation(w), None),
    "expanded": lambda q, kv, up, w, chosen: expanded_mla(
        q, kv, up, rotation(w), chosen, scale=0.1
    ),
    "gate": lambda logits: dsa.moe_gate(logits, 2, num_groups=4, top_groups=2, return_scores=True),
    "hash": lambda logits, ends, experts: dsa.moe_gate(
        logits, 2, token_ids=ends, expert_table=experts
    ),
}
FORWARD_ONLY = {
    "select": lambda iq, keys, w, ends: dsa.indexer_top_k(
        quantize_fp8(iq), quantize_fp4(dsa.hadamard(keys)), w, 3, ends=dsa.causal_ends(ends), **BIG
    ),
    "two_levels": lambda iq, keys, w, ends: dsa.indexer_top_k(
        iq, keys, w, 3, candidates=dsa.indexer_candidates(iq, keys, w, 2, block_size=4, ends=ends)
    ),
    "origins": lambda iq, keys, w, ends, slots: (
        candidates := dsa.indexer_candidates(iq, keys, w, 2, block_size=4, origins=ends),
        dsa.indexer_top_k(iq, keys, w, 3, ends=slots, candidates=candidates),
        dsa.indexer_scores(iq, keys, w, candidates=candidates),
    ),
    "slots": lambda chosen, table: dsa.physical_slots(chosen, table, 4),
    "bytes": lambda pool: [
        dsa.pool_from_bytes(dsa.pool_to_bytes(quantize(pool)), channels=64).dequantize()
        for quantize in (quantize_fp8, quantize_fp4)
    ],
    "latent_bytes": lambda pool, new, slots: dsa.pool_from_bytes(
        dsa.pool_to_bytes(
            dsa.write_keys(*(quantize_latents(widened(x), "v4") for x in (pool, new)), slots)
        ),
        format="v4",
    ).dequantize(),
}
CALLS = [*DIFFERENTIABLE, *FORWARD_ONLY]


def widened(x):
    """To the 512 channels of quantized latents."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 512 - x.shape[-1])])


def rotation(cos):
    cos = jax.lax.stop_gradient(cos.astype(jnp.float32))
    return Rotation(cos, 1 - cos, is_interleaved=True)


def call(name):
    """A function of a dict of operands, which returns results and gradients, and their axes."""
    op = (DIFFERENTIABLE | FORWARD_ONLY)[name]

    def run(operands):
        floats = {key: x for key, x in operands.items() if key in FLOATS}

        def total(floats):
            results = op(**operands | floats)
            first = jax.tree.leaves(results)[0].astype(jnp.float32)
            return jnp.sum(jnp.maximum(first, -9) ** 2), results

        return jax.grad(total, has_aux=True)(floats) if name in DIFFERENTIABLE else op(**operands)

    return run, {key: (FLOATS | INTEGERS)[key].split() for key in inspect.signature(op).parameters}


def shape(axes, sizes=SIZES):
    return tuple(sizes[axis] if axis in sizes else int(axis) for axis in axes)


def operands(axes, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)

    def make(name, shape):
        if name in FLOATS:
            return (random.integers(-4, 5, shape) / 4).astype(dtype)
        if name == "slots":
            return random.permutation(40)[: np.prod(shape)].reshape(shape).astype(np.int32)
        return random.integers(-1, 10, shape, np.int32)

    return {name: make(name, shape(each)) for name, each in axes.items()}


def assert_same(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
