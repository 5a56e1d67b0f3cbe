"""`indexer_top_k` on paged FP8 keys, one query a sequence, beside DeepGEMM with SGLang's top-k."""

import functools
import itertools

from benchmarks import indexer
from benchmarks.cases import Case, Contender, Table, Torch
from benchmarks.peers import deepgemm

SHAPES = tuple(itertools.product((1, 16, 64, 256), (8192, 32768, 131072)))


def tables(smoke: bool) -> list[Table]:
    found = []
    for clustered in (False, True):
        for (heads, k), names in ({(4, 8): ["small"]} if smoke else indexer.MODELS).items():
            pair = Torch("DeepGEMM + SGLang", functools.partial(deepgemm.decode, k=k))
            cases = [
                case(batch, keys, heads, k, [indexer.our_decode(k), pair], clustered)
                for batch, keys in (((2, 256),) if smoke else SHAPES)
            ]
            title = f"Decode, {heads} heads, k={k}, {'clustered' if clustered else 'random'} inputs"
            found.append(Table(title, cases, indexer.note(names)))
    return found


def case(
    batch: int, keys: int, heads: int, k: int, contenders: list[Contender], clustered: bool = False
) -> Case:
    bytes_read = batch * keys * (indexer.HEAD_SIZE + 4)
    return Case(
        f"{batch} x {keys}",
        indexer.decode_maker(batch, keys, heads, clustered),
        contenders,
        indexer.expect_decode,
        indexer.selection_check(k),
        calls=20 if bytes_read < 1 << 30 else 4,
        jit_expect=True,
        bytes_read=bytes_read,
    )
