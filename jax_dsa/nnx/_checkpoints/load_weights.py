"""Fills a layer from a Hugging Face checkpoint."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding

from jax_dsa.nnx._checkpoints.dequantize import dequantized, refuse_other_schemes
from jax_dsa.nnx._checkpoints.paths import local_path
from jax_dsa.nnx._checkpoints.safetensors import Checkpoint, joined
from jax_dsa.nnx._layers import fields

# The published names of Flax's, where they differ.
_NAMES = {"kernel": ("weight",), "scale": ("weight",), "bias": ("bias", "e_score_correction_bias")}


def load_weights(layer: nnx.Module, checkpoint: str | os.PathLike[str], prefix: str) -> None:
    """Replaces every variable of `layer`, in place, with the tensor of its published name.

    Each takes the variable's dtype and sharding. FP8 matrices are multiplied by their scales, which
    may cover the matrix, a row, a block or a group. On an error, the layer is left as it was.

    Args:
        layer: Any of this package's layers. It may be from `nnx.eval_shape`.
        checkpoint: A local folder of safetensors files, its index or `config.json`, or one such
            file. Only the shards that hold the layer need be there. `~` and `$NAME` are expanded.
        prefix: The layer's name in the checkpoint, such as `"model.layers.3.self_attn"`.

    Raises:
        FileNotFoundError: If the checkpoint, or a shard that holds part of the layer, is absent.
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor is missing, misshapen, truncated or quantized to anything but plain
            FP8, or if there is a bias or scale that the layer has no use for. The message names it.
    """
    fields.instance("layer", layer, nnx.Module)
    prefix = fields.instance("prefix", prefix, str).rstrip(".")
    source = Checkpoint(local_path(checkpoint))
    loaded = []
    for path, variable in nnx.iter_graph(layer):
        if isinstance(variable, nnx.Linear) and not variable.use_bias:
            source.refuse(joined(prefix, *path, "bias"), "this layer has no bias")
        if isinstance(variable, nnx.Variable):
            *owners, leaf = path
            like = variable.get_value()
            tensor = _read(source, joined(prefix, *owners), str(leaf), like)
            loaded.append((variable, _placed(tensor, like)))
    for variable, value in loaded:
        variable.set_value(value)


def _read(source: Checkpoint, owner: str, leaf: str, like: Any) -> np.ndarray:
    is_matrix, is_table = leaf == "kernel", jnp.issubdtype(like.dtype, jnp.integer)
    if is_matrix:
        refuse_other_schemes(source, owner)
    names = [joined(owner, published) for published in _NAMES.get(leaf, (leaf,))]
    if owner.rpartition(".")[2] == "kv_norm":  # `transformers` saves it as `norm`.
        names.append(joined(owner.removesuffix("kv_norm") + "norm", "weight"))
    name = source.find(names)
    tensor = source.read(name)
    if jnp.issubdtype(tensor.dtype, jnp.integer) != is_table:
        cause = ". Weights quantized to integers or to packed FP4 are not read" * is_matrix
        raise ValueError(
            f"{name} must hold {'integers' if is_table else 'floats'}, got {tensor.dtype}{cause}"
        )
    shape = like.shape[::-1] if is_matrix else like.shape  # PyTorch's are [out, in].
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape} for this layer, got {tensor.shape}")
    if is_table:
        return tensor.astype(np.int64).clip(-1, np.iinfo(np.int32).max).astype(like.dtype)
    if is_matrix:
        return dequantized(source, owner, tensor).T.astype(like.dtype)
    if tensor.dtype.itemsize == 1:
        raise ValueError(f"{name} must be a projection's matrix to be stored as {tensor.dtype}")
    return tensor.astype(like.dtype)


def _placed(tensor: np.ndarray, like: Any) -> jax.Array:
    sharding = like.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return jax.device_put(tensor, sharding if getattr(like, "committed", False) else None)
    if isinstance(sharding.mesh, AbstractMesh):
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding.spec)
    return jax.make_array_from_callback(tensor.shape, sharding, tensor.__getitem__)
