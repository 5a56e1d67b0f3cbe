"""A tiny call for each native library, which `python -m jax_dsa info` holds to the reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from jax_dsa._core import checks
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.expanded_mla.api import expanded_mla
from jax_dsa._ops.indexer_loss.routes import WINDOW_LSE

# A function of an implementation's name and some operands, and those operands.
type Trial = tuple[Callable[..., Any], tuple[Any, ...]]


def _small_integers(dtype: Any, *shape: int) -> np.ndarray:
    """Their sums are exact, so every implementation must select alike."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def _top_k() -> Trial:
    def select(implementation: str, scores: jax.Array) -> jax.Array:
        return jax_dsa.top_k(scores, 8, order="index", implementation=implementation)[1]

    return select, (_small_integers(np.float32, 4, 256),)


def _indexer(queries: int) -> Trial:
    def select(implementation: str, q: jax.Array, keys: jax.Array, weights: jax.Array) -> jax.Array:
        operands = jax_dsa.quantize_fp8(q), jax_dsa.quantize_fp8(keys), weights
        return jax_dsa.indexer_top_k(*operands, 8, implementation=implementation)[1]

    shapes = (queries, 32, 128), (256, 128), (queries, 32)
    return select, tuple(_small_integers(np.float32, *shape) for shape in shapes)


def _candidates() -> Trial:
    def pick(implementation: str, q: jax.Array, keys: jax.Array, weights: jax.Array) -> jax.Array:
        operands = jax_dsa.quantize_fp8(q), jax_dsa.quantize_fp8(keys), weights
        return jax_dsa.indexer_candidates(*operands, 8, implementation=implementation).blocks

    return pick, _indexer(queries=8 * multiprocessors())[1]


def _loss() -> Trial:
    def lse(implementation: str, q: jax.Array, keys: jax.Array) -> jax.Array:
        options: Any = {"scale": 0.04, "implementation": implementation}
        options["memory_budget"] = checks.memory_budget(None)
        return WINDOW_LSE({"q": q, "keys": keys, "ends": jnp.array([100, 128])}, **options)["lse"]

    return lse, (
        _small_integers(np.float16, 2, 1, 8, 576),
        _small_integers(np.float16, 128, 1, 576),
    )


def _expanded_attention() -> Trial:
    def attend(implementation: str, q: jax.Array, latents: jax.Array, up: jax.Array) -> jax.Array:
        no_turn = Rotation(jnp.ones((len(q), 32)), jnp.zeros((len(q), 32)), is_interleaved=True)
        options: Any = {"ends": jnp.arange(len(q)) + 1, "implementation": implementation}
        return expanded_mla(q, latents, up / 8, no_turn, None, scale=0.04, **options)[0]

    shapes = (100, 2, 192), (100, 128), (64, 2, 256)
    return attend, tuple(_small_integers(np.float16, *shape) for shape in shapes)


def _attention(
    backward: bool, queries: int = 2, keys: int = 128, deterministic: bool = False
) -> Trial:
    def attend(implementation: str, q: jax.Array, kv: jax.Array) -> jax.Array:
        indices = jnp.broadcast_to(jnp.arange(keys), (queries, keys))
        mla = partial(
            jax_dsa.sparse_mla,
            value_dim=512,
            implementation=implementation,
            deterministic=deterministic,
        )
        out, pull_back = jax.vjp(lambda kv: mla(q, kv, indices), kv)
        return pull_back(out)[0] if backward else out

    shapes = (queries, 8, 576), (keys, 576)
    return attend, tuple(_small_integers(np.float16, *shape) for shape in shapes)


def _quantized_attention() -> Trial:
    def attend(implementation: str, q: jax.Array, kv: jax.Array) -> jax.Array:
        cache = jax_dsa.quantize_latents(kv, "v4")
        return jax_dsa.sparse_mla(q, cache, ends=100, value_dim=512, implementation=implementation)

    return attend, (_small_integers(jnp.bfloat16, 2, 8, 512), _small_integers(np.float32, 128, 512))


def _grouped_attention(backward: bool) -> Trial:
    def attend(implementation: str, q: jax.Array, k: jax.Array) -> jax.Array:
        options: Any = {"ends": jnp.arange(len(q)) + 1, "implementation": implementation}
        out, pull_back = jax.vjp(lambda k: jax_dsa.sparse_attention(q, k, k, **options), k)
        return pull_back(out)[0] if backward else out

    return attend, tuple(_small_integers(np.float16, 100, heads, 64) for heads in (4, 2))


TRIALS: dict[str, Callable[[], Trial]] = {
    "top_k": _top_k,
    "indexer_decode": partial(_indexer, queries=1),
    "indexer_prefill": partial(_indexer, queries=16),
    "indexer_candidates": _candidates,
    "indexer_loss": _loss,
    "attention_forward": partial(_attention, backward=False),
    "attention_backward": partial(_attention, backward=True),
    "attention_unions": partial(_attention, backward=True, queries=2048, keys=1024),
    "attention_deterministic": partial(_attention, backward=True, deterministic=True),
    "attention_key_sets": _quantized_attention,
    "attention_expanded": _expanded_attention,
    "grouped_forward": partial(_grouped_attention, backward=False),
    "grouped_backward": partial(_grouped_attention, backward=True),
}
