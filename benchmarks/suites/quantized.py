"""Decode from quantized, paged KV caches, beside FlashMLA on the same bytes."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_dsa
from benchmarks.arrays import normal, sample_rows, scramble
from benchmarks.cases import Case, Contender, Jax, Table, Torch
from benchmarks.peers import flashmla
from benchmarks.suites.attention import assert_close

PAGE_SIZE = 64


class Pool(NamedTuple):
    format: str
    keys: int  # For each sequence.
    k: int


def tables(smoke: bool) -> list[Table]:
    sizes = [(2, 2)] if smoke else [(h, b) for h in (64, 128) for b in (1, 16, 64, 128)]
    context, window = (128, 64) if smoke else (16384, 128)

    def v4(heads: int, first: str = "v4", second: str = "v4") -> list[Pool]:
        return [Pool(first, window, window), Pool(second, context // 2, 8 * heads)]

    return [
        Table(
            "Decode from the 656-byte cache",
            [_case(h, b, [Pool("v3.2", context, context // 8)]) for h, b in sizes],
            "Each query chooses 2,048 of 16,384 keys.",
        ),
        Table(
            "Decode from V4's two pools of 584 bytes",
            [_case(h, b, v4(h), v41=v4(h, "v4.1", "v4.1_fp4")) for h, b in sizes],
            "Each query has a window of 128, and chooses among 8,192 entries: 512 with 64 heads, "
            "and 1,024 with 128. `V4.1's formats` holds the same in 528 and 288 bytes.",
        ),
    ]


def _key_set(seed: int, batch: int, pool: Pool) -> jax_dsa.KeySet:
    """The pages lie in no order. A query picks one key at random from each k-th of its sequence."""
    pages, stride = batch * pool.keys // PAGE_SIZE, pool.keys // pool.k
    latents = normal(seed, (pages, PAGE_SIZE, 576 if pool.format == "v3.2" else 512))
    table = jnp.argsort(scramble(jnp.arange(pages))).reshape(batch, -1)
    jitter = scramble(jnp.arange(batch * pool.k)).reshape(batch, 1, pool.k) % stride
    cache = jax_dsa.PagedKeys(jax_dsa.quantize_latents(latents, pool.format), table)
    return jax_dsa.KeySet(cache, jnp.arange(pool.k) * stride + jitter.astype(jnp.int32))


def _case(heads: int, batch: int, pools: list[Pool], v41: list[Pool] | None = None) -> Case:
    def inputs() -> tuple[Any, ...]:
        sets: Any = [[_key_set(i, batch, x) for i, x in enumerate(p)] for p in (pools, v41) if p]
        caches = [jax_dsa.pool_to_bytes(x.kv.pool) for x in sets[0]]
        slots = [jax_dsa.physical_slots(x.indices, x.kv.page_table, PAGE_SIZE) for x in sets[0]]
        q = normal(7, (batch, 1, heads, sets[0][0].kv.shape[-1]))
        return q.astype(jnp.bfloat16), sets, caches, slots

    def attend(which: int, q: Any, sets: Any, *_: Any, implementation: Any = None) -> jax.Array:
        return jax_dsa.sparse_mla(q, sets[which], value_dim=512, implementation=implementation)

    def expect(q: Any, sets: Any, *_: Any) -> list[jax.Array]:
        outputs = (attend(which, q, sets, implementation="xla") for which in range(len(sets)))
        return [out[sample_rows(batch)] for out in outputs]

    def check(which: int, output: Any, expected: Any) -> None:
        assert_close(output, expected[which])

    def peer(q: Any, sets: Any, caches: Any, slots: Any) -> Any:
        return flashmla.decode(q, caches, slots, pools[0].format)

    contenders: list[Contender] = [
        Jax("jax_dsa", partial(attend, 0), ours=True),
        Torch("FlashMLA", peer),
        Jax("jax_dsa triton", partial(attend, 0, implementation="triton"), ours=True),
    ]
    if v41:
        contenders.append(Jax("V4.1's formats", partial(attend, 1), True, check=partial(check, 1)))
    name = f"{heads} heads, batch {batch}"
    return Case(name, inputs, contenders, expect, partial(check, 0), jit_expect=True)
