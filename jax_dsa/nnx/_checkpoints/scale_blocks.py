"""The blocks of a matrix that share an FP8 scale, as each quantizing tool declares them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_dsa.nnx._checkpoints.paths import CONFIG
from jax_dsa.nnx._checkpoints.safetensors import read_json

type Block = tuple[int, int]
"""Rows and columns of a matrix `[out, in]`."""

USUAL_BLOCK, MX_BLOCK = (128, 128), (1, 32)
WHOLE_COLUMN = (2**31, 1)
_NAMED_BLOCKS = {"FP8_PB_WO": USUAL_BLOCK, "MXFP8": MX_BLOCK}


def declared_blocks(folder: Path) -> set[Block]:
    """Those of every 8-bit scheme in the checkpoint, which may mix several."""
    blocks: set[Block] = set()
    for name, section in (
        (CONFIG, "quantization_config"),
        (CONFIG, "compression_config"),  # Older compressed-tensors.
        ("hf_quant_config.json", "quantization"),  # ModelOpt.
    ):
        if (file := folder / name).is_file():
            try:
                blocks.update(_blocks_in(read_json(file).get(section), section))
            except TypeError as error:
                raise ValueError(f"{file} {error}") from None
    return blocks


def _blocks_in(settings: Any, name: str) -> Iterator[Block]:
    if not isinstance(settings, dict):
        return
    if settings.get("weight_block_size") is not None:  # DeepSeek and transformers.
        yield _block(settings["weight_block_size"], "weight_block_size")
    for key in ("quant_algo", "quant_method"):
        if block := _NAMED_BLOCKS.get(str(settings.get(key)).upper()):
            yield block
    is_compressed_tensors = name == "weights" and settings.get("num_bits", 8) == 8
    is_quark = name == "weight" and str(settings.get("dtype")).startswith("fp8")
    if is_compressed_tensors or is_quark:
        yield from _blocks_of_scheme(settings)
    for key, inner in settings.items():
        yield from _blocks_in(inner, key)


def _blocks_of_scheme(scheme: dict[str, Any]) -> Iterator[Block]:
    for key in ("block_structure", "block_size"):
        if scheme.get(key) is not None:
            yield _block(scheme[key], key)
            return
    axis = scheme.get("ch_axis")
    if scheme.get("qscheme") == "per_channel":
        if axis in (1, -1):
            yield WHOLE_COLUMN
    elif (size := scheme.get("group_size")) not in (None, -1):  # -1 stands for a whole row.
        yield _block([size, 1] if axis in (0, -2) else [1, size], "group_size")


def _block(sizes: Any, name: str) -> Block:
    if isinstance(sizes, str) and re.fullmatch(r"\d+x\d+", sizes):
        sizes = [int(size) for size in sizes.split("x")]
    match sizes:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise TypeError(f"must have two positive sizes as {name}, got {sizes}")
