"""`top_k` on the GPU, and the rate at which the card can read."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks import selection
from benchmarks.arrays import sample_rows, to_numpy
from benchmarks.cases import Case, Contender, Jax, Table, Torch
from benchmarks.peers import sglang_kernels
from benchmarks.selection import Request

GRID = list(itertools.product((1, 4, 16, 17, 64, 256), (8192, 32768, 65536, 131072)))
WIDE = [(4, 9000), (128, 8192), (64, 16384), (100, 65536), (8, 131072), (64, 131072), (1, 1 << 20)]
LARGE_K = list(itertools.product(("bfloat16", "float32"), (1024, 4096)))
KINDS = ("random", "ascending", "all equal", "tie-heavy")


def tables(smoke: bool) -> list[Table]:
    int64 = Request(512, index_dtype="int64", with_scores=True)
    best_first = functools.partial(Request, order="score", with_scores=True)
    if smoke:
        cases = [_case(3, 700, "float32", Request(16), kind) for kind in ("causal", *KINDS)]
        cases += [_case(2, 600, "bfloat16", request) for request in (int64, best_first(8))]
        return [Table("Top-k", cases), _read_rate(8, 1024)]

    indices = [_case(*shape, "bfloat16", Request(512)) for shape in GRID]
    indices += [_case(4, 8192, dtype, Request(k)) for dtype, k in LARGE_K]
    indices += [_case(*shape, "float32", Request(k)) for shape in WIDE for k in (512, 2048)]
    for columns, k in itertools.product((32768, 131072), (512, 2048)):
        indices.append(_case(4096, columns, "float32", Request(k), "causal"))
    ranked = [_case(rows, 129280, "float32", best_first(512)) for rows in (1, 16, 64)]
    ranked += [_case(4, 8192, dtype, best_first(k)) for dtype, k in LARGE_K]
    kinds = itertools.product((1, 64), KINDS)
    less = "SGLang gives int32 indices alone, in no fixed order."
    return [
        Table("Top-k, int32 indices alone, in index order", indices, less),
        Table(
            "Top-k, scores and int64 indices, in index order",
            [_case(*shape, "bfloat16", int64) for shape in GRID],
            less,
        ),
        Table("Top-k, scores and int32 indices, best first", ranked, less),
        Table(
            "Top-k by distribution, int32 indices alone, in index order",
            [_case(rows, 65536, "float32", Request(2048), kind) for rows, kind in kinds],
        ),
        _read_rate(4096, 131072),
    ]


def _case(rows: int, columns: int, dtype: str, request: Request, kind: str = "random") -> Case:
    def torch_top_k(scores: Any, ends: Any) -> Any:
        return lambda: tuple(scores.topk(request.k, sorted=request.order == "score"))

    contenders: list[Contender] = [
        selection.ours("native", request),
        Torch("SGLang", functools.partial(sglang_kernels.top_k, k=request.k)),
        Torch("DeepSelect", functools.partial(sglang_kernels.deep_select, **vars(request))),
        Torch("torch.topk", torch_top_k),
        # XLA takes seconds to compile each copy of a long sort.
        selection.lax_top_k(request.k, request.with_scores, calls=4 if columns <= 8192 else 1),
        selection.ours("triton", request),
    ]
    if request.order == "index":
        unordered: dict[str, Any] = vars(request) | {"order": "any"}
        peer = functools.partial(sglang_kernels.deep_select, **unordered)
        contenders.insert(3, Torch("DeepSelect unordered", peer))
    visible = rows * columns - (rows * (rows - 1) // 2 if kind == "causal" else 0)
    return Case(
        f"{dtype} {rows} x {columns}, k={request.k}" + (f", {kind}" if kind != "random" else ""),
        selection.scores_maker(rows, columns, dtype, kind),
        contenders,
        functools.partial(selection.expect, request=request),
        selection.check_up_to_ties,
        calls=20 if rows < 4096 else 4 if columns <= 32768 else 2,
        bytes_read=visible * jnp.dtype(dtype).itemsize if kind == "causal" else None,
    )


def _read_rate(rows: int, columns: int) -> Table:
    sampled = sample_rows(rows)
    case = Case(
        f"float32 {rows} x {columns}",
        selection.scores_maker(rows, columns, "float32", "causal"),
        [
            Jax("jnp.max", lambda scores, _: scores.max(1)),
            Torch("torch.amax", lambda scores, _: lambda: scores.amax(1)),
        ],
        lambda scores, _: to_numpy(scores, sampled).max(1),
        lambda output, expected: np.testing.assert_array_equal(to_numpy(output, sampled), expected),
        calls=4,
        bytes_read=rows * columns * 4,
    )
    return Table("Read bandwidth", [case], "The maximum of each row, which reads every score once.")
