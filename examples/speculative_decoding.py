"""Speculative decoding through three attention layers of DeepSeek-V4.1.

The caches are paged and quantized. Each step feeds one true token and four drafts, of which only
some are right. The next step simply starts after the last right one, since a cache needs no repair.
At the end, the accepted tokens' outputs are compared with those of one clean prefill.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_dsa.nnx import PRESETS, CompressedAttention

HIDDEN, PROMPT, TOKENS, DRAFTS, PAGE = 64, 20, 60, 4, 16
PAGE_TABLE = np.array([[6, 1, 4, 3], [0, 7, 2, 5]])
SEQUENCES = np.array([1, 0])  # Where each row keeps its window, which is not paged.


def make_layers() -> list[CompressedAttention]:
    """Small copies of layers 20, 21 and 24. The latents keep the width that their formats need."""
    preset: Any = PRESETS["deepseek-v4.1-flash"]
    small = {"hidden_size": HIDDEN, "q_rank": 32}
    source = replace(preset.compressed_attention, heads=2, output_groups=2, output_rank=16, **small)
    source = replace(source, window=8)
    picking = replace(preset.indexer, k=6, candidate_blocks=2, **small)
    borrower = replace(source, borrows_entries=True)
    within = replace(picking, key_source="shared", candidate_blocks=None, uses_candidates=True)
    configs = [
        (source, picking),  # It makes the entries, selects among them and picks candidates.
        (borrower, None),  # It reads that selection.
        (borrower, within),  # It selects anew, among the candidates.
    ]
    rngs = nnx.Rngs(0)
    return [CompressedAttention(*pair, dtype=jnp.bfloat16, rngs=rngs) for pair in configs]


@jax.jit(donate_argnames="caches")
def forward(layers: Any, x: jax.Array, positions: jax.Array, caches: Any, **paging: Any) -> Any:
    """What the layers add to `x`, and their new caches. `shared` goes from each to the next."""
    shared, added, updated = None, jnp.zeros_like(x), []
    for layer, cache in zip(layers, caches, strict=True):
        result = layer(x + added, positions, cache=cache, shared=shared, **paging)
        shared, added = result.shared, added + result.out
        updated.append(result.cache)
    return added, updated


def main() -> None:
    random, layers = np.random.default_rng(0), make_layers()
    true = random.standard_normal((2, TOKENS + DRAFTS, HIDDEN), np.float32)
    paging = {"page_table": PAGE_TABLE, "sequences": SEQUENCES}
    caches = [layer.init_cache(PAGE_TABLE.size, PAGE, sequences=2) for layer in layers]

    outputs = np.zeros_like(true)
    prompt = true[:, :PROMPT], np.arange(PROMPT)[None]
    outputs[:, :PROMPT], caches = forward(layers, *prompt, caches, **paging)
    lengths, rejected, rows = np.full(2, PROMPT), 0, np.arange(2)[:, None]
    while (lengths < TOKENS).any():
        places = np.minimum(lengths, TOKENS - 1)[:, None] + np.arange(1 + DRAFTS)
        is_right = np.arange(1 + DRAFTS) <= random.integers(1 + DRAFTS, size=(2, 1))
        x = np.where(is_right[..., None], true[rows, places], -true[rows, places])
        is_fed = (lengths[:, None] < TOKENS) & (places < TOKENS)
        out, caches = forward(layers, x, np.where(is_fed, places, -1), caches, **paging)
        outputs[rows, places] = np.where(is_fed[..., None], out, outputs[rows, places])
        lengths += (is_fed & is_right).sum(1)
        rejected += (is_fed & ~is_right).sum()

    clean, _ = forward(layers, true[:, :TOKENS], np.arange(TOKENS)[None], [None] * len(layers))
    error = np.linalg.norm(outputs[:, :TOKENS] - clean) / np.linalg.norm(clean)
    print(f"The entries are cached as {caches[0]['entries'].format}.")
    print(f"After {rejected} rejected drafts, decode and prefill differ by {error:.2%}.")
    # A last bit can tip a rounding or a near tie, and so change a few tokens' entries.
    if not error < 0.1:
        raise SystemExit("That is more than rounding explains: something is wrong.")


if __name__ == "__main__":
    main()
