"""SGLang's Triton kernel for sparse MLA with few heads."""

from collections.abc import Callable
from typing import Any

from benchmarks.cases import Skipped
from benchmarks.peers.sglang_files import load_file

Tensor = Any

_MOST_UNION_HEADS = 32


def sparse_mla(q: Tensor, kv: Tensor, indices: Tensor, unions: bool) -> Callable[[], Tensor]:
    """With `unions`, as many queries share their keys as the kernel allows."""
    sharing = min(_MOST_UNION_HEADS // q.shape[1], 4) if unions else 0
    if sharing == 1:
        raise Skipped("its unions take up to 16 heads")
    attend = load_file("attention/dsa/triton_sparse_mla_prefill.py").sparse_mla_prefill
    lengths = (indices >= 0).sum(-1).int()
    return lambda: attend(q, kv, indices, q.shape[-1] ** -0.5, topk_length=lengths, union=sharing)
