"""The scorers' tiles, which must fit shared memory. They change no bit of a score."""

from typing import NamedTuple

from jax_dsa.kernels.common.limits import has_large_shared_memory

NARROW = 128  # Vectors of more channels take twice the room.


class Tiles(NamedTuple):
    keys: int
    columns: int  # The heads of a few queries. A query that has more gets a tile of its own.
    stages: int


def choose(channels: int, itemsize: int, most_stages: int) -> Tiles:
    """For products whose factors have `itemsize` bytes."""
    if channels <= NARROW:
        return Tiles(64, 64, 1) if itemsize == 4 else Tiles(64, 128, most_stages)
    if itemsize == 4:
        return Tiles(32, 64, 1)
    return Tiles(64, 128, 3 if itemsize == 1 or has_large_shared_memory() else 1)
