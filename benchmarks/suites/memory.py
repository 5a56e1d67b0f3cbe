"""The temporary memory of `indexer_top_k`, as XLA's `memory_analysis()` gives it."""

from benchmarks import indexer
from benchmarks.cases import Contender, Table
from benchmarks.suites import prefill


def tables(smoke: bool) -> list[Table]:
    cases = []
    for heads, k in ((4, 8),) if smoke else indexer.USUAL_MODELS:
        contenders: list[Contender] = [indexer.our_prefill(k, i) for i in (None, "triton", "xla")]
        for shape in ((16, 256),) if smoke else ((8192, 262144), (8192, 1 << 20)):
            case = prefill.case(*shape, heads, k, contenders)
            cases.append(indexer.named(heads, k, case))
    return [Table("Temporary memory of prefill", cases, measure="memory")]
