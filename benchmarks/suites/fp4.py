"""MXFP4 queries and keys, beside our FP8 on the same vectors and SGLang's Hopper path."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from benchmarks import indexer
from benchmarks.cases import Case, Check, Jax, Table, Torch
from benchmarks.models import MODELS
from benchmarks.peers import sglang_fp4
from benchmarks.suites import decode, prefill

PREFILL = ((4096, 8192), (4096, 32768), (4096, 131072))
DECODE = ((1, 32768), (16, 32768), (64, 32768), (64, 131072), (256, 131072))


def tables(smoke: bool) -> list[Table]:
    prefills, decodes = [], []
    models = [x.indexer[:2] for x in MODELS.values() if x.indexer.format == "fp4"]
    for heads, k in ((4, 8),) if smoke else models:
        for shape in ((16, 256),) if smoke else PREFILL:
            fp8 = prefill.case(*shape, heads, k, [indexer.our_prefill(k)])
            peer = functools.partial(sglang_fp4.prefill, k=k)
            fp4 = indexer.prefill_maker(*shape, heads, fp4=True)
            prefills.append(_both(f"{heads} heads, k={k}", fp8, fp4, peer, fp8.check))
        for shape in ((2, 256),) if smoke else DECODE:
            fp8 = decode.case(*shape, heads, k, [indexer.our_decode(k)])
            peer = functools.partial(sglang_fp4.decode, k=k)
            fp4 = indexer.decode_maker(*shape, heads, fp4=True)
            check = indexer.selection_check(k, indexer.BFLOAT16_TOLERANCE)
            decodes.append(_both(f"{heads} heads, k={k}", fp8, fp4, peer, check))
    note = "SGLang's decode kernel rounds its scores to bfloat16."
    return [Table("FP4 prefill", prefills), Table("FP4 decode", decodes, note)]


def _both(
    model: str, fp8: Case, make_fp4: Callable[[], Any], peer: Callable[..., Any], peer_check: Check
) -> Case:
    """A case whose inputs, and whose expected scores, are a pair: FP4's, then FP8's."""
    (ours,) = fp8.contenders
    assert isinstance(ours, Jax)

    def on(side: int, name: str) -> Jax:
        return dataclasses.replace(
            ours,
            name=name,
            function=lambda *inputs: ours.function(*inputs[side]),
            check=lambda output, expected: fp8.check(output, expected[side]),
        )

    return dataclasses.replace(
        fp8,
        name=f"{model}, {fp8.name}",
        inputs=lambda: (make_fp4(), fp8.inputs()),
        contenders=[
            on(0, "jax_dsa FP4"),
            on(1, "jax_dsa FP8"),
            Torch("SGLang FP4", lambda inputs, _: peer(*inputs)),
        ],
        expect=lambda *inputs: [fp8.expect(*side) for side in inputs],
        check=lambda output, expected: peer_check(output, expected[0]),
        bytes_read=fp8.bytes_read and fp8.bytes_read * 68 / 132,
    )
