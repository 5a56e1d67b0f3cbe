"""`indexer_top_k` on causal queries, beside DeepGEMM with SGLang's top-k and the plain formula."""

import functools
import itertools

from benchmarks import indexer
from benchmarks.cases import Case, Contender, Jax, Table, Torch
from benchmarks.peers import deepgemm, plain

SHAPES = (4096, 8192), (4096, 32768), (4096, 131072)
OTHER_SHAPES = (2048, 2048), (4096, 262144)


def tables(smoke: bool) -> list[Table]:
    models = {(4, 8): ["small"]} if smoke else indexer.MODELS
    shapes = ((16, 16), (16, 256)) if smoke else SHAPES
    found: list[Table] = []
    for clustered, ((heads, k), names) in itertools.product((False, True), models.items()):
        headline, cases = not found, []
        for queries, keys in shapes:
            contenders = [indexer.our_prefill(k), pair(k)]
            if headline:
                contenders.append(_plain_torch(k))
            if headline and (smoke or keys == 32768):
                contenders += [indexer.our_prefill(k, "triton"), _plain_jax(k)]
            cases.append(case(queries, keys, heads, k, contenders, clustered))
        title = f"Prefill, {heads} heads, k={k}, {'clustered' if clustered else 'random'} inputs"
        plot = "prefill.svg" if headline else None
        found.append(Table(title, cases, indexer.note(names), plot=plot))
    others = [
        indexer.named(heads, k, case(*shape, heads, k, [indexer.our_prefill(k), pair(k)]))
        for heads, k in (() if smoke else indexer.USUAL_MODELS)
        for shape in OTHER_SHAPES
    ]
    return [*found, Table("Prefill, short and long contexts", others)]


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
