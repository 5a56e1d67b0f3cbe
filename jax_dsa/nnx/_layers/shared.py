"""What a layer of DeepSeek-V4.1 hands on to the layers after it."""

import json
from dataclasses import dataclass, field

import jax

from jax_dsa._core.dims import ceil_div
from jax_dsa._formats.candidates import Candidates
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._formats.quantized import Quantized
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.config import CompressedAttentionConfig, IndexerConfig
from jax_dsa.nnx._layers.layout import checked_selection


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SharedKeys:
    """What a layer of DeepSeek-V4.1 hands on to later ones within a step, as a pytree.

    Attributes:
        entries: The latest entries: their layer's cache of them, or with no cache, floats
            `[B, N, head_dim]` that carry gradients.
        index_keys: Their keys for the indexers, likewise, or None if that layer has no indexer.
        indices: The latest selection, int32 `[B, T, k]`, or None for all the visible entries.
        candidates: The blocks that later indexers choose within, if a layer has picked some.
        compression: The tokens that an entry stands for. It is static.
        is_cached: Whether the entries and keys are a cache's. It is static.
    """

    entries: jax.Array | QuantizedLatents
    index_keys: jax.Array | Quantized | None
    indices: jax.Array | None
    candidates: Candidates | None
    compression: int = field(metadata={"static": True})
    is_cached: bool = field(metadata={"static": True})


jax.export.register_pytree_node_serialization(
    SharedKeys,
    serialized_name="jax_dsa.nnx.SharedKeys",
    serialize_auxdata=lambda static: json.dumps([int(static[0]), bool(static[1])]).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def check_borrowed(
    shared: SharedKeys | None,
    config: CompressedAttentionConfig,
    indexer: IndexerConfig | None,
    x: jax.Array,
    is_cached: bool,
) -> None:
    """Checks that `shared` has what a layer takes from it, and is from a call like this one."""
    if shared is not None:
        fields.instance("shared", shared, SharedKeys)
    needs = {
        "entries": config.borrows_entries,
        "index_keys": config.borrows_entries and indexer is not None,
        "candidates": indexer is not None and indexer.uses_candidates,
    }
    for name, is_needed in needs.items():
        if is_needed and getattr(shared, name, None) is None:
            raise ValueError(f"shared must hold an earlier layer's {name} for this one, got None")
    if shared is None or not any(needs.values()):
        return
    for name, own in (("compression", config.compression), ("is_cached", is_cached)):
        if (got := getattr(shared, name)) != own:
            raise ValueError(f"shared.{name} must be {own}, as it is for this call, got {got}")
    if shared.indices is not None:
        checked_selection("shared.indices", shared.indices, x)
    batch, tokens, _ = x.shape
    shape = batch, ceil_div(tokens, config.compression), config.head_dim
    if not is_cached and shared.entries.shape != shape:
        raise ValueError(f"shared.entries must have shape {shape}, got {shared.entries.shape}")
