"""Lists the keys that any query of a tile chose, and marks each key's owners with a bit each.

A program sets its tile's bits in a word for each key, and then collects the words that are set. A
bit cannot count, so a tile in which a query repeats a key lists every slot apart instead.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language.extra import libdevice

from jax_dsa._core.gpu import multiprocessors
from jax_dsa.kernels.common.launch import launch, read_size

_BLOCK = 2048
_PROGRAMS_PER_MULTIPROCESSOR = 4


def find_unions(
    indices: jax.Array, keys: int, tile_queries: int, chunk: jax.Array, tiles: int, budget: int
) -> dict[str, jax.Array]:
    """The `unions`, `owners` and `union_sizes` of the range `chunk` of at most so many `tiles`.

    `budget` is for the words.
    """
    _, queries, slots = indices.shape
    most = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors()
    programs = max(min(tiles, most, budget // (4 * keys)), 1)
    lists = jax.ShapeDtypeStruct((tiles, tile_queries * slots), jnp.int32)
    results = launch(
        collect_unions,
        tasks=programs,
        inputs={"indices": indices, "chunk": chunk},
        sizes={"queries": queries, "key_count": keys},
        outputs={
            "words": jax.ShapeDtypeStruct((programs, keys), jnp.int32),
            "unions": lists,
            "owners": lists,
            "union_sizes": jax.ShapeDtypeStruct((tiles,), jnp.int32),
        },
        QUERIES=tile_queries,
        SLOTS=slots,
        BLOCK=_BLOCK,
        num_warps=8,
        num_stages=1,
    )
    del results["words"]
    return results


@triton.jit
def collect_unions(
    indices: tl.tensor,
    chunk: tl.tensor,
    queries: tl.tensor,
    key_count: tl.tensor,
    words: tl.tensor,
    unions: tl.tensor,
    owners: tl.tensor,
    union_sizes: tl.tensor,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    queries, count = read_size(queries), read_size(key_count)
    first_tile, entry_tiles = tl.load(chunk), tl.cdiv(queries, QUERIES)
    tiles = tl.load(chunk + 1) - first_tile
    words += tl.program_id(0).to(tl.int64) * count
    lane = tl.arange(0, BLOCK)
    for first in range(0, tl.where(tl.program_id(0) < tiles, count, 0), BLOCK):
        tl.store(words + first + lane, 0, first + lane < count)
    tl.debug_barrier()

    for task in range(tl.program_id(0), tiles, tl.num_programs(0)):
        entry = tl.cast((first_tile + task) // entry_tiles, tl.int64)
        first_query = (first_tile + task) % entry_tiles * QUERIES
        chosen = indices + (entry * queries + first_query) * SLOTS
        slots = tl.minimum(queries - first_query, QUERIES) * SLOTS
        offset = tl.cast(task, tl.int64) * (QUERIES * SLOTS)

        # Mark. `unmet` ends as the slots that name a key, less the bits that they set.
        unmet, lowest, highest = 0 * lane, 0 * lane + count, 0 * lane
        for first in range(0, slots, BLOCK):
            key, owner, is_key = _read_slots(chosen, first + lane, slots, count, SLOTS)
            tl.atomic_or(words + key, owner, is_key, sem="relaxed", scope="cta")
            unmet += is_key.to(tl.int32)
            lowest = tl.minimum(lowest, tl.where(is_key, key, count))
            highest = tl.maximum(highest, tl.where(is_key, key + 1, 0))
        tl.debug_barrier()

        # Collect, and leave the words clear for the next tile.
        size = tl.zeros([], tl.int32)
        for first in range(tl.min(lowest), tl.max(highest), BLOCK):
            column = first + lane
            word = tl.load(words + column, column < count, 0, volatile=True)
            tl.store(words + column, 0, word != 0)
            unmet -= libdevice.popc(word)
            size = _append(unions + offset, owners + offset, size, column, word, word != 0)
        tl.debug_barrier()

        if tl.sum(unmet) != 0:
            size = tl.zeros([], tl.int32)
            for first in range(0, slots, BLOCK):
                key, owner, is_key = _read_slots(chosen, first + lane, slots, count, SLOTS)
                size = _append(unions + offset, owners + offset, size, key, owner, is_key)
        tl.store(union_sizes + task, size)


@triton.jit
def _read_slots(
    chosen: tl.tensor, slot: tl.tensor, slots: tl.tensor, count: tl.tensor, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    key = tl.load(chosen + slot, slot < slots, -1)
    return key, 1 << tl.minimum(slot // SLOTS, 31), (key >= 0) & (key < count)


@triton.jit
def _append(
    union: tl.tensor,
    owners: tl.tensor,
    size: tl.tensor,
    key: tl.tensor,
    owner: tl.tensor,
    is_new: tl.tensor,
) -> tl.tensor:
    place = size + tl.cumsum(is_new.to(tl.int32)) - 1
    tl.store(union + place, key, is_new)
    tl.store(owners + place, owner, is_new)
    return size + tl.sum(is_new.to(tl.int32))
