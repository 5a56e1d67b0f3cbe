"""The online softmax of a tile of heads, and the combining of its splits (split-KV)."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._formats.slots import Arrays
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.common.tiles import LOG2_E, load_tile, store_tile

# For each head: its largest logit so far, the total of its weights, and its weighted values.
type Softmax = tuple[tl.tensor, tl.tensor, tl.tensor]


def split_results(q: jax.Array, splits: int, value_dim: int) -> dict[str, jax.ShapeDtypeStruct]:
    shape = (*q.shape[:2], splits, *q.shape[2:4])
    return {
        "out": jax.ShapeDtypeStruct((*shape, value_dim), q.dtype if splits == 1 else jnp.float32),
        "lse": jax.ShapeDtypeStruct(shape, jnp.float32),
    }


def combined(results: Arrays, q: jax.Array, sinks: jax.Array | None, value_tile: int) -> Arrays:
    """Joins the `split_results`. A lone split must have counted the sinks itself."""
    entries, queries, splits, groups, heads, value_dim = results["out"].shape
    if splits == 1:
        return {name: x[:, :, 0] for name, x in results.items()}
    return launch(
        combine_splits,
        tasks=entries * queries * groups * heads,
        inputs={"split_out": results["out"], "split_lse": results["lse"], "sinks": sinks},
        sizes={"tasks": entries * queries * groups * heads},
        outputs={
            "out": jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), q.dtype),
            "lse": jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32),
        },
        SPLITS=splits,
        HEADS=groups * heads,
        VALUE_DIM=value_dim,
        SPLIT_TILE=triton.next_power_of_2(splits),
        VALUE_TILE=value_tile,
    )


@triton.jit
def empty_softmax(HEAD_TILE: tl.constexpr, VALUE_TILE: tl.constexpr) -> Softmax:
    top = tl.full([HEAD_TILE], -3e38, tl.float32)
    return top, tl.zeros([HEAD_TILE], tl.float32), tl.zeros([HEAD_TILE, VALUE_TILE], tl.float32)


@triton.jit
def add_keys(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    dots: tl.tensor,
    has_key: tl.tensor,
    value: tl.tensor,
    SCALE: tl.constexpr,
) -> Softmax:
    logits = tl.where(has_key[None, :], dots * (SCALE * LOG2_E), -float("inf"))
    new_top = tl.maximum(top, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
    total = total * decay + tl.sum(weights, 1)
    return new_top, total, tl.dot(weights.to(value.dtype), value, sums * decay[:, None])


@triton.jit
def store_softmax(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    has_head: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    tl.store(lse + heads, (top + tl.log2(total)) / LOG2_E, has_head)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads, has_head) * LOG2_E - top)
    means = sums * tl.where(total == 0, 0, 1 / total)[:, None]
    store_tile(out, heads, has_head, 0, VALUE_DIM, means)


@triton.jit
def combine_splits(
    split_out: tl.tensor,
    split_lse: tl.tensor,
    sinks: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """A task is one head of one query."""
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        splits, channels = tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
        rows = (task // HEADS * SPLITS + splits) * HEADS + task % HEADS
        logits = tl.load(split_lse + rows, splits < SPLITS, -float("inf"))
        means = load_tile(split_out, rows, splits < SPLITS, 0, VALUE_DIM, VALUE_TILE)
        top = tl.maximum(tl.max(logits), -3e38)
        weights = tl.exp(logits - top)
        total = tl.sum(weights)
        tl.store(lse + task, top + tl.log(total))
        if sinks is not None:
            total += tl.exp(tl.load(sinks + task) - top)
        combined = tl.sum(weights[:, None] * means, 0) * tl.where(total == 0, 0, 1 / total)
        tl.store(out + task * VALUE_DIM + channels, combined, channels < VALUE_DIM)
