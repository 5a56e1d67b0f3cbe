"""`sparse_attention` with grouped heads on a whole causal prompt, beside dense cuDNN."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks.arrays import normal, sample_rows, to_numpy
from benchmarks.cases import Case, Check, Jax, Table
from benchmarks.overlap import Overlap, chosen_keys
from benchmarks.suites.attention import TOLERANCE

type Keys = Overlap | Literal["whole windows"]


class Model(NamedTuple):
    heads: int
    groups: int
    channels: int
    k: int = 2048

    def __str__(self) -> str:
        return f"{self.heads} heads in {self.groups} groups of {self.channels}"


def tables(smoke: bool) -> list[Table]:
    usual, others = Model(32, 8, 128), [(Model(24, 2, 256), 16384), (Model(9, 3, 64), 16384)]
    sizes: dict[Keys, list[tuple[Model, int]]] = {
        "drifting": [(usual, 16384), (usual, 65536), (usual, 131072), *others],
        "independent": [(usual, 16384), (usual, 65536)],
        "whole windows": [(usual, 16384), *others],
    }
    return [
        Table(
            f"Grouped heads, {keys}, {'both ways' if both_ways else 'forward'}",
            [
                case(*size, keys, both_ways)
                for size in ([(Model(4, 2, 16, 8), 32)] if smoke else some)
            ],
            ""
            if keys == "whole windows"
            else "Each query has 2,048 keys. The indexer is not timed.",
        )
        for keys, some in sizes.items()
        for both_ways in (False, True)
    ]


@functools.cache  # Both directions then share one compilation.
def inputs_maker(model: Model, length: int, keys: Keys) -> Callable[[], tuple[Any, ...]]:
    def inputs() -> tuple[Any, ...]:
        heads = model.heads, model.groups, model.groups, model.heads
        floats = (normal(i, (length, count, model.channels)) for i, count in enumerate(heads))
        indices = None if keys == "whole windows" else chosen_keys(keys, length, length, model.k)
        return *(x.astype(jnp.bfloat16) for x in floats), indices

    return inputs


def case(model: Model, length: int, keys: Keys, both_ways: bool) -> Case:
    def ours(q: Any, k: Any, v: Any, indices: Any, **options: Any) -> Any:
        window: Any = {"ends": jnp.arange(length) + 1} if indices is None else {}
        return jax_dsa.sparse_attention(q, k, v, indices, **window | options)

    def dense(q: Any, k: Any, v: Any, indices: Any) -> Any:
        kernels: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernels)

    def run(attend: Any, q: Any, k: Any, v: Any, d_out: Any, indices: Any) -> Any:
        """The first result has a row for each query, and is checked."""
        if not both_ways:
            return [attend(q, k, v, indices)]
        out, pull_back = jax.vjp(lambda *operands: attend(*operands, indices), q, k, v)
        return *pull_back(d_out), out

    def expect(q: Any, k: Any, v: Any, d_out: Any, indices: Any) -> list[jax.Array]:
        rows = sample_rows(length)[1:]  # The first query's large output would hide the rest.
        reference = functools.partial(ours, ends=rows + 1, implementation="xla")
        chosen = None if indices is None else indices[rows]
        return [run(reference, q[rows], k, v, d_out[rows], each)[0] for each in (chosen, None)]

    def check(which: int) -> Check:
        def assert_close(output: Any, expected: Any) -> None:
            got, wanted = to_numpy(output[0], sample_rows(length)[1:]), to_numpy(expected[which])
            np.testing.assert_allclose(got, wanted, 0, TOLERANCE * np.abs(wanted).max())

        return assert_close

    contenders = [
        Jax("jax_dsa", functools.partial(run, ours), ours=True),
        Jax("dense cuDNN", functools.partial(run, dense), check=check(1)),
    ]
    if both_ways and keys == "drifting" and length <= 16384:
        repeatable = functools.partial(ours, deterministic=True)
        contenders.append(Jax("deterministic", functools.partial(run, repeatable), ours=True))
    inputs = inputs_maker(model, length, keys)
    return Case(f"{model}, {length} tokens", inputs, contenders, expect, check(0), 1, True)
