"""Fills a layer from a Hugging Face checkpoint."""

import difflib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding

from jax_dsa._dims import ceil_div
from jax_dsa.nnx import _fields
from jax_dsa.nnx._safetensors import Checkpoint, read_json

# The published names of Flax's, where they differ.
_NAMES = {"kernel": ("weight",), "scale": ("weight",), "bias": ("bias", "e_score_correction_bias")}
_BLOCK_SCALES = ("weight_scale_inv", "scale")
_DEFAULT_BLOCK = (128, 128)


def load_weights(layer: nnx.Module, checkpoint: str | os.PathLike[str], prefix: str) -> None:
    """Replaces every variable of `layer` with the tensor of its published name.

    Each takes the variable's dtype and sharding, and block-scaled FP8 weights are dequantized. The
    layer may be abstract, from `nnx.eval_shape`. On an error, it is left as it was.

    Args:
        layer: A `SparseAttention`, `Indexer` or `Router`.
        checkpoint: A folder of safetensors files, or one such file. Only the shards that hold the
            layer need be there.
        prefix: The layer's name in the checkpoint, such as `"model.layers.3.self_attn"`.
    """
    _fields.instance("layer", layer, nnx.Module)
    prefix = _fields.instance("prefix", prefix, str).rstrip(".")
    source = Checkpoint(Path(checkpoint))
    loaded = []
    for path, variable in nnx.iter_graph(layer):
        if isinstance(variable, nnx.Linear) and not variable.use_bias:
            _refuse(source, _name(prefix, *path), ("bias",), "this layer has no bias")
        if isinstance(variable, nnx.Variable):
            *owners, leaf = path
            like = variable.get_value()
            tensor = _read(source, _name(prefix, *owners), str(leaf), like)
            loaded.append((variable, _placed(tensor, like)))
    for variable, value in loaded:
        variable.set_value(value)


def _read(source: Checkpoint, owner: str, leaf: str, like: Any) -> np.ndarray:
    name = _find(source, owner, _NAMES.get(leaf, (leaf,)))
    tensor = source.read(name)
    shape = like.shape[::-1] if leaf == "kernel" else like.shape  # PyTorch's are [out, in].
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape} for this layer, got {tensor.shape}")
    is_table = jnp.issubdtype(like.dtype, jnp.integer)
    if jnp.issubdtype(tensor.dtype, jnp.integer) != is_table:
        raise ValueError(
            f"{name} must hold {'integers' if is_table else 'floats'}, got {tensor.dtype}"
        )
    if is_table:
        return tensor.clip(-1, np.iinfo(np.int32).max, dtype=np.int64).astype(like.dtype)
    if tensor.dtype.itemsize == 1:
        tensor = _dequantized(source, owner, name, tensor)
    elif leaf == "kernel":
        _refuse(source, owner, _BLOCK_SCALES, f"{name} is {tensor.dtype}, and not FP8")
    return (tensor.T if leaf == "kernel" else tensor).astype(like.dtype)


def _name(*parts: object) -> str:
    return ".".join(filter(None, map(str, parts)))


def _refuse(source: Checkpoint, owner: str, leaves: tuple[str, ...], reason: str) -> None:
    """Leaving such a tensor out would change the results, with no sign of it."""
    for leaf in leaves:
        if (name := _name(owner, leaf)) in source.files:
            raise ValueError(f"{name} in {source.path} cannot be used: {reason}")


def _find(source: Checkpoint, owner: str, leaves: tuple[str, ...]) -> str:
    names = [_name(owner, leaf) for leaf in leaves]
    for name in names:
        if name in source.files:
            return name
    ending = ".".join(names[0].split(".")[-2:])
    alike = [name for name in source.files if name.endswith(ending)]
    nearest = difflib.get_close_matches(names[0], alike, n=1)
    hint = f"; the nearest name there is {nearest[0]}" if nearest else ""
    raise ValueError(f"{' or '.join(names)} is missing from {source.path}{hint}")


def _dequantized(source: Checkpoint, owner: str, name: str, codes: np.ndarray) -> np.ndarray:
    if codes.ndim != 2:
        raise ValueError(f"{name} must be a matrix to be stored as FP8, got shape {codes.shape}")
    scales_name = _find(source, owner, _BLOCK_SCALES)
    scales, block = source.read(scales_name), _block_shape(source.folder / "config.json")
    if scales.shape != (blocks := tuple(map(ceil_div, codes.shape, block))):
        raise ValueError(
            f"{scales_name} must have shape {blocks}, for blocks of {block} in {codes.shape}, "
            f"got {scales.shape}"
        )
    if jnp.issubdtype(scales.dtype, jnp.integer):
        raise ValueError(f"{scales_name} must hold floats, got {scales.dtype}")
    rows, columns = (np.arange(size) // step for size, step in zip(codes.shape, block, strict=True))
    return codes.astype(np.float32) * scales.astype(np.float32)[:, columns][rows]


def _block_shape(file: Path) -> tuple[int, ...]:
    match read_json(file).get("quantization_config") if file.is_file() else None:
        case {"weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
        case {"weight_block_size": size} if size is not None:
            raise ValueError(
                f"{file} must have two positive sizes as weight_block_size, got {size}"
            )
    return _DEFAULT_BLOCK


def _placed(tensor: np.ndarray, like: Any) -> jax.Array:
    sharding = like.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return jax.device_put(tensor, sharding if getattr(like, "committed", False) else None)
    if isinstance(sharding.mesh, AbstractMesh):
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding.spec)
    return jax.make_array_from_callback(tensor.shape, sharding, tensor.__getitem__)
