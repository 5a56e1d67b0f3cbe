"""Finds the files of a checkpoint from the path that a user gives."""

import os
from pathlib import Path

CONFIG, INDEX = "config.json", "model.safetensors.index.json"


def local_path(checkpoint: str | os.PathLike[str]) -> Path:
    """The path as it is written or, if there is none such, with `~` and `$NAME` expanded."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path, got {checkpoint!r}")
    written = os.fsdecode(checkpoint)
    expanded = os.path.expanduser(os.path.expandvars(written))
    for path in map(Path, (written, expanded)):
        if path.exists():
            return path
    raise FileNotFoundError(
        f"checkpoint must be a local file or folder, and {expanded} does not exist. "
        "A model on the Hub or at a URL must be downloaded first"
    )


def config_file(path: Path) -> Path:
    """The configuration of a checkpoint, given its folder or any of its files."""
    if path.is_dir():
        return path / CONFIG
    return path.with_name(CONFIG) if path.name == INDEX or path.suffix == ".safetensors" else path
