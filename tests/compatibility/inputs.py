"""Inputs from a fixed formula. The stored results were computed on them, so it never changes."""

import math
import zlib

import jax.numpy as jnp
import numpy as np

from jax_dsa import Candidates, PagedKeys, Quantized


def integers(name, shape, low, high):
    """Scattered int32 in `[low, high)`. Each name gives others."""
    x = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))
    for multiplier in (2654435761, 2246822519, 3266489917):
        x *= np.uint32(multiplier)
        x ^= x >> 15
    return ((x % (high - low)).astype(np.int32) + low).reshape(shape)


def floats(name, shape, dtype=np.float32):
    """Multiples of 1/64 in `[-2, 2]`, which every float dtype holds."""
    return (integers(name, shape, -128, 129) / 64).astype(dtype)


def fp8(name, *rows):
    """Small integers, whose scores are exact in any order of summing."""
    values = integers(name, (*rows, 128), -3, 4).astype(np.float32).astype(jnp.float8_e4m3fn)
    return Quantized(values, integers(f"{name} scales", (*rows, 1), 1, 3).astype(np.float32))


def fp4(name, *rows):
    """Likewise: the codes of 0 to 3 with either sign, and scales of 1 and 2."""
    codes = np.array([0, 2, 4, 5, 10, 12, 13], np.uint8)[integers(name, (*rows, 128), 0, 7)]
    scales = integers(f"{name} scales", (*rows, 4), 127, 129).astype(np.uint8)
    return Quantized(codes[..., ::2] | codes[..., 1::2] << 4, scales.view(jnp.float8_e8m0fnu))


def paged(vectors, page_size):
    """Two sequences of four pages. They share one, and the first has one that is unmapped."""
    page_table = np.array([[5, 0, -1, 3], [5, 4, 1, 2]], np.int32)
    return PagedKeys(vectors("pool", 6, page_size), page_table)


def candidates(rows, block_size):
    """One of every four blocks in the first 24, and an unused slot."""
    blocks = integers("blocks", (*rows, 7), 0, 4) + np.arange(0, 28, 4, dtype=np.int32)
    blocks[..., -1] = -1
    return Candidates(blocks, block_size, is_sorted=True)


def windows(rows, keys):
    """`starts` and `ends`. The first row's window is empty, and the last one's is short."""
    starts = integers("starts", rows, 0, keys // 4)
    ends = integers("ends", rows, keys // 2, keys + 1)
    ends.flat[0], ends.flat[-1] = 0, starts.flat[-1] + 5
    return {"starts": starts, "ends": ends}


def offsets(rows):
    return {"offsets": integers("offsets", rows, 1000, 2000)}
