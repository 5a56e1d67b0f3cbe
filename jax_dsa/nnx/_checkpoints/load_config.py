"""Reads a layer's configuration from a Hugging Face `config.json`."""

import os
import warnings

from jax_dsa._core import checks
from jax_dsa.nnx._checkpoints.config_file import Settings, read_settings
from jax_dsa.nnx._checkpoints.paths import config_file, local_path
from jax_dsa.nnx._checkpoints.v4_settings import v4_layer, v41_layer
from jax_dsa.nnx._checkpoints.v32_settings import v32_layer
from jax_dsa.nnx._layers.config import LayerConfig

_READERS = {
    "deepseek_v32": v32_layer,
    "glm_moe_dsa": v32_layer,
    "deepseek_v4": v4_layer,
    "deepseek_ref": v4_layer,  # SGLang's name.
    "deepseek_v41": v41_layer,
    "deepseek_v41_text": v41_layer,
}


def load_config(checkpoint: str | os.PathLike[str], layer: int) -> LayerConfig:
    """Reads the configuration of one layer of DeepSeek-V3.2, GLM-5, DeepSeek-V4 or V4.1.

    Args:
        checkpoint: A local `config.json`, as published or as `transformers` saves it, its folder,
            or a safetensors file or index beside it. `~` and `$NAME` are expanded.
        layer: The layer's number, from 0. Draft (MTP) layers count on from the last ordinary one.

    Returns:
        The configurations of the layer's attention, indexer and router.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `checkpoint` is no path, or `layer` no integer.
        ValueError: If the model has no such layer, or a setting is missing, is malformed or asks
            for what the layers do not do. The message names the setting.

    Warns:
        UserWarning: If `attention_dropout` is set, or `rope_scaling` displaces the `rope_theta` in
            `rope_parameters`.
    """
    layer = checks.count("layer", layer)
    file = config_file(local_path(checkpoint))
    model = read_settings(file)
    try:
        _check_model(model, layer)
        return _READERS[model["model_type"]](model, layer)
    except KeyError as error:
        raise ValueError(f"{file} lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def _check_model(model: Settings, layer: int) -> None:
    if "model_type" not in model and "n_layers" in model:
        raise ValueError(
            "this configures DeepSeek's own inference code, and leaves settings such as RoPE's to "
            "that code. Give the config.json that comes with the model's weights"
        )
    checks.one_of("model_type", model["model_type"], list(_READERS))
    layers = model["num_hidden_layers"]
    # V4-Flash-0731 counts its three draft layers only in the ratios.
    listed = len(model.get("compress_ratios", [])) - layers
    if layer >= layers + (drafts := max(model.get("num_nextn_predict_layers", 0), listed)):
        more = f" and {drafts} for drafts" if drafts else ""
        raise ValueError(f"layer must be below the model's {layers} layers{more}, got {layer}")
    checks.one_of("is_causal", model.get("is_causal", True), (True,))
    if overrides := model.get("per_layer_config"):
        raise ValueError(f"per_layer_config must be empty, got entries for {list(overrides)}")
    if dropout := model.get("attention_dropout"):  # No error, since inference is the same.
        warnings.warn(f"attention_dropout is {dropout}, but the layers drop nothing", stacklevel=3)
