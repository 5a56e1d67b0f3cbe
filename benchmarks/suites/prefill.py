"""`indexer_top_k` on causal queries, beside DeepGEMM with SGLang's top-k and the plain formula."""

import functools

from benchmarks import indexer
from benchmarks.cases import Case, Contender, Jax, Table, Torch
from benchmarks.peers import deepgemm, plain
from benchmarks.suites.scoring import SHAPES


def tables(smoke: bool) -> list[Table]:
    shapes = ((16, 16), (16, 256)) if smoke else SHAPES
    found: list[Table] = []
    for clustered in (False, True):
        for heads, k in ((4, 8),) if smoke else indexer.MODELS:
            headline = not found
            cases = []
            for queries, keys in shapes:
                contenders = [indexer.our_prefill(k), pair(k)]
                if headline:
                    contenders.append(_plain_torch(k))
                if not clustered and (smoke or keys == 32768):
                    contenders += [indexer.our_prefill(k, "triton"), _plain_jax(k)]
                cases.append(case(queries, keys, heads, k, contenders, clustered))
            title = (
                f"Prefill, {heads} heads, k={k}, {'clustered' if clustered else 'random'} inputs"
            )
            found.append(Table(title, cases, plot="prefill.svg" if headline else None))
    return found


def case(
    queries: int,
    keys: int,
    heads: int,
    k: int,
    contenders: list[Contender],
    clustered: bool = False,
) -> Case:
    flops = indexer.prefill_flops(queries, keys, heads)
    return Case(
        f"{queries} x {keys}",
        indexer.prefill_maker(queries, keys, heads, clustered),
        contenders,
        indexer.expect_prefill,
        indexer.selection_check(k),
        indexer.calls_for(flops),
        jit_expect=True,
        flops=flops,
        context=keys,
    )


def pair(k: int) -> Contender:
    return Torch("DeepGEMM + SGLang", functools.partial(deepgemm.prefill, k=k))


def _plain_torch(k: int) -> Contender:
    check = indexer.selection_check(k, indexer.BFLOAT16_TOLERANCE, padded=False)
    return Torch("plain PyTorch", functools.partial(plain.torch_indexer, k=k), check, calls=1)


def _plain_jax(k: int) -> Contender:
    check = indexer.selection_check(k, padded=False)
    return Jax("plain JAX", functools.partial(plain.jax_indexer, k=k), check=check, calls=1)
