"""Each setting of a `config.json` that changes a layer's result is followed, or refused by name."""

import json
from operator import attrgetter

import pytest

from jax_dsa.nnx import PRESETS, RouterConfig, SparseAttention, Yarn, load_config
from tests.nnx.test_checkpoints import V32
from tests.support import layers
from tests.support.layers import assert_close, build, call, normal

GLM = V32 | {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "n_group": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": None,
    "rope_scaling": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "layer_types": ["deepseek_sparse_attention"] * 8,
}
V4 = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 8,
    "num_hash_layers": 3,
    "vocab_size": 100,
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128],
    "compress_rope_theta": 160_000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536},
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
}
V41_TEXT = {name: x for name, x in V4.items() if name != "num_hash_layers"} | {
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 40,
    "num_nextn_predict_layers": 3,
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "rms_norm_eps": 1e-20,
    "rope_scaling": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536},
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "index_n_heads": 32,
    "n_routed_experts": 384,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}
V41 = {
    "model_type": "deepseek_v41",
    "text_config": V41_TEXT,
    "vision_config": {"hidden_size": 1024, "num_hidden_layers": 32},
}
YARN = {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 32}


@pytest.fixture
def load(tmp_path):
    def load(settings, layer=4):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return load_config(tmp_path, layer)

    return load


@pytest.mark.filterwarnings("error")
def test_published_settings_give_the_presets(load):
    assert load(GLM) == PRESETS["glm-5"]
    assert load(V4) == load(V4 | {"model_type": "deepseek_ref"}) == PRESETS["deepseek-v4-flash"]
    assert load(V41, 20) == load(V41_TEXT, 20) == PRESETS["deepseek-v4.1-flash"]
    assert load(V4 | {"sliding_window": 64}) != PRESETS["deepseek-v4-flash"]


def test_what_each_layer_of_v41_makes_and_takes(load):
    configs = [load(V41, layer) for layer in range(43)]

    def layers_with(field, value):
        part, name = field.split(".")
        found = [getattr(getattr(config, part), name, None) for config in configs]
        return [layer for layer, own in enumerate(found) if own == value]

    window_alone = [0, 1, 40, 41, 42]
    assert layers_with("compressed_attention.compression", 0) == window_alone
    assert set(layers_with("compressed_attention.borrows_entries", False)) == {
        *window_alone,
        *(2, 8, 14, 20),
    }
    assert layers_with("indexer.key_source", "entries") == [2, 8, 14, 20]
    assert layers_with("indexer.candidate_blocks", 2048) == [20]
    assert layers_with("indexer.key_source", "shared") == [24, 28, 32, 36]
    assert layers_with("indexer.uses_candidates", True) == [24, 28, 32, 36]
    assert configs[0].router == RouterConfig(hidden_size=5120, experts=384, k=6, scale=1.5)
    assert (configs[40].router.experts, configs[40].router.k) == (128, 3)
    assert not load(V41_TEXT | {"candidate_source_layer_id": -1}, 24).indexer.uses_candidates


def test_draft_layers_load_by_their_number(load):
    lists = {"indexer_types": ["full"] + ["shared"] * 7, "mlp_layer_types": ["dense"] * 8}
    glm = GLM | lists | {"num_hidden_layers": 8, "num_nextn_predict_layers": 1}
    assert load(glm, 8) == PRESETS["glm-5"]
    with pytest.raises(ValueError, match="below the model's 8 layers and 1 for drafts, got 9"):
        load(glm, 9)
    v4, window_alone = V4 | {"num_nextn_predict_layers": 1}, load(V4 | {"num_hash_layers": 0}, 0)
    assert load(v4, 8) == window_alone
    assert load(v4 | {"compress_ratios": V4["compress_ratios"] + [0] * 3}, 10) == window_alone


BOTH = GLM | {"rope_scaling": YARN | {"rope_theta": 5e5}}
FOLLOWED = [
    (BOTH, "attention.rope.yarn", Yarn(factor=8, length=32, magnitude=1.2079441541679836)),
    (BOTH, "indexer.rope.base", 5e5),
    (GLM | {"rope_scaling": YARN, "rope_theta": 1e6}, "attention.rope.base", 1e6),
    (GLM | {"rope_scaling": {}}, "attention.rope.base", 1e6),
    (BOTH | {"original_max_position_embeddings": 9}, "attention.rope.yarn.length", 9),
    (
        V32 | {"rope_scaling": {"type": "yarn", "factor": 2}, "max_position_embeddings": 9},
        "attention.rope.yarn.length",
        9,
    ),
    (V4 | {"rope_parameters": {"rope_type": "default"}}, "indexer.rope.yarn.factor", 16),
    (V4 | {"partial_rotary_factor": 1 / 16}, "indexer.rope.channels", 32),
    (V4 | {"compress_rate_csa": 8}, "indexer.compression", 8),
    (V4 | {"norm_topk_prob": False}, "router.renormalize", False),
    (V4 | {"rms_norm_eps": 1e-3}, "indexer.norm_epsilon", 1e-3),
    (GLM | {"rms_norm_eps": 1e-3}, "attention.norm_epsilon", 1e-3),
    (GLM | {"rms_norm_eps": 1e-3}, "indexer.norm_epsilon", 1e-6),  # A LayerNorm with its own.
    (GLM | {"num_experts": 64}, "router.experts", 64),
    (V4 | {"num_local_experts": 64}, "router.experts", 64),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings, field, expected", FOLLOWED)
def test_a_setting_is_followed(load, settings, field, expected):
    assert attrgetter(field)(load(settings)) == expected


def test_a_base_that_rope_scaling_displaces_is_reported(load):
    with pytest.warns(UserWarning, match="rope_theta is 10000.0 and not 1000000"):
        rope = load(GLM | {"rope_scaling": YARN}).attention.rope
    assert (rope.base, rope.yarn.factor) == (10_000, 8)


def test_dropout_is_reported(load):
    with pytest.warns(UserWarning, match="attention_dropout is 0.1"):
        assert load(GLM | {"attention_dropout": 0.1}) == PRESETS["glm-5"]


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"moe_layer_freq": 2}, [4, 6]),
        ({"moe_layer_freq": [0, 0, 0, 1, 0, 0, 0, 1]}, [3, 7]),
        ({"moe_layer_freq": 2, "mlp_layer_types": ["dense"] * 7 + ["sparse"]}, [7]),
    ],
)
def test_which_layers_have_experts(load, settings, expected):
    assert [layer for layer in range(8) if load(GLM | settings, layer).router] == expected


def test_small_inputs_meet_the_configured_epsilon(load):
    sizes = {"hidden_size": 16, "q_lora_rank": 8, "num_attention_heads": 2, "kv_lora_rank": 8}
    config, x = load(GLM | sizes | {"index_n_heads": 2}), 0.003 * normal(1, 6, 16)
    layer = build(SparseAttention, config.attention, config.indexer)
    assert config.attention.norm_epsilon == 1e-5
    assert_close(call(layer, x).out[0], layers.attention(layer, x[0])[0])


REFUSED = [
    (GLM | {"topk_method": "greedy"}, "topk_method must be"),
    (V32 | {"topk_method": "group_limited_greedy"}, "topk_method must be"),
    (V4 | {"topk_method": "greedy"}, "topk_method must be"),
    (V4 | {"moe_layer_freq": 2}, "moe_layer_freq must be"),
    (GLM | {"moe_layer_freq": 0}, "moe_layer_freq must be a positive"),
    (GLM | {"is_causal": False}, "is_causal must be"),
    (GLM | {"attention_bias": True}, "attention_bias must be"),
    (GLM | {"rope_interleave": False}, "rope_interleave must be"),
    (GLM | {"layer_types": ["sliding_attention"] * 8}, r"layer_types\[4\] must be"),
    (GLM | {"per_layer_config": {"4": {"index_topk": 8}}}, "per_layer_config must be empty"),
    (GLM | {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type must be"),
    (V32 | {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
    (V4 | {"compress_rate_csa": 1}, "compressed_sparse_attention must be at least 2"),
    (V4 | {"routed_scaling_factor": None}, "lacks 'routed_scaling_factor'"),
    (V4 | {"o_groups": 3}, "groups must divide"),
    (V41_TEXT | {"gate_temp": 2}, "gate_temp must be 1"),
    (V41_TEXT | {"kv_source_layer_ids": [8]}, "kv_source_layer_ids must give layer 4"),
    (V41_TEXT | {"kv_source_layer_ids": [4]}, "index_source_layer_ids must hold layer 4"),
    (V41_TEXT | {"compress_ratios": [0, 0, 2, 2, 1]}, "kv_source_layer_ids must give layer 4"),
    (V41_TEXT | {"compress_ratios": [0] * 5, "index_source_layer_ids": [4]}, "must be above 0"),
    (
        V41_TEXT | {"index_source_layer_ids": [2, 4], "candidate_source_layer_id": 3},
        "candidate_source_layer_id must give layer 4",
    ),
    (V41 | {"text_config": V41_TEXT | {"sliding_window": "128"}}, "sliding_window must be"),
    ({"dim": 7168, "n_layers": 61}, "DeepSeek's own inference code"),
]


@pytest.mark.parametrize("settings, message", REFUSED)
def test_a_setting_is_refused_by_name(load, settings, message):
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        load(settings)


def test_a_way_of_routing_does_not_stop_layers_that_do_not_use_it(load):
    assert load(GLM | {"topk_method": "greedy"}, 0).attention == PRESETS["glm-5"].attention
    assert load(V4 | {"topk_method": "greedy"}, 0).router.hash_vocabulary == 100
