"""Flax NNX layers that match DeepSeek's and GLM's published models."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        "jax_dsa.nnx needs Flax: install it, or this package's `flax` extra", name="flax"
    )

from jax_dsa.nnx._attention import AttentionResult, SparseAttention
from jax_dsa.nnx._config import AttentionConfig, IndexerConfig, LayerConfig, RouterConfig
from jax_dsa.nnx._indexer import Indexer, Selection
from jax_dsa.nnx._load_config import load_config
from jax_dsa.nnx._load_weights import load_weights
from jax_dsa.nnx._presets import PRESETS
from jax_dsa.nnx._rope import Rope, Yarn
from jax_dsa.nnx._router import Router

__all__ = [
    "PRESETS",
    "AttentionConfig",
    "AttentionResult",
    "Indexer",
    "IndexerConfig",
    "LayerConfig",
    "Rope",
    "Router",
    "RouterConfig",
    "Selection",
    "SparseAttention",
    "Yarn",
    "load_config",
    "load_weights",
]
