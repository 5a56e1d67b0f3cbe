"""Reads single tensors from a Hugging Face checkpoint, opening only the files that hold them.

The `safetensors` package cannot do this: its NumPy and Flax readers return no FP8 or e8m0 tensor,
and they refuse all of a truncated shard, without naming the tensor that is cut.
"""

import difflib
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_dsa.nnx._checkpoints.paths import CONFIG, INDEX

_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
}
_SINGLE = "model.safetensors"


class Checkpoint:
    """A `.safetensors` file, or a folder with one or with an index of shards."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.parent if path.name in (INDEX, CONFIG) else path
        self.folder = path if path.is_dir() else path.parent
        self._headers: dict[Path, tuple[dict[str, Any], int]] = {}
        if (path / INDEX).is_file():
            self.files = _shards(path / INDEX)
        elif (file := path / _SINGLE if path.is_dir() else path).is_file():
            self.files = dict.fromkeys(self._header(file, "the checkpoint")[0], file)
        else:
            raise FileNotFoundError(
                f"{path} must be a safetensors file, or a folder with {_SINGLE} or {INDEX}"
            )

    def find(self, names: list[str]) -> str:
        """The first of `names` that the checkpoint has."""
        for name in names:
            if name in self.files:
                return name
        ending = ".".join(names[0].split(".")[-2:])
        alike = [name for name in self.files if name.endswith(ending)]
        nearest = difflib.get_close_matches(names[0], alike, n=1)
        hint = f"; the nearest name there is {nearest[0]}" if nearest else ""
        raise ValueError(f"{' or '.join(names)} is missing from {self.path}{hint}")

    def refuse(self, name: str, reason: str) -> None:
        """Raises if there is such a tensor, since leaving it out would change results unseen."""
        if name in self.files:
            raise ValueError(f"{name} in {self.path} cannot be used: {reason}")

    def read(self, name: str) -> np.ndarray:
        file = self.files[name]
        entries, data_start = self._header(file, name)
        if name not in entries:
            raise ValueError(f"{name} is missing from {file}, where the index places it")
        try:
            kind, shape = entries[name]["dtype"], tuple(entries[name]["shape"])
            start, end = entries[name]["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{name} has a malformed entry in {file}: {entries[name]}") from None
        if not isinstance(kind, str) or kind not in _DTYPES:
            raise ValueError(f"{name} must be stored as one of {list(_DTYPES)}, got {kind}")
        dtype = np.dtype(_DTYPES[kind])
        if end - start != (size := math.prod(shape) * dtype.itemsize):
            raise ValueError(f"{name} must have {size} bytes for {kind} {shape}, got {end - start}")
        if (lacking := data_start + end - file.stat().st_size) > 0:
            raise ValueError(f"{name} is truncated: {file} ends {lacking} bytes before it does")
        data = np.fromfile(file, np.uint8, size, offset=data_start + start)
        return data.view(dtype).reshape(shape)

    def _header(self, file: Path, wanted: str) -> tuple[dict[str, Any], int]:
        """The file's entries by name, and where its data starts."""
        if file not in self._headers:
            if not file.is_file():
                raise FileNotFoundError(f"{wanted} is in {file}, which is missing")
            with file.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                text = stream.read(length) if 8 + length <= file.stat().st_size else b""
            try:
                entries = dict(json.loads(text))
            except (TypeError, ValueError):
                raise ValueError(
                    f"cannot read {wanted}: {file} is truncated, or is no safetensors file"
                ) from None
            self._headers[file] = entries, 8 + length
        return self._headers[file]


def joined(*parts: object) -> str:
    """A tensor's name, from parts that may be empty."""
    return ".".join(filter(None, map(str, parts)))


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} must hold JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(content).__name__}")
    return content


def _shards(index: Path) -> dict[str, Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} must have a weight_map from tensors to files")
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise ValueError(f"{index} must place {name} in a file beside it, got {file!r}")
    return {name: index.parent / file for name, file in files.items()}
