"""The indexer's loss alone, and whole layers in the two stages of training."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_dsa
from benchmarks.arrays import normal, random_parameter, sample_rows, scramble, to_numpy
from benchmarks.cases import Case, Jax, Table
from benchmarks.models import MODELS, Attention, Indexer, Model
from jax_dsa.nnx import PRESETS, CompressedAttention, SparseAttention

GROUPED = Model(Indexer(64, 2048), Attention(32, 128, 2048, 128, groups=8))
TOLERANCE = 0.03  # Of the norm. Both sides round to bfloat16.
LAYER_TOLERANCE = 0.1  # Near ties may also choose other keys.
CHECKED_TOKENS = 1024


def tables(smoke: bool) -> list[Table]:
    models = {"V3.2": MODELS["deepseek-v3.2"], "GLM-5": MODELS["glm-5"], "grouped": GROUPED}
    dense = [(4096, 4096), (32768, 32768), (32768, 2048)]
    steps = [("deepseek-v3.2", 8192, True), ("deepseek-v4-flash", 8192, True)]
    steps += [(name, 16384, False) for name in ("deepseek-v3.2", "glm-5", "deepseek-v4-flash")]
    if smoke:
        models = {"small": Model(Indexer(2, 4, channels=8), Attention(2, 8, 4, 8))}
        dense, steps = [(16, 8)], [("deepseek-v3.2", 16, True)]
    note = (
        "Each call gives the loss and its three gradients, unless it gives the gradients alone. "
        "The grouped model has 32 heads of 128 channels in 8 groups, and V3.2's indexer."
    )
    layer_note = (
        "A warm-up step gives the output and the gradient of the indexer's loss. A sparse step "
        "gives the gradients of both losses, for the parameters and the input."
    )
    layers = [_layer_case(*step, smoke) for step in steps]
    return [
        Table(
            "Dense loss", [_dense_case(*x, *size) for x in models.items() for size in dense], note
        ),
        Table("Sparse loss", [_sparse_case(*x, 16 if smoke else 16384) for x in models.items()]),
        Table("Training step of a layer", layers, layer_note),
        Table("Training step of a layer, peak memory", layers, measure="peak"),
    ]


def _dense_case(name: str, model: Model, tokens: int, sequence: int) -> Case:
    def windows() -> dict[str, jax.Array]:
        places = jnp.arange(tokens)
        return {"starts": places // sequence * sequence, "ends": places + 1}

    packing = f" in sequences of {sequence}" if sequence < tokens else ""
    return _loss_case(f"{name}, {tokens} tokens{packing}", model, tokens, windows)


def _sparse_case(name: str, model: Model, tokens: int) -> Case:
    k = model.indexer.k

    def slots() -> dict[str, jax.Array]:
        """One random key from each of `k` equal stretches."""
        offsets = scramble(jnp.arange(tokens * k)).reshape(tokens, k) % (tokens // k)
        return {"indices": jnp.arange(k) * (tokens // k) + offsets.astype(jnp.int32)}

    return _loss_case(f"{name}, {tokens} tokens, k={k}", model, tokens, slots)


def _loss_case(name: str, model: Model, tokens: int, make_seen: Any) -> Case:
    indexer, attention = model
    rows = sample_rows(tokens)

    def inputs() -> tuple[Any, ...]:
        shapes = [(indexer.heads, indexer.channels), (indexer.channels,)]
        shapes += [
            (heads, attention.channels) for heads in (attention.heads, attention.groups or 1)
        ]
        index_q, index_keys, q, keys = (
            normal(seed, (tokens, *shape)).astype(jnp.bfloat16) for seed, shape in enumerate(shapes)
        )
        weights = normal(4, index_q.shape[:2]) * (indexer.heads * indexer.channels) ** -0.5
        lse = 8 + normal(5, q.shape[:2])
        return (index_q, index_keys, weights, q, keys), make_seen(), lse

    def run(operands: Any, seen: Any, lse: Any, *, has_lse: bool, **options: Any) -> Any:
        loss = partial(jax_dsa.indexer_loss, **seen, lse=lse if has_lse else None, **options)
        losses, pull_back = jax.vjp(lambda *indexer: loss(*indexer, *operands[3:]), *operands[:3])
        return *pull_back(jnp.ones_like(losses)), losses

    def expect(operands: Any, *per_query: Any) -> Any:
        some = [x if i in (1, 4) else x[rows] for i, x in enumerate(operands)]
        per_query = jax.tree.map(lambda x: x[rows], per_query)
        return [run(some, *per_query, has_lse=x, implementation="xla") for x in (False, True)]

    def check(has_lse: bool, output: Any, expected: Any) -> None:
        """The keys' gradient needs every query, so only the tests check it."""
        for place in {0, 2, len(output) - 1}:
            _assert_close(to_numpy(output[place], rows), expected[has_lse][place], TOLERANCE)

    both = partial(run, has_lse=False)
    contenders = [
        Jax("jax_dsa", both, ours=True),
        Jax("gradients alone", lambda *inputs: both(*inputs)[:3], ours=True),
        Jax("given lse", partial(run, has_lse=True), ours=True, check=partial(check, True)),
    ]
    return Case(name, inputs, contenders, expect, partial(check, False), 1, True)


def _layer_case(name: str, tokens: int, is_warm_up: bool, smoke: bool) -> Case:
    preset: Any = PRESETS[name]
    kind: Any = SparseAttention if preset.attention else CompressedAttention
    attention, indexer = preset.attention or preset.compressed_attention, preset.indexer
    if smoke:
        attention = replace(attention, hidden_size=32, q_rank=16, heads=2)
        indexer = replace(indexer, hidden_size=32, q_rank=16, heads=2, k=8)

    def like(implementation: str | None = None) -> Any:
        options = {"param_dtype": jnp.bfloat16, "implementation": implementation}
        return nnx.eval_shape(lambda: kind(attention, indexer, **options, rngs=nnx.Rngs(0)))

    def inputs() -> tuple[Any, ...]:
        x = normal(3, (1, tokens, attention.hidden_size)).astype(jnp.bfloat16)
        return jax.tree.map(random_parameter, like()), x

    def step(layer: Any, x: jax.Array) -> Any:
        def loss(layer: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            result = layer(x, jnp.arange(x.shape[1])[None], dense=is_warm_up, with_loss=True)
            own = 0 if is_warm_up else jnp.square(result.out.astype(jnp.float32)).sum()
            return own + result.indexer_loss.sum(), result.out

        (d_layer, d_x), out = jax.grad(loss, (0, 1), has_aux=True)(layer, x)
        return (out[0], d_layer.indexer) if is_warm_up else (out[0], d_layer, d_x)

    def expect(layer: Any, x: jax.Array) -> jax.Array:
        """The first tokens' output in plain JAX. The tests check the gradients."""
        plain = jax.tree.unflatten(jax.tree.structure(like("xla")), jax.tree.leaves(layer))
        return plain(x[:, :CHECKED_TOKENS], dense=is_warm_up).out[0]

    def check(output: Any, expected: jax.Array) -> None:
        assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(output)), "it is not finite"
        _assert_close(to_numpy(output[0][:CHECKED_TOKENS]), expected, LAYER_TOLERANCE)

    title = f"{name}, {'warm-up' if is_warm_up else 'sparse'}, {tokens} tokens"
    return Case(title, inputs, [Jax("jax_dsa", step, ours=True)], expect, check, 1, True)


def _assert_close(got: np.ndarray, expected: jax.Array, tolerance: float) -> None:
    wanted = to_numpy(expected)
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    assert error < tolerance, f"it is off by {error:.3f} of the norm"
