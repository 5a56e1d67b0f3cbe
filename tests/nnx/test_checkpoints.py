"""Loading layers from Hugging Face's files. tests/parity loads files that `transformers` wrote."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

from jax_dsa.nnx import (
    PRESETS,
    CompressedAttention,
    Indexer,
    Router,
    RouterConfig,
    SparseAttention,
    load_config,
    load_weights,
)
from tests.support import compressed_oracle
from tests.support.layers import ATTENTION, COMPRESSED, HIDDEN, INDEXER, build

PREFIX = "model.layers.3.self_attn"
KINDS = {
    "float32": "F32",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64",
    "int32": "I32",
    "int8": "I8",
    "uint8": "U8",
}
LAYER = build(SparseAttention, ATTENTION, INDEXER)


def save(file, tensors):
    header, end = {}, 0
    for name, x in tensors.items():
        offsets = end, (end := end + x.nbytes)
        header[name] = {"dtype": KINDS[x.dtype.name], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    data = b"".join(x.tobytes() for x in tensors.values())
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def variables(layer):
    flat = nnx.to_flat_state(nnx.state(layer))
    return {".".join(path): np.asarray(x[...]) for path, x in flat}


def published(layer):
    """As PyTorch names them and lays them out."""
    return {
        f"{PREFIX}.{name}".replace(".kernel", ".weight").replace(".scale", ".weight"): x.T
        for name, x in variables(layer).items()
    }


def blank(**keywords):
    return SparseAttention(ATTENTION, INDEXER, rngs=nnx.Rngs(0), **keywords)


def test_variables_keep_their_names():
    """Users' checkpoints hold these."""
    indexer = ["wq_b.kernel", "weights_proj.kernel"]
    projections = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    assert set(variables(LAYER)) == {
        *(f"{name}.kernel" for name in projections),
        *("q_a_layernorm.scale", "kv_a_layernorm.scale"),
        *(f"indexer.{name}" for name in [*indexer, "wk.kernel", "k_norm.scale", "k_norm.bias"]),
    }
    compressor = ["wkv.kernel", "wgate.kernel", "ape", "norm.scale"]
    expected = {*indexer, *(f"compressor.{name}" for name in compressor)}
    assert set(variables(build(Indexer, COMPRESSED))) == expected
    router = RouterConfig(hidden_size=HIDDEN, experts=4, k=2)
    assert set(variables(build(Router, router))) == {"kernel", "bias"}
    assert set(variables(build(Router, replace(router, hash_vocabulary=9)))) == {
        "kernel",
        "tid2eid",
    }


@pytest.mark.parametrize("given", [".", "model.safetensors.index.json"])
@pytest.mark.quick
def test_shards_fill_an_abstract_sharded_layer_and_others_may_be_absent(tmp_path, given):
    tensors = published(LAYER)
    files = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save(tmp_path / file, {name: x for name, x in tensors.items() if files[name] == file})
    index = {"weight_map": files | {"lm_head.weight": "elsewhere.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with jax.set_mesh(jax.make_mesh((4,), ("model",))):
        layer = nnx.eval_shape(lambda: blank(sharding={"heads": "model"}))
        load_weights(layer, tmp_path / given, PREFIX)
    assert layer.q_b_proj.kernel[...].sharding.spec == P(None, "model")
    jax.tree.map(assert_array_equal, variables(layer), variables(LAYER))


def test_fp8_blocks_of_the_configured_size_with_ragged_edges(tmp_path):
    tensors, name = published(LAYER), f"{PREFIX}.q_a_proj.weight"
    codes, scales = tensors[name].astype(jnp.float8_e4m3fn), np.float32([[1, 2], [4, 0.5]])
    save(tmp_path / "model.safetensors", tensors | {name: codes, f"{name}_scale_inv": scales})
    config = {"quantization_config": {"weight_block_size": [16, 32]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    load_weights(layer := blank(param_dtype=jnp.bfloat16), tmp_path, PREFIX)
    expected = codes.astype(np.float32) * np.kron(scales, np.ones((16, 32)))[:24, :48]
    assert_array_equal(layer.q_a_proj.kernel[...], expected.T.astype(jnp.bfloat16), strict=True)


@pytest.mark.parametrize("kv_norm", ["kv_norm", "norm"], ids=["published", "from transformers"])
def test_a_whole_layer_of_v4_in_the_published_dtypes(tmp_path, kv_norm):
    settings = {"hidden_size": 136, "q_lora_rank": 8, "head_dim": 128, "num_attention_heads": 4}
    settings |= {"o_groups": 2, "o_lora_rank": 72, "index_n_heads": 2, "index_head_dim": 128}
    weights = compressed_oracle.random_weights(
        settings | {"num_hidden_layers": 1, "compress_ratios": [4]}
    )
    tensors, expected = {}, {}
    for name, x in weights.items():
        if name.endswith(("ape", "attn_sink")):
            x = stored = x + np.float32(2**-12)  # bfloat16 would lose this.
        elif "norm" in name or "compressor" in name or "weights_proj" in name:
            stored = x.astype(jnp.bfloat16)
        else:
            scales = 2.0 ** -np.indices([-(-size // 128) for size in x.shape]).sum(0)
            tensors[name.replace(".weight", ".scale")] = scales.astype(jnp.float8_e8m0fnu)
            stored = x.astype(jnp.float8_e4m3fn)
            x = stored.astype("f4") * np.kron(scales, np.ones((128, 128)))[: len(x), : x.shape[1]]
        tensors[name.replace("kv_norm", kv_norm)] = stored
        expected[name.removeprefix("layers.0.attn.")] = x
    save(tmp_path / "model.safetensors", tensors)

    preset, sizes = PRESETS["deepseek-v4-flash"], {"hidden_size": 136, "q_rank": 8}
    attention = replace(preset.compressed_attention, head_dim=128, heads=4, **sizes)
    configs = (
        replace(attention, output_groups=2, output_rank=72),
        replace(preset.indexer, heads=2, **sizes),
    )
    layer = nnx.eval_shape(
        lambda: CompressedAttention(*configs, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    load_weights(layer, tmp_path, "layers.0.attn")
    for name, x in variables(layer).items():
        want = expected.pop(name.replace(".kernel", ".weight").replace(".scale", ".weight"))
        assert_array_equal(x.astype("f4"), want.T if name.endswith("kernel") else want)
    assert not expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: None, "is missing"),
        (lambda x: x.T, r"must have shape \(96, 24\) for this layer, got \(24, 96\)"),
        (lambda x: x.astype(np.int64), "must hold floats"),
        (lambda x: x.astype(jnp.float8_e4m3fn), "_scale_inv or .* is missing"),
        (lambda x: x, "is truncated: .* ends 5 bytes before"),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(tmp_path, spoil, message):
    tensors, name, file = published(LAYER), f"{PREFIX}.q_b_proj.weight", tmp_path / "a.safetensors"
    last = spoil(tensors.pop(name))
    save(file, tensors if last is None else tensors | {name: last})
    if "truncated" in message:
        file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(ValueError, match=rf"q_b_proj\.weight ?{message}"):
        load_weights(layer := blank(), file, PREFIX)
    jax.tree.map(assert_array_equal, variables(layer), variables(blank()))


@pytest.mark.parametrize(
    "name", ["o_proj.bias", "indexer.wk.weight_scale_inv", "o_proj.scale", "o_proj.weight_scale"]
)
def test_a_tensor_that_would_be_lost_is_named(tmp_path, name):
    save(tmp_path / "model.safetensors", published(LAYER) | {f"{PREFIX}.{name}": np.float32([2])})
    with pytest.raises(ValueError, match=f"{name} in .* cannot be used"):
        load_weights(blank(), tmp_path, PREFIX)


@pytest.mark.parametrize("content", [b"", b"\xff" * 99, b"\x02" + b"\0" * 7 + b"[1"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match="is truncated, or is no safetensors file"):
        load_weights(blank(), tmp_path, PREFIX)


V32 = {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}


@pytest.mark.parametrize("home", ["~", "$HOME", "${HOME}"])
@pytest.mark.parametrize("file", ["", "config.json", "model.safetensors"])
def test_both_loaders_take_the_folder_or_its_files_under_the_home(
    tmp_path, monkeypatch, home, file
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "my models").mkdir()
    save(tmp_path / "blob", published(LAYER))  # Hugging Face's cache holds links to these.
    (folder / "model.safetensors").symlink_to(tmp_path / "blob")
    (folder / "config.json").write_text(json.dumps(V32))
    path = f"{home}/my models/{file}"
    assert load_config(path, 3) == load_config(Path(path), 3) == PRESETS["deepseek-v3.2"]
    load_weights(layer := blank(), path, PREFIX)
    jax.tree.map(assert_array_equal, variables(layer), variables(LAYER))


def test_a_path_that_exists_is_not_expanded(tmp_path):
    (folder := tmp_path / "$HOME").mkdir()
    (folder / "config.json").write_text(json.dumps(V32))
    assert load_config(folder, 3) == PRESETS["deepseek-v3.2"]


@pytest.mark.parametrize("path", ["deepseek-ai/DeepSeek-V3.2", "gs://bucket/model", "~nobody9/x"])
def test_a_path_that_is_not_local_is_named(path):
    for load in (lambda: load_config(path, 3), lambda: load_weights(LAYER, path, PREFIX)):
        with pytest.raises(FileNotFoundError, match=f"local .* {path} does not exist"):
            load()


def with_rope_scaling(**changes):
    return json.dumps(V32 | {"rope_scaling": V32["rope_scaling"] | changes})


def test_whole_numbers_may_have_a_point(tmp_path):
    text = with_rope_scaling(original_max_position_embeddings=4096.0)
    (tmp_path / "config.json").write_text(text)
    assert load_config(tmp_path, 3) == PRESETS["deepseek-v3.2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_published_configuration_gives_the_preset(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(V32, indent=1), encoding, newline="\r\n")
    assert load_config(tmp_path, 3) == PRESETS["deepseek-v3.2"]
    assert load_config(tmp_path / "config.json", 2).router is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(V32 | {"index_topk": None}), "lacks 'index_topk'"),
        (json.dumps(V32 | {"model_type": "llama"}), "model_type must be"),
        (json.dumps(V32 | {"hidden_size": "wide"}), "hidden_size must be"),
        (json.dumps(V32 | {"num_hidden_layers": 3}), "below the model's 3 layers"),
        (json.dumps(V32)[:-9], "must hold JSON"),
        ("[]", "must hold a JSON object"),
        (json.dumps(V32 | {"num_hidden_layers": "61"}), "num_hidden_layers must be a positive"),
        (json.dumps(V32 | {"index_topk": 20.5}), "index_topk must be a whole"),
        (json.dumps(V32 | {"indexer_rope_interleave": "false"}), "interleave must be true or"),
        (json.dumps(V32 | {"mlp_layer_types": "dense"}), "mlp_layer_types must be a list"),
        (json.dumps(V32 | {"rope_scaling": "yarn"}), "rope_scaling must be an object"),
        (with_rope_scaling(mscale="N/A"), "mscale must be zero or"),
        (with_rope_scaling(mscale=float("nan")), "mscale must be zero or"),
        (with_rope_scaling(type=None), "rope_type must be"),
        (json.dumps(V32 | {"index_topk": 0}), "index_topk must be a positive"),
        (json.dumps(V32 | {"indexer_types": ["Shared"] * 4}), r"indexer_types\[3\] must be"),
        (json.dumps(V32 | {"mlp_layer_types": ["Dense"] * 4}), r"mlp_layer_types\[3\] must be"),
        (json.dumps(V32 | {"model_type": "deepseek_v4", "compress_ratios": [2] * 4}), "ratios"),
        (json.dumps(V32 | {"n_group": 7}), "groups must divide the 256 experts"),
    ],
    ids=range(19),
)
def test_a_bad_configuration_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        load_config(tmp_path, 3)
