"""Causal attention over whole windows on the CPU, beside JAX's own, by the host's clock."""

import functools
from typing import Any

import jax
import numpy as np

import jax_dsa
from benchmarks.arrays import normal
from benchmarks.cases import Case, Jax, Table
from benchmarks.suites.grouped import Model


def tables(smoke: bool) -> list[Table]:
    sizes = [(Model(32, 8, 128), 512), (Model(32, 8, 128), 2048), (Model(9, 3, 64), 4096)]
    return [
        Table(
            f"Causal windows on the CPU, in float32, {'both ways' if both_ways else 'forward'}",
            [_case(*size, both_ways) for size in ([(Model(4, 2, 16), 32)] if smoke else sizes)],
            on_cpu=True,
        )
        for both_ways in (False, True)
    ]


def _case(model: Model, length: int, both_ways: bool) -> Case:
    def inputs() -> tuple[jax.Array, ...]:
        heads = model.heads, model.groups, model.groups, model.heads
        return tuple(normal(i, (length, count, model.channels)) for i, count in enumerate(heads))

    def run(attend: Any, q: Any, k: Any, v: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return (out, *pull_back(d_out)) if both_ways else (out,)

    def check(output: Any, expected: Any) -> None:
        for got, wanted in zip(output, expected, strict=True):
            np.testing.assert_allclose(got, wanted, 0, 1e-4 * np.abs(wanted).max())

    ours = functools.partial(jax_dsa.sparse_attention, ends=np.arange(length) + 1)
    dense = functools.partial(run, functools.partial(jax.nn.dot_product_attention, is_causal=True))
    contenders = [
        Jax("jax_dsa", functools.partial(run, ours), ours=True, reference=True),
        Jax("dot_product_attention", dense),
    ]
    return Case(f"{model}, {length} tokens", inputs, contenders, dense, check, 1, True)
