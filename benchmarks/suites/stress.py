"""`indexer_top_k` on scores that defeat shortcuts, and on a million keys."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks import indexer
from benchmarks.arrays import sample_rows, to_numpy
from benchmarks.cases import Case, Table
from benchmarks.suites import prefill

PATTERNS = {0: "all equal", 1: "ascending", -1: "descending"}


def tables(smoke: bool) -> list[Table]:
    adversarial, long = [], []
    for heads, k in ((4, 8),) if smoke else indexer.USUAL_MODELS:
        ours = indexer.our_prefill(k)
        for shape in ((16, 256),) if smoke else ((4096, 32768), (4096, 131072)):
            case = prefill.case(*shape, heads, k, [ours, prefill.pair(k)])
            case = indexer.named(heads, k, case)
            adversarial += [case, *(_patterned(case, k, slope) for slope in PATTERNS)]
        for shape in ((16, 512),) if smoke else ((8192, 131072), (8192, 1 << 20)):
            case = prefill.case(*shape, heads, k, [ours])
            # The card slows down under a long load, so both launches last equally long.
            calls = (1 << 20) // shape[1]
            long.append(dataclasses.replace(indexer.named(heads, k, case), calls=calls))
    return [
        Table("Adversarial scores", adversarial, "The first row of each four is random."),
        Table("A million keys", long, "An equal rate is an equal time per score."),
    ]


def _patterned(case: Case, k: int, slope: int) -> Case:
    """Every key is the same vector, at a scale that grows, stays or shrinks."""

    def inputs() -> tuple[Any, ...]:
        q, keys, weights, ends = case.inputs()
        count = len(keys.values)
        scales = 2 + slope * jnp.arange(count, dtype=jnp.float32)[:, None] / count
        # One head points along the key, which keeps every score above zero.
        q = jax_dsa.Quantized(q.values.at[..., 0, :].set(keys.values[0]), q.scales)
        values = jnp.broadcast_to(keys.values[0], keys.values.shape)
        return q, jax_dsa.Quantized(values, scales), jnp.abs(weights), ends

    def expect(*inputs: Any) -> np.ndarray:
        ends = to_numpy(inputs[-1])[sample_rows(len(inputs[-1])), None]
        return np.arange(k) + (slope > 0) * (ends - k)

    def check(output: Any, expected: np.ndarray) -> None:
        np.testing.assert_array_equal(np.sort(to_numpy(output, sample_rows(len(output)))), expected)

    name = f"{case.name}, {PATTERNS[slope]}"
    return dataclasses.replace(
        case, name=name, inputs=inputs, expect=expect, check=check, jit_expect=False
    )
