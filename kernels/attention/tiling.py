"""The tile sizes of the kernels in which neighbouring queries share keys. It imports no Triton."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax

from jax_dsa._core.dims import Dim, ceil_div
from jax_dsa._core.gpu import compute_capability
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size

type Kernel = Literal[
    "windows", "windows_d_q", "windows_d_keys", "unions", "unions_backward", "unions_exact_backward"
]

_MOST_OWNERS = 32  # A union marks the owners of each key in one word.


class Sizes(NamedTuple):
    rows: int  # Queries times the heads of one group.
    keys: int
    warps: int
    stages: int


# For up to 128 channels, and then for up to 256.
WITH_LARGE_SHARED_MEMORY: dict[Kernel, tuple[Sizes, ...]] = {
    "windows": (Sizes(128, 64, 8, 3), Sizes(128, 32, 8, 3)),
    "windows_d_q": (Sizes(128, 64, 8, 3), Sizes(128, 32, 8, 3)),
    "windows_d_keys": (Sizes(32, 128, 8, 3), Sizes(32, 128, 8, 2)),
    "unions": (Sizes(64, 64, 4, 3), Sizes(128, 64, 8, 3)),
    "unions_backward": (Sizes(128, 64, 8, 2),),
    "unions_exact_backward": (Sizes(128, 32, 8, 3),),
}
_WITH_SMALL_SHARED_MEMORY = (Sizes(64, 32, 4, 2), Sizes(32, 16, 4, 2))


@dataclass(frozen=True)
class Tiling:
    """A tile's rows are the heads of one group, padded to a power of two, for a few queries."""

    GROUPS: int
    HEADS: int
    CHANNELS: int
    VALUE_DIM: int
    PADDED_HEADS: int
    PADDED_CHANNELS: int
    PADDED_VALUE_DIM: int
    QUERIES: int
    KEYS: int
    WARPS: int
    STAGES: int

    @property
    def holds_both_gradients(self) -> bool:
        """Whether those of a tile's keys and values fit in 128 registers of each thread."""
        return self.KEYS * (self.PADDED_CHANNELS + self.PADDED_VALUE_DIM) <= 128 * 32 * self.WARPS

    def query_tiles(self, q: jax.Array) -> Dim:
        return q.shape[0] * ceil_div(q.shape[1], self.QUERIES)


def tiling_of(kernel: Kernel, q: jax.Array, value_dim: int) -> Tiling:
    groups, heads, channels = q.shape[2:]
    choices = (
        WITH_LARGE_SHARED_MEMORY[kernel] if has_large_shared_memory() else _WITH_SMALL_SHARED_MEMORY
    )
    is_wide = max(channels, value_dim) > 128
    sizes = choices[is_wide]
    if is_wide and compute_capability() >= 100:  # Blackwell keeps more operands in shared memory.
        sizes = sizes._replace(stages=2)
    padded_heads = 1 << (heads - 1).bit_length()
    if kernel == "unions" and padded_heads > 8 and has_large_shared_memory():
        sizes = choices[1]  # Fewer than 8 queries share too little.
    queries = max(sizes.rows // padded_heads, 1)
    return Tiling(
        GROUPS=groups,
        HEADS=heads,
        CHANNELS=channels,
        VALUE_DIM=value_dim,
        PADDED_HEADS=padded_heads,
        PADDED_CHANNELS=tile_size(channels, 256),
        PADDED_VALUE_DIM=tile_size(value_dim, 256),
        QUERIES=min(queries, _MOST_OWNERS) if kernel.startswith("unions") else queries,
        KEYS=sizes.keys,
        WARPS=sizes.warps,
        STAGES=sizes.stages,
    )
