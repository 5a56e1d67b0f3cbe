"""The C++ top-k handler beside the reference, on the CPU, by the host's clock."""

import functools

from benchmarks import selection
from benchmarks.cases import Case, Table


def tables(smoke: bool) -> list[Table]:
    rows, columns, k = (4, 512, 16) if smoke else (256, 32768, 2048)
    cases = []
    for order in ("index", "score"):
        request = selection.Request(k, order, with_scores=order == "score")
        cases.append(
            Case(
                f"float32 {rows} x {columns}, k={k}, by {order}",
                selection.scores_maker(rows, columns, "float32"),
                [selection.ours("native", request), selection.ours("xla", request)],
                functools.partial(selection.expect, request=request),
                selection.check_exactly,
                calls=1,
            )
        )
    return [Table("Top-k on the CPU", cases, on_cpu=True)]
