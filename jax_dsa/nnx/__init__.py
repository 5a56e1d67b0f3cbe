"""Flax NNX layers that match DeepSeek's and GLM's published models."""

try:
    import flax.nnx  # noqa: F401
except Exception as error:  # On a jax that is too new for it, Flax fails in many ways.
    _kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
    raise _kind(
        f"jax_dsa.nnx needs Flax, which does not import ({error}). This package's `flax` extra "
        "installs a Flax and a jax that work together: pip install '.[flax]' in its checkout",
        name="flax",
    ) from error

from jax_dsa._moved import keep_old_modules_of
from jax_dsa.nnx._checkpoints.load_config import load_config
from jax_dsa.nnx._checkpoints.load_weights import load_weights
from jax_dsa.nnx._layers.attention import AttentionResult, SparseAttention
from jax_dsa.nnx._layers.compressed_attention import CompressedAttention, CompressedAttentionResult
from jax_dsa.nnx._layers.config import (
    AttentionConfig,
    CompressedAttentionConfig,
    IndexerConfig,
    LayerConfig,
    RouterConfig,
)
from jax_dsa.nnx._layers.indexer import Indexer
from jax_dsa.nnx._layers.indexer_steps import Selection
from jax_dsa.nnx._layers.presets import PRESETS
from jax_dsa.nnx._layers.rope import Rope, Yarn
from jax_dsa.nnx._layers.router import Router
from jax_dsa.nnx._layers.shared import SharedKeys

__all__ = [
    "PRESETS",
    "AttentionConfig",
    "AttentionResult",
    "CompressedAttention",
    "CompressedAttentionConfig",
    "CompressedAttentionResult",
    "Indexer",
    "IndexerConfig",
    "LayerConfig",
    "Rope",
    "Router",
    "RouterConfig",
    "Selection",
    "SharedKeys",
    "SparseAttention",
    "Yarn",
    "load_config",
    "load_weights",
]


keep_old_modules_of(__name__)
del keep_old_modules_of
