"""DeepSeek-V4's attention: one softmax over recent tokens and chosen compressed keys.

The two kinds of key lie in pools of their own. Each is attended to where it lies, and the results
are joined through their log-sum-exps.
"""

import jax
import jax.numpy as jnp

import jax_dsa

WINDOW, COMPRESSION, CHANNELS = 128, 4, 512


@jax.jit
def attend_to_both(
    q: jax.Array, pools: list[jax.Array], indices: list[jax.Array], sinks: jax.Array
) -> jax.Array:
    """`q[T, H, D]` attends to `indices[i][T, k]` of each of `pools[i][N, D]`."""
    parts = [
        jax_dsa.sparse_mla(q, pool, chosen, value_dim=CHANNELS, return_lse=True)
        for pool, chosen in zip(pools, indices, strict=True)
    ]
    # The sinks join as one more part, which has no value. So they count once.
    logits = [lse for _, lse in parts] + [jnp.broadcast_to(sinks, q.shape[:-1])]
    *shares, _ = jax.nn.softmax(jnp.stack(logits), axis=0)
    joined = sum(share[..., None] * out for share, (out, _) in zip(shares, parts, strict=True))
    return jnp.asarray(joined, q.dtype)


def main() -> None:
    tokens, heads, k = 256, 8, 16
    seeds = jax.random.split(jax.random.key(0), 5)
    q = jax.random.normal(seeds[0], (tokens, heads, CHANNELS), jnp.bfloat16)
    recent = jax.random.normal(seeds[1], (tokens, CHANNELS), jnp.bfloat16)
    compressed = jax.random.normal(seeds[2], (tokens // COMPRESSION, CHANNELS), jnp.bfloat16)
    sinks = 4 + jax.random.normal(seeds[3], (heads,))

    positions = jnp.arange(tokens)
    window = positions[:, None] - jnp.arange(WINDOW)  # Negative ones name no key.
    scores = jax.random.normal(seeds[4], (tokens, len(compressed)))  # As from an indexer.
    _, chosen = jax_dsa.top_k(scores, k, ends=jax_dsa.causal_ends(positions, COMPRESSION))
    out = attend_to_both(q, [recent, compressed], [window, chosen], sinks)

    # The same from one pool, which has to be copied together.
    both = jnp.concatenate([window, jnp.where(chosen < 0, -1, chosen + tokens)], axis=1)
    pool = jnp.concatenate([recent, compressed])
    expected = jax_dsa.sparse_mla(q, pool, both, value_dim=CHANNELS, sinks=sinks)
    error = float(jnp.abs(out - expected).max() / jnp.abs(expected).max())
    print(f"Two pools and one differ by {error:.2%} of the largest output.")
    if not error < 0.02:
        raise SystemExit("That is more than bfloat16 explains: something is wrong.")


if __name__ == "__main__":
    main()
