"""`sparse_mla` beside FlashMLA and plain JAX, its backward pass, and the sparse loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks.arrays import normal, sample_rows, scramble, to_numpy
from benchmarks.cases import Case, Check, Contender, Jax, Table, Torch
from benchmarks.models import MODELS, Attention
from benchmarks.overlap import chosen_keys
from benchmarks.peers import flashmla

TOLERANCE = 3e-2  # A few bfloat16 roundings, as a share of the largest entry.
SHAPES = [MODELS[name].attention for name in ("deepseek-v3.2", "glm-5", "deepseek-v4-flash")]


def tables(smoke: bool) -> list[Table]:
    models, queries, keys = ((Attention(2, 32, 8, 16),), 8, 64) if smoke else (SHAPES, 4096, 32768)
    batches = (2,) if smoke else (1, 16, 64)
    return [
        Table("Attention, forward", [_forward(model, queries, keys) for model in models]),
        Table(
            "Attention, training",
            [_training(model, queries, keys) for model in models],
            "The loss has an indexer of 64 heads by 128 channels, and includes its gradients.",
        ),
        Table(
            "Attention, training on drifting selections",
            [_training(model, queries, keys, is_drifting=True) for model in models],
        ),
        Table("Attention, decode", [_decode(m, b, keys) for m in models for b in batches]),
    ]


def _inputs(model: Attention, rows: tuple[int, ...], keys: int) -> tuple[jax.Array, ...]:
    """Causal queries at the end of the context. Each picks one key at random from each k-th."""
    q, kv = (
        normal(0, (*rows, model.heads, model.channels)),
        normal(1, (*rows[:-1], keys, model.channels)),
    )
    stride = jnp.arange(keys - rows[-1] + 1, keys + 1)[:, None] / model.k
    jitter = scramble(jnp.arange(np.prod(rows) * model.k)).reshape(*rows, model.k) % 1024 / 1024
    indices = ((jnp.arange(model.k) + jitter) * stride).astype(jnp.int32)
    return q.astype(jnp.bfloat16), kv.astype(jnp.bfloat16), indices


def _gather_then_attend(value_dim: int, q: jax.Array, kv: jax.Array, indices: jax.Array) -> Any:
    chosen = jnp.vectorize(lambda kv, at: kv[at], signature="(n,d),(t,k)->(t,k,d)")(kv, indices)
    logits = jnp.einsum("...hd,...kd->...hk", q, chosen, preferred_element_type=jnp.float32)
    logits = jnp.where(indices[..., None, :] >= 0, logits * q.shape[-1] ** -0.5, -jnp.inf)
    return jax.nn.softmax(logits).astype(q.dtype) @ chosen[..., :value_dim]


def _attend(model: Attention, implementation: str | None = None) -> Callable[..., jax.Array]:
    return functools.partial(
        jax_dsa.sparse_mla, value_dim=model.value_dim, implementation=implementation
    )


def assert_close(output: Any, expected: jax.Array) -> None:
    got, wanted = to_numpy(output, sample_rows(len(output))), to_numpy(expected)
    np.testing.assert_allclose(got, wanted, 0, TOLERANCE * np.abs(wanted).max())


def _forward(model: Attention, queries: int, keys: int) -> Case:
    def expect(q: jax.Array, kv: jax.Array, indices: jax.Array) -> jax.Array:
        rows = sample_rows(queries)
        return _gather_then_attend(model.value_dim, q[rows], kv, indices[rows])

    peer = functools.partial(
        flashmla.sparse_mla, value_dim=model.value_dim, scale=model.channels**-0.5
    )
    contenders: list[Contender] = [
        Jax("jax_dsa", _attend(model), ours=True),
        Torch("FlashMLA", peer),
        Jax("jax_dsa triton", _attend(model, "triton"), ours=True),
    ]
    inputs = functools.partial(_inputs, model, (queries,), keys)
    flops = model.flops(queries)
    return Case(str(model), inputs, contenders, expect, assert_close, 2, True, flops)


def _decode(model: Attention, batch: int, keys: int) -> Case:
    def expect(*inputs: jax.Array) -> jax.Array:
        return _attend(model, "xla")(*(x[sample_rows(batch)] for x in inputs))

    contenders: list[Contender] = [
        Jax("jax_dsa", _attend(model), ours=True),
        Jax("plain JAX", functools.partial(_gather_then_attend, model.value_dim)),
    ]
    inputs = functools.partial(_inputs, model, (batch, 1), keys)
    return Case(f"{model}, batch {batch}", inputs, contenders, expect, assert_close, 10, True)


def _training(model: Attention, queries: int, keys: int, is_drifting: bool = False) -> Case:
    """Each contender returns first a result with a row for each query, which is checked."""

    def inputs() -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
        q, kv, indices = _inputs(model, (queries,), keys)
        if is_drifting:
            indices = chosen_keys("drifting", queries, keys, model.k)
        rows = {
            "q": q,
            "d_out": normal(2, (queries, model.heads, model.value_dim)),
            "index_q": normal(3, (queries, 64, 128)),
            "weights": normal(4, (queries, 64)) / 90,
        }
        rows = {name: x.astype(q.dtype) for name, x in rows.items()}
        return rows | {"indices": indices}, kv, normal(5, (keys, 128)).astype(q.dtype)

    def forward(implementation: Any, rows: Any, kv: jax.Array, index_keys: jax.Array) -> Any:
        return [_attend(model, implementation)(rows["q"], kv, rows["indices"])]

    def both_ways(
        implementation: Any, rows: Any, kv: jax.Array, index_keys: jax.Array, **options: bool
    ) -> Any:
        attend = functools.partial(
            _attend(model, implementation), indices=rows["indices"], **options
        )
        out, pull_back = jax.vjp(attend, rows["q"], kv)
        return *pull_back(rows["d_out"]), out

    def loss(implementation: Any, rows: Any, kv: jax.Array, index_keys: jax.Array) -> Any:
        def total(*indexer: jax.Array) -> jax.Array:
            index_q, index_keys, weights = indexer
            target = rows["q"], kv[:, None], rows["indices"]
            return jax_dsa.indexer_loss(
                index_q, index_keys, weights, *target, implementation=implementation
            ).sum()

        operands = rows["index_q"], index_keys, rows["weights"]
        value, gradients = jax.value_and_grad(total, (0, 1, 2))(*operands)
        return *gradients, value

    def expect(rows: Any, *keys: jax.Array) -> dict[str, jax.Array]:
        rows = {name: x[sample_rows(queries)] for name, x in rows.items()}
        return {f.__name__: f("xla", rows, *keys)[0] for f in (forward, both_ways, loss)}

    def check(f: Callable[..., Any]) -> Check:
        return lambda output, expected: assert_close(output[0], expected[f.__name__])

    contenders: list[Contender] = [
        Jax(name, functools.partial(f, implementation), ours=True, check=check(f))
        for name, f, implementation in [
            ("forward", forward, None),
            ("forward and backward", both_ways, None),
            ("loss", loss, None),
            ("forward and backward, triton", both_ways, "triton"),
        ]
    ]
    repeatable = functools.partial(both_ways, None, deterministic=True)
    contenders.insert(2, Jax("the same, deterministic", repeatable, True, check=check(both_ways)))
    contenders = contenders[:3] if is_drifting else contenders
    return Case(str(model), inputs, contenders, expect, check(forward), 1, True)
