"""Both stages of training on the GPU, at the published widths, as a trainer would run them."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from jax_dsa.nnx import PRESETS, CompressedAttention, SparseAttention
from tests.support.layers import build, normal

KEEP = jax.checkpoint_policies.save_only_these_names("dsa_selection", "dsa_attention")
SMALL, TOKENS = {"hidden_size": 256, "q_rank": 128}, 512
IDS = np.int32([[3] * 301 + [1] * 190 + [0] * 21, [0] * 5 + [2] * 507])
POSITIONS = np.int32([np.r_[:301, :190, :21], np.r_[:5, :507]])
ZIGZAG = np.arange(TOKENS).reshape(8, -1)[[0, 7, 1, 6, 2, 5, 3, 4]].ravel()

# XLA may skip a rounding to bfloat16 in one program and not in another, which FP4 magnifies.
jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def layer_of(name, implementation):
    preset, options = PRESETS[name], {"dtype": "bfloat16", "implementation": implementation}
    indexer = replace(preset.indexer, k=64, **SMALL)
    if preset.attention is not None:
        attention = replace(preset.attention, heads=64, **SMALL)
        return build(SparseAttention, attention, indexer, **options)
    attention = replace(preset.compressed_attention, output_rank=64, **SMALL)
    return build(CompressedAttention, attention, indexer, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4-flash", "deepseek-v4.1-flash"])
def test_a_zigzag_batch_under_a_policy_agrees_with_the_reference_in_order(name, dense):
    def loss(layer, x, positions, **packing):
        result = layer(x, positions, dense=dense, with_loss=True, **packing)
        total = 0 if dense else (result.out * jax.numpy.nan_to_num(x)).sum()
        return total + result.indexer_loss.sum(), (result.out, result.indexer_loss)

    x = np.where(IDS[..., None] == 0, np.nan, normal(2, TOKENS, 256))
    gradients, by_token = jit(jax.grad(jax.checkpoint(loss, policy=KEEP), has_aux=True))(
        layer_of(name, None), x[:, ZIGZAG], POSITIONS[:, ZIGZAG], segment_ids=IDS[:, ZIGZAG]
    )
    ours = gradients, [np.asarray(part)[:, np.argsort(ZIGZAG)] for part in by_token]
    reference = jit(jax.grad(loss, has_aux=True))(
        layer_of(name, "xla"), x, np.where(IDS == 0, -1, POSITIONS)
    )
    # The two round to bfloat16 at different points, and may swap keys that all but tie.
    for (path, got), want in zip(
        jax.tree.leaves_with_path(ours), jax.tree.leaves(reference), strict=True
    ):
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        assert np.linalg.norm(got - want) <= 0.03 * np.linalg.norm(want), jax.tree_util.keystr(path)
