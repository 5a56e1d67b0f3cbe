"""DeepSeek-V4's attention: one softmax over recent tokens and chosen compressed keys.

The two kinds of key lie in pools of their own, in V4's format of 584 bytes. One call reads both
where they lie.
"""

import jax
import jax.numpy as jnp

import jax_dsa
from jax_dsa import KeySet, QuantizedLatents

WINDOW, COMPRESSION, CHANNELS = 128, 4, 512


@jax.jit
def attend_to_both(
    q: jax.Array,
    recent: QuantizedLatents,
    compressed: QuantizedLatents,
    chosen: jax.Array,
    sinks: jax.Array,
) -> jax.Array:
    """Each of `q[T, H, D]` attends to its window of `recent`, and to `chosen[T, k]` others."""
    ends = jax_dsa.causal_ends(jnp.arange(len(q)))
    sets = [KeySet(recent, starts=ends - WINDOW, ends=ends), KeySet(compressed, chosen)]
    return jax_dsa.sparse_mla(q, sets, value_dim=CHANNELS, sinks=sinks)


def main() -> None:
    tokens, heads, k = 256, 8, 16
    entries = tokens // COMPRESSION
    seeds = jax.random.split(jax.random.key(0), 5)
    q = jax.random.normal(seeds[0], (tokens, heads, CHANNELS), jnp.bfloat16)
    recent = jax_dsa.quantize_latents(jax.random.normal(seeds[1], (tokens, CHANNELS)), "v4")
    compressed = jax_dsa.quantize_latents(jax.random.normal(seeds[2], (entries, CHANNELS)), "v4")
    sinks = 4 + jax.random.normal(seeds[3], (heads,))

    positions = jnp.arange(tokens)
    scores = jax.random.normal(seeds[4], (tokens, entries))  # As from an indexer.
    _, chosen = jax_dsa.top_k(scores, k, ends=jax_dsa.causal_ends(positions, COMPRESSION))
    out = attend_to_both(q, recent, compressed, chosen, sinks)

    # The same from one pool, which has to be decoded and copied together.
    window = positions[:, None] - jnp.arange(WINDOW)  # Negative ones name no key.
    both = jnp.concatenate([window, jnp.where(chosen < 0, -1, chosen + tokens)], axis=1)
    pool = jnp.concatenate([recent.dequantize(q.dtype), compressed.dequantize(q.dtype)])
    expected = jax_dsa.sparse_mla(q, pool, both, value_dim=CHANNELS, sinks=sinks)
    error = float(jnp.abs(out - expected).max() / jnp.abs(expected).max())
    print(f"Two pools and one differ by {error:.2%} of the largest output.")
    if not error < 0.02:
        raise SystemExit("That is more than bfloat16 explains: something is wrong.")


if __name__ == "__main__":
    main()
