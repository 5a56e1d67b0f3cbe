"""The routes that a published model's calls take on Hopper. It needs no GPU and no Triton."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.extend.core import jaxprs_in_params

import jax_dsa
from benchmarks.models import Model
from jax_dsa._core.row_op import RowOp
from jax_dsa._core.row_op.folding import call_folded
from jax_dsa._core.targets import Target
from jax_dsa._ops.catalog import OPS

KEYS, PAGE_SIZE, PREFILL_QUERIES, DECODE_BATCH = 32768, 64, 4096, 16
_HOPPER = Target("cuda", 90)


def prefill(model: Model) -> Any:
    return _select(model, is_decode=False)


def decode(model: Model) -> Any:
    return _select(model, is_decode=True)


def picking_candidates(model: Model) -> Any:
    blocks = model.indexer.candidate_blocks or 0
    return jax_dsa.indexer_candidates(*_operands(model, is_decode=False), blocks, ends=KEYS)


def prefill_in_candidates(model: Model) -> Any:
    return _select(model, is_decode=False, in_candidates=True)


def decode_in_candidates(model: Model) -> Any:
    return _select(model, is_decode=True, in_candidates=True)


def prefill_attention(model: Model) -> Any:
    return _attend(model, _queries(model, is_decode=False), is_decode=False)


def decode_attention(model: Model) -> Any:
    return _attend(model, _queries(model, is_decode=True), is_decode=True)


def attention_backward(model: Model) -> Any:
    q = _queries(model, is_decode=False)
    return jax.grad(lambda q: _attend(model, q, is_decode=False).sum())(q)


def sparse_loss(model: Model) -> Any:
    return _loss(model, indices=jnp.zeros((1, PREFILL_QUERIES, model.indexer.k), jnp.int32))


def dense_loss(model: Model) -> Any:
    return _loss(model, ends=KEYS)


def routes(step: Callable[[Model], Any], model: Model) -> list[str]:
    """The route of each op that `step`, one of the functions above, calls."""
    program = jax.make_jaxpr(lambda: step(model))()
    return [_route(op, equation) for op, equation in _op_calls(program.jaxpr)]


def _rows(is_decode: bool) -> tuple[int, int]:
    return (DECODE_BATCH, 1) if is_decode else (1, PREFILL_QUERIES)


def _keys(is_decode: bool, *shape: int, store: Callable[[jax.Array], Any] = jnp.asarray) -> Any:
    if not is_decode:
        return store(jnp.zeros((1, KEYS, *shape), jnp.bfloat16))
    table = jnp.zeros((DECODE_BATCH, KEYS // PAGE_SIZE), jnp.int32)
    return jax_dsa.PagedKeys(store(jnp.zeros((table.size, PAGE_SIZE, *shape), jnp.bfloat16)), table)


def _operands(model: Model, is_decode: bool) -> tuple[Any, Any, jax.Array]:
    indexer = model.indexer
    quantize = {"fp8": jax_dsa.quantize_fp8, "fp4": jax_dsa.quantize_fp4}[indexer.format]
    q = jnp.zeros((*_rows(is_decode), indexer.heads, indexer.channels))
    return quantize(q), _keys(is_decode, indexer.channels, store=quantize), q[..., 0]


def _select(model: Model, is_decode: bool, in_candidates: bool = False) -> Any:
    indexer, candidates = model.indexer, None
    if in_candidates and indexer.candidate_blocks:
        blocks = jnp.zeros((*_rows(is_decode), indexer.candidate_blocks), jnp.int32)
        candidates = jax_dsa.Candidates(blocks, 8, is_sorted=True)
    operands = _operands(model, is_decode)
    return jax_dsa.indexer_top_k(*operands, indexer.k, ends=KEYS, candidates=candidates)


def _queries(model: Model, is_decode: bool) -> jax.Array:
    shape = *_rows(is_decode), model.attention.heads, model.attention.channels
    return jnp.zeros(shape, jnp.bfloat16)


def _attend(model: Model, q: jax.Array, is_decode: bool) -> jax.Array:
    attention = model.attention
    indices = jnp.zeros((*_rows(is_decode), attention.k), jnp.int32)
    if attention.groups:
        keys = _keys(is_decode, attention.groups, attention.channels)
        return jax_dsa.sparse_attention(q, keys, keys, indices)
    kv = _keys(is_decode, attention.channels)
    if not attention.window:
        return jax_dsa.sparse_mla(q, kv, indices, value_dim=attention.value_dim)
    window = jax_dsa.KeySet(kv, starts=KEYS - attention.window, ends=KEYS)
    sets = [window, jax_dsa.KeySet(kv, indices)]
    return jax_dsa.sparse_mla(q, sets, value_dim=attention.value_dim)


def _loss(model: Model, **seen: Any) -> Any:
    indexer, attention = model
    index_q = jnp.zeros((1, PREFILL_QUERIES, indexer.heads, indexer.channels), jnp.bfloat16)
    q, keys = _queries(model, False), _keys(False, attention.groups or 1, attention.channels)

    def total(index_q: jax.Array, index_keys: jax.Array, weights: jax.Array) -> jax.Array:
        return jax_dsa.indexer_loss(index_q, index_keys, weights, q, keys, **seen).sum()

    return jax.grad(total, (0, 1, 2))(index_q, _keys(False, indexer.channels), index_q[..., 0])


def _op_calls(program: Any) -> Iterator[tuple[RowOp, Any]]:
    for equation in program.eqns:
        yield from ((op, equation) for op in OPS if op.primitive is equation.primitive)
        for inner in jaxprs_in_params(equation.params):
            yield from _op_calls(inner)


def _route(op: RowOp, equation: Any) -> str:
    call = equation.params["call"]
    options = {**dict(call.options), "wanted": frozenset(call.wanted)}
    willing: list[str] = []

    def ask(folded: Any) -> dict[str, Any]:
        operands, settings = op.regroup(folded, options)
        on_hopper = (route for route in op.routes if _HOPPER in route.targets)
        willing.append(next(r.name for r in on_hopper if not r.refusal(**operands, **settings)))
        return {}

    types = [ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    jax.eval_shape(lambda *xs: call_folded(ask, op.signature, call.operands(xs)), *types)
    return willing[0]
