"""One `SparseAttention`, beside the same layer with a dense mask, or dense and with no indexer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_dsa
from benchmarks.arrays import normal, sample_rows, to_numpy
from benchmarks.cases import Case, Jax, Table
from benchmarks.peers import dense_causal, dense_mask
from jax_dsa.nnx import PRESETS, SparseAttention

DECODE_STEPS = 32
PROMPTS = 2048, 4096, 8192
CONCURRENT = (("xla_gpu_command_buffer_scheduling_mode", "CONCURRENT"),)
TOLERANCE = 0.1  # Of the norm. Both round to bfloat16, and near ties may choose other keys.

type Attend = Callable[..., Any]
type Step = Callable[[Any, jax.Array, Any], Any]  # Of the layer, its input and any cache.


def tables(smoke: bool) -> list[Table]:
    sizes = [(_prefill, 1, 4096, 32768), (_prefill, 1, 4096, 131072), (_decode, 16, 1, 32768)]
    sizes += [(_training, 1, 16384, 0)]
    if smoke:
        sizes = [(_prefill, 1, 8, 64), (_decode, 2, 1, 64), (_training, 1, 16, 0)]
    layers = {model: _layer(model, smoke) for model in ("deepseek-v3.2", "glm-5")}
    cases = [_case(layers["deepseek-v3.2"], *size) for size in sizes]
    prompts = [
        _prompt_case(model, layer, tokens)
        for model, layer in layers.items()
        for tokens in ([16] if smoke else PROMPTS)
    ]
    note = (
        "Prefill is the last chunk of its context. Training includes the indexer's loss. The "
        "concurrent column lets XLA's command buffers run independent kernels side by side."
    )
    return [
        Table("Layer", cases, note),
        Table("Layer, peak memory", cases, measure="peak"),
        Table("Layer, whole prompts", prompts, "The dense layer has no indexer."),
    ]


def _layer(model: str, smoke: bool) -> SparseAttention:
    """It has shapes in place of its parameters."""
    preset: Any = PRESETS[model]
    attention, indexer = preset.attention, preset.indexer
    if smoke:
        attention = dataclasses.replace(attention, hidden_size=32, q_rank=16, heads=2)
        indexer = dataclasses.replace(indexer, hidden_size=32, q_rank=16, k=8)
    return nnx.eval_shape(
        lambda: SparseAttention(attention, indexer, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )


def _prefill(attend: Attend, layer: Any, x: jax.Array, cache: Any) -> Any:
    length = cache["latents"].shape[1]
    result = attend(layer, x, jnp.arange(length - x.shape[1], length)[None], cache=cache)
    return result.out[0], result.cache


def _decode(attend: Attend, layer: Any, x: jax.Array, cache: Any) -> Any:
    """Many steps, so that the one copy of a cache that is not donated hardly counts."""

    def step(cache: Any, position: jax.Array) -> Any:
        token = jnp.roll(x, position, -1)
        result = attend(layer, token, jnp.full(x.shape[:2], position), cache=cache)
        return result.cache, result.out[0]

    length = cache["latents"].shape[1]
    cache, outs = jax.lax.scan(step, cache, jnp.arange(length - DECODE_STEPS, length))
    return outs, cache


def _training(attend: Attend, layer: Any, x: jax.Array, cache: None) -> Any:
    def loss(layer: Any, x: jax.Array) -> jax.Array:
        result = attend(layer, x, jnp.arange(x.shape[1])[None], with_loss=True)
        return jnp.square(result.out.astype(jnp.float32)).sum() + result.indexer_loss.sum()

    d_layer, d_x = jax.grad(loss, (0, 1))(layer, x)
    return d_x[0], d_layer


def _case(layer: Any, run: Callable[..., Any], batch: int, tokens: int, context: int) -> Case:
    name = {
        _prefill: f"prefill, {tokens} x {context}",
        _decode: f"{DECODE_STEPS} decode steps, {batch} x {context}",
        _training: f"training step, {tokens} tokens",
    }[run]
    ours, masked = (
        functools.partial(run, f) for f in (SparseAttention.__call__, dense_mask.attend)
    )
    inputs = functools.partial(_inputs, layer, batch, tokens, context)
    case = _compared(name, inputs, ours, "dense mask", masked, answers=(masked, ours))
    if run is not _decode:
        return case
    concurrent = Jax("jax_dsa, concurrent", ours, ours=True, compiler_options=CONCURRENT)
    return dataclasses.replace(case, contenders=[*case.contenders, concurrent])


def _prompt_case(model: str, layer: Any, tokens: int) -> Case:
    def ours(layer: Any, x: jax.Array, _: None, dense: bool = False) -> Any:
        return (layer(x, dense=dense).out[0],)

    def masked(layer: Any, x: jax.Array, _: None) -> Any:
        return (dense_mask.attend(layer, x, jnp.arange(tokens)[None]).out[0],)

    def causal(layer: Any, x: jax.Array, _: None) -> Any:
        return (dense_causal.attend(layer, x)[0],)

    inputs = functools.partial(_inputs, layer, 1, tokens, 0)
    answers = masked, functools.partial(ours, dense=True)
    return _compared(f"{model}, {tokens} tokens", inputs, ours, "dense cuDNN", causal, answers)


def _inputs(layer: Any, batch: int, tokens: int, context: int) -> tuple[Any, ...]:
    def filled(like: Any) -> jax.Array:
        noise = normal(like.size, like.shape)
        values = noise * like.shape[0] ** -0.5 if like.ndim == 2 else 1 + noise / 9
        return values.astype(like.dtype)

    cache = None
    if context:
        latents = normal(1, (batch, context, layer.latent_dim)).astype(jnp.bfloat16)
        keys = jax_dsa.quantize_fp8(normal(2, (batch, context, 128)))
        cache = {"latents": latents, "indexer": {"keys": keys}}
    x = normal(3, (batch, tokens, layer.config.hidden_size)).astype(jnp.bfloat16)
    return jax.tree.map(filled, layer), x, cache


def _compared(
    name: str, inputs: Any, ours: Step, peer_name: str, peer: Step, answers: tuple[Step, Step]
) -> Case:
    """The first results of `ours` and of the `peer` are held to those of their `answers`."""

    def expect(*inputs: Any) -> list[jax.Array]:
        outs = [f(*inputs)[0] for f in answers]
        return [out[sample_rows(len(out))] for out in outs]

    def check(side: int, output: Any, expected: list[jax.Array]) -> None:
        got, wanted = to_numpy(output[0], sample_rows(len(output[0]))), to_numpy(expected[side])
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        assert error < TOLERANCE, f"it is off by {error:.3f} of the norm"

    contenders = [
        Jax("jax_dsa", ours, ours=True),
        Jax(peer_name, peer, check=functools.partial(check, 1)),
    ]
    return Case(name, inputs, contenders, expect, functools.partial(check, 0), 1, True)
