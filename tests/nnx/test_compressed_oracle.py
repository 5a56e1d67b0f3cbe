"""The oracle of V4's and V4.1's layers keeps the properties that its equations imply."""

import numpy as np
import pytest

from tests.support import compressed_oracle as oracle

V4 = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 16,
    "o_lora_rank": 8,
    "o_groups": 2,
    "sliding_window": 5,
    "index_n_heads": 8,
    "index_head_dim": 128,
    "index_topk": 3,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "compress_ratios": [0, 4, 8],
}
V41 = V4 | {
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 2,
    "candidate_block_size": 4,
}
X = np.random.default_rng(0).standard_normal((6, 30, 32))


def every_layer(inputs, quantize):
    v4_weights = oracle.random_weights(V4)
    v4 = [oracle.v4_layer(inputs[n], V4, v4_weights, n, quantize=quantize) for n in range(3)]
    return v4 + oracle.v41_stack(inputs, V41, oracle.random_weights(V41), quantize=quantize)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("length", [1, 15, 16])
def test_no_token_sees_a_later_one(quantize, length):
    prefixes = every_layer(X[:, :length], quantize)
    for prefix, whole in zip(prefixes, every_layer(X, quantize), strict=True):
        np.testing.assert_allclose(prefix.output, whole.output[:length], atol=1e-12)


def test_later_steps_go_on_from_what_is_given():
    weights = oracle.random_weights(V4)
    rounded = oracle.v4_layer(X[0], V4, weights, 1, quantize=True)
    given = {name: getattr(rounded, name) for name in ("rows", "entries", "selection")}
    steps = oracle.v4_layer(X[0], V4, weights, 1, given=given)
    np.testing.assert_array_equal(steps.output, rounded.output)
    np.testing.assert_array_equal(steps.rows, rounded.unrounded["rows"])
    with pytest.raises(ValueError, match="selection"):
        oracle.v4_layer(X[0], V4, weights, 0, given=given)


def test_a_head_that_attends_to_its_sink_has_no_part_in_the_indexers_target():
    def loss(sink, first_head):
        weights = oracle.random_weights(V4)
        weights["layers.1.attn.attn_sink"][0] = sink
        weights["layers.1.attn.wq_b.weight"][: V4["head_dim"]] *= first_head
        return oracle.v4_layer(X[0], V4, weights, 1).indexer_loss

    np.testing.assert_allclose(loss(100, 1), loss(100, -1), atol=1e-12)
    assert np.abs(loss(0, 1) - loss(0, -1)).max() > 0.1


def test_later_indexers_select_among_the_candidates():
    steps = oracle.v41_stack(X, V41, oracle.random_weights(V41))
    for t, (blocks, chosen) in enumerate(zip(steps[3].candidates, steps[5].selection, strict=True)):
        assert t // 4 in blocks
        assert set(chosen[chosen >= 0] // 4) <= set(blocks)


@pytest.mark.parametrize(
    ("rounding", "values", "expected"),
    [
        (lambda v: oracle.round_fp8(v, 32), [448, 17, 19], [448, 16, 20]),
        (lambda v: oracle.round_fp8(v, 32), [449, 2**-9, 2**-8], [448, 0, 2**-8]),
        (oracle.round_mxfp4, [7, 5, -1.5], [8, 4, -2]),
        (oracle.round_fp4, [7, 1, -2], [6.75, 1.125, -2.25]),
    ],
)
def test_rounding(rounding, values, expected):
    np.testing.assert_array_equal(rounding(np.pad(values, (0, 29))), np.pad(expected, (0, 29)))
