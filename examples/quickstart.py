"""Chooses the best keys for every query, from jitted JAX.

On a GPU, 4,096 queries each choose 2,048 of 131,072 keys. On a CPU, the same call runs smaller.
Pass `--implementation triton` to try other kernels than the fastest.
"""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp

import jax_dsa

HEADS, CHANNELS = 64, 128
ON_GPU = jax.default_backend() == "gpu"
QUERIES, KEYS, K = (4096, 131_072, 2048) if ON_GPU else (64, 8192, 256)


def best_keys(
    q: jax.Array,
    keys: jax.Array,
    weights: jax.Array,
    positions: jax.Array,
    *,
    implementation: str | None,
) -> jax.Array:
    """The `K` best keys that each query may see, by ascending index."""
    fp8_q, fp8_keys = (jax_dsa.quantize_fp8(jax_dsa.hadamard(x)) for x in (q, keys))
    ends = jax_dsa.causal_ends(positions)
    _, indices = jax_dsa.indexer_top_k(
        fp8_q, fp8_keys, weights, K, ends=ends, implementation=implementation
    )
    return indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", choices=["native", "triton", "xla"])
    implementation = parser.parse_args().implementation
    choose = jax.jit(partial(best_keys, implementation=implementation))

    seeds = jax.random.split(jax.random.key(0), 3)
    q = jax.random.normal(seeds[0], (QUERIES, HEADS, CHANNELS), jnp.bfloat16)
    keys = jax.random.normal(seeds[1], (KEYS, CHANNELS), jnp.bfloat16)
    weights = jax.random.uniform(seeds[2], (QUERIES, HEADS))
    positions = jnp.arange(KEYS - QUERIES, KEYS)

    program = choose.lower(q, keys, weights, positions).as_text()
    marks = {"native": "@jax_dsa_", "Triton": "@triton_kernel_call"}
    kernels = " and ".join(kind for kind, mark in marks.items() if mark in program)
    if ON_GPU and not implementation and (not kernels or "chlo.top_k" in program):
        raise SystemExit("The GPU got the reference. `python -m jax_dsa info` says why.")

    choose(q, keys, weights, positions).block_until_ready()  # Compiles.
    start = time.perf_counter()
    indices = choose(q, keys, weights, positions).block_until_ready()
    milliseconds = 1e3 * (time.perf_counter() - start)

    # The formula itself, for the last query and with no quantization.
    dots = jnp.matmul(q[-1], keys.T, preferred_element_type=jnp.float32)
    _, best = jax.lax.top_k(weights[-1] @ jax.nn.relu(dots), K)
    shared = jnp.isin(indices[-1], best).mean()

    how = f"the {kernels} kernels" if kernels else "the reference"
    print(f"{QUERIES} queries each chose {K} of {KEYS} keys in {milliseconds:.1f} ms,")
    print(f"with {how} on {jax.devices()[0].device_kind}.")
    print(f"The last query chose {indices[-1, :5].tolist()} and so on.")
    print(f"FP8 kept {shared:.0%} of the keys that it chooses without quantization.")
    if shared < 0.8:
        raise SystemExit("That is too few: something is wrong.")


if __name__ == "__main__":
    main()
