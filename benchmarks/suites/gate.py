"""DeepSeek-V4's expert gate, beside plain jitted JAX and SGLang's fused kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks.arrays import to_numpy
from benchmarks.cases import Case, Contender, Jax, Table, Torch
from benchmarks.peers import sglang_kernels

MODELS = {"V4-Flash": (256, 1.5), "V4-Pro": (384, 2.5)}  # Experts and scale.
TOKENS = (1, 16, 64, 128, 256, 512, 1024, 4096, 8192)
K = 6
VOCABULARY = 129_280


def tables(smoke: bool) -> list[Table]:
    sizes = [(model, tokens) for model in MODELS for tokens in ((3,) if smoke else TOKENS)]
    note = "bfloat16 logits, sqrt-softplus, k=6. SGLang writes float32 weights"
    return [
        Table("Top-k routing", [_top_k_case(*size) for size in sizes], f"{note}."),
        Table(
            "Hash routing",
            [_hash_case(*size) for size in sizes],
            f"{note}, is given float32 logits, and leaves the scale to a later kernel.",
        ),
    ]


def _top_k_case(model: str, tokens: int) -> Case:
    experts, scale = MODELS[model]

    def inputs() -> tuple[jax.Array, ...]:
        return _logits(tokens, experts), 0.1 * jax.random.normal(jax.random.key(1), (experts,))

    def ours(logits: jax.Array, bias: jax.Array) -> Any:
        return jax_dsa.moe_gate(logits, K, bias=bias, scale=scale)

    def plain(choose: Any, logits: jax.Array, bias: jax.Array) -> Any:
        chosen = choose(_activate(logits) + bias)
        return _weigh(logits, chosen, scale), chosen

    def expect(logits: jax.Array, bias: jax.Array) -> Any:
        return _exact_scores(logits), to_numpy(bias)

    def check(output: Any, expected: Any) -> None:
        scores, bias = expected
        # Rounding may swap two experts that all but tie, so compare what the choices are worth.
        chosen = _check_weights(output, scores, scale)
        best = -np.sort(-(scores + bias))[:, :K]
        np.testing.assert_allclose(np.take_along_axis(scores + bias, chosen, 1), best, rtol=1e-5)
        assert np.diff(np.sort(chosen)).all(), "an expert is repeated"

    contenders: list[Contender] = [
        Jax("jax_dsa", ours, ours=True),
        Jax("JAX, lax.top_k", functools.partial(plain, lambda x: jax.lax.top_k(x, K)[1])),
        Jax("JAX, argmax", functools.partial(plain, _repeated_argmax)),
        Torch("SGLang", functools.partial(sglang_kernels.top_k_gate, k=K, scale=scale)),
    ]
    return Case(f"{model}, T={tokens}", inputs, contenders, expect, check)


def _hash_case(model: str, tokens: int) -> Case:
    experts, scale = MODELS[model]

    def inputs() -> tuple[jax.Array, ...]:
        ids = jax.random.randint(jax.random.key(1), (tokens,), 0, VOCABULARY)
        table = jax.random.randint(jax.random.key(2), (VOCABULARY, K), 0, experts)
        return _logits(tokens, experts), ids, table

    def ours(logits: jax.Array, ids: jax.Array, table: jax.Array) -> Any:
        return jax_dsa.moe_gate(logits, K, token_ids=ids, expert_table=table, scale=scale)

    def plain(logits: jax.Array, ids: jax.Array, table: jax.Array) -> Any:
        chosen = table.at[ids].get(mode="promise_in_bounds")
        return _weigh(logits, chosen, scale), chosen

    def expect(logits: jax.Array, ids: jax.Array, table: jax.Array) -> Any:
        return _exact_scores(logits), to_numpy(table)[to_numpy(ids)]

    def check(output: Any, expected: Any, scale: float = scale) -> None:
        scores, entries = expected
        np.testing.assert_array_equal(_check_weights(output, scores, scale), entries)

    contenders: list[Contender] = [
        Jax("jax_dsa", ours, ours=True),
        Jax("JAX", plain),
        Torch(
            "SGLang",
            functools.partial(sglang_kernels.hash_gate, scale=scale),
            functools.partial(check, scale=1),
        ),
    ]
    return Case(f"{model}, T={tokens}", inputs, contenders, expect, check)


def _logits(tokens: int, experts: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (tokens, experts)).astype(jnp.bfloat16)


def _activate(logits: jax.Array) -> jax.Array:
    return jnp.sqrt(jax.nn.softplus(logits.astype(jnp.float32)))


def _weigh(logits: jax.Array, chosen: jax.Array, scale: float) -> jax.Array:
    scores = _activate(jnp.take_along_axis(logits, chosen, 1, mode="promise_in_bounds"))
    return (scores / (scores.sum(1, keepdims=True) + 1e-20) * scale).astype(logits.dtype)


def _repeated_argmax(merit: jax.Array) -> jax.Array:
    chosen = []
    for _ in range(K):
        chosen.append(jnp.argmax(merit, 1, keepdims=True))
        merit = jnp.where(jnp.arange(merit.shape[1])[None] == chosen[-1], -jnp.inf, merit)
    return jnp.concatenate(chosen, 1)


def _exact_scores(logits: jax.Array) -> np.ndarray:
    return np.sqrt(np.logaddexp(to_numpy(logits).astype(np.float64), 0))


def _check_weights(output: Any, scores: np.ndarray, scale: float) -> np.ndarray:
    """Checks the weights of the experts that a contender chose, and returns those experts."""
    weights, chosen = map(to_numpy, output)
    picked = np.take_along_axis(scores, chosen, 1)
    np.testing.assert_allclose(weights, picked / picked.sum(1, keepdims=True) * scale, rtol=2**-7)
    return chosen
