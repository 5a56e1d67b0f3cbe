"""Turns a checkpoint's FP8 matrices into floats, and refuses other quantized ones."""

import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import ceil_div
from jax_dsa.nnx._checkpoints.safetensors import Checkpoint, joined
from jax_dsa.nnx._checkpoints.scale_blocks import (
    MX_BLOCK,
    USUAL_BLOCK,
    WHOLE_COLUMN,
    Block,
    declared_blocks,
)

# Each is what the codes are multiplied by, `weight_scale_inv` too.
_SCALES = ("weight_scale_inv", "scale", "weight_scale")
_OTHER_SCHEMES = {
    "weight_scale_2": "NVFP4 or 4-bit AWQ",
    "weight_global_scale": "NVFP4",
    "weight_packed": "packed integers or FP4",
    "qweight": "packed integers (GPTQ or AWQ)",
    "weight.absmax": "4-bit bitsandbytes",
    "weight_g_idx": "reordered groups",
    "pre_quant_scale": "scaled inputs (AWQ or SmoothQuant)",
}


def refuse_other_schemes(source: Checkpoint, owner: str) -> None:
    """They show in the tensors beside a matrix, which may itself be absent."""
    for leaf, scheme in _OTHER_SCHEMES.items():
        source.refuse(joined(owner, leaf), f"it belongs to {scheme}, and only plain FP8 is read")
    if (name := joined(owner, "weight_zero_point")) in source.files and source.read(name).any():
        source.refuse(name, "it is not zero, and only symmetric FP8 is read")


def dequantized(source: Checkpoint, owner: str, matrix: np.ndarray) -> np.ndarray:
    """The floats that the module `owner` stores as `matrix[out, in]`."""
    name, candidates = joined(owner, "weight"), [joined(owner, leaf) for leaf in _SCALES]
    if matrix.dtype.itemsize > 1:
        for candidate in candidates:
            source.refuse(candidate, f"{name} is {matrix.dtype}, and not FP8")
        return matrix
    scales_name = source.find(candidates)
    scales = _read_scales(source, scales_name)
    for other in candidates:
        if other in source.files and source.read(other).tobytes() != scales.tobytes():
            source.refuse(other, f"{scales_name} gives other scales for the same matrix")
    scales, block = _grid(source, scales_name, scales, matrix.shape)
    rows, columns = (
        np.arange(size) // step for size, step in zip(matrix.shape, block, strict=True)
    )
    return matrix.astype(np.float32) * scales.astype(np.float32)[:, columns][rows]


def _read_scales(source: Checkpoint, name: str) -> np.ndarray:
    scales = source.read(name)
    if scales.dtype == np.uint8:
        return scales.view(jnp.float8_e8m0fnu)
    if jnp.issubdtype(scales.dtype, jnp.integer):
        raise ValueError(f"{name} must hold floats, or e8m0 as uint8, got {scales.dtype}")
    return scales


def _grid(
    source: Checkpoint, name: str, scales: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, Block]:
    """The scales as a matrix, and the block that each one covers."""
    rows, columns = shape
    if scales.size == 1:
        return scales.reshape(1, 1), (rows, columns)
    blocks = declared_blocks(source.folder)
    if scales.ndim == 1 and WHOLE_COLUMN in blocks and scales.size == columns:
        raise ValueError(f"{name} must scale output channels, but the config's ch_axis is 1 or -1")
    if scales.shape in ((rows,), (rows, 1)):
        return scales.reshape(rows, 1), (1, columns)
    if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # As ModelOpt saves blocks.
        scales = scales[:, 0, :, 0]

    # The shape alone cannot tell the block, since the last one may be cut short.
    if not blocks:
        blocks = {USUAL_BLOCK, MX_BLOCK} if scales.dtype == jnp.float8_e8m0fnu else {USUAL_BLOCK}
    grids = {block: tuple(map(ceil_div, shape, block)) for block in sorted(blocks)}
    fitting = {
        (min(height, rows), min(width, columns))
        for (height, width), grid in grids.items()
        if grid == scales.shape
    }
    if not fitting:
        takes = " or ".join(f"{grid}, for blocks of {block}" for block, grid in grids.items())
        raise ValueError(
            f"{name} must have shape {takes} in {shape}, or one scale for the matrix or for each "
            f"row, got {scales.shape}. Other blocks must be in config.json's quantization_config"
        )
    if len(fitting) > 1:
        raise ValueError(
            f"{name} is ambiguous: its shape {scales.shape} fits each of the blocks "
            f"{sorted(fitting)} that the config declares"
        )
    return scales, fitting.pop()
