"""The layers against `transformers`, on tiny random models that it saves and we load.

It skips the Hadamard rotation, which keeps dot products, and the quantization, which we turn off.
Both sides compute in float32 and differ only in the order of their sums.
Its latent norms ignore `rms_norm_eps`, so we give them that value.
"""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa.nnx import (
    PRESETS,
    CompressedAttention,
    Indexer,
    Router,
    SparseAttention,
    load_config,
    load_weights,
)
from tests.nnx.test_checkpoint_settings import FOLLOWED, GLM
from tests.support.layers import assert_close, call

ROUNDING = 2e-5  # Of the largest value: sums of a hundred float32 terms, through a few products.
NEAR_TIE = 1e-5  # Keys whose scores lie this close, as a share of the largest, may swap.
TOKENS, K = 70, 8

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": K,
}
LATENT = SIZES | {
    "intermediate_size": 8,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
    "mlp_layer_types": ["dense", "sparse"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "v3.2": lambda: transformers.DeepseekV32Config(
        **LATENT,
        n_group=4,
        topk_group=2,
        max_position_embeddings=128,
        rope_parameters=YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "glm-5": lambda: transformers.GlmMoeDsaConfig(
        **LATENT, indexer_types=["full", "shared"], rms_norm_eps=1e-2
    ),  # Large enough to show.
    "v4": lambda: transformers.DeepseekV4Config(
        **SIZES,
        head_dim=32,
        partial_rotary_factor=0.5,
        o_groups=2,
        o_lora_rank=8,
        max_position_embeddings=128,
        rope_parameters=dict(YARN),
        layer_types=["compressed_sparse_attention"] * 2,
        mlp_layer_types=["hash_moe", "moe"],
    ),
    "long v4": lambda: transformers.DeepseekV4Config(
        **SIZES | {"num_hidden_layers": 3},
        head_dim=32,
        partial_rotary_factor=0.5,
        o_groups=2,
        o_lora_rank=8,
        max_position_embeddings=512,
        rope_parameters=YARN | {"original_max_position_embeddings": 128},
        rms_norm_eps=1e-2,
        compress_ratios=[0, 4, 128],
    ),
}
LONG_IDS = np.random.default_rng(0).integers(50, size=(2, 300))  # More than two groups of 128.
IDS = np.random.default_rng(0).integers(50, size=(2, TOKENS))


class Theirs:
    """A saved model, and the arguments and result of each of its modules in one forward pass."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            CONFIGS[name](), attn_implementation="eager"
        )
        for path, tensor in model.state_dict().items():
            if path.endswith("tid2eid"):
                tensor.copy_(torch.rand(50, 16).argsort()[:, :3])
            elif tensor.ndim == 1:
                tensor.normal_(1.0 if path.endswith("weight") else 0.0, 0.2)
            else:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
        for path, module in model.named_modules():
            if path.endswith("_a_layernorm"):
                assert module.variance_epsilon == 1e-6, "the manual says that it keeps this"
                module.variance_epsilon = model.config.rms_norm_eps
        model.save_pretrained(folder, max_shard_size="40KB")
        self.folder, self.calls = folder, {}
        for path, module in model.named_modules():
            module.register_forward_hook(
                lambda _, args, keywords, result, path=path: self.calls.update(
                    {path: ((*args, *keywords.values()), result)}
                ),
                with_kwargs=True,
            )
        with torch.no_grad():
            model.eval()(torch.from_numpy(LONG_IDS if "long" in name else IDS), use_cache=False)

    def argument(self, path, number=0):
        return self.calls[f"model.layers.{path}"][0][number].numpy()

    def result(self, path):
        return jax.tree.map(np.asarray, self.calls[f"model.layers.{path}"][1])

    def ours(self, kind, prefix, *configs):
        layer = nnx.eval_shape(lambda: kind(*configs, rngs=nnx.Rngs(0)))
        load_weights(layer, self.folder, prefix)
        return layer


@pytest.fixture(scope="module")
def theirs(request, tmp_path_factory):
    return Theirs(request.param, tmp_path_factory.mktemp("model"))


def models(*names):
    return pytest.mark.parametrize("theirs", names, indirect=True)


def unquantized(config):
    return config and replace(config, quantization=None)


def assert_same_keys(chosen, their_indices):
    """As sets. Their short rows are filled with future positions or with -1."""
    scores = np.asarray(jax_dsa.indexer_scores(*chosen[2:5], ends=chosen.ends))
    margin = NEAR_TIE * np.abs(scores[np.isfinite(scores)]).max()
    assert scores.shape[-1] > 2 * K, "the selection must matter"
    for row in np.ndindex(scores.shape[:2]):
        visible = set(np.flatnonzero(scores[row] > -np.inf))
        ours, others = (
            set(np.asarray(chosen.indices)[row]) - {-1},
            set(their_indices[row]) & visible,
        )
        assert len(ours) == len(others) == min(K, len(visible))
        disputed = scores[row][list(ours ^ others)]
        assert disputed.size == 0 or np.ptp(disputed) <= margin, row


@models("v3.2", "glm-5")
def test_the_indexer(theirs):
    config = unquantized(load_config(theirs.folder, 0).indexer)
    indexer = theirs.ours(Indexer, "model.layers.0.self_attn.indexer", config)
    x, q_latent = theirs.result("0.input_layernorm"), theirs.result("0.self_attn.q_a_layernorm")
    assert_same_keys(call(indexer, x, q_latent), theirs.result("0.self_attn.indexer"))


@models("v3.2", "glm-5")
def test_attention_in_prefill_and_token_by_token(theirs):
    indices = None
    for number in range(2):
        config, prefix = load_config(theirs.folder, number), f"model.layers.{number}.self_attn"
        layer = theirs.ours(SparseAttention, prefix, config.attention, unquantized(config.indexer))
        x = theirs.result(f"{number}.input_layernorm")
        expected = theirs.result(f"{number}.self_attn.o_proj")
        result = call(layer, x, indices=None if config.indexer else indices)
        assert_close(result.out, expected, ROUNDING)

        cache, outs = layer.init_cache(2, TOKENS), []
        for t in range(TOKENS):
            shared = None if config.indexer else indices[:, t : t + 1]
            step = call(layer, x[:, t : t + 1], np.full((2, 1), t), cache=cache, indices=shared)
            cache = step.cache
            outs.append(step.out)
        assert_close(np.concatenate(outs, 1), expected, ROUNDING)
        indices = result.indices


@models("v4")
def test_the_indexer_of_compressed_keys(theirs):
    config, path = (
        unquantized(load_config(theirs.folder, 1).indexer),
        "1.self_attn.compressor.indexer",
    )
    indexer = theirs.ours(Indexer, "model.layers.1.attn.indexer", config)
    chosen = call(indexer, theirs.argument(path), theirs.argument(path, 1))
    scores = theirs.result(f"{path}.scorer")[..., : TOKENS // 4]
    assert_close(jax_dsa.indexer_scores(*chosen[2:5]), scores, ROUNDING)
    assert_same_keys(chosen, theirs.result(path))


@models("long v4")
@pytest.mark.parametrize("number", range(3), ids=["window", "ratio 4", "ratio 128"])
def test_compressed_attention_in_prefill_and_token_by_token(theirs, number):
    config = load_config(theirs.folder, number)
    configs = unquantized(config.compressed_attention), unquantized(config.indexer)
    layer = theirs.ours(CompressedAttention, f"model.layers.{number}.attn", *configs)
    x = theirs.result(f"{number}.input_layernorm")
    expected = theirs.result(f"{number}.self_attn.o_b_proj")
    assert_close(call(layer, x).out, expected, ROUNDING)

    cache, outs = layer.init_cache(*x.shape[:2]), []
    for t in range(x.shape[1]):
        step = call(layer, x[:, t : t + 1], np.full((2, 1), t), cache=cache)
        cache = step.cache
        outs.append(step.out)
    assert_close(np.concatenate(outs, 1), expected, ROUNDING)


@pytest.mark.parametrize(
    ("theirs", "number", "prefix"),
    [
        ("v3.2", 1, "model.layers.1.mlp.gate"),
        ("glm-5", 1, "model.layers.1.mlp.gate"),
        ("v4", 0, "model.layers.0.ffn.gate"),
        ("v4", 1, "model.layers.1.ffn.gate"),
    ],
    indirect=["theirs"],
)
def test_routers(theirs, number, prefix):
    router = theirs.ours(Router, prefix, load_config(theirs.folder, number).router)
    x = theirs.argument(f"{number}.mlp.gate").reshape(2 * TOKENS, -1)

    def by_expert(weights, experts):
        table = np.zeros((2 * TOKENS, 16), np.float32)
        np.put_along_axis(table, np.asarray(experts), np.asarray(weights), 1)
        return table

    ours, expected = (
        by_expert(*router(x, IDS.ravel())),
        by_expert(*theirs.result(f"{number}.mlp.gate")[1:]),
    )
    assert_array_equal(ours != 0, expected != 0)
    assert_close(ours, expected, ROUNDING)


@pytest.mark.filterwarnings("ignore:rope_scaling replaces")
@pytest.mark.parametrize(
    "settings", [GLM | {"rope_scaling": YARN}, *(settings for settings, _, _ in FOLLOWED)]
)
def test_settings_mean_what_transformers_resolves_them_to(settings, tmp_path):
    given = {name: value for name, value in settings.items() if value is not None}
    (tmp_path / "config.json").write_text(json.dumps(given | {"num_hidden_layers": 8}))
    ours = load_config(tmp_path, 4)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs.standardize_rope_params()  # As its models do.
    rope, stretch = (
        ours.indexer.rope,
        theirs.rope_parameters.get("compress", theirs.rope_parameters),
    )
    assert (rope.base, rope.channels) == (stretch["rope_theta"], theirs.qk_rope_head_dim)
    assert (rope.yarn and (rope.yarn.factor, rope.yarn.length)) == (
        (stretch["factor"], stretch["original_max_position_embeddings"])
        if stretch["rope_type"] == "yarn"
        else None
    )
    assert ours.router.experts == theirs.n_routed_experts
    rates = getattr(theirs, "compress_rates", {})
    assert ours.indexer.compression == rates.get("compressed_sparse_attention", 1)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_weights_as_safetensors_writes_them(scale_dtype, tmp_path):
    codes = torch.randn(200, 300).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-9, 9, (2, 3))
    tensors = {
        "weight": codes,
        "weight_scale_inv": scales.to(scale_dtype),
        "bias": torch.zeros(200),
    }
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = replace(PRESETS["deepseek-v4-flash"].router, hidden_size=300, experts=200)
    router = Router(config, rngs=nnx.Rngs(0))
    load_weights(router, tmp_path, "")
    expected = (
        codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :300]
    )
    assert_array_equal(router.kernel[...], expected.numpy().T)
