"""A pickle names the module of each class and function in it. This keeps older names loading."""

import sys

# By package, where the contents of each of its former modules can be found now.
_MOVED = {
    "jax_dsa": {
        "_attention": "jax_dsa",
        "_candidates": "jax_dsa",
        "_hadamard": "jax_dsa",
        "_indexer": "jax_dsa",
        "_indexer_loss": "jax_dsa",
        "_merge": "jax_dsa",
        "_moe_gate": "jax_dsa",
        "_pages": "jax_dsa",
        "_quantize": "jax_dsa",
        "_top_k": "jax_dsa",
        "_windows": "jax_dsa",
        "ffi._load": "jax_dsa.ffi",
    },
    "jax_dsa.nnx": {
        "_attention": "jax_dsa.nnx._layers.attention",
        "_compressor": "jax_dsa.nnx._layers.compressor",
        "_config": "jax_dsa.nnx._layers.config",
        "_indexer": "jax_dsa.nnx._layers.indexer",
        "_load_config": "jax_dsa.nnx",
        "_load_weights": "jax_dsa.nnx",
        "_parameters": "jax_dsa.nnx._layers.parameters",
        "_rope": "jax_dsa.nnx._layers.rope",
        "_router": "jax_dsa.nnx._layers.router",
    },
}


def keep_old_modules_of(package: str) -> None:
    """Call it once the package has imported its contents."""
    for old, new in _MOVED[package].items():
        sys.modules[f"{package}.{old}"] = sys.modules[new]
