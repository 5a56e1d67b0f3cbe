"""The tiny layers whose states and caches are stored, and the steps that are run on them."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from flax import nnx

from jax_dsa.nnx import (
    AttentionConfig,
    Indexer,
    IndexerConfig,
    Rope,
    Router,
    RouterConfig,
    SparseAttention,
    Yarn,
)
from tests.compatibility import inputs, stored

YARN = Yarn(factor=4, length=64)
ROPE = Rope(channels=16, layout="interleaved", yarn=YARN)
ATTENTION = AttentionConfig(
    hidden_size=24, heads=2, q_rank=12, kv_rank=16, nope_dim=8, value_dim=12, rope=ROPE
)
INDEXER = IndexerConfig(
    hidden_size=24, q_rank=12, heads=16, head_dim=32, k=4, rope=replace(ROPE, layout="half_split")
)
COMPRESSED = replace(
    INDEXER, k=3, rope=replace(ROPE, place="last"), quantization="fp4", compression=4
)
ROUTER = RouterConfig(hidden_size=24, experts=16, k=3, scale=1.5)

LAYERS = {
    "attention": (SparseAttention, ATTENTION, INDEXER),
    "indexer": (Indexer, INDEXER),
    "compressed_indexer": (Indexer, COMPRESSED),
    "router": (Router, ROUTER),
    "hash_router": (Router, replace(ROUTER, hash_vocabulary=20)),
}

# The prefill ends inside a group of four tokens, so the next compressed key needs the ring.
PREFILL, DECODE = slice(0, 18), slice(18, 32)
TOLERANCES = (1e-4, 1e-4)


@dataclass(frozen=True)
class CacheCase:
    layer: str
    rows: int
    length: int
    is_paged: bool = False


CACHES = {
    "attention_dense": CacheCase("attention", 2, 32),
    "attention_paged": CacheCase("attention", 9, 8, is_paged=True),
    "fp8_dense": CacheCase("indexer", 2, 32),
    "fp4_dense": CacheCase("compressed_indexer", 2, 8),
    "fp4_paged": CacheCase("compressed_indexer", 9, 2, is_paged=True),
}
EXPORTED_STEPS = {"attention_paged": "AttentionResult", "fp4_dense": "Selection"}


def abstract(name):
    kind, *configs = LAYERS[name]
    return nnx.eval_shape(lambda: kind(*configs, rngs=nnx.Rngs(0)))


def variables(layer):
    """By kind and path. The kind decides what is trained, and the collection in Linen."""
    return {
        "/".join((type(variable).__name__, *path)): variable
        for path, variable in nnx.iter_graph(layer)
        if isinstance(variable, nnx.Variable)
    }


def with_state(name, state):
    layer = abstract(name)
    assert _types(state) == _types({key: x.get_value() for key, x in variables(layer).items()})
    for key, variable in variables(layer).items():
        variable.set_value(state[key])
    return layer


def restored(name):
    return with_state(name, stored.read_arrays(f"states/{name}"))


def restored_cache(layer, name):
    """Restored by path into the structure of a new cache, as checkpointers do."""
    empty = jax.eval_shape(lambda: layer.init_cache(CACHES[name].rows, CACHES[name].length))
    arrays = stored.read_arrays(f"caches/{name}")
    assert _types(arrays) == _types(stored.by_path(empty))
    return jax.tree.unflatten(jax.tree.structure(empty), map(arrays.get, stored.by_path(empty)))


def tokens(span):
    return {
        "x": inputs.floats("x", (2, 32, 24))[:, span],
        "q_latent": inputs.floats("q_latent", (2, 32, 12))[:, span],
        "token_ids": inputs.integers("token_ids", (2, 32), 0, 20)[:, span],
        "positions": np.tile(np.arange(32, dtype=np.int32), (2, 1))[:, span],
    }


def placing(name):
    page_table = np.array([[7, 2, 5, 0], [1, 8, 3, 6]], np.int32)
    return {"page_table": page_table} if CACHES[name].is_paged else {}


@jax.jit
def step(layer, tokens, **caching):
    if isinstance(layer, Router):
        return layer(tokens["x"], tokens["token_ids"])
    if isinstance(layer, Indexer):
        return layer(tokens["x"], tokens["q_latent"], tokens["positions"], **caching)
    return layer(tokens["x"], tokens["positions"], **caching)


def observed(result):
    """The parts that are compared. Quantized ones are not, as the last bit can tip a rounding."""
    if hasattr(result, "out"):
        return result.out, result.indices
    return (result.weights, result.indices) if hasattr(result, "indices") else result


def _types(arrays):
    return {key: (x.shape, x.dtype) for key, x in arrays.items()}
