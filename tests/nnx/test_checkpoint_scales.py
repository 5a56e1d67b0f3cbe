"""FP8 matrices as each quantizing tool saves them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

from jax_dsa.nnx import Router, RouterConfig, load_weights
from tests.nnx.test_checkpoints import save
from tests.support.layers import normal

ROWS, COLUMNS = 160, 320  # Blocks of 128 are cut short along both.
CODES = normal(ROWS, COLUMNS).astype(jnp.float8_e4m3fn)


def load(folder, tensors, quantization=None, shape=CODES.shape):
    """The matrix `[out, in]` that a router gets from these tensors."""
    rows, columns = shape
    save(folder / "model.safetensors", {"bias": np.zeros(rows, np.float32)} | tensors)
    if quantization:
        (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    config = RouterConfig(hidden_size=columns, experts=rows, k=1)
    router = nnx.eval_shape(lambda: Router(config, rngs=nnx.Rngs(0)))
    load_weights(router, folder, "")
    return np.asarray(router.kernel[...]).T


def scales_and_product(block):
    grid = -(-ROWS // block[0]), -(-COLUMNS // block[1])
    scales = np.float32(2.0 ** np.random.default_rng(0).integers(-9, 9, grid))
    return scales, CODES.astype(np.float32) * np.kron(scales, np.ones(block))[:ROWS, :COLUMNS]


def compressed_tensors(*schemes):
    activations = {"num_bits": 8, "group_size": 120}
    groups = [{"weights": {"num_bits": 8} | x, "input_activations": activations} for x in schemes]
    return {"config_groups": {f"group_{i}": group for i, group in enumerate(groups)}}


def quark(**scheme):
    return {
        "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}},
        "layer_quant_config": {"*gate": {"weight": {"dtype": "fp8_e4m3"} | scheme}},
    }


def as_bytes(scales):
    return (np.log2(scales) + 127).astype(np.uint8)


WHOLE, ROW = (ROWS, COLUMNS), (1, COLUMNS)
SCHEMES = {
    "V3.2": ("weight_scale_inv", (128, 128), np.array, None),
    "V4": ("scale", (128, 128), lambda x: x.astype(jnp.float8_e8m0fnu), None),
    "MXFP8": ("weight_scale_inv", (1, 32), as_bytes, {"weight_block_size": [1, 32]}),
    "MXFP8, no config": ("weight_scale", (1, 32), as_bytes, None),
    "tensor, scalar": ("weight_scale", WHOLE, np.squeeze, {"quant_algo": "FP8"}),
    "tensor, vector": ("weight_scale", WHOLE, np.ravel, compressed_tensors({"strategy": "tensor"})),
    "fbgemm": ("weight_scale", ROW, np.array, {"quant_method": "fbgemm_fp8"}),
    "channel": ("weight_scale", ROW, jnp.bfloat16, compressed_tensors({"group_size": -1})),
    "block": (
        "weight_scale",
        (64, 96),
        np.array,
        compressed_tensors({"block_structure": [64, 96]}),
    ),
    "block, text": (
        "weight_scale",
        (64, 96),
        np.array,
        compressed_tensors({"block_structure": "64x96"}),
    ),
    "group": ("weight_scale", (1, 128), np.array, compressed_tensors({"group_size": 128})),
    "beside NVFP4": (
        "weight_scale",
        (128, 128),
        np.array,
        compressed_tensors({"num_bits": 4, "group_size": 16}),
    ),
    "Quark channel": ("weight_scale", ROW, np.ravel, quark(qscheme="per_channel", ch_axis=0)),
    "Quark block": ("weight_scale", (96, 64), np.array, quark(block_size=[96, 64])),
    "Quark group": ("weight_scale", (1, 64), as_bytes, quark(group_size=64, ch_axis=-1)),
    "Quark group of rows": ("weight_scale", (64, 1), np.array, quark(group_size=64, ch_axis=0)),
    "ModelOpt block": (
        "weight_scale",
        (128, 128),
        lambda x: x[:, None, :, None],
        {"quant_algo": "FP8_PB_WO"},
    ),
    "ModelOpt mixed": (
        "weight_scale",
        (1, 32),
        as_bytes,
        {"weight_block_size": [128, 128], "quantized_layers": {"gate": {"quant_algo": "MXFP8"}}},
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_are_multiplied_by_their_scales(tmp_path, scheme):
    name, block, stored, quantization = SCHEMES[scheme]
    scales, expected = scales_and_product(block)
    tensors = {"weight": CODES, name: np.asarray(stored(scales)), "input_scale": np.float32([7])}
    assert_array_equal(load(tmp_path, tensors, quantization), expected)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e5m2])
def test_each_kind_of_code_with_a_zero_point_of_zero(tmp_path, dtype):
    tensors = {
        "weight": np.full((128, 256), 1.5, dtype),
        "weight_scale": np.float32([[0.5, 3]]),
        "weight_zero_point": np.zeros((1, 2), dtype),
    }
    assert_array_equal(
        load(tmp_path, tensors, shape=(128, 256)), np.tile(np.repeat([0.75, 4.5], 128), (128, 1))
    )


def test_modelopt_s_own_file_declares_blocks(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP8"}}')
    scales, expected = scales_and_product((1, 32))
    assert_array_equal(load(tmp_path, {"weight": CODES, "weight_scale": scales}), expected)


ONE, PACKED = np.float32([1]), np.zeros((ROWS, COLUMNS // 2), np.uint8)
FP8 = {"weight": CODES, "weight_scale": np.ones((2, 3), np.float32)}
REFUSED = {
    "weight_scale_2 .* NVFP4": ({"weight": PACKED, "weight_scale_2": ONE}, None),
    "weight_global_scale .* NVFP4": ({"weight_packed": PACKED, "weight_global_scale": ONE}, None),
    "weight_packed .* packed integers": ({"weight_packed": PACKED.astype(np.int32)}, None),
    "qweight .*GPTQ": ({"qweight": PACKED.astype(np.int32)}, None),
    "got uint8.* packed FP4": (FP8 | {"weight": PACKED}, None),
    "got int8.* quantized to integers": (FP8 | {"weight": CODES.astype(np.int8)}, None),
    "weight_zero_point .* not zero": (FP8 | {"weight_zero_point": ONE}, None),
    "pre_quant_scale .* scaled inputs": (FP8 | {"pre_quant_scale": ONE}, None),
    "weight_scale .* weight_scale_inv gives other": (FP8 | {"weight_scale_inv": ONE}, None),
    "weight_scale must hold floats": (FP8 | {"weight_scale": np.int32([1])}, None),
    r"shape \(3, 5\), for blocks of \(64, 64\)": (FP8, {"weight_block_size": [64, 64]}),
    r"got \(160, 5\). Other blocks": (FP8 | {"weight_scale": np.ones((ROWS, 5), "f4")}, None),
    "two positive sizes as weight_block_size": (FP8, {"weight_block_size": [128]}),
    "weight_scale is ambiguous": (
        FP8,
        compressed_tensors({"block_structure": [128, 128]}, {"block_structure": [96, 128]}),
    ),
    "must scale output channels": (
        {"weight": CODES[:, :ROWS], "weight_scale": np.ones(ROWS, "f4")},
        quark(qscheme="per_channel", ch_axis=1),
        (ROWS, ROWS),
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_other_schemes_are_refused_with_the_cause(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, *REFUSED[message])
