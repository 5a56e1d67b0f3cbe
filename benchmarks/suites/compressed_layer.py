"""One attention layer of DeepSeek-V4-Flash, and two of V4.1, on paged and quantized caches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_dsa
from benchmarks.arrays import normal, random_parameter, scramble, to_numpy
from benchmarks.cases import Case, Jax, Table
from jax_dsa.nnx import PRESETS, CompressedAttention, SharedKeys

PAGE = 256
DECODE_STEPS = 32
CHECKED_TOKENS = 8
TOLERANCE = 0.03  # Of the norm. Both sides round to bfloat16.
LEAST_IN_COMMON = 0.9  # Of the chosen entries. A last bit can move a query's FP4 code.


@dataclass(frozen=True)
class Workload:
    """One layer's work on the last `tokens` of `batch` sequences, for `steps` calls in a row."""

    name: str
    configs: tuple[Any, Any]
    batch: int
    tokens: int
    context: int
    steps: int = 1

    def layer(self, implementation: str | None = None) -> CompressedAttention:
        options: dict[str, Any] = {"param_dtype": jnp.bfloat16, "implementation": implementation}
        return nnx.eval_shape(
            lambda: CompressedAttention(*self.configs, **options, rngs=nnx.Rngs(0))
        )

    @property
    def token_bytes(self) -> float:
        """What the layer's own cache grows by for each token."""
        page = jax.eval_shape(lambda: self.layer().init_cache(1, PAGE))
        del page["state"]
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(page)) / PAGE

    def inputs(self) -> tuple[Any, ...]:
        """The arguments of `step`. The cache holds noise, as if all earlier tokens had been fed."""
        layer, (config, indexer) = jax.tree.map(random_parameter, self.layer()), self.configs
        first, pages = self.context - self.steps * self.tokens, self.batch * self.context // PAGE
        empty = jax.eval_shape(lambda: layer.init_cache(pages, PAGE, sequences=self.batch))
        shape = pages, PAGE // config.compression
        pools: dict[str, Any] = {
            "entries": _latents(config.quantization, *shape),
            "index_keys": jax_dsa.quantize_fp4(normal(1, (*shape, indexer.head_dim))),
        }
        cache = {"state": _state_before(first, empty["state"])}
        # An odd multiplier scatters a power of two of pages over the pool.
        page_table = (jnp.arange(pages) * 997 % pages).reshape(self.batch, -1)
        placing: dict[str, Any] = {
            "page_table": page_table,
            "sequences": jnp.arange(self.batch),
            "shared": None,
        }
        if config.borrows_entries:
            candidates = _candidates(self.batch, self.tokens, first, indexer)
            placing["shared"] = SharedKeys(
                **pools, indices=None, candidates=candidates, compression=1, is_cached=True
            )
        else:
            cache |= pools
        x = normal(2, (self.batch, self.tokens, config.hidden_size)).astype(jnp.bfloat16)
        positions = jnp.tile(first + jnp.arange(self.tokens), (self.batch, 1))
        return layer, x, positions, cache, placing


def workloads(smoke: bool = False) -> list[Workload]:
    v4: Any = PRESETS["deepseek-v4-flash"]
    v41: Any = PRESETS["deepseek-v4.1-flash"]
    layers = {
        "V4-Flash, ratio 4": (v4.compressed_attention, v4.indexer),
        "V4.1, picking candidates": (v41.compressed_attention, v41.indexer),
        "V4.1, within candidates": (
            replace(v41.compressed_attention, borrows_entries=True),
            replace(v41.indexer, key_source="shared", candidate_blocks=None, uses_candidates=True),
        ),
    }
    batch, chunk, context = (2, 16, 2 * PAGE) if smoke else (16, 4096, 131072)
    if smoke:
        layers = {name: _shrunk(*configs) for name, configs in layers.items()}
    found = []
    for name, configs in layers.items():
        found += [
            Workload(
                f"{name}: decode, {batch} x {context}", configs, batch, 1, context, DECODE_STEPS
            ),
            Workload(f"{name}: prefill, {chunk} x {context}", configs, 1, chunk, context),
        ]
    return found[1::3] if smoke else found


def step(layer: Any, x: jax.Array, positions: jax.Array, cache: Any, placing: Any) -> Any:
    """The output and the selection, the new cache, and any candidates that the layer picks."""
    result = layer(x, positions, cache=cache, **placing)
    picks = layer.indexer.config.candidate_blocks is not None
    return (result.out, result.indices), result.cache, result.shared.candidates if picks else None


def steps_to_profile(
    smoke: bool = False,
) -> dict[str, tuple[Callable[..., Any], Callable[[], Any]]]:
    """For each case, one jitted `step` that donates its cache, and what makes its arguments.

    A step may be repeated at the same positions with the cache that it returned. In prefill, the
    window has then moved on, so the step needs a new cache each time.
    """
    jitted = jax.jit(step, donate_argnames="cache")
    return {each.name: (jitted, jax.jit(each.inputs)) for each in workloads(smoke)}


def tables(smoke: bool) -> list[Table]:
    note = (
        f"Pages hold {PAGE} tokens. A decode case is {DECODE_STEPS} steps, and prefill is the last "
        "chunk of its context. The bytes are what the layer's own cache grows by for each token."
    )
    return [Table("Compressed layer", [_case(each) for each in workloads(smoke)], note)]


def _case(workload: Workload) -> Case:
    def run(layer: Any, x: jax.Array, positions: jax.Array, cache: Any, placing: Any) -> Any:
        """Decode takes many steps, so that the one copy of an undonated cache hardly counts."""

        def one(cache: Any, number: jax.Array) -> Any:
            token = jnp.roll(x, number, -1)
            out, cache, candidates = step(layer, token, positions + number, cache, placing)
            return cache, (out, candidates)

        if workload.steps == 1:
            return step(layer, x, positions, cache, placing)
        cache, (outs, candidates) = jax.lax.scan(one, cache, jnp.arange(workload.steps))
        return jax.tree.map(lambda x: x[0], outs), cache, outs, candidates

    @partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    def plainly(layer: Any, x: Any, positions: Any, cache: Any, placing: Any, indices: Any) -> Any:
        """In plain JAX, the first tokens' output for `indices`, and their own choice."""
        plain = jax.tree.unflatten(
            jax.tree.structure(workload.layer("xla")), jax.tree.leaves(layer)
        )
        if shared := placing["shared"]:
            candidates = jax.tree.map(lambda x: x[:, :CHECKED_TOKENS], shared.candidates)
            placing = placing | {"shared": replace(shared, candidates=candidates)}
        x, positions, indices = (each[:, :CHECKED_TOKENS] for each in (x, positions, indices))
        (out, _), *_ = step(plain, x, positions, cache, placing | {"indices": indices})
        return out, step(plain, x, positions, cache, placing)[0][1]

    def check(output: Any, inputs: Any) -> None:
        """The entries are noise, so a few other choices would move the output a long way."""
        got, chosen = map(to_numpy, output[0])
        wanted, expected = map(to_numpy, plainly(*inputs, chosen))
        assert np.isfinite(got).all(), "some outputs are not finite"
        common = (chosen[:, :CHECKED_TOKENS, :, None] == expected[:, :, None]).any(-1).mean()
        assert common >= LEAST_IN_COMMON, f"only {common:.3f} of its choices are the reference's"
        error = np.linalg.norm(got[:, :CHECKED_TOKENS] - wanted) / np.linalg.norm(wanted)
        assert error < TOLERANCE, f"it is off by {error:.3f} of the norm"

    name = f"{workload.name}, {workload.token_bytes:g} bytes a token"
    contenders = [Jax("jax_dsa", run, ours=True)]
    return Case(name, workload.inputs, contenders, lambda *inputs: inputs, check, 1)


def _shrunk(attention: Any, indexer: Any) -> tuple[Any, Any]:
    sizes = {"hidden_size": 32, "q_rank": 16}
    attention = replace(attention, heads=2, output_groups=2, output_rank=8, window=8, **sizes)
    return attention, replace(indexer, k=8, **sizes)


def _latents(format: str, rows: int, length: int) -> jax_dsa.QuantizedLatents:
    """Their values do not change the time, so a few rows of noise repeat."""
    distinct = math.gcd(rows, 16)
    some = jax_dsa.quantize_latents(normal(3, (distinct, length, 512)), format)
    return jax.tree.map(lambda x: jnp.tile(x, (rows // distinct, 1, 1)), some)


def _state_before(position: int, like: dict[str, Any]) -> dict[str, Any]:
    """In each ring but the window, a slot's last channel is the sequence's length up to it."""

    def ring(like: Any) -> jax.Array:
        slots = jnp.arange(like.shape[1])
        lengths = position - (position - 1 - slots) % len(slots)
        return normal(4, like.shape).at[..., -1].set(lengths.astype(jnp.float32))

    window = _latents(like["window"].format, *like["window"].shape[:2])
    return {name: window if name == "window" else ring(part) for name, part in like.items()}


def _candidates(batch: int, tokens: int, position: int, indexer: Any) -> jax_dsa.Candidates:
    """One random block from each of many equal stretches of the context."""
    source: Any = PRESETS["deepseek-v4.1-flash"].indexer
    visible = position // indexer.candidate_block_size
    count = min(source.candidate_blocks, visible)
    stretch = visible // count
    offsets = scramble(jnp.arange(batch * tokens * count)).reshape(batch, tokens, count) % stretch
    blocks = jnp.arange(count) * stretch + offsets.astype(jnp.int32)
    return jax_dsa.Candidates(blocks, indexer.candidate_block_size, is_sorted=True)
